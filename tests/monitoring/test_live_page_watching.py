"""The live page on real watchers, whose engines tell less than our own."""

import re

from tests.support.other_engines import FastFlowLm, FreeToken, listing
from tests.support.server import wait_for
from tests.support.watching import Answer, StandIn, watching, watching_a_pipe

pytest_plugins = ["tests.monitoring.live_fixtures"]

NONE = "\N{EN DASH}"


def chat(model, **options):
    return {"model": model, "messages": [{"role": "user", "content": "Hello"}], **options}


def totals(page):
    return dict(zip(page.texts("#totals dt"), page.texts("#totals dd"), strict=True))


def lines(page, chart):
    """How many of the chart's lines have anything drawn."""
    return page.evaluate(f"document.querySelectorAll('#{chart} .line:not([d=\"\"])').length")


def assert_nothing_is_made_up(page):
    assert not re.search(r"NaN|undefined|null|Infinity", page.evaluate("document.body.innerHTML"))


def test_a_polled_engine_shows_what_it_tells_and_why_it_is_down(page):
    with FreeToken(new=False) as engine, watching(engine.url) as watcher:
        page.open(watcher.url)
        page.reads("#watch", "FreeToken 0.1.2 · watched by polls · times are the engine's own")
        engine.active = 2
        engine.generate()
        page.reads("#queue .readings p", "2\nin flight")
        page.reads("#kv strong", "25%", "400")
        page.reads("#decode .readings p", "40.0\ntok/s per user")
        page.reads("#prefill .untold", "Not in the engine's counters")
        assert totals(page)["Prefix cache hits"] == totals(page)["Failed / refused"] == NONE
        page.click("#requests summary")
        page.reads("#requests .causes th", "not told", "own decode")
        assert page.texts("#requests .share") == ["67%", "33%"]

        engine.stop()
        page.reads("#status", "Engine down")
        page.shows("#engine-fault", watcher.stats()["watch"]["fault"])
        page.shows("#outage-key", "down")
        assert_nothing_is_made_up(page)
        engine.start()
        page.reads("#status", "Engine up")
        assert page.texts("#engine-fault") == [""]


def test_an_engine_that_lists_no_requests_points_to_the_other_ways(page):
    metrics = b"llamacpp:tokens_predicted_total 5\nllamacpp:requests_processing 0\n"
    routes = {
        "/v1/models": listing("small", owner="llamacpp"),
        "/props": {"build_info": "b1"},
        "/metrics": Answer(metrics, content_type="text/plain"),
    }
    with StandIn(routes) as engine, watching(engine.url) as watcher:
        page.open(watcher.url)
        page.shows("#recent", "--log or --proxy")
        page.reads(".empty", *2 * ["A poll of this engine shows no single requests."])
        wait_for(lambda: lines(page, "queue"))  # an idle stretch
        assert page.texts("#queue .readings p") == ["0\nrunning"]
        assert (lines(page, "queue"), lines(page, "kv")) == (1, 0)
        assert totals(page)["Completed"] == NONE


def test_a_proxy_shows_names_as_text_and_replies_that_tell_nothing(page):
    models = ("<i>one", "two")
    routes = {
        "/v1/models": listing(*models),
        "/v1/chat/completions": lambda call: {"model": call.json["model"], "choices": [{"message": {}}]},
    }
    with StandIn(routes) as engine, watching(engine.url, "--proxy") as watcher:
        page.open(watcher.url, 340)
        page.shows("#watch", "Unrecognised engine · watched through a proxy · times are the watcher's")
        for model in models:
            watcher.http.post("/v1/chat/completions", json=chat(model)).raise_for_status()
        page.reads("#requests .facts", "tokens not told · two", "tokens not told · <i>one")
        page.reads("#models tbody th", *models)
        assert page.texts("#models tbody tr:first-child td") == [*4 * [NONE], "0 in flight", "1", NONE, NONE]
        assert page.evaluate("document.querySelector('i')") is None
        assert page.fits("html")
        assert_nothing_is_made_up(page)


def test_a_log_alone_claims_nothing_until_it_has_lines(page):
    with watching_a_pipe() as (watcher, pipe):
        page.open(watcher.url)
        page.reads("#status", "Following the log")
        assert page.texts("#watch") == ["Engine not found yet · watched through its log"]
        assert set(page.texts(".charts strong") + page.texts("#totals dd")[1:]) == {NONE}

        engine = FastFlowLm(new=True, log=lambda line: pipe.write(f"{line}\n".encode()))
        engine.chat(chat(engine.MODEL, stream=True))
        engine.chat(chat(engine.MODEL))  # the log has no figures of a whole reply
        pipe.flush()
        page.shows("#requests", "100 in (60 cached) · 11 out · 40.0 tok/s")
        page.reads("#prefill strong", "80.0")
        page.reads(":is(#queue, #kv) .untold", *2 * ["Not in the engine's log"])
        page.shows("#watch", "FastFlowLM")
        assert_nothing_is_made_up(page)
