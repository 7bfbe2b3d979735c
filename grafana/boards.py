"""Puts panels on dashboards, under the variables and links that all of them share.

The SDK prefers its v2 schema. The classic one is used because older Grafanas import it too.
"""

import json
from itertools import count

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    VariableOption,
    VariableRefresh,
    VariableSort,
)

from . import capacity, latency, overview
from .marks import setup_marks
from .panels import DATA_SOURCE, Rows
from .promql import SERVER

TAG = "tokometer"
# A model that is still loading has only the first, and a watched one only the second.
MODELS = f'{{__name__=~"tokometer_engine_ready|tokometer_setup_info", {SERVER}}}'


def label_variable(label: str, series: str) -> dashboard.QueryVariable:
    query = f"label_values({series}, {label})"
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(DATA_SOURCE)
        .query(query)
        .definition(query)
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .current(VariableOption(True, ["All"], ["$__all"]))
    )


def board(name: str, description: str, rows: Rows) -> str:
    siblings = dashboard.DashboardLink("Tokometer").type(DashboardLinkType.DASHBOARDS).tags([TAG])
    builder = (
        dashboard.Dashboard(f"Tokometer / {name.capitalize()}")
        .uid(f"tokometer-{name}")
        .description(description)
        .tags([TAG])
        .time("now-30m", "now")
        .refresh("10s")
        .timezone("browser")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(siblings.include_vars(True).keep_time(True))
        .annotation(setup_marks())
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        # "All" jobs is the list, not a wildcard: `up` would match other programs' jobs.
        .with_variable(label_variable("job", "tokometer_build_info"))
        .with_variable(label_variable("instance", 'up{job=~"$job"}').all_value(".+"))
        .with_variable(label_variable("model", MODELS).all_value(".+"))
    )
    ids = count(1)
    for title, panels in rows.items():
        builder.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            builder.with_panel(panel.id(next(ids)))
    built = builder.build()
    for control in (*(built.links or []), *(built.annotations.list_val or [])):
        control.placement = None  # type: ignore[attr-defined]  # the default hides it in a menu
    return json.dumps(built, cls=JSONEncoder, indent=2, sort_keys=True) + "\n"


def rendered() -> dict[str, str]:
    """Each dashboard's JSON, by file name."""
    boards = (
        ("overview", "Is it healthy, how fast is it, and who uses it?", overview.rows()),
        ("latency", "Where does a request's time go?", latency.rows()),
        ("capacity", "How near are the KV cache and the hardware to their limits?", capacity.rows()),
    )
    return {f"{name}.json": board(name, description, rows) for name, description, rows in boards}
