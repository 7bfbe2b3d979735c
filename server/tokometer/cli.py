"""The `tokometer` command. Heavy imports wait until a command runs, so --help answers at once."""

from contextlib import ExitStack
from typing import Any

import click

from tokometer_exporter.commands.main import COMMANDS
from tokometer_exporter.commands.options import json_option

from .client.local import local_server
from .configuration import server_settings
from .doctor.command import doctor
from .library.commands import list_models, pull
from .options import COUNT, engine_options, serve_parameters
from .settings import DEFAULT_MODEL


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="tokometer")
def main() -> None:
    """An LLM server whose speed anyone can read from outside."""


@main.command(params=serve_parameters())
def serve(**_: Any) -> None:
    """Serve each MODEL. The first loads at once, and the others on demand.

    A MODEL is a Hub name (owner/repo, or owner/repo:Q4_K_M for a GGUF file), a folder, a GGUF file, or a
    model in Ollama's store.

    TOKOMETER_MODEL takes them too, between commas. Default: HuggingFaceTB/SmolLM2-360M-Instruct.
    """
    from .serve import run  # puts off Starlette

    run(server_settings(click.get_current_context()))


main.add_command(doctor)
main.add_command(pull)
main.add_command(list_models)
for command in COMMANDS:
    main.add_command(command)

api_key_option = click.option(
    "--api-key", envvar="TOKOMETER_API_KEY", show_envvar=True, help="The server's key, if it has one."
)


@main.command()
@click.argument("url", default="http://127.0.0.1:8000", envvar="TOKOMETER_URL")
@click.option(
    "--model",
    envvar="TOKOMETER_CHAT_MODEL",
    show_envvar=True,
    help="One of the server's. Default: its first.",
)
@click.option("--system", envvar="TOKOMETER_SYSTEM", show_envvar=True, help="A system message.")
@api_key_option
def chat(url: str, model: str | None, system: str | None, api_key: str | None) -> None:
    """Chat with the server at URL (TOKOMETER_URL), and see each reply's timings."""
    from .client.chat import converse  # puts off httpx
    from .client.stream import connect, first_model

    with connect(url, api_key) as http:
        converse(http, model or first_model(http), system)


@main.command()
@click.argument("model", required=False, envvar="TOKOMETER_MODEL")
@click.option(
    "--url",
    envvar="TOKOMETER_BENCH_URL",
    show_envvar=True,
    help="Time this running server, and load no model.",
)
@api_key_option
@click.option(
    "--rounds",
    default=3,
    type=COUNT,
    envvar="TOKOMETER_ROUNDS",
    show_envvar=True,
    show_default=True,
    help="Runs of each case.",
)
@json_option
def bench(
    model: str | None, url: str | None, api_key: str | None, rounds: int, as_json: bool, **engine: Any
) -> None:
    """Time prefill, decode and concurrency of MODEL on this machine, or of the server at --url."""
    from .client.bench import Benchmark, report  # puts off httpx
    from .client.stream import connect, first_model

    source = click.get_current_context().get_parameter_source
    if url and any(source(name) == click.core.ParameterSource.COMMANDLINE for name in engine):
        raise click.UsageError("engine options apply to a local model, not to --url")
    with ExitStack() as stack:
        address = url
        if not address:
            address, _ = stack.enter_context(local_server(model or DEFAULT_MODEL, engine))
        http = stack.enter_context(connect(address, api_key))
        name = model or first_model(http)
        report(name, Benchmark(http, name, local=not url).run(rounds), as_json)


bench.params += engine_options()
