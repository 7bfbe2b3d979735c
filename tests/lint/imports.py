"""The two rules on imports that import-linter has no contract for.

`make lint` runs them as `python -m tests.lint.imports PACKAGE...`.
"""

import ast
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import find_spec
from pathlib import Path

import grimp

# Each takes a tenth of a second or more, with what it brings in.
SLOW_LIBRARIES = {
    "gguf",
    "httpx",
    "huggingface_hub",
    "hypercorn",
    "opentelemetry",
    "pydantic",
    "ray",
    "starlette",
    "torch",
    "transformers",
    "triton",
}


def lines_in_functions(module):
    package, *parts = module.split(".")
    path = Path(find_spec(package).origin).parent.joinpath(*parts)
    source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return {
        line
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        for line in range(node.lineno, node.end_lineno + 1)
    }


def file_cycles(packages):
    """import-linter compares siblings, so it misses a cycle between a package's __init__ and its modules."""
    graph = grimp.build_graph(*packages, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return [f"these import each other: {', '.join(sorted(set(error.args[1])))}"]
    return []


def needless_deferrals(packages):
    """An import may be inside a function only to put off a slow library that its module does not load."""
    graph = grimp.build_graph(
        *packages, include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )
    deferred = []
    for importer in sorted(module for module in graph.modules if module.partition(".")[0] in packages):
        in_functions = lines_in_functions(importer)
        for imported in graph.find_modules_directly_imported_by(importer):
            lines = {
                each["line_number"] for each in graph.get_import_details(importer=importer, imported=imported)
            }
            deferred += [(importer, line, imported) for line in lines & in_functions]
            if lines <= in_functions:
                graph.remove_import(importer=importer, imported=imported)

    def slow_libraries_of(module):
        return SLOW_LIBRARIES & {module, *graph.find_upstream_modules(module)}

    return [
        f"{importer}, line {line}: import {imported} at the top, since this puts off no slow library"
        for importer, line, imported in sorted(deferred)
        if slow_libraries_of(imported) <= slow_libraries_of(importer)
    ]


if __name__ == "__main__":
    faults = [*file_cycles(sys.argv[1:]), *needless_deferrals(sys.argv[1:])]
    sys.exit("\n".join(faults) or None)
