"""The kinds of panel. None can be made without a description and a unit."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import (
    barchart,
    bargauge,
    common,
    dashboard,
    heatmap,
    prometheus,
    stat,
    timeseries,
)
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models.dashboard import (
    DataTransformerConfig,
    DynamicConfigValue,
    FieldColorModeId,
    Threshold,
    ThresholdsMode,
)
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat, QueryEditorMode

from .promql import rate, yesterday

Panel = stat.Panel | timeseries.Panel | heatmap.Panel | bargauge.Panel | barchart.Panel
Rows = dict[str, list[Panel]]
P = TypeVar("P", stat.Panel, timeseries.Panel, heatmap.Panel, bargauge.Panel, barchart.Panel)

DATA_SOURCE = kinds.DataSourceRef("prometheus", "${datasource}")
SPEED, SECONDS, SHARE, COUNT, REQUESTS = "suffix: tok/s", "s", "percentunit", "short", "reqps"
MODEL = "{{model}}"
# For a panel that is empty because a watched engine does not tell its figure.
NOT_TOLD = "Not told by this engine"
IDLE_OR_NOT_TOLD = "Idle, or not told"


def query(expression: str, legend: str = "", number: int = 0) -> prometheus.Dataquery:
    return (
        prometheus.Dataquery()
        .datasource(DATA_SOURCE)
        .editor_mode(QueryEditorMode.CODE)
        .ref_id(ascii_uppercase[number])
        .expr(expression)
        .legend_format(legend or "__auto")
    )


def framed(panel: P, title: str, description: str, unit: str, width: int, height: int) -> P:
    return (
        panel.title(title)
        .description(description)
        .unit(unit)
        .datasource(DATA_SOURCE)
        .span(width)
        .height(height)
    )


def colours(base: str, steps: Sequence[tuple[float, str]] = ()) -> dashboard.ThresholdsConfig:
    thresholds = [Threshold(None, base), *(Threshold(value, colour) for value, colour in steps)]
    return dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(thresholds)


def last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"]).values(False)


def number(title: str, description: str, unit: str, expression: str, width: int = 3) -> stat.Panel:
    """An instant query, since the last value of a range would go on showing a speed while idle."""
    return (
        framed(stat.Panel(), title, description, unit, width, 4)
        .with_target(query(expression).instant())
        .reduce_options(last_value())
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .color_mode(kinds.BigValueColorMode.VALUE)
        .thresholds(colours("text"))
        .no_value(IDLE_OR_NOT_TOLD)
    )


def lines(
    title: str,
    description: str,
    unit: str,
    queries: Mapping[str, str],
    width: int = 12,
    exemplars: bool = False,
) -> timeseries.Panel:
    """`queries` maps legends to expressions. One set of exemplars is enough, so only the first asks."""
    panel = framed(timeseries.Panel(), title, description, unit, width, 8)
    for index, (legend, expression) in enumerate(queries.items()):
        panel.with_target(query(expression, legend, index).range().exemplar(exemplars and index == 0))
    key = common.VizLegendOptions().show_legend(True).display_mode(kinds.LegendDisplayMode.LIST)
    return (
        panel.min(0)
        .line_width(2)
        .fill_opacity(10)
        .span_nulls(False)
        .show_points(kinds.VisibilityMode.AUTO)
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))
        .legend(key.placement(kinds.LegendPlacement.BOTTOM))
        .tooltip(
            common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI).sort(kinds.SortOrder.DESCENDING)
        )
    )


def speed_lines(title: str, description: str, expression: str) -> timeseries.Panel:
    """Each model's speed, and behind it the same a day earlier."""
    queries = {MODEL: expression, f"{MODEL}, yesterday": yesterday(expression)}
    faint = [
        DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]}),
        DynamicConfigValue("custom.lineWidth", 1),
        DynamicConfigValue("custom.fillOpacity", 0),
    ]
    description = f"{description} The dashed line is the same time yesterday."
    return lines(title, description, SPEED, queries).override_by_query("B", faint).no_value(IDLE_OR_NOT_TOLD)


def stacked(
    title: str, description: str, unit: str, queries: Mapping[str, str], width: int = 12
) -> timeseries.Panel:
    stacking = common.StackingConfig().mode(kinds.StackingMode.NORMAL).group("A")
    return lines(title, description, unit, queries, width).stacking(stacking).line_width(1).fill_opacity(50)


def display_name(legend: str) -> str:
    """The legend, in the syntax of a field's display name."""
    return re.sub(r"\{\{(\w+)\}\}", r"${__field.labels.\1}", legend)


def bars(
    title: str, description: str, unit: str, legend: str, expression: str, width: int = 8
) -> bargauge.Panel:
    return (
        framed(bargauge.Panel(), title, description, unit, width, 8)
        .with_target(query(expression, legend).instant())
        .display_name(display_name(legend))  # without one, Grafana hides the name of a sole bar
        .reduce_options(last_value())
        .orientation(kinds.VizOrientation.HORIZONTAL)
        .display_mode(kinds.BarGaugeDisplayMode.BASIC)
        .thresholds(colours("blue"))
        .min(0)
    )


def by_depth(title: str, description: str, expression: str) -> barchart.Panel:
    """A bar for each depth band and model. Labels are text, so they are sorted as numbers first."""

    def depth_as(kind: str) -> DataTransformerConfig:
        conversion = {"targetField": "depth", "destinationType": kind}
        return DataTransformerConfig("convertFieldType", options={"conversions": [conversion]})

    matrix = {"rowField": "depth", "columnField": "model", "valueField": "Value", "emptyValue": "null"}
    key = common.VizLegendOptions().show_legend(True).display_mode(kinds.LegendDisplayMode.LIST)
    return (
        framed(barchart.Panel(), title, description, SPEED, 12, 8)
        .with_target(query(expression).instant().format(PromQueryFormat.TABLE))
        .with_transformation(depth_as("number"))
        .with_transformation(DataTransformerConfig("sortBy", options={"sort": [{"field": "depth"}]}))
        .with_transformation(depth_as("string"))
        .with_transformation(DataTransformerConfig("groupingToMatrix", options=matrix))
        .override_by_field_type("string", [DynamicConfigValue("unit", "string")])  # a depth is no speed
        .orientation(kinds.VizOrientation.VERTICAL)
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))
        .legend(key.placement(kinds.LegendPlacement.BOTTOM))
        .min(0)
    )


def distribution(
    title: str, description: str, unit: str, histogram: str, width: int = 12, exemplars: bool = True
) -> heatmap.Panel:
    """`unit` is that of the buckets. A cell's colour is its observations per second."""
    buckets = query(rate(f"{histogram}_bucket", "le"), "{{le}}").range().format(PromQueryFormat.HEATMAP)
    shades = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Blues").steps(64)
    return (
        framed(heatmap.Panel(), title, description, unit, width, 8)
        .with_target(buckets.exemplar(exemplars))
        .max_data_points(120)
        .calculate(False)
        .color(shades)
        .cell_gap(1)
        .cell_values(heatmap.CellValues().unit("suffix:/s"))
        .filter_values(heatmap.FilterValueRange().le(1e-9))
        .y_axis(heatmap.YAxisConfig().unit(unit).axis_placement(kinds.AxisPlacement.LEFT))
        .tooltip(heatmap.HeatmapTooltip().mode(kinds.TooltipDisplayMode.SINGLE))
        .exemplars_color("rgba(255,120,10,0.9)")
        .hide_legend()
    )
