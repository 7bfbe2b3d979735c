import re
import subprocess
import sys
from itertools import groupby

import pytest
import yaml

from tests.monitoring.boards import BOARDS, PANELS
from tests.monitoring.tools import ROOT, RULES


def test_the_committed_json_is_what_the_code_makes(tmp_path):
    def files(folder):
        return {path.name: path.read_text() for path in folder.iterdir()}

    subprocess.run([sys.executable, "-m", "grafana", tmp_path], cwd=ROOT, check=True)
    assert files(ROOT / "grafana/dashboards") == files(tmp_path), "run: python -m grafana"


@pytest.mark.parametrize("name", BOARDS)
def test_a_dashboard_has_the_variables_and_fills_its_grid(name):
    board = BOARDS[name]
    variables = [variable["name"] for variable in board["templating"]["list"]]
    assert variables == ["datasource", "job", "instance", "model"]
    for _, line in groupby((panel["gridPos"] for panel in board["panels"]), lambda place: place["y"]):
        columns = [column for place in line for column in range(place["x"], place["x"] + place["w"])]
        assert columns == list(range(24))


def test_no_two_panels_of_a_dashboard_share_a_title():
    assert len(PANELS) == sum(
        panel["type"] != "row" for board in BOARDS.values() for panel in board["panels"]
    )


def test_each_panel_has_a_unit_and_a_description_and_follows_the_variables():
    for name, panel in PANELS.items():
        assert panel["fieldConfig"]["defaults"]["unit"], name
        assert panel["description"], name
        assert panel["datasource"]["uid"] == "${datasource}", name
        for expression in (target["expr"] for target in panel["targets"]):
            assert 'job=~"$job", instance=~"$instance"' in expression, name
            assert set(re.findall(r"\[(\$?\w+)\]\)", expression)) <= {"$__rate_interval", "$__range"}, name
            assert ":tokometer_" not in expression, f"{name} needs a recording rule"


def test_a_bar_gauge_with_one_series_keeps_its_label():
    """Grafana shows a sole bar's name only if the field has a display name."""
    gauges = {name: panel for name, panel in PANELS.items() if panel["type"] == "bargauge"}
    shown = {name: panel["fieldConfig"]["defaults"]["displayName"] for name, panel in gauges.items()}
    assert shown["capacity: KV cache capacity"] == "${__field.labels.instance} ${__field.labels.model}"
    for name, panel in gauges.items():
        [target] = panel["targets"]
        assert shown[name].replace("}", "}}").replace("${__field.labels.", "{{") == target["legendFormat"]


def test_the_data_source_knows_the_scrape_interval_and_links_exemplars():
    provisioned = yaml.safe_load((ROOT / "grafana/provisioning/datasources/prometheus.yml").read_text())
    [settings] = [source["jsonData"] for source in provisioned["datasources"]]
    scrape = yaml.safe_load((RULES / "prometheus.yml").read_text())
    assert settings["timeInterval"] == scrape["global"]["scrape_interval"]
    [link] = settings["exemplarTraceIdDestinations"]
    assert link["name"] == "request_id"
    assert link["url"].endswith("/v1/requests/$${__value.raw}")
