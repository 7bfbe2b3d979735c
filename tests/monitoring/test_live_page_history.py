"""What the live page draws from the history, and what it does without one."""

import re
import threading
import time
from datetime import UTC, datetime

import pytest
from selenium.webdriver.common.keys import Keys

from tests.monitoring.stage import error
from tests.support.server import wait_for
from tokometer_exporter.causes import CAUSES
from tokometer_exporter.clients import Client
from tokometer_exporter.history.retention import Retention
from tokometer_exporter.records import Refusal

pytest_plugins = ["tests.monitoring.live_fixtures"]

HOUR = 3600
DAY = 24 * HOUR
NONE = "\N{EN DASH}"
SERIES = "/v1/history/series"
SLOW = {"waiting": 6.0, "own_prefill": 1.0, "own_decode": 2.0, "others_prefill": 1.0}


def places(page, selector):
    """Where each part of a chart's path begins, in hundredths of its width."""
    return [float(x) for x in re.findall(r"M([\d.]+)", page.find(selector).get_attribute("d") or "")]


def ids(page, card):
    return page.evaluate(
        "[...document.querySelectorAll(arguments[0])].map((row) => row.dataset.id)", f"{card} li"
    )


def pass_polls(stage, polls=3):
    enough = len(stage.queries("/v1/stats")) + polls
    wait_for(lambda: len(stage.queries("/v1/stats")) >= enough)


def test_charts_show_earlier_servers_with_their_starts_and_the_time_between(page, stage, past):
    past.server(started=40 * DAY, seen=15 * DAY)
    past.server(started=12 * DAY, seen=HOUR, instance_id=stage.ledger.instance_id)
    past.decoding(24 * DAY, 50)
    past.decoding(6 * DAY, 30)
    page.open(f"{stage.url}/?range=30d")
    page.reads("#decode strong", "30.0", "30.0")
    assert page.texts("#decode .axis span") == ["30 days ago", "now"]
    assert places(page, "#decode .line.decode") == pytest.approx([20, 80], abs=0.5)
    assert places(page, "#decode .starts") == pytest.approx([60], abs=0.5)
    assert places(page, "#decode .outages") == pytest.approx([50], abs=0.5)
    # An idle server has no requests, and one that is down has no line.
    assert places(page, "#queue .line.decode") == pytest.approx([0, 60], abs=0.5)
    assert page.texts(".scope .legend span") == ["2 h means, KV peaks", "server started", "not running"]
    assert page.complaints() == []


def test_a_key_or_a_tap_reads_an_earlier_moment(page, stage, past):
    past.server(started=20 * HOUR, seen=19 * HOUR)
    past.server(started=10 * HOUR, seen=0, instance_id=stage.ledger.instance_id)
    past.decoding(6 * HOUR, 50)
    past.decoding(3 * HOUR, 30)
    page.open(f"{stage.url}/?range=24h")
    page.reads("#decode strong", "30.0", "30.0")
    page.press("#decode .plot", Keys.LEFT, Keys.LEFT)
    assert page.texts("#decode strong") == ["50.0", "50.0"]
    assert "50.0 tok/s per user" in page.find("#decode .plot").get_attribute("aria-valuetext")
    page.press("#decode .plot", Keys.ESCAPE)
    assert page.texts("#decode strong") == ["30.0", "30.0"]

    page.tap("#kv .plot", across=0.75)
    pass_polls(stage)
    assert page.texts("#decode strong") == ["50.0", "50.0"]
    page.tap("#kv .plot", across=0.25)
    page.shows("#decode .note", "not running")
    assert page.texts("#decode strong") == [NONE, NONE]
    page.tap("#kv .plot", across=0.1)
    page.shows("#decode .note", "no record")
    page.tap("#kv .plot", across=14.1 / 24)
    started = time.strftime("%H:%M", time.localtime(past.now - 10 * HOUR))
    assert re.search(f"started .*{started}$", page.shows("#decode .note", "started"))


def test_nothing_is_claimed_of_the_time_that_the_history_no_longer_keeps(page, stage, past):
    stage.history.retention = Retention(days=6)
    past.server(started=20 * DAY, seen=0, instance_id=stage.ledger.instance_id)
    page.open(f"{stage.url}/?range=30d")
    wait_for(lambda: places(page, "#queue .line.decode"))
    assert places(page, "#queue .line.decode") == pytest.approx([80], abs=0.5)
    assert places(page, "#queue .outages") == []


def test_a_model_that_is_no_longer_served_is_named_charted_and_can_be_chosen(page, stage, past):
    past.server(started=3 * DAY, seen=DAY, model="former")
    past.decoding(2 * DAY, 50, model="former")
    past.request("old", 2 * DAY, SLOW, model="former")
    for query in ("range=7d", "range=7d&model=former"):
        page.open(f"{stage.url}/?{query}")
        page.reads("#decode strong", "50.0", "50.0")
        page.shows("#recent li", "former")
        page.shows("#slowest li", "former")
        assert page.driver.current_url.endswith(query)
    page.click("#scope-model [value=alpha]")
    page.shows("#slowest .empty", "No request ended")


def test_a_long_range_shows_a_request_that_ends_after_it_was_read(page, stage, past):
    stage.start("alpha", "beta")
    page.open(f"{stage.url}/?range=30d&model=alpha")
    page.shows("#slowest .empty", "No request ended")
    page.shows("#depth .empty", "No request ran")
    stage.request(model="beta")
    new = stage.request()
    wait_for(lambda: ids(page, "#slowest") == [new])
    page.shows("#depth tbody th", "alpha")
    assert len(stage.queries("/v1/history")) == 2  # the newest and the slowest, once each


def test_the_range_and_the_model_survive_a_reload_and_a_long_range_is_read_rarely(page, stage, past):
    stage.start("alpha", "beta")
    past.request("old", 3 * DAY, SLOW, model="beta")
    past.request("of-another-model", 3 * DAY, SLOW)
    page.open(stage.url)
    page.shows("#slowest .empty", "No request ended in the last 2 minutes")
    page.click("#ranges [value='7d']")
    page.click("#scope-model [value=beta]")
    wait_for(lambda: ids(page, "#slowest") == ["old"])

    page.driver.refresh()
    wait_for(lambda: ids(page, "#slowest") == ["old"] and page.texts("#depth tbody"))
    assert page.texts("#ranges label:has(:checked), #slowest-range") == ["7 d", "last 7 days"]
    assert stage.queries(SERIES)[-1] == {"last": str(7 * DAY), "model": "beta"}
    stage.asked.clear()
    pass_polls(stage, 5)
    assert {path for path, _ in stage.asked} == {"/health", "/v1/stats", "/v1/requests"}


def test_a_late_answer_for_another_range_is_dropped(page, stage, past):
    released = threading.Event()

    def series(query):
        if query["last"] == str(30 * DAY):
            return 200, {
                "now": past.now,
                "step": 1,
                "kept_since": 0,
                "models": [],
                "points": [],
                "servers": [],
            }
        released.wait(60)
        return error(503, "history_unavailable", "Too late")

    stage.script[SERIES] = series
    page.open(stage.url)
    wait_for(lambda: stage.queries(SERIES))
    page.click("#ranges [value='30d']")
    page.shows("#slowest .empty", "30 days")
    released.set()
    pass_polls(stage)
    assert page.texts("#history-notice") == [""]


def test_speed_against_depth_is_by_model_and_names_its_days(page, stage, past):
    second = {"own_prefill": 0.5, "own_decode": 1.0}
    past.request("shallow", 2 * DAY, second, tokens=40, depth=100, mean_batch=1.0)
    past.request("deep", 2 * DAY, second, tokens=10, depth=3000, mean_batch=4.0)
    past.request("other", 2 * DAY, second, tokens=5, depth=300, model="<i>beta</i>")
    past.request("too-old", 20 * DAY, second, depth=9000)
    page.open(f"{stage.url}/?range=7d")
    page.reads("#depth tbody th", "<i>beta</i>", f"256{NONE}512", "alpha", f"0{NONE}256", f"2k{NONE}4k")
    figures = page.texts("#depth tbody:last-child td")
    assert [text.strip() for text in figures] == ["40.0", "40.0", "200", "1", NONE, "10.0", "200", "1"]
    widths = page.evaluate("[...document.querySelectorAll('#depth .shared')].map((bar) => bar.style.width)")
    assert widths == ["100%", "100%", "25%"]
    assert stage.queries("/v1/history/report")[-1] == {"by": "depth", "days": "8"}
    first = datetime.fromtimestamp(past.now - 7 * DAY, UTC)
    assert re.fullmatch(
        rf"{first.day} {first:%b}\w? to .+, whole days \(UTC\), all setups", page.shows("#depth-days")
    )


@pytest.mark.parametrize(
    ("card", "gesture"), [("#recent", "click"), ("#slowest", "tap"), ("#slowest", "enter")]
)
def test_a_request_opens_to_its_causes(page, stage, past, card, gesture):
    drafts = {"drafted_tokens": 12, "accepted_tokens": 9}
    past.request("slow", 60, SLOW, work=drafts, mean_batch=2.5, longest_gap=0.4, client=Client("curl"))
    past.request("quick", 70, {"own_decode": 1.0})
    page.open(f"{stage.url}/?range=1h", 340)
    wait_for(lambda: ids(page, card) == ["slow", "quick"])
    getattr(page, gesture)(f"{card} summary")
    page.reads(f"{card} .explanation", stage.answer("/v1/requests/slow", {}).json()["explanation"])
    assert [" ".join(row.split()) for row in page.texts(f"{card} .causes tr")] == [
        "waiting 6.0 s 60%",
        "own decode 2.0 s 20%",
        "own prefill 1.0 s 10%",
        "others' prefill 1.0 s 10%",
    ]
    figures = page.texts(f"{card} .figures dd")
    assert figures == ["8.0 s", "100 tok/s", "400 ms", "2.5", "9 of 12", "curl"]
    assert page.fits(f"{card} ol")
    assert page.fits("html")


def test_each_cause_has_a_colour_of_its_own(page, stage, past):
    past.request("all", 60, dict.fromkeys(CAUSES, 1.0))
    page.open(stage.url)
    page.shows("#recent .key")
    parts = "[...document.querySelectorAll('#recent .bar span')]"
    colours = page.evaluate(f"{parts}.map((part) => getComputedStyle(part).backgroundColor)")
    assert len(set(colours)) == len(page.texts("#recent .key")) == len(CAUSES)


@pytest.mark.parametrize("card", ["#recent", "#slowest"])
def test_an_open_request_stays_open_focused_and_in_view_as_others_push_it_out(page, stage, past, card):
    first = stage.request()
    page.open(stage.url)
    wait_for(lambda: ids(page, card) == [first])
    page.enter(f"{card} summary")
    page.shows(f"{card} .explanation")
    later = [stage.request(waiting=2.0 + more) for more in range(35)]
    wait_for(lambda: ids(page, card) == [*reversed(later[-30:]), first])
    assert page.has_focus(f"{card} [data-id={first}] [open] summary")
    row, view = page.find(f"{card} [open]").rect, page.find(f"{card} ol").rect
    assert view["y"] <= row["y"] <= view["y"] + view["height"] - row["height"] + 1


def test_the_recent_list_survives_a_restart_and_a_reload(page, stage, past):
    page.open(stage.url)
    page.shows("#recent .empty", "No request has ended yet")
    first = stage.request()
    with stage.lock:
        stage.ledger.refuse(Refusal("refused", "alpha", None, 429, "queue_full"))
    wait_for(lambda: len(stage.answer("/v1/history", {}).json()["entries"]) == 2)
    stage.start("alpha")
    pass_polls(stage)
    expected = [stage.request(), "refused", first]
    wait_for(lambda: ids(page, "#recent") == expected)
    page.driver.refresh()
    wait_for(lambda: ids(page, "#recent") == expected)
    page.click("#recent [data-id=refused] summary")
    page.shows("#recent .explanation", "429")


def test_without_a_history_it_says_so_asks_once_and_draws_from_its_polls(page, stage):
    page.open(f"{stage.url}/?range=30d")
    page.shows("#history-notice", "This server keeps no history")
    assert page.texts("#ranges label:has(:enabled:checked)") == ["2 min"]
    assert page.texts("#ranges :enabled:not(:checked), #slowest, #depth") == []
    stage.request()
    page.reads("#decode strong", "20.0", NONE)
    assert places(page, "#decode .line.decode")
    page.click("#requests summary")
    page.shows("#requests .explanation")
    assert [path for path, _ in stage.asked if path.startswith("/v1/history")] == [SERIES]


def test_an_unavailable_history_gives_its_reason_until_it_is_back(page, stage, past):
    stage.script[SERIES] = lambda _: error(503, "history_unavailable", "The history cannot be used: <b>full")
    page.open(f"{stage.url}/?range=30d")
    assert page.shows("#history-notice").startswith("The history cannot be used: <b>full. The charts show")
    assert page.texts("#decode .axis span") == ["2 min ago", "now"]
    del stage.script[SERIES]
    page.reads("#decode .axis span", "30 days ago", "now")
    assert page.texts("#history-notice, #ranges label:has(:checked)") == ["30 d", ""]
