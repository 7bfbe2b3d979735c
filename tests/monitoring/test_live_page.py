"""The live page on real servers."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.monitoring.scripted import ANSWER, THOUGHT
from tests.monitoring.tools import ROOT
from tests.support.exporter import exporter_alone
from tests.support.server import Server, engine_paused, serving, wait_for

pytest_plugins = ["tests.monitoring.live_fixtures"]


@pytest.fixture(scope="module")
def server(scripted_folder, tmp_path_factory):
    other = tmp_path_factory.mktemp("link") / "<i>other"
    other.symlink_to(scripted_folder)
    with serving(scripted_folder, other) as running:
        yield running


def container_is_healthy(server):
    """Runs the Dockerfile's health check, which needs a server that is loading as much as the page does."""
    _, *arguments = json.loads(
        re.search(r"HEALTHCHECK.*?CMD (.+?)\n", (ROOT / "Dockerfile").read_text(), re.S)[1]
    )
    environment = os.environ | {"TOKOMETER_PORT": str(server.port)}
    return subprocess.run([sys.executable, *arguments], env=environment).returncode == 0


def speed(page, phase):
    return float(re.sub(r"[^\d.]", "", page.texts(f"#{phase} strong")[0]) or "nan")


def line_length(page, phase):
    return page.evaluate(f"document.querySelector('#{phase} .line.{phase}').getTotalLength()")


def test_chat_shows_output_as_text_with_reasoning_apart(page, server):
    page.open(server.url)
    page.enter("#message", "<i>Hello</i>")
    page.shows(".timings", "5 tokens")
    assert page.texts(".user") == ["<i>Hello</i>"]
    assert page.texts(".reasoning") == [THOUGHT]
    assert page.texts(".content") == [ANSWER]
    page.reads("#chat-note", "This model reads no pictures.")
    assert page.evaluate("document.querySelector('#transcript :is(img, b, i)')") is None
    assert page.complaints() == []


def test_chat_sends_earlier_turns_until_it_is_cleared(page, server):
    def prompt_tokens(turns):
        before = server.requests("prompt_tokens_total")
        page.enter("#message", "Hello")
        wait_for(lambda: len(list(filter(None, page.texts(".timings")))) == turns and not page.texts("#stop"))
        return server.requests("prompt_tokens_total") - before

    page.open(server.url)
    first, second = prompt_tokens(1), prompt_tokens(2)
    page.click("#clear")
    assert first == prompt_tokens(1) < second


def test_stop_aborts_the_request_and_gives_the_message_back(page, server):
    page.open(server.url)
    with engine_paused(server):
        page.enter("#message", "Hello")
        wait_for(lambda: page.texts("#queue strong") == ["0", "1", "1"])
        connected = server.peers()
        page.click("#stop")
        page.reads("#stop")
        wait_for(lambda: connected - server.peers())  # or the engine might answer before the hang-up arrives
    page.shows("#requests li:first-child .finish", "aborted")
    assert page.evaluate("document.getElementById('message').value") == "Hello"


def test_charts_and_bars_show_the_log_lines_figures(page, server):
    server.idle()
    page.open(server.url)
    page.shows("#queue strong", "0")
    wait_for(lambda: len(page.texts(":is(#decode, #prefill) .past")) == 4)  # an idle server has no speed now

    # A prompt in one chunk and a single decode step: no poll can fall inside either.
    request_id = server.complete("Some prompt\n", max_tokens=2).headers["x-request-id"]
    done = server.done(request_id)
    for phase in ("prefill", "decode"):
        logged = pytest.approx(done[f"{phase}_tps"], rel=0.01, abs=0.06)
        wait_for(lambda phase=phase, logged=logged: speed(page, phase) == logged)
        wait_for(lambda phase=phase: line_length(page, phase))

    row = f"#requests li[data-id='{request_id}']"
    page.shows(row, f"{done['prompt']} in · 2 out")
    entry = server.http.get(f"/v1/requests/{request_id}").json()
    seconds = [part for part in entry["causes"].values() if part]
    widths = page.evaluate(
        "[...document.querySelectorAll(arguments[0])].map((part) => parseFloat(part.style.width))",
        f"{row} summary .bar span",
    )
    assert [w / sum(widths) for w in widths] == pytest.approx([s / sum(seconds) for s in seconds], rel=1e-3)


def test_models_are_compared_and_the_chat_can_choose_one(page, server):
    _, other = server.stats()["models"]
    page.open(server.url)
    assert page.shows("#models .unloaded", "not loaded").startswith(other)
    page.click("#chat-model option:last-child")
    page.enter("#message", "Hello")
    page.shows("#requests li:first-child", "<i>other")
    figures = server.stats()["models"][other]["requests"]
    wait_for(lambda: page.texts("#models tbody tr:last-child td")[5] == "1")
    shown = float(page.texts("#models tbody tr:last-child td")[1].replace(",", ""))
    assert shown == pytest.approx(figures["decode_tokens_total"] / figures["decode_seconds_total"], abs=0.51)
    assert page.evaluate("document.querySelector('main i')") is None
    assert page.texts("#replicas") == page.complaints() == []


def test_it_fits_a_phone_in_light_and_dark_and_loads_nothing_from_elsewhere(page, server):
    server.chat().raise_for_status()
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.open(server.url, 340, scheme)
        page.shows("#status", "Serving")
        assert page.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    loaded = page.evaluate("performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert {url.startswith(f"{server.url}/") for url in loaded} == {True}


def test_it_outlives_a_restart_and_asks_for_the_new_servers_secrets(page, scripted_folder, tmp_path):
    history = ("--history", tmp_path / "history.db")
    with serving(scripted_folder, *history) as first:
        page.open(f"{first.url}/?range=15m")
        request_id = first.chat().raise_for_status().headers["x-request-id"]
        row = f"li[data-id='{request_id}']"
        page.shows(f"#requests {row}", "5 out")
        page.shows(f"#slowest {row}")
        wait_for(lambda: line_length(page, "decode"))
        assert page.texts(".secret") == []
    page.shows("#status", "Unreachable")
    page.enter("#message", "Hello")
    page.shows("#chat-error", "Cannot reach")

    secrets = ("--api-key", "the-key", "--monitoring-token", "the-token")
    with Server(scripted_folder, "--port", first.port, *history, *secrets) as second:
        with engine_paused(second.listening()):
            page.shows("#monitoring-token")
            page.enter("#monitoring-token input", "wrong")
            page.shows("#monitoring-token .error", "refused")
            page.enter("#monitoring-token input", "the-token")
            page.shows("#status", "Loading")
            assert page.texts("#totals dd")[1] == "0"
            assert not container_is_healthy(second)

            page.enter("#message")
            page.shows("#api-key")
            page.enter("#api-key input", "the-key")
            page.shows("#chat-error", "The server is loading")

        page.shows("#status", "Serving")
        assert page.texts("#chat-error") == []
        assert container_is_healthy(second)
        page.enter("#message")
        page.shows(".content", ANSWER)
        assert page.texts(".user") == ["Hello"]
        assert not re.search(r"NaN|Infinity|undefined|-\d", " ".join(page.texts(".charts, #totals")))

        page.driver.refresh()
        page.shows(f"#requests {row}", "5 out")
        page.click(f"#requests {row} summary")
        page.shows("#requests .explanation", "It took")
        assert page.find("#decode .starts").get_attribute("d").count("M") == 2
        assert page.texts(".secret") == []


def test_it_works_over_a_ledger_alone_and_then_offers_no_chat(page):
    with exporter_alone() as url:
        page.open(url)
        page.shows("#status", "Serving")
        page.shows("#requests li", "10 in · 4 out")
        page.shows("#history-notice", "keeps no history")
        assert (page.texts("#model"), page.texts(".chat, .skip")) == (["watched"], [])
        [complaint] = page.complaints()  # which is how it learns that
        assert re.search("/v1/history/series.* 404 ", complaint)
