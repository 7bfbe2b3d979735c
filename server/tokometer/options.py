"""The options of `tokometer serve`, which its config file and a Ray Serve config file take too."""

import re
from collections.abc import Iterable
from typing import Any

import click

from tokometer_exporter.commands.options import (
    FILE,
    SECONDS,
    Names,
    Size,
    access_options,
    accounting_options,
    option,
    setting,
)
from tokometer_exporter.state import SERVER_HISTORY

from .settings import EngineSettings, ModelSettings, Settings

COUNT = click.IntRange(min=1)
LONGEST_ALIAS = 200


class Aliases(Names):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        alias = str(value).strip()
        if not alias.isprintable() or not 0 < len(alias) <= LONGEST_ALIAS:
            self.fail(f"an alias should have 1 to {LONGEST_ALIAS} printable characters", param, ctx)
        return alias


class Quantize(click.Choice[Any]):
    """`none` lets a flag undo the config file's value, and a model the server's."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        choice = super().convert(value, param, ctx)
        return None if choice == "none" else choice


class Models(click.types.StringParamType):
    envvar_list_splitter = ","  # a folder's name may hold a space


def distinct_names(models: Iterable[str]) -> tuple[str, ...]:
    """A list between commas may hold spaces, repeats and empty names."""
    return tuple(dict.fromkeys(name.strip() for name in models if name.strip()))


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
            "Draft tokens from the context, and with mtp from the model's MTP head. The output is unchanged.",
            type=click.Choice(["off", "ngram", "mtp"]),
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
            "--max-image-tokens",
            "Images are scaled down to about this many tokens. 0 serves a multimodal model's text alone.",
            type=click.IntRange(0, 65536),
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
        setting(
            ModelSettings,
            "--draft",
            "A small model with the same vocabulary, to draft tokens for the one model.",
            metavar="MODEL",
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
        *accounting_options(usual_history=SERVER_HISTORY),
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
        *access_options(),
        setting(
            Settings, "--share-prefix-cache", "Let API keys hit each other's cached prompts.", is_flag=True
        ),
    ]
