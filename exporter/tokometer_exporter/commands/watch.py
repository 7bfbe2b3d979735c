"""The `watch` command and its options."""

from typing import Any

import click

from ..settings import AccessSettings
from ..state import watcher_history
from ..watch.settings import CHECK_SECONDS, POLL_SECONDS, WatchSettings
from .options import SECONDS, Seconds, access_options, accounting_options, build, setting

EXAMPLE_URL = "http://127.0.0.1:8080"


def watch_parameters() -> list[click.Parameter]:
    return [
        click.Argument(["url"], required=False, envvar="TOKOMETER_ENGINE_URL"),
        setting(WatchSettings, "--proxy", "Stand between the clients and the engine at URL.", is_flag=True),
        click.Option(
            ["--log"],
            envvar="TOKOMETER_ENGINE_LOG",
            show_envvar=True,
            metavar="FILE|-",
            help="Follow the engine's log; - is standard input.",
        ),
        setting(
            WatchSettings,
            "--engine-key",
            "The engine's key or monitoring token. The variable keeps it out of the process list.",
        ),
        setting(
            WatchSettings,
            "--interval",
            f"Seconds between polls. Default: {POLL_SECONDS:g}, and {CHECK_SECONDS:g} with --proxy or --log.",
            type=Seconds(0.05, 86400),
        ),
        click.Option(
            ["--model"],
            envvar="TOKOMETER_WATCH_MODEL",
            show_envvar=True,
            help="The label for requests whose model the engine does not name.",
        ),
        setting(WatchSettings, "--host", "Address to listen on."),
        setting(
            WatchSettings, "--port", "Port to listen on; 0 picks a free one.", type=click.IntRange(0, 65535)
        ),
        *accounting_options(usual_history=watcher_history("PORT")),
        setting(
            WatchSettings,
            "--shutdown-timeout",
            "Seconds that requests get to finish after SIGTERM.",
            type=SECONDS,
        ),
        *access_options(),
    ]


@click.command(params=watch_parameters())
def watch(**options: Any) -> None:
    """Give another engine our counters, log line, history and live page.

    \b
    watch URL           polls llama.cpp, vLLM, FreeToken or Tokometer
    watch --log FILE    follows the log of FastFlowLM, llama.cpp or Ollama
    watch URL --proxy   stands in front of any OpenAI, Anthropic or Ollama API

    A URL (TOKOMETER_ENGINE_URL) beside --log also shows whether the engine is up.
    """
    from ..watch.run import run  # puts off Starlette
    from .polling import root_url

    if options["proxy"] and options["log"]:
        raise click.UsageError("give --proxy or --log, not both: each request would count twice")
    if not options["url"] and (options["proxy"] or not options["log"]):
        raise click.UsageError(f"give the engine's URL, such as {EXAMPLE_URL}, or its --log")
    if not options["proxy"] and (options["api_key"] or options["api_key_file"]):
        raise click.UsageError(
            "--api-key is for the clients of --proxy. The engine's key is --engine-key, "
            "and --monitoring-token guards the figures"
        )
    if options["url"]:
        root = root_url(options["url"])
        if root is None or root.userinfo or root.query or root.fragment:  # no message repeats it
            message = f"expected an address such as {EXAMPLE_URL}; a key goes in --engine-key"
            raise click.BadParameter(message, param_hint="URL")
        options["url"] = str(root)
    run(build(WatchSettings, options | {"access": build(AccessSettings, options)}))
