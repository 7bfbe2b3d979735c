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


def expand(expression, window="10m", model=".+"):
    values = {
        "job": "tokometer",
        "instance": ".+",
        "model": model,
        "__rate_interval": window,
        "__range": window,
        "__interval": window,
    }
    return re.sub(r"\$(\w+)", lambda variable: values[variable[1]], expression)


def queries(panel, yesterdays=False, **variables):
    """Today's, or else yesterday's, which have data only in a Prometheus that is a day old."""
    return [
        expand(target["expr"], **variables)
        for target in PANELS[panel]["targets"]
        if target["legendFormat"].endswith("yesterday") == yesterdays
    ]
