"""Reads the committed dashboards, and fills in their variables as Grafana would."""

import json
import re

from tests.monitoring.tools import ROOT

BOARDS = {path.stem: json.loads(path.read_text()) for path in sorted(ROOT.glob("grafana/dashboards/*.json"))}
PANELS = {
    f"{name}: {panel['title']}": panel
    for name, board in BOARDS.items()
    for panel in board["panels"]
    if panel["type"] != "row"
}

# The legends of the lines that stand in for a figure which a watched engine does not tell.
FOR_WATCHERS = ("prompt, cached or not", "active {{model}}", "{{instance}}, failures only")


def expand(expression, window="10m", model=".+", instance=".+", subquery_step="250ms"):
    values = {
        "job": "tokometer",
        "instance": instance,
        "model": model,
        "__rate_interval": window,
        "__range": window,
        "__interval": window,
    }
    expression = expression.replace(":$__interval]", f":{subquery_step}]")
    return re.sub(r"\$(\w+)", lambda variable: values[variable[1]], expression)


def queries(panel, yesterdays=False, **variables):
    """Today's, or else yesterday's, which have data only in a Prometheus that is a day old.

    Those that are only for watchers are left out.
    """
    return [
        expand(target["expr"], **variables)
        for target in PANELS[panel]["targets"]
        if target["legendFormat"].endswith("yesterday") == yesterdays
        and target["legendFormat"] not in FOR_WATCHERS
    ]


def line(panel, legend, **variables):
    [target] = [target for target in PANELS[panel]["targets"] if target["legendFormat"] == legend]
    return expand(target["expr"], **variables)


def variable_values(prometheus):
    """What each of the overview's variables offers, with all selected in those before it."""
    found = {}
    for variable in BOARDS["overview"]["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        found[variable["name"]] = prometheus.get(f"label/{label}/values", **{"match[]": expand(series)})
    return found
