"""The `tokometer doctor` command."""

import json
import textwrap
from dataclasses import asdict
from typing import Any

import click
from click.core import ParameterSource

from tokometer_exporter.commands.options import json_option
from tokometer_exporter.printing import printable

from ..configuration import server_settings
from ..options import serve_parameters
from .findings import Finding

WIDTH = 110
STATUS_WIDTH = 6
SUBJECT_WIDTH = 16


def paragraph(head: str, text: str) -> str:
    indent = " " * (STATUS_WIDTH + SUBJECT_WIDTH)
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=head.ljust(len(indent)),
        subsequent_indent=indent,
        break_long_words=False,  # a path must stay whole
        break_on_hyphens=False,
    )


def show(finding: Finding) -> None:
    click.echo(paragraph(finding.status.ljust(STATUS_WIDTH) + finding.subject, finding.text))
    if finding.advice:
        click.echo(paragraph("", f"-> {finding.advice}"))


@click.command(params=serve_parameters())
@json_option
def doctor(as_json: bool, **_: Any) -> None:
    """Check whether this machine can serve, and say what to do about each finding.

    It takes the options of `serve`, and loads each MODEL as that would. If nothing names a model or is
    set for one, it loads a tiny random model, and downloads nothing. It exits with 0 if the models could be
    served.
    """
    from .examination import examine  # puts off huggingface_hub

    context = click.get_current_context()
    settings = server_settings(context)
    named = context.get_parameter_source("models") is not ParameterSource.DEFAULT
    own_models = named or settings.models != type(settings).models or bool(settings.per_model)

    findings = []
    for finding in examine(settings, own_models):
        findings.append(finding)
        if not as_json:
            show(finding)
    can_serve = all(finding.status != "fail" for finding in findings)
    if as_json:
        click.echo(json.dumps({"can_serve": can_serve, "findings": list(map(asdict, findings))}, indent=2))
    else:
        click.echo(
            "\nThis machine can serve." if can_serve else "\nThis machine cannot serve as it is set up."
        )
    context.exit(0 if can_serve else 1)
