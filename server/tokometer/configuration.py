"""Makes the settings of `tokometer serve` from its flags, its variables and its config file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from tokometer_exporter.commands.options import build

from .config_file import ConfigFile, read_config_file
from .options import distinct_names
from .settings import OLLAMA_TAG, AccessSettings, EngineSettings, ModelSettings, Settings

ONE_MODEL_OPTIONS = ("alias", "chat_template", "draft")


def server_settings(context: click.Context) -> Settings:
    """From a context that has parsed `serve_parameters`. Raises click.ClickException.

    A flag or a variable overrules the file, and within the file a model's own value overrules the server's.
    """
    path = context.params["config"]
    file = read_config_file(path, context.command.params) if path else ConfigFile()
    given = {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT
    }
    options = {**context.params, **file.options, **given}

    names = distinct_names(options["models"])
    models = names or tuple(file.models) or Settings.models
    entries = {name: file.entry_for(name) for name in models} if names else file.models
    per_model = {name: overruled(entry, given) for name, entry in entries.items() if entry}
    if keys := [key for key in ONE_MODEL_OPTIONS if options[key]]:
        if len(models) > 1:
            raise not_for_several(keys[0], None if keys[0] in given else path)
        per_model[models[0]] = with_own_options(per_model.get(models[0], ModelSettings()), options)
    check_names(models, per_model, path)

    replicas = options["replicas"]
    if options["ray_address"] and not replicas:
        replicas = (1, 1)
    parts = {
        "models": models,
        "per_model": per_model,
        "replicas": replicas,
        "engine": build(EngineSettings, options),
        "access": build(AccessSettings, options),
    }
    return build(Settings, options | parts)


def not_for_several(option: str, file: Path | None) -> click.ClickException:
    if file:
        key = option.replace("_", "-")
        return click.ClickException(f"{file}: {key}: with several models, set it under each [[models]]")
    return click.ClickException(
        "--alias, --chat-template and --draft are for one model; with several, set them under each "
        "model's [[models]] in a --config file"
    )


def overruled(model: ModelSettings, given: Mapping[str, Any]) -> ModelSettings:
    """Without the values for which there is a flag or a variable."""
    return replace(
        model,
        engine={name: value for name, value in model.engine.items() if name not in given},
        aliases=() if "alias" in given else model.aliases,
        chat_template=None if "chat_template" in given else model.chat_template,
        draft=None if "draft" in given else model.draft,
    )


def with_own_options(model: ModelSettings, options: Mapping[str, Any]) -> ModelSettings:
    return replace(
        model,
        aliases=model.aliases or options["alias"],
        chat_template=model.chat_template or options["chat_template"],
        draft=model.draft or options["draft"],
    )


def check_names(models: tuple[str, ...], per_model: Mapping[str, ModelSettings], file: Path | None) -> None:
    """No alias may mean two models."""
    meanings = {model.removesuffix(OLLAMA_TAG): model for model in models}
    for model, own in per_model.items():
        for alias in own.aliases:
            if (other := meanings.setdefault(alias.removesuffix(OLLAMA_TAG), model)) != model:
                raise click.ClickException(f"{file}: aliases: {alias} of {model} already means {other}")
