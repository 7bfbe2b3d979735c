"""Kubernetes tells every pod of its namespace's Services, in variables that may be named like ours."""

import click
import pytest
from click.testing import CliRunner

from tokometer.cli import main
from tokometer.configuration import server_settings
from tokometer_exporter.commands.main import main as exporter_main


def links(service, host="127.0.0.11", protocol="tcp"):
    """What the kubelet sets for a Service with the port 80, named http."""
    name = service.upper().replace("-", "_")
    address = f"{protocol}://{host}:80"
    port = f"{name}_PORT_80_{protocol.upper()}"
    return {
        f"{name}_SERVICE_HOST": host,
        f"{name}_SERVICE_PORT": "80",
        f"{name}_SERVICE_PORT_HTTP": "80",
        f"{name}_PORT": address,
        port: address,
        f"{port}_PROTO": protocol,
        f"{port}_PORT": "80",
        f"{port}_ADDR": host,
    }


def services_near(command):
    """Each name that a Service could have to share a first part with one of the command's variables."""
    for parameter in command.params:
        words = (parameter.envvar or "").split("_")
        yield from ("-".join(words[:count]).lower() for count in range(1, len(words) + 1))


@pytest.mark.parametrize("link", [{}, {"host": "[::1]"}, {"protocol": "udp"}, {"protocol": "sctp"}])
@pytest.mark.parametrize("program", [main, exporter_main], ids=["tokometer", "exporter"])
def test_no_service_changes_an_option_of_any_command(program, link, monkeypatch):
    def options():
        return {
            name: command.make_context(name, ["a/b"] if name in ("explain", "pull") else []).params
            for name, command in program.commands.items()
        }

    usual = options()
    near = {service for command in program.commands.values() for service in services_near(command)}
    for service in {"tokometer", "tokometer-exporter", "tokometer-watch", *near}:
        for name, value in links(service, **link).items():
            monkeypatch.setenv(name, value)
    assert options() == usual


def test_a_port_that_is_meant_still_counts_and_a_wrong_one_is_refused(monkeypatch):
    monkeypatch.setenv("TOKOMETER_PORT", "9000")
    assert server_settings(main.commands["serve"].make_context("serve", [])).port == 9000
    monkeypatch.setenv("TOKOMETER_PORT", "localhost:9000")
    with pytest.raises(click.BadParameter, match="localhost:9000"):
        main.commands["serve"].make_context("serve", [])
    result = CliRunner().invoke(main, ["serve", "--port", "tcp://127.0.0.11:80"])
    assert (result.exit_code, "Invalid value for '--port'" in result.stderr) == (2, True)
