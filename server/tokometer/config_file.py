"""Reads the TOML file of --config. Every later release must read the format of docs/configuration.md."""

import difflib
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import click
from pydantic import Field

from tokometer_exporter.commands.options import FileOrOff

from .errors import BadValue
from .models import rules
from .models.files import Number, Rules, checked
from .settings import OFF, ModelSettings

VERSION = 1
MAX_BYTES = 1 << 20
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")  # as "C:\new" has, in TOML's double quotes
RELATIVE = ("./", "../")
# The options that a model may have too.
ENGINE_KEYS = ("quantize", "context", "kv_cache", "kv_cache_tokens", "speculate", "max_image_tokens")
MODEL_KEYS = ("name", "aliases", "chat_template", "draft", "sampling", *ENGINE_KEYS)
Penalty = Annotated[Number, Field(ge=-2, le=2)]
SAMPLING: Rules = {**rules.SAMPLING, "presence_penalty": Penalty, "frequency_penalty": Penalty}


@dataclass(frozen=True)
class ConfigFile:
    """Checked values. `options` has them by the names, and in the types, that the command line gives."""

    options: Mapping[str, Any] = field(default_factory=dict)
    models: Mapping[str, ModelSettings] = field(default_factory=dict)  # in the file's order

    def entry_for(self, name: str) -> ModelSettings | None:
        """For a name on the command line, where a path starts from the current folder."""
        if os.path.lexists(name) or name.startswith(RELATIVE):
            path = os.path.realpath(name)
            for written, entry in self.models.items():
                if os.path.realpath(entry.path or written) == path:
                    return replace(entry, path=None)
            return None
        return self.models.get(name)


class Mistake(Exception):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")


def read_config_file(path: Path, parameters: Iterable[click.Parameter]) -> ConfigFile:
    """Raises click.ClickException, with the line or the key of the first mistake."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise click.ClickException(
                f"{path} is larger than {MAX_BYTES >> 20} MiB, so it is no config file"
            )
        return Reader(path.absolute().parent, parameters).read(tomllib.loads(data.decode("utf-8-sig")))
    except OSError as error:
        raise click.ClickException(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise click.ClickException(f"{path} is not UTF-8 text (at line {line}); save it as that") from error
    except (ValueError, RecursionError) as error:
        raise click.ClickException(f"{path} is not valid TOML: {error}") from error
    except Mistake as error:
        raise click.ClickException(f"{path}: {error}") from error


def known_entries(table: Any, known: Collection[str], place: str) -> Iterator[tuple[str, Any, str]]:
    """Each key with underscores, its value, and the key as an error should name it."""
    if not isinstance(table, dict):
        raise Mistake(place.removesuffix("."), "should be a table")
    seen = set()
    for written, value in table.items():
        key = written.replace("-", "_")
        where = place + (written if key.isidentifier() else repr(written))
        if key in seen:
            raise Mistake(where, "it is there twice, with hyphens and with underscores")
        if key not in known:
            raise Mistake(where, f"there is no such key{advice_for(key, known, place)}")
        seen.add(key)
        yield key, value, where


def advice_for(key: str, known: Collection[str], place: str) -> str:
    if key in SAMPLING:
        return f"; write sampling.{key.replace('_', '-')} under a model's [[models]]"
    if close := difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.75):
        return f"; did you mean {close[0].replace('_', '-')}?"
    if not place:
        return "; a model's keys go under [[models]]" if key in MODEL_KEYS else ""
    keys = ", ".join(known).replace("_", "-")
    return f" here, where the keys are {keys}. The server's options go above the first [[models]]"


def text(value: Any, where: str) -> str:
    """The value may be a secret, so no error repeats it."""
    if not isinstance(value, str) or not value.strip() or CONTROL_CHARACTER.search(value):
        raise Mistake(where, "should be text in quotes, neither empty nor with control characters")
    return value


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class Reader:
    """Checks a parsed file against the command's own options. Its methods raise Mistake."""

    def __init__(self, folder: Path, parameters: Iterable[click.Parameter]) -> None:
        self._folder = folder
        self._options = {
            each.name: each
            for each in parameters
            if isinstance(each, click.Option) and each.name and each.name != "config"
        }

    def read(self, document: dict[str, Any]) -> ConfigFile:
        version = document.pop("version", VERSION)
        if type(version) is not int or version != VERSION:
            raise Mistake("version", f"this release reads version {VERSION}, and the file has {version!r}")
        options = {}
        models = {}
        for key, value, where in known_entries(document, [*self._options, "models"], ""):
            if key == "models":
                models = self._models(value)
            else:
                options[key] = self._option(key, value, where)
        return ConfigFile(options, models)

    def _models(self, entries: Any) -> dict[str, ModelSettings]:
        if isinstance(entries, dict):
            raise Mistake("models", 'start each model with [[models]], and give its name as name = "..."')
        if entries == []:
            raise Mistake("models", "the list is empty; name a model, or leave the key out")
        models = {}
        for number, entry in enumerate(as_list(entries), 1):
            place = f"models[{number}]."
            name, model = self._model({"name": entry} if isinstance(entry, str) else entry, place)
            if name in models:
                raise Mistake(f"{place}name", f"{name} is there twice; give it aliases instead")
            models[name] = model
        return models

    def _model(self, table: Any, place: str) -> tuple[str, ModelSettings]:
        name = None
        fields: dict[str, Any] = {}
        engine = {}
        for key, value, where in known_entries(table, MODEL_KEYS, place):
            if key == "name":
                name = text(value, where).strip()
            elif key == "aliases":
                fields[key] = self._option("alias", value, where)
            elif key == "sampling":
                fields[key] = self._sampling(value, f"{where}.")
            elif key in ("chat_template", "draft"):
                fields[key] = self._option(key, value, where)
            else:
                engine[key] = self._option(key, value, where)
        if not name:
            raise Mistake(f"{place}name", "it is missing")
        return name, ModelSettings(path=self._model_path(name), engine=engine, **fields)

    def _model_path(self, name: str) -> Path | None:
        beside = self._folder / name
        return beside if name.startswith(RELATIVE) or os.path.lexists(beside) else None

    def _sampling(self, table: Any, place: str) -> dict[str, Any]:
        sampling: dict[str, Any] = {}
        for key, value, where in known_entries(table, SAMPLING, place):
            try:
                sampling |= checked({key: value}, SAMPLING)
            except BadValue as error:
                raise Mistake(where, error.rule) from error
        return sampling

    def _option(self, key: str, value: Any, where: str) -> Any:
        option = self._options[key]
        if key == "draft":
            name = text(value, where).strip()
            return str(self._model_path(name) or name)
        if option.multiple:
            return tuple(self._value(option, each, where) for each in as_list(value))
        return self._value(option, value, where)

    def _value(self, option: click.Option, value: Any, where: str) -> Any:
        if option.is_flag:
            if not isinstance(value, bool):
                raise Mistake(where, "should be true or false")
            return value
        is_path = isinstance(option.type, click.Path)
        if isinstance(option.type, FileOrOff) and isinstance(value, bool):
            raise Mistake(where, f'should be a path in quotes, or "{OFF}"')
        if is_path or isinstance(option.type, click.types.StringParamType):
            value = text(value, where)
        if is_path and value != OFF:
            value = self._folder / os.path.expanduser(value)  # noqa: PTH111 (Path's raises for ~nobody)
        try:  # from text, as a flag is, or click would take true for 1 and cut 1.5 down to it
            return option.type.convert(str(value), option, None)
        except click.BadParameter as error:
            raise Mistake(where, error.message.rstrip(".")) from error
