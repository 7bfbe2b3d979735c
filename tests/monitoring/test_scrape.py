"""A real Prometheus scrapes a real server under traffic, and answers every panel's query."""

import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from types import SimpleNamespace

import pytest
import yaml

from tests.monitoring.boards import BOARDS, FOR_WATCHERS, PANELS, expand, queries, variable_values
from tests.monitoring.prometheus import scraping
from tests.monitoring.receiver import receiving
from tests.monitoring.tools import RULES, run
from tests.support.checkpoints import SMOL
from tests.support.server import parse_done, serving, wait_for
from tokometer_exporter.causes import CAUSES
from tokometer_exporter.depths import DEPTH_BANDS

TOKEN = "watching"
MONITOR = {"Authorization": f"Bearer {TOKEN}"}
TRACE_ID = "5e1f" * 8
# Each such panel, and a metric that exists only where the hardware does.
DEPEND_ON_HARDWARE = {
    "capacity: Held back by a CPU quota": "tokometer_cpu_throttled_seconds_total",
    "capacity: CPU power": "tokometer_cpu_energy_joules_total",
    "capacity: CPU energy per generated token": "tokometer_cpu_energy_joules_total",
    "capacity: GPU utilisation": "tokometer_gpu_utilization_ratio",
    "capacity: GPU memory": "tokometer_gpu_memory_used_bytes",
    "capacity: GPU power": "tokometer_gpu_energy_joules_total",
    "capacity: GPU energy per generated token": "tokometer_gpu_energy_joules_total",
}
# A small model repeats this, which gives speculation something to draft.
REFRAIN = "red green blue yellow " * 12


def send_traffic(server, prometheus):
    def complete(key, prompt, **headers):
        headers["Authorization"] = f"Bearer {key}-secret"
        server.complete(prompt, max_tokens=24, ignore_eos=True, headers=headers).raise_for_status()

    complete("editor", REFRAIN)
    with ThreadPoolExecutor() as pool:
        list(pool.map(complete, ["editor", "batch", "batch"], [REFRAIN, "The sea is", "A compiler is"]))

    # A request that lasts until a scrape has seen it, for the panels that show only work in progress.
    endless = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with server.connection("/v1/completions", endless, "Authorization: Bearer batch-secret\r\n"):
        wait_for(lambda: prometheus.query("tokometer_requests_running > 0"))
        prometheus.scraped()
    wait_for(lambda: server.lines("finish aborted"))

    assert server.complete().status_code == 401
    complete("editor", "Rain falls", traceparent=f"00-{TRACE_ID}-{'1' * 16}-01")
    wait_for(lambda: len(server.lines("Request done")) == 6)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "keys").write_text("editor = editor-secret\nbatch = batch-secret\n")
    access = ("--api-key-file", folder / "keys", "--monitoring-token", TOKEN)
    with (
        receiving() as receiver,
        serving(SMOL, *access, env=receiver.variables("http/protobuf")) as server,
        scraping(folder, server.port, TOKEN) as prometheus,
    ):
        start = time.time()
        prometheus.scraped()
        prometheus.scraped()
        idle_at = time.time()
        send_traffic(server, prometheus)
        for _ in range(3):  # a new series needs two samples for a rate, and a range query's step after them
            prometheus.scraped()
        yield SimpleNamespace(
            server=server,
            prometheus=prometheus,
            receiver=receiver,
            idle_at=idle_at,
            span={"start": start, "end": time.time()},
            logged=[parse_done(line) for line in server.lines("Request done")],
        )


def shown(stack, panel, expression):
    """The values that Grafana would get, from an instant or a range query as the panel asks."""
    if PANELS[panel]["targets"][0].get("instant"):
        return [float(series["value"][1]) for series in stack.prometheus.query(expression)]
    result = stack.prometheus.get("query_range", query=expression, step=0.1, **stack.span)["result"]
    return [float(value) for series in result for _, value in series["values"]]


def logged_speeds(stack):
    def total(field):
        return sum(line[field] for line in stack.logged)

    return {
        "prefill": (total("prompt") - total("cached")) / total("prefill"),
        "decode": (total("generated") - len(stack.logged)) / total("decode"),
        # Each line rounds its seconds to a thousandth.
        "tolerance": 0.0005 * len(stack.logged) / min(total("prefill"), total("decode")),
    }


@pytest.mark.parametrize("panel", PANELS)
def test_each_query_of_a_panel_returns_finite_data(stack, panel):
    possible = panel not in DEPEND_ON_HARDWARE or bool(stack.prometheus.query(DEPEND_ON_HARDWARE[panel]))
    for expression in queries(panel, model=SMOL):
        values = shown(stack, panel, expression)
        assert bool(values) == possible, expression
        assert all(map(math.isfinite, values)), expression


def test_the_lines_for_watchers_repeat_nothing_of_our_own_server(stack):
    targets = [
        (name, target)
        for name, panel in PANELS.items()
        for target in panel["targets"]
        if target["legendFormat"] in FOR_WATCHERS
    ]
    assert len(targets) == len(FOR_WATCHERS)
    for name, target in targets:
        assert shown(stack, name, expand(target["expr"])) == [], name


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_our_own_engine_is_among_those_compared(stack, phase):
    [bar] = stack.prometheus.query(*queries(f"overview: {phase.capitalize()} speed by engine"))
    assert bar["metric"].items() >= {"engine": "tokometer", "way": "serve", "timed_by": "engine"}.items()


def test_the_panels_that_depend_on_hardware_say_so():
    saying = {name for name, panel in PANELS.items() if "Depends on hardware" in panel["description"]}
    assert saying == set(DEPEND_ON_HARDWARE)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_speed_panels_and_rules_agree_with_the_log_lines(stack, phase):
    speeds = logged_speeds(stack)
    expected = pytest.approx(speeds[phase], rel=speeds["tolerance"])
    for panel in (f"overview: {phase.capitalize()}", f"overview: {phase.capitalize()} speed per user"):
        assert stack.prometheus.value(*queries(panel)) == expected

    rule = f"model:tokometer_user_{phase}_tokens_per_second:rate5m"
    wait_for(lambda: stack.prometheus.query(f"timestamp({rule}) > {stack.span['end']}"))
    assert stack.prometheus.value(rule) == expected


def test_machine_speed_panels_agree_with_the_engines_seconds(stack):
    engine = stack.server.http.get("/v1/stats", headers=MONITOR).json()["engine"]
    tokens = {
        "prefill": sum(line["prompt"] - line["cached"] for line in stack.logged),
        "decode": sum(line["generated"] - 1 for line in stack.logged),
    }
    for phase, amount in tokens.items():
        speed = stack.prometheus.value(*queries(f"overview: {phase.capitalize()} speed per machine"))
        assert speed == pytest.approx(amount / engine[f"{phase}_seconds_total"], rel=1e-4)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_the_speed_by_depth_agrees_with_the_log_lines(stack, phase):
    speeds = logged_speeds(stack)
    bands = stack.prometheus.query(*queries(f"overview: {phase.capitalize()} speed by depth"))
    assert bands[0]["metric"] in ({"model": SMOL, "depth": str(depth)} for depth in DEPTH_BANDS)
    by_band = [float(band["value"][1]) for band in bands]
    assert (
        min(by_band) * (1 - speeds["tolerance"]) <= speeds[phase] <= max(by_band) * (1 + speeds["tolerance"])
    )


def test_the_causes_stack_up_to_the_mean_request(stack):
    entries = [
        stack.server.http.get(f"/v1/requests/{line['id']}", headers=MONITOR).json() for line in stack.logged
    ]
    stacked = stack.prometheus.query(*queries("latency: Seconds by cause"))
    assert {series["metric"]["cause"]: float(series["value"][1]) for series in stacked} == pytest.approx(
        {cause: fmean(entry["causes"][cause] for entry in entries) for cause in CAUSES}, rel=0.01, abs=1e-5
    )
    shares = stack.prometheus.query(*queries("latency: Share by cause"))
    assert sum(float(series["value"][1]) for series in shares) == pytest.approx(1)


def test_a_first_start_is_no_change_of_setup(stack):
    [setup] = stack.prometheus.query("tokometer_setup_info")
    [mark] = BOARDS["overview"]["annotations"]["list"]
    assert set(re.findall(r"{{(\w+)}}", mark["titleFormat"] + mark["textFormat"])) <= set(setup["metric"])
    marked = stack.prometheus.get("query_range", query=expand(mark["expr"], "1s"), step=1, **stack.span)
    assert marked["result"] == []


def test_a_real_receiver_gets_a_span_for_each_request(stack):
    requests = len(stack.logged) + len(stack.server.lines("Request refused"))
    wait_for(lambda: len(re.findall(r"tokometer .* text_completion ", stack.receiver.screen())) == requests)
    assert not stack.server.lines("WARNING")


def test_no_share_of_the_hardwares_limit_is_over_the_whole(stack):
    for panel in ("capacity: Compute used", "capacity: Memory bandwidth used"):
        assert 0 < stack.prometheus.value(*queries(panel)) <= 1


def test_a_wrong_key_is_a_refusal_that_spends_no_budget(stack):
    [refused] = stack.prometheus.query(*queries("overview: Refusals by reason"))
    assert refused["metric"] == {"reason": "invalid_api_key"}
    assert stack.prometheus.value(*queries("overview: Unserved requests")) == 0


def test_speeds_and_latencies_are_gaps_while_idle(stack):
    panels = [
        name for name in PANELS if re.search(r"speed per|p95|percentiles|overview: (Decode|Prefill)$", name)
    ]
    assert len(panels) == 10
    assert stack.prometheus.query("rate(tokometer_decode_seconds_total[10m]) == 0", time=stack.idle_at)
    for expression in (expression for panel in panels for expression in queries(panel)):
        assert stack.prometheus.query(expression, time=stack.idle_at) == [], expression


def test_the_status_is_serving_and_each_key_has_its_series(stack):
    assert stack.prometheus.value(*queries("overview: Status")) == 2
    by_key = stack.prometheus.query(*queries("overview: Engine time by key"))
    assert {series["metric"]["key"] for series in by_key if float(series["value"][1]) > 0} == {
        "editor",
        "batch",
    }


def test_the_variables_find_their_values(stack):
    found = variable_values(stack.prometheus)
    assert found == {"job": ["tokometer"], "instance": [f"127.0.0.1:{stack.server.port}"], "model": [SMOL]}


@pytest.mark.parametrize(
    "panel", [name for name, panel in PANELS.items() if panel["targets"][0].get("exemplar")]
)
def test_exemplars_are_stored_and_lead_to_their_requests(stack, panel):
    stored = stack.prometheus.get("query_exemplars", query=queries(panel)[0], **stack.span)
    labels = [exemplar["labels"] for series in stored for exemplar in series["exemplars"]]
    assert {"request_id": stack.logged[-1]["id"], "trace_id": TRACE_ID} in labels
    for request_id in {each["request_id"] for each in labels}:
        assert stack.server.http.get(f"/v1/requests/{request_id}", headers=MONITOR).json()["id"] == request_id


def test_each_recording_rule_has_data_and_each_rule_is_healthy(stack):
    groups = yaml.safe_load((RULES / "recording.yml").read_text())["groups"]
    for name in (rule["record"] for group in groups for rule in group["rules"]):
        [series] = wait_for(lambda name=name: stack.prometheus.query(name))
        assert series["metric"].get("model") == (SMOL if name.startswith("model:") else None)
    rules = [rule for group in stack.prometheus.get("rules")["groups"] for rule in group["rules"]]
    assert {(rule["type"], rule["health"]) for rule in rules} == {("recording", "ok"), ("alerting", "ok")}


def test_promtool_has_nothing_to_say_of_the_metrics(stack):
    page = stack.server.http.get("/metrics", headers=MONITOR).raise_for_status().text
    assert run("promtool", "check", "metrics", input=page) == ""
