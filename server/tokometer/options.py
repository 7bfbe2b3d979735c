"""The options of `tokometer serve`, which a Ray Serve config file takes too."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click

from .settings import AccessSettings, EngineSettings, Settings

T = TypeVar("T")

COUNT = click.IntRange(min=1)
SECONDS = click.FloatRange(min=0, max=1e6, min_open=True)
SIZE = re.compile(r"(?P<number>\d{1,9}(?:\.\d+)?) ?(?P<prefix>[MGT])(?P<binary>I?)B?")
PREFIX_POWERS = {"M": 2, "G": 3, "T": 4}


class Names(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(",", " ").split()


class Models(click.types.StringParamType):
    envvar_list_splitter = ","  # a folder's name may hold a space


class Size(click.ParamType[int]):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = SIZE.fullmatch(str(value).strip().upper())
        if not match:
            self.fail(f"{value!r} is not a size such as 24GB, 7.5GiB or 900MB", param, ctx)
        base = 1024 if match["binary"] else 1000
        size = int(float(match["number"]) * base ** PREFIX_POWERS[match["prefix"]])
        if not size:
            self.fail("it must be more than 0", param, ctx)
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


def variable(flag: str) -> str:
    return "TOKOMETER_" + flag.removeprefix("--").replace("-", "_").upper()


def setting(owner: type, flag: str, help: str, **more: Any) -> click.Option:
    """An option whose default is that of the field of the same name."""
    name = flag.partition("/")[0]
    default = getattr(owner, name.removeprefix("--").replace("-", "_"))
    return click.Option(
        [flag], default=default, envvar=variable(name), show_default=True, show_envvar=True, help=help, **more
    )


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
            type=click.Choice(["int8", "int4"]),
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
        setting(Settings, "--host", "Address to listen on."),
        setting(Settings, "--port", "Port to listen on; 0 picks a free one.", type=click.IntRange(0, 65535)),
        *engine_options(),
        setting(
            Settings, "--memory", "Memory for all models together. Default: what is available.", type=Size()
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
            type=click.Path(path_type=Path),
        ),
        setting(
            Settings, "--share-prefix-cache", "Let API keys hit each other's cached prompts.", is_flag=True
        ),
        setting(
            AccessSettings,
            "--monitoring-token",
            "Require this token on /metrics, /v1/stats and /v1/requests.",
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


def server_settings(options: dict[str, Any]) -> Settings:
    """From the values that click made of `serve_parameters`."""
    names = [name.strip() for name in options["models"] if name.strip()]
    models = tuple(dict.fromkeys(names)) or Settings.models
    replicas = options["replicas"]
    if options["ray_address"] and not replicas:
        replicas = (1, 1)
    parts = {
        "models": models,
        "replicas": replicas,
        "engine": build(EngineSettings, options),
        "access": build(AccessSettings, options),
    }
    return build(Settings, options | parts)


def build(owner: type[T], options: dict[str, Any]) -> T:
    """The dataclass, from those options that are its fields."""
    names = {field.name for field in fields(owner)}  # type: ignore[arg-type]
    return owner(**{name: value for name, value in options.items() if name in names})
