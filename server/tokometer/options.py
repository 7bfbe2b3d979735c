"""The options of `tokometer serve`, which its config file and a Ray Serve config file take too."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from .settings import OFF, AccessSettings, EngineSettings, ModelSettings, Settings

COUNT = click.IntRange(min=1)
FILE = click.Path(path_type=Path)
LONGEST_ALIAS = 200
LONGEST_HISTORY_DAYS = 10_000
LEAST_HISTORY_MB = 5
SIZE = re.compile(r"(?P<number>\d{1,9}(?:\.\d+)?) ?(?P<prefix>[MGT])(?P<binary>I?)B?")
SWITCH_WORDS = ("on", "off", "true", "false", "yes", "no", "none", "0", "1")
PREFIX_POWERS = {"M": 2, "G": 3, "T": 4}


class Names(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(",", " ").split()


class Aliases(Names):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        alias = str(value).strip()
        if not alias.isprintable() or not 0 < len(alias) <= LONGEST_ALIAS:
            self.fail(f"an alias should have 1 to {LONGEST_ALIAS} printable characters", param, ctx)
        return alias


class Seconds(click.FloatRange):
    name = "number of seconds"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "SECONDS"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        seconds: float = super().convert(value, param, ctx)
        if math.isnan(seconds):  # it is within every range
            self.fail(f"{value} is not a number", param, ctx)
        return seconds


class Quantize(click.Choice[Any]):
    """`none` lets a flag undo the config file's value, and a model the server's."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        choice = super().convert(value, param, ctx)
        return None if choice == "none" else choice


class FileOrOff(click.Path):
    """A word that is meant as a switch must not become a file's name."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value != OFF and Path(value).name.lower() in SWITCH_WORDS:
            self.fail(f"give a file, or {OFF} in small letters", param, ctx)
        return super().convert(value, param, ctx)


SECONDS = Seconds(min=0, max=1e6, min_open=True)


class Models(click.types.StringParamType):
    envvar_list_splitter = ","  # a folder's name may hold a space


def distinct_names(models: Iterable[str]) -> tuple[str, ...]:
    """A list between commas may hold spaces, repeats and empty names."""
    return tuple(dict.fromkeys(name.strip() for name in models if name.strip()))


class Size(click.ParamType[int]):
    name = "size"

    def __init__(self, least_megabytes: int = 0) -> None:
        self._least_megabytes = least_megabytes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = SIZE.fullmatch(str(value).strip().upper())
        if not match:
            self.fail(f"{value!r} is not a size such as 24GB, 7.5GiB or 900MB", param, ctx)
        base = 1024 if match["binary"] else 1000
        size = int(float(match["number"]) * base ** PREFIX_POWERS[match["prefix"]])
        if not size:
            self.fail("it must be more than 0", param, ctx)
        if size < self._least_megabytes * 10**6:
            self.fail(f"it must be at least {self._least_megabytes}MB", param, ctx)
        return size


class Replicas(click.ParamType[tuple[int, int]]):
    name = "n|min:max"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, int]:
        match = re.fullmatch(r"(\d{1,4})(?::(\d{1,4}))?", str(value).strip())
        least = int(match[1]) if match else 0
        most = int(match[2] or least) if match else 0
        if not 1 <= least <= most:
            self.fail(f"{value!r} is neither a count such as 2 nor a range such as 1:4", param, ctx)
        return least, most


json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    envvar="TOKOMETER_JSON",
    show_envvar=True,
    help="Print JSON, not a table.",
)


def variable(flag: str) -> str:
    return "TOKOMETER_" + flag.removeprefix("--").replace("-", "_").upper()


def option(flag: str, help: str, **more: Any) -> click.Option:
    name = flag.partition("/")[0]
    return click.Option([flag], envvar=variable(name), show_default=True, show_envvar=True, help=help, **more)


def setting(owner: type, flag: str, help: str, **more: Any) -> click.Option:
    """An option whose default is that of the field of the same name."""
    field = flag.partition("/")[0].removeprefix("--").replace("-", "_")
    return option(flag, help, default=getattr(owner, field), **more)


def engine_options() -> list[click.Parameter]:
    return [
        setting(
            EngineSettings,
            "--device",
            "Where the model runs; auto takes an NVIDIA GPU if there is one.",
            type=click.Choice(["auto", "cpu", "cuda"]),
        ),
        setting(
            EngineSettings,
            "--cuda-graphs/--no-cuda-graphs",
            "Replay small steps on a GPU as recorded graphs.",
        ),
        setting(
            EngineSettings,
            "--quantize",
            "Quantise the weights while loading.",
            type=Quantize(["int8", "int4", "none"]),
        ),
        setting(
            EngineSettings,
            "--quantize-cache",
            "Folder that keeps what --quantize makes, or off. Default: in HF_HOME.",
            type=click.Path(),
        ),
        setting(
            EngineSettings,
            "--speculate",
            "Draft tokens from the context. The distribution is unchanged.",
            type=click.Choice(["off", "ngram"]),
        ),
        setting(
            EngineSettings,
            "--threads",
            "Kernel threads. Default: the usable physical cores.",
            type=click.IntRange(1, 1024),
        ),
        setting(
            EngineSettings,
            "--instruction-set",
            "Force a build of the kernels, such as avx2. Default: the fastest.",
        ),
        setting(
            EngineSettings,
            "--context",
            "Longest request in tokens. Default: the model's.",
            type=click.IntRange(min=2),
        ),
        setting(
            EngineSettings,
            "--kv-cache",
            "How keys and values are kept. int8 takes about half the memory, and needs the CPU.",
            type=click.Choice(["16-bit", "int8"]),
        ),
        setting(
            EngineSettings,
            "--kv-cache-tokens",
            "KV cache capacity. Default: from the available memory.",
            type=COUNT,
        ),
        setting(EngineSettings, "--max-batch", "Sequences computed together.", type=click.IntRange(1, 1024)),
        setting(
            EngineSettings,
            "--prefill-chunk",
            "Most prompt tokens in one step.",
            type=click.IntRange(1, 65536),
        ),
        setting(
            EngineSettings,
            "--step-timeout",
            "Seconds without progress, in a step or a load, before the engine is restarted.",
            type=SECONDS,
        ),
    ]


def serve_parameters() -> list[click.Parameter]:
    return [
        click.Argument(["models"], nargs=-1, type=Models(), envvar="TOKOMETER_MODEL", metavar="[MODEL]..."),
        option(
            "--config",
            "Take options and models from this TOML file; flags and variables overrule it.",
            type=FILE,
        ),
        option("--alias", "Another name for the one model. Repeatable.", multiple=True, type=Aliases()),
        setting(
            ModelSettings,
            "--chat-template",
            "Jinja file to use in place of the one model's template.",
            type=FILE,
        ),
        setting(Settings, "--host", "Address to listen on."),
        setting(Settings, "--port", "Port to listen on; 0 picks a free one.", type=click.IntRange(0, 65535)),
        *engine_options(),
        setting(
            Settings, "--memory", "Memory for all models together. Default: what is available.", type=Size()
        ),
        setting(
            Settings,
            "--idle-unload",
            "Unload a model after this many idle seconds. Default: never.",
            type=SECONDS,
        ),
        setting(
            Settings,
            "--replicas",
            "Run this many replicas on Ray Serve; a range scales on load.",
            type=Replicas(),
        ),
        setting(
            Settings, "--ray-address", "Put the replicas on this Ray cluster. Default: start a local one."
        ),
        setting(
            Settings,
            "--log-format",
            "Form of the log on standard error.",
            type=click.Choice(["text", "json"]),
        ),
        setting(Settings, "--slo-ttft", "Objective for the time to first token, in seconds.", type=SECONDS),
        setting(
            Settings,
            "--slo-token-gap",
            "Objective for a request's mean gap between tokens, in seconds.",
            type=SECONDS,
        ),
        setting(
            Settings,
            "--history",
            "File for each request's figures, or off. Default: tokometer/history.db in XDG_STATE_HOME.",
            type=FileOrOff(readable=False),
        ),
        setting(
            Settings,
            "--history-days",
            "Days for which the history keeps single requests and charts. Daily totals stay.",
            type=click.IntRange(1, LONGEST_HISTORY_DAYS),
        ),
        option("--history-size", "Largest size of the history.", default="1GB", type=Size(LEAST_HISTORY_MB)),
        setting(
            Settings, "--max-queue", "Requests that may wait for each model; more get a 429.", type=COUNT
        ),
        setting(Settings, "--max-body-bytes", "Largest request body.", type=COUNT),
        setting(
            Settings,
            "--max-total-body-bytes",
            "Memory for the bodies of all open requests; more get a 429. "
            "Default: 32 times --max-body-bytes, and at least 256 MiB.",
            type=COUNT,
        ),
        setting(
            Settings,
            "--max-reply-tokens",
            "Most tokens and log-probabilities in one reply, over all its choices.",
            type=COUNT,
        ),
        setting(
            Settings,
            "--max-stored-bytes",
            "Memory for stored responses, split equally among the API keys; 0 stores none.",
            type=click.IntRange(min=0),
        ),
        setting(
            Settings, "--heartbeat", "Seconds of silence before a stream gets an empty event.", type=SECONDS
        ),
        setting(
            Settings,
            "--client-timeout",
            "Seconds before a client that neither sends nor reads is dropped. "
            "It also closes idle connections and half-sent request heads.",
            type=SECONDS,
        ),
        setting(
            Settings, "--shutdown-timeout", "Seconds that requests get to finish after SIGTERM.", type=SECONDS
        ),
        setting(
            AccessSettings, "--api-key", "Require this key. The variable keeps it out of the process list."
        ),
        setting(
            AccessSettings,
            "--api-key-file",
            "Require one of the keys in this file of `name = key` lines.",
            type=FILE,
        ),
        setting(
            Settings, "--share-prefix-cache", "Let API keys hit each other's cached prompts.", is_flag=True
        ),
        setting(
            AccessSettings,
            "--monitoring-token",
            "Require this token on /metrics, /v1/stats, /v1/requests and /v1/history.",
        ),
        setting(
            AccessSettings,
            "--allow-origin",
            "Let pages from this origin call the server. Repeatable; * for any.",
            multiple=True,
            type=Names(),
        ),
        setting(
            AccessSettings,
            "--allow-host",
            "Accept this Host name, as a proxy needs. Repeatable; * for any.",
            multiple=True,
            type=Names(),
        ),
    ]
