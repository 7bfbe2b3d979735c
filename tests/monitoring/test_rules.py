import re

import pytest
import yaml

from tests.monitoring.tools import ROOT, RULES, run
from tokometer_exporter.metrics import METRICS
from tokometer_exporter.refusals import SERVER_REASONS

CASE_FILES = sorted((RULES / "tests").glob("*.yml"))
ALERTS = {
    rule["alert"]: rule
    for group in yaml.safe_load((RULES / "alerts.yml").read_text())["groups"]
    for rule in group["rules"]
}


def test_promtool_accepts_the_configuration_and_its_rules():
    assert run("promtool", "check", "config", RULES / "prometheus.yml").count("rules found") == 2


@pytest.mark.parametrize("path", CASE_FILES, ids=lambda path: path.name)
def test_the_rule_cases_pass(path):
    assert "SUCCESS" in run("promtool", "test", "rules", path)


def test_each_alert_has_a_case_that_fires_and_one_that_does_not():
    covered = {
        (check["alertname"], bool(check["exp_alerts"]))
        for path in CASE_FILES
        for case in yaml.safe_load(path.read_text())["tests"]
        for check in case.get("alert_rule_test", [])
    }
    assert covered == {(name, fires) for name in ALERTS for fires in (True, False)}


def test_each_alert_links_to_its_paragraph_in_the_runbook():
    paragraphs = re.findall(
        r"^## (Tokometer\w+)\n\n[^#\n]", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE
    )
    assert paragraphs == list(ALERTS)
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"


@pytest.mark.parametrize("path", [RULES / "recording.yml", RULES / "alerts.yml", ROOT / "docs/runbook.md"])
def test_only_declared_metrics_are_named(path):
    """The cases bring their own series, so they would pass on a name that the server does not have."""
    named = set(re.findall(r"(?<![:\w])tokometer_\w+", path.read_text()))
    assert named
    assert named <= {metric.full_name for metric in METRICS}


@pytest.mark.parametrize("path", [RULES / "recording.yml", RULES / "alerts.yml"])
def test_the_availability_budget_is_spent_by_the_servers_reasons(path):
    assert set(re.findall(r'reason=~"(.+?)"', path.read_text())) == {"|".join(SERVER_REASONS)}
