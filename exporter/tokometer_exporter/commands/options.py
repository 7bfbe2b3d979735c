"""The options, and the types of value, that several commands take."""

import math
import re
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click

from ..settings import AccessSettings, AccountingSettings
from ..state import OFF

T = TypeVar("T")

FILE = click.Path(path_type=Path)
LONGEST_HISTORY_DAYS = 10_000
LEAST_HISTORY_MB = 5
SIZE = re.compile(r"(?P<number>\d{1,9}(?:\.\d+)?) ?(?P<prefix>[MGT])(?P<binary>I?)B?")
SWITCH_WORDS = ("on", "off", "true", "false", "yes", "no", "none", "0", "1")
PREFIX_POWERS = {"M": 2, "G": 3, "T": 4}
SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://\S+:\d+")


class Option(click.Option):
    """Kubernetes sets NAME_PORT to the address of each Service. Such a variable counts as unset."""

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        if value and str(self.envvar).endswith("_PORT") and SERVICE_LINK.fullmatch(value):
            return None
        return value


class Names(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(",", " ").split()


class Seconds(click.FloatRange):
    name = "number of seconds"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "SECONDS"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        seconds: float = super().convert(value, param, ctx)
        if math.isnan(seconds):  # it is within every range
            self.fail(f"{value} is not a number", param, ctx)
        return seconds


class FileOrOff(click.Path):
    """A word that is meant as a switch must not become a file's name."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value != OFF and Path(value).name.lower() in SWITCH_WORDS:
            self.fail(f"give a file, or {OFF} in small letters", param, ctx)
        return super().convert(value, param, ctx)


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


SECONDS = Seconds(min=0, max=1e6, min_open=True)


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
    return Option([flag], envvar=variable(name), show_default=True, show_envvar=True, help=help, **more)


def setting(owner: type, flag: str, help: str, **more: Any) -> click.Option:
    """An option whose default is that of the field of the same name."""
    field = flag.partition("/")[0].removeprefix("--").replace("-", "_")
    return option(flag, help, default=getattr(owner, field), **more)


def accounting_options(usual_history: str) -> list[click.Parameter]:
    """Those of the log, the objectives and the history."""
    return [
        setting(
            AccountingSettings,
            "--log-format",
            "Form of the log on standard error.",
            type=click.Choice(["text", "json"]),
        ),
        setting(
            AccountingSettings,
            "--slo-ttft",
            "Objective for the time to first token, in seconds.",
            type=SECONDS,
        ),
        setting(
            AccountingSettings,
            "--slo-token-gap",
            "Objective for a request's mean gap between tokens, in seconds.",
            type=SECONDS,
        ),
        setting(
            AccountingSettings,
            "--history",
            f"File for each request's figures, or off. Default: tokometer/{usual_history} in XDG_STATE_HOME.",
            type=FileOrOff(readable=False),
        ),
        setting(
            AccountingSettings,
            "--history-days",
            "Days for which the history keeps single requests and charts. Daily totals stay.",
            type=click.IntRange(1, LONGEST_HISTORY_DAYS),
        ),
        option("--history-size", "Largest size of the history.", default="1GB", type=Size(LEAST_HISTORY_MB)),
    ]


def access_options() -> list[click.Parameter]:
    return [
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


def build(owner: type[T], options: dict[str, Any]) -> T:
    """The dataclass, from those options that are its fields."""
    names = {field.name for field in fields(owner)}  # type: ignore[arg-type]
    return owner(**{name: value for name, value in options.items() if name in names})
