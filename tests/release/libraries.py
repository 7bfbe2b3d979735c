"""The public names of the two libraries, as items such as `module:Class.method(needed, optional=...)`.

Modules are imported only when asked for, since tests/cuda must choose Triton's interpreter first.
"""

import inspect
import pkgutil
import symtable
from inspect import Parameter, Signature
from pkgutil import resolve_name

import torch

PACKAGES = ("tokometer_exporter", "tokometer_kernels")
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def new(path, *arguments):
    return resolve_name(path)(*arguments)


def new_ledger():
    return new("tokometer_exporter.ledger:Ledger", ["model"])


def new_cuda_kernels():
    gpu = new("tokometer_kernels.cuda.gpu:Gpu", "cpu", "made up", 1, 1)
    return new("tokometer_kernels.cuda.backend:CudaKernels", gpu, torch.bfloat16)


# These classes have attributes that only an instance shows.
INSTANCES = {
    "tokometer_exporter.ledger:Ledger": new_ledger,
    "tokometer_exporter.account:Account": lambda: new_ledger().open("id", "model", 0.0),
    "tokometer_exporter.books:Books": lambda: new_ledger().books["model"],
    "tokometer_exporter.histogram:Histogram": lambda: new("tokometer_exporter.histogram:Histogram", (1,)),
    "tokometer_exporter.host:ProcessMeter": lambda: new("tokometer_exporter.host:ProcessMeter", list),
    "tokometer_kernels.cpu:CpuKernels": lambda: new("tokometer_kernels.cpu:CpuKernels", 1),
    "tokometer_kernels.reference:ReferenceKernels": lambda: new(
        "tokometer_kernels.reference:ReferenceKernels"
    ),
    "tokometer_kernels.cuda.backend:CudaKernels": new_cuda_kernels,
}


def members(path):
    """A class's public methods, properties, fields and attributes, apart from those of foreign bases."""
    names = set()
    for base in resolve_name(path).__mro__:
        if base.__module__.startswith(PACKAGES):
            names.update(vars(base), inspect.get_annotations(base))
    if path in INSTANCES:
        instance = INSTANCES[path]()
        names = {name for name in names | set(dir(instance)) if hasattr(instance, name)}
    return {name for name in names if not name.startswith("_")}


def parameters_of(value):
    """As a caller sees them: without `self`, annotations or the values of defaults."""
    return [
        Parameter(each.name, each.kind, default=each.empty if each.default is each.empty else ...)
        for each in inspect.signature(value).parameters.values()
        if each.name != "self"
    ]


def is_function(value):
    """A Triton kernel is not one, so it is listed by its name alone."""
    return inspect.isfunction(inspect.unwrap(value)) or inspect.ismethod(value)


def item(path, value):
    if inspect.isclass(value) or is_function(value):
        return path + str(Signature(parameters_of(value))).replace("Ellipsis", "...")
    return path


def survey(package):
    yield package
    for found in pkgutil.walk_packages(resolve_name(package).__path__, f"{package}."):
        if "._" in found.name:
            continue
        yield found.name
        module = resolve_name(f"{found.name}:")
        for symbol in symtable.symtable(inspect.getsource(module), found.name, "exec").get_symbols():
            name = symbol.get_name()
            if symbol.is_assigned() and not name.startswith("_") and hasattr(module, name):
                path = f"{found.name}:{name}"
                value = getattr(module, name)
                yield item(path, value)
                if inspect.isclass(value):
                    yield from (item(f"{path}.{each}", getattr(value, each, None)) for each in members(path))


def takes_every_call(released, today):
    """Whether each call that fits the released parameters fits today's, with the same meaning."""

    def positional(parameters):
        return [each.name for each in parameters if each.kind in POSITIONAL]

    def required(parameters):
        return {each.name for each in parameters if each.default is each.empty and each.kind not in VARIADIC}

    today_by_name = {each.name for each in today if each.kind is not Parameter.POSITIONAL_ONLY}
    return (
        positional(today)[: len(positional(released))] == positional(released)
        and {each.name for each in released} <= today_by_name
        and required(today) <= required(released)
    )


def is_offered(released):
    """Wherever a name is defined today, it counts if its released path leads to it."""
    path, bracket, parameters = released.partition("(")
    module, _, name = path.partition(":")
    owner, _, member = name.partition(".")
    try:
        if bracket:
            as_released = eval(f"lambda {parameters.removesuffix(')')}: None")
            return takes_every_call(parameters_of(as_released), parameters_of(resolve_name(path)))
        if member:
            became_method = is_function(getattr(resolve_name(f"{module}:{owner}"), member, None))
            return member in members(f"{module}:{owner}") and not became_method
        resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError, TypeError):
        return False
    return True
