"""The commands, with their arguments, flags, defaults and variables."""

import re

import click

from tests.support.server import Server
from tokometer.cli import main


def parameter_items(subject, parameter):
    described = parameter.to_info_dict()
    default = described["default"]
    yield subject
    if not parameter.required:
        yield f"{subject} is optional"
    if isinstance(parameter, click.Option):
        yield f"{subject} takes {'no' if parameter.is_flag else 'a'} value"
    if parameter.multiple or parameter.nargs < 0:
        yield f"{subject} is repeatable"
    if parameter.envvar:
        yield f"{subject} variable {parameter.envvar}"
    if isinstance(parameter.type, click.types.FloatParamType) and default is not None:
        default = float(default)
    yield f"{subject} default {'none' if default in (None, ()) else default}"
    for choice in described["type"].get("choices", ()):
        yield f"{subject} choice {choice}"


def command_items(subject, command, parent=None):
    context = click.Context(command, parent, **command.context_settings)
    yield subject
    arguments = [each for each in command.get_params(context) if isinstance(each, click.Argument)]
    for position, argument in enumerate(arguments, 1):
        yield from parameter_items(f"{subject} argument {position}", argument)
    for option in command.get_params(context):
        if isinstance(option, click.Option):
            for flag in option.opts:
                yield from parameter_items(f"{subject} {flag}", option)
            yield from (f"{subject} {flag} turns off {option.opts[0]}" for flag in option.secondary_opts)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from command_items(f"{subject} {name}", command.get_command(context, name), context)


def default_models(empty_folder):
    """Offline and with an empty cache, the server names the model that it cannot find."""
    with Server(env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(empty_folder)}) as server:
        return re.findall(r"[\w-]+/[\w-]+", server.line("Cannot start"))[:1]


def survey(empty_folder):
    yield from command_items("tokometer", main)
    yield from (f"tokometer serve default model {name}" for name in default_models(empty_folder))
