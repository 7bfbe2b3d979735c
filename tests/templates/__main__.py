"""python -m tests.templates FOLDER: runs the matrix over each *.jinja file, and fails if any cell does."""

import sys
from collections import Counter
from pathlib import Path

import click

from .matrix import Subject, cells

CAUSE_CHARACTERS = 300


def run(path):
    """Prints the template's counts, and each failure."""
    subject = Subject(path.read_text(encoding="utf-8"))
    passed = Counter()
    total = Counter()
    failures = []
    for kind, name, check in cells(subject):
        total[kind] += 1
        try:
            check()
        except Exception as error:
            failures.append(f"    {kind}, {name}: {error!r:.{CAUSE_CHARACTERS}}")
        else:
            passed[kind] += 1
    counts = "  ".join(f"{kind} {passed[kind]:2}/{total[kind]:2}" for kind in total)
    format = subject.tool_format.name if subject.tool_format else "no tools"
    click.echo("\n".join([f"{path.stem:52} {counts}  {format}", *failures]))
    return passed.total(), total.total()


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder):
    results = [run(path) for path in sorted(folder.glob("*.jinja"))]
    if not results:
        raise click.UsageError(f"{folder} holds no *.jinja file")
    passed, total = map(sum, zip(*results, strict=True))
    click.echo(f"{passed} of {total} cells passed, on {len(results)} templates")
    sys.exit(passed < total)


main()
