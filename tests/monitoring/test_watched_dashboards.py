"""A real Prometheus scrapes real watchers of scripted engines, and answers the overview's queries."""

import math
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.monitoring.boards import PANELS, expand, line, queries, variable_values
from tests.monitoring.prometheus import scraping
from tests.monitoring.tools import run
from tests.support.other_engines import FastFlowLm, FreeToken
from tests.support.server import wait_for
from tests.support.watching import watching, watching_a_pipe

DOWN, SERVING, LOG_ONLY = 0, 2, 3
CHAT = {"model": FastFlowLm.MODEL, "messages": [{"role": "user", "content": "Hello"}], "stream": True}
# The watchers that see requests. One more follows a log that is still empty, and so has no model.
ENGINES = {
    "poll": ("freetoken", "poll", FreeToken.MODEL),
    "old poll": ("freetoken", "poll", FreeToken.MODEL),
    "proxy": ("fastflowlm", "proxy", FastFlowLm.MODEL),
    "log": ("fastflowlm", "log", FastFlowLm.MODEL),
}
SPEEDS = {
    "Decode": {"poll": 40, "old poll": 40, "proxy": 40, "log": 10},
    "Prefill": {"poll": 80, "proxy": 80, "log": 20},
}


class SlowFastFlowLm(FastFlowLm):
    """Takes four times as long, so that a mix-up of two watchers shows."""

    def usage(self, streamed):
        times = {"prefill_duration_ttft": 2.0, "decoding_duration": 1.0}
        speeds = {"prefill_speed_tps": 20.0, "decoding_speed_tps": 11.0}
        return super().usage(streamed) | times | speeds


class Stack(SimpleNamespace):
    def instance(self, name):
        return f"127.0.0.1:{self.watchers[name].port}"

    def each(self, panel, legend=None):
        """What the panel shows with each watcher selected in turn. Those with nothing are left out."""
        panel = f"overview: {panel}"
        legend = legend or PANELS[panel]["targets"][0]["legendFormat"]
        shown = {}
        for name in self.watchers:
            if result := self.prometheus.query(line(panel, legend, instance=self.instance(name))):
                [series] = result
                shown[name] = float(series["value"][1])
        return shown

    def alerts(self):
        """Those that are pending or firing, once every rule has seen the present scrape."""
        self.prometheus.scraped()
        for _ in range(2):  # the recording rules, and then the alerts that read them
            before = self.evaluations()
            wait_for(lambda before=before: not self.evaluations() & before)
        rules = [rule for group in self.prometheus.get("rules")["groups"] for rule in group["rules"]]
        assert {rule["health"] for rule in rules} == {"ok"}
        labels = [alert["labels"] for rule in rules for alert in rule.get("alerts", [])]
        return [(each["alertname"], each.get("instance")) for each in labels]

    def evaluations(self):
        return {(group["name"], group["lastEvaluation"]) for group in self.prometheus.get("rules")["groups"]}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with ExitStack() as running:
        start = running.enter_context
        polled = {"poll": start(FreeToken(new=True)), "old poll": start(FreeToken(new=False))}
        watchers = {name: start(watching(engine.url)) for name, engine in polled.items()}
        watchers["proxy"] = start(watching(start(FastFlowLm(new=True)).url, "--proxy"))
        watchers["log"], pipe = start(watching_a_pipe("--model", FastFlowLm.MODEL))
        watchers["no model"], _ = start(watching_a_pipe())
        logged = SlowFastFlowLm(new=True, log=lambda text: pipe.write(f"{text}\n".encode()))
        port, *more_ports = (watcher.port for watcher in watchers.values())
        prometheus = start(
            scraping(tmp_path_factory.mktemp("prometheus"), port, "unused", more_ports=more_ports)
        )
        wait_for(lambda: len(prometheus.query("up == 1")) == len(watchers))

        began = time.time()
        for served in (1, 2):  # a series that begins with the first request has a rate from the second
            for engine in polled.values():
                engine.generate()
            watchers["proxy"].http.post("/v1/chat/completions", json=CHAT).raise_for_status()
            logged.chat(CHAT)
            pipe.flush()
            for name in ENGINES:
                watchers[name].entries(served)
                watchers[name].reaches(completed=served)
            prometheus.scraped()
        for _ in range(2):  # a subquery's step after them
            prometheus.scraped()
        span = {"start": began, "end": time.time()}
        yield Stack(prometheus=prometheus, watchers=watchers, polled=polled, span=span)


def test_the_variables_find_the_watchers_and_their_models(stack):
    assert variable_values(stack.prometheus) == {
        "job": ["tokometer"],
        "instance": sorted(map(stack.instance, stack.watchers)),
        "model": [FreeToken.MODEL, FastFlowLm.MODEL],
    }


def test_the_status_is_serving_where_a_watcher_can_tell(stack):
    with_url = dict.fromkeys(("poll", "old poll", "proxy"), SERVING)
    assert stack.each("Status") == with_url | {"log": LOG_ONLY, "no model": LOG_ONLY}
    assert stack.prometheus.value(*queries("overview: Status")) == SERVING
    assert stack.each("Engines that are up") == dict.fromkeys(with_url, 1)


@pytest.mark.parametrize("panel", ["{}", "{} speed per user", "{} speed by model", "{} speed by engine"])
@pytest.mark.parametrize("phase", SPEEDS)
def test_the_speeds_are_the_engines_own(stack, phase, panel):
    assert stack.each(panel.format(phase)) == pytest.approx(SPEEDS[phase])


@pytest.mark.parametrize("phase", SPEEDS)
def test_the_rules_record_the_same_speeds(stack, phase):
    rule = f"model:tokometer_user_{phase.lower()}_tokens_per_second:rate5m"
    for name, speed in SPEEDS[phase].items():
        [series] = wait_for(
            lambda n=name: stack.prometheus.query(f'{rule}{{instance="{stack.instance(n)}"}}')
        )
        assert float(series["value"][1]) == pytest.approx(speed)


@pytest.mark.parametrize("panel", ["Decode speed by engine", "Decode speed by engine, over time"])
def test_the_engines_are_named_with_their_way_and_clock(stack, panel):
    found = {
        series["metric"].pop("instance"): (series["metric"], float(series["value"][1]))
        for series in stack.prometheus.query(*queries(f"overview: {panel}"))
    }
    assert found == {
        stack.instance(name): (
            {"engine": engine, "way": way, "model": model, "timed_by": "engine"},
            pytest.approx(SPEEDS["Decode"][name]),
        )
        for name, (engine, way, model) in ENGINES.items()
    }


def test_the_first_token_is_shown_where_it_is_told(stack):
    means = stack.each("First token by engine")
    assert means.keys() == stack.each("First token, p95").keys() == {"poll", "old poll", "proxy"}
    assert means["poll"] == pytest.approx(0.5)


def test_a_figure_that_is_not_told_is_no_zero(stack):
    assert stack.each("Failed") == {"proxy": 0}
    assert stack.each("Unserved requests") == {"proxy": 0}
    assert stack.each("KV cache") == {"poll": 0.25, "old poll": 0.25}
    assert stack.each("Objectives met") == dict.fromkeys(ENGINES, 1)
    for panel in ("Waiting", "Decode speed per machine", "Prefill speed per machine", "Engine restarts"):
        assert stack.each(panel) == {}, panel


def test_traffic_is_shown_in_the_terms_that_each_engine_has(stack):
    def busy(*line):
        return {name for name, value in stack.each(*line).items() if value > 0}

    assert busy("Token throughput", "prompt, computed") == {"poll", "proxy", "log"}
    assert busy("Token throughput", "prompt, cached or not") == {"old poll"}
    assert busy("Generated tokens by engine") == set(ENGINES)
    idle = dict.fromkeys(("poll", "old poll", "proxy"), 0)
    assert stack.each("Running and waiting", "active {{model}}") == stack.each("Requests by replica") == idle


def test_each_panel_of_the_overview_has_finite_data_or_says_why_not(stack):
    for name, panel in PANELS.items():
        values = [
            float(value)
            for target in panel["targets"]
            for series in stack.prometheus.get(
                "query_range", query=expand(target["expr"], subquery_step="1s"), step=0.25, **stack.span
            )["result"]
            for _, value in series["values"]
        ]
        assert all(map(math.isfinite, values)), name
        assert values or panel["fieldConfig"]["defaults"].get("noValue") or "overview" not in name, name


def test_promtool_has_nothing_to_say_of_the_metrics(stack):
    for watcher in stack.watchers.values():
        page = watcher.http.get("/metrics").raise_for_status().text
        assert run("promtool", "check", "metrics", input=page) == ""


def test_no_alert_is_pending_until_an_engine_stops(stack):
    assert stack.alerts() == []
    stack.polled["poll"].stop()
    try:
        stack.watchers["poll"].sees_engine(up=False)
        assert stack.alerts() == [("TokometerWatchedEngineDown", stack.instance("poll"))]
        assert stack.prometheus.value(*queries("overview: Status")) == DOWN
        assert stack.each("Engines that are up") == {"poll": 0, "old poll": 1, "proxy": 1}
    finally:
        stack.polled["poll"].start()
    stack.watchers["poll"].sees_engine(up=True)
    assert stack.alerts() == []
