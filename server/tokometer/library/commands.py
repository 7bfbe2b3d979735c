"""The `tokometer pull` and `tokometer list` commands and their options."""

import click

from tokometer_exporter.commands.options import json_option

from ..options import Models


@click.command()
@click.argument(
    "models", nargs=-1, required=True, type=Models(), envvar="TOKOMETER_MODEL", metavar="MODEL..."
)
def pull(models: tuple[str, ...]) -> None:
    """Download each MODEL from the Hub, or bring its copy up to date, and print its path.

    A MODEL is owner/repo, or owner/repo:Q4_K_M for one GGUF file. TOKOMETER_MODEL takes them too, between
    commas.
    """
    from .pulling import pull_all  # puts off huggingface_hub

    if not pull_all(models):
        raise SystemExit(1)


@click.command("list")
@click.option(
    "--all",
    "everything",
    is_flag=True,
    envvar="TOKOMETER_LIST_ALL",
    show_envvar=True,
    help="Also those that cannot be served, each with the cause.",
)
@json_option
def list_models(everything: bool, as_json: bool) -> None:
    """List the models in the Hub cache, Ollama's store and LM Studio's folder, by the names to serve."""
    from .listing import show_models  # puts off huggingface_hub

    show_models(everything, as_json)
