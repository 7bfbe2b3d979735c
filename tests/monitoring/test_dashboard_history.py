"""The queries that look back by hours or days, on series that promtool makes up."""

import pytest
import yaml

from tests.monitoring.boards import BOARDS, PANELS, expand, line, queries
from tests.monitoring.tools import run

SERVER = 'job="tokometer", model="m"'
[MARK] = BOARDS["overview"]["annotations"]["list"]
A_DAY = 24 * 60

# For each instance, the setups that it ran as (setup, first minute, last minute); then the marks expected.
RUNS = {
    "a first start": ({"x": [("old", 10, 60)]}, []),
    "a restart": ({"x": [("old", 0, 20), ("old", 23, 60)]}, []),
    "a restart after two days": ({"x": [("old", 0, 20), ("old", 2 * A_DAY, 2 * A_DAY + 40)]}, []),
    "an upgrade": ({"x": [("old", 0, 20), ("new", 21, 60)]}, [("new", 21)]),
    "an upgrade after two days": (
        {"x": [("old", 0, 20), ("new", 2 * A_DAY, 2 * A_DAY + 40)]},
        [("new", 2 * A_DAY)],
    ),
    "an upgrade and a restart": ({"x": [("old", 0, 20), ("new", 22, 40), ("new", 70, 90)]}, [("new", 22)]),
    "a rollback on the next day": (
        {"x": [("old", 0, 20), ("new", 22, 40), ("old", A_DAY, A_DAY + 40)]},
        [("new", 22), ("old", A_DAY)],
    ),
    "one of two unlike servers restarts": (
        {"x": [("old", 0, 20), ("old", 40, 90)], "y": [("new", 0, 90)]},
        [],
    ),
    "replicas come back under other names": ({"x": [("old", 0, 20)], "y": [("old", 40, 90)]}, []),
    "replicas are upgraded": (
        {"x": [("old", 0, 20)], "y": [("new", 25, 90)], "z": [("new", 25, 90)], "w": [("new", 50, 90)]},
        [("new", 25)],
    ),
}


def check(folder, series, cases):
    """`series` maps selectors to a value a minute. Each case is an expression, a minute and its samples."""
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {
                "expr": expression,
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": labels, "value": value} for labels, value in samples.items()],
            }
            for expression, minute, samples in cases
        ],
    }
    (folder / "case.yml").write_text(yaml.safe_dump({"tests": [test]}))
    assert "SUCCESS" in run("promtool", "test", "rules", folder / "case.yml")


def test_every_dashboard_has_the_marks():
    assert all(board["annotations"]["list"] == [MARK] for board in BOARDS.values())
    assert (MARK["enable"], MARK["datasource"]["uid"]) == (True, "${datasource}")


@pytest.mark.parametrize("step", [1, 10], ids=["near", "zoomed out"])
@pytest.mark.parametrize("story", RUNS)
def test_a_change_of_setup_is_marked_once_and_nothing_else_is(tmp_path, story, step):
    runs, marks = RUNS[story]
    values = {}
    for instance, spans in runs.items():
        for setup, first, last in spans:
            minutes = values.setdefault(
                f'tokometer_setup_info{{{SERVER}, instance="{instance}", setup="{setup}"}}', []
            )
            minutes += ["_"] * (first - len(minutes)) + ["1"] * (last - first + 1) + ["stale"]

    # Grafana asks at each step. Those around a start or a stop are enough.
    edges = {minute for spans in runs.values() for _, *span in spans for minute in span}
    asked = {(edge // step + near) * step for edge in edges for near in range(3)}
    expression = expand(MARK["expr"], f"{step}m")
    cases = [
        (
            expression,
            at,
            {f'{{{SERVER}, setup="{setup}"}}': 1 for setup, since in marks if at - step < since <= at},
        )
        for at in sorted(asked)
    ]
    check(tmp_path, {name: " ".join(minutes) for name, minutes in values.items()}, cases)


def test_each_speed_panel_shows_the_speed_of_a_day_ago_beside_todays(tmp_path):
    def counter(per_minute_then, per_minute_now):
        return f"0+{per_minute_then}x{A_DAY} {per_minute_then * A_DAY}+{per_minute_now}x60"

    rises = {
        "decode_tokens": (1200, 600),
        "decode_seconds": (60, 60),
        "engine_decode_seconds": (30, 30),
        "prompt_tokens": (7200, 3600),
        "cached_prompt_tokens": (1200, 600),
        "prefill_tokens": (6000, 3000),
        "prefill_seconds": (60, 60),
        "engine_prefill_seconds": (30, 30),
    }
    speeds_now = {
        "overview: Decode speed per user": 10,
        "overview: Decode speed per machine": 20,
        "overview: Prefill speed per user": 50,
        "overview: Prefill speed per machine": 100,
    }
    assert set(speeds_now) == {panel for panel in PANELS if queries(panel, yesterdays=True)}
    cases = [
        (f"round({expression}, 0.5)", A_DAY + 30, {'{model="m"}': speed})
        for panel, now in speeds_now.items()
        for yesterdays, speed in ((False, now), (True, 2 * now))
        for expression in queries(panel, yesterdays)
    ]
    series = {
        f'tokometer_{name}_total{{{SERVER}, instance="x"}}': counter(*rise) for name, rise in rises.items()
    }
    check(tmp_path, series, cases)


def counters(instance, **rises):
    """Ten minutes of each, from its rise in a minute. An outcome's name stands for its requests."""
    labels = f'{SERVER}, instance="{instance}"'
    series = {}
    for name, rise in rises.items():
        if name in ("completed", "failed"):
            series[f'tokometer_requests_total{{{labels}, outcome="{name}"}}'] = f"0+{rise}x10"
        else:
            series[f"tokometer_{name}_total{{{labels}}}"] = f"0+{rise}x10"
    return series


def test_what_one_engine_does_not_tell_neither_blanks_nor_falsifies_a_sum_of_several(tmp_path):
    series = {
        **counters("ours", prompt_tokens=1200, cached_prompt_tokens=600, engine_prefill_seconds=6),
        **counters("ours", prefill_tokens=540, decode_tokens=600, engine_decode_seconds=30),
        **counters("ours", completed=9, failed=1),
        **counters("log", prompt_tokens=2400, cached_prompt_tokens=1200, decode_tokens=6000, completed=90),
        **counters("computed only", prefill_tokens=60),
        **counters("length only", prompt_tokens=1800),
    }
    model = '{model="m"}'
    expected = {
        line("overview: Failed", "__auto"): {"{}": 0.1},
        line("overview: Decode speed per machine", "{{model}}"): {model: 20},
        line("overview: Prefill speed per machine", "{{model}}"): {model: 100},
        line("overview: Token throughput", "prompt, computed"): {"{}": 31},
        line("overview: Token throughput", "prompt, cached or not"): {"{}": 30},
        line("overview: Unserved requests", "{{instance}}, failures only"): {'{instance="ours"}': 0.1},
        line("capacity: Prefix cache hits", "{{model}}"): {model: 0.5},
    }
    check(tmp_path, series, [(f"round({query}, 0.1)", 10, samples) for query, samples in expected.items()])


def test_engines_that_took_turns_behind_one_watcher_are_compared(tmp_path):
    watcher = 'job="tokometer", instance="x"'
    series = {
        f'tokometer_engine_info{{{watcher}, engine="first"}}': "1x20 stale",
        f'tokometer_engine_info{{{watcher}, engine="second"}}': "_x21 1x19",
        f'tokometer_decode_tokens_total{{{watcher}, model="m"}}': "0+600x10 6000x19 6000+1800x9",
        f'tokometer_decode_seconds_total{{{watcher}, model="m"}}': "0+60x10 600x19 600+60x9",
    }
    [query] = queries("overview: Decode speed by engine", window="4m", subquery_step="1m")
    query = query.replace("[4m:", "[40m:")  # the time range is longer than a rate's window
    speeds = {
        f'{{engine="{engine}", instance="x", model="m"}}': speed
        for engine, speed in (("first", 10), ("second", 30))
    }
    check(tmp_path, series, [(f"round({query}, 0.5)", 40, speeds)])


def test_the_share_of_the_hardwares_limit_leaves_out_the_time_of_images(tmp_path):
    """Both are always busy, and read half of what they could. `old` is a release that has no such counter."""
    series = {f'tokometer_engine_image_seconds_total{{{SERVER}, instance="new"}}': "0+30x10"}
    for instance, read in (("new", 1500), ("old", 3000)):
        labels = f'{{{SERVER}, instance="{instance}"}}'
        series |= {
            f"tokometer_engine_prefill_seconds_total{labels}": "0+45x10",
            f"tokometer_engine_decode_seconds_total{labels}": "0+15x10",
            f"tokometer_engine_read_bytes_total{labels}": f"0+{read}x10",
            f"tokometer_ceiling_bytes_per_second{labels}": "100+0x10",
        }
    [expression] = queries("capacity: Memory bandwidth used")
    shares = {f'{{instance="{instance}", model="m"}}': 0.5 for instance in ("new", "old")}
    check(tmp_path, series, [(expression, 10, shares)])
