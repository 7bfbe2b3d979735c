"""The live page's figures for several models and for replicas, and what it says when it has none."""

import re

import pytest

from tests.monitoring.stage import PAGES, loaded
from tokometer_exporter.records import CacheUse
from tokometer_exporter.stats import stats

pytest_plugins = ["tests.monitoring.live_fixtures"]

NONE = "\N{EN DASH}"
NOW = "[data-label='Decode tok/s, now']"


def decode_at_each_poll(stage, tokens, view=lambda figures: figures):
    """The first model decodes so many tokens a second, and each poll finds it two seconds further."""

    def answer(_):
        with stage.lock:
            stage.request(decode=2.0, tokens=2 * tokens)
            return 200, view(stats(stage.ledger))

    stage.script["/v1/stats"] = answer


def test_no_speed_is_of_now_while_the_server_is_down(page, stage):
    stage.start("alpha", "beta")
    decode_at_each_poll(stage, 20)
    page.open(stage.url)
    page.reads(f"#models {NOW}", "20.0", NONE)
    stage.stop()
    page.shows("#status", "Unreachable")
    assert page.texts(f"#models {NOW}") == page.texts("#models [data-label^=Running]") == [NONE, NONE]
    assert page.texts("#models [data-label='Decode, mean']") == ["20.0", NONE]


@pytest.mark.parametrize("tokens", [4, 4000], ids=["fewer", "more"])
def test_no_speed_is_taken_across_a_restart(page, stage, tokens):
    stage.start("alpha", "beta")
    stage.request(decode=1.0, tokens=100)
    page.open(stage.url)
    page.reads("#models [data-label='Decode, mean']", "100", NONE)
    page.evaluate(
        """new MutationObserver((changes) => (window.changes ??= []).push(...changes))
            .observe(document.querySelector(arguments[0]), {childList: true})""",
        f"#models {NOW}",
    )
    with stage.lock:  # so quickly that no poll fails
        stage.start("alpha", "beta")
        stage.request(decode=8.0, tokens=tokens)
    page.reads("#models [data-label='Decode, mean']", "0.5" if tokens == 4 else "500", NONE)
    assert page.evaluate("window.changes?.length") is None


def test_the_cache_is_the_fullest_models_and_each_model_has_its_context(page, stage):
    stage.start("alpha", "beta")
    stage.ledger.publish("beta", loaded(ctx=512))
    stage.ledger.publish_cache_use("beta", CacheUse(used_pages=PAGES))
    page.open(stage.url)
    page.reads("#kv strong", "100%", "1,600")
    assert page.texts("#kv .key") == ["fullest model"]
    assert page.texts("#models [data-label=Context]") == ["4,096", "512"]
    assert "Context" not in page.texts("#totals dt")

    page.click("#scope-model [value=alpha]")
    page.reads("#kv strong", "0%", "0")
    assert page.texts("#kv .key") == ["in use"]


def test_a_phone_shows_each_figure_of_the_table_under_its_name(page, stage):
    stage.start("an-organisation/a-model-with-a-name-as-long-as-many-have-Instruct", "alpha")
    stage.request()
    page.open(stage.url, 340)
    page.shows("#models [data-label='Decode, mean']", "20.0")
    assert page.fits("#models")
    assert page.fits("html")
    labels = page.evaluate(
        "[...document.querySelectorAll('#models tr:last-child td')]"
        ".map((cell) => getComputedStyle(cell, '::before').content)"
    )
    assert {'"Decode tok/s, now"', '"KV cache"'} < set(labels)


def test_replicas_are_compared_as_they_come_and_go(page, stage):
    places = {"busy": "alpha", "<i>idle</i>": "beta"}  # each one has the figures of a model

    def with_replicas(figures):
        return figures | {"replicas": {name: figures["models"][model] for name, model in places.items()}}

    stage.start("alpha", "beta")
    stage.ledger.publish_cache_use("alpha", CacheUse(used_pages=PAGES // 4))
    decode_at_each_poll(stage, 30, with_replicas)
    page.open(stage.url)
    page.reads(f"#replicas {NOW}", "30.0", NONE)
    assert page.texts("#replicas tbody th") == list(places)
    *speeds, completed, context, cache = page.texts("#replicas tbody tr:first-child td")
    assert speeds == ["30.0", "30.0", "100", "2.0 s", "0 / 0"]
    assert (int(completed) > 1, context, cache) == (True, "4,096", "25%")

    places = {"new": "beta", "busy": "alpha", "third": "beta"}
    page.reads("#replicas tbody th", *places)
    page.reads(f"#replicas {NOW}", NONE, "30.0", NONE)
    places = {"busy": "alpha"}
    page.reads("#replicas")


def test_without_the_token_it_claims_nothing_about_requests(page, stage):
    stage.request()
    stage.token = "the-token"
    page.open(stage.url)
    page.shows("#status", "Token needed")
    assert set(page.texts(".panel:not(.chat) .empty")) == {"This needs the monitoring token."}
    assert not re.search(r"\d", " ".join(page.texts(".charts strong")))

    page.enter("#monitoring-token input", "the-token")
    page.shows("#requests li", "100 in")
    assert not page.has_focus("body")
