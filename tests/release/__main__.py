"""Prints today's items for one list. README.md says how to append them at a release."""

from pathlib import Path
from tempfile import TemporaryDirectory

import click

from tests.release import commands, libraries, replicas, servers


@click.command()
@click.argument("name", type=click.Choice([*servers.LISTS, "replicas", "commands", *libraries.PACKAGES]))
def main(name):
    with TemporaryDirectory() as folder:
        if name in servers.LISTS:
            items = servers.survey(Path(folder))[name]
        elif name == "replicas":
            items = replicas.survey(Path(folder))
        elif name == "commands":
            items = commands.survey(Path(folder))
        else:
            items = libraries.survey(name)
    click.echo("\n".join(sorted(set(items))))


if __name__ == "__main__":
    main()
