import asyncio
import time
from contextlib import closing
from datetime import UTC, datetime

import httpx
import pytest

from tests.support.history import past
from tests.support.server import wait_for
from tokometer_exporter.clients import Client
from tokometer_exporter.history.recorder import History
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.routes import create_app

START = int(time.time()) - 1000
TRACE = "ab" * 16


def get(app, path, **params):
    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
            return await client.get(path, params=params)

    return asyncio.run(ask())


def own_id(text):
    return Client.from_headers({"x-request-id": text.encode().decode("latin-1")})


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Each 100 s, 3 requests end together. Those of the first, third and fifth time are ann's."""
    path = tmp_path_factory.mktemp("routes") / "history.db"
    with past(path, now=START, models=("m", "n"), keys=["ann"]) as server:
        for number, output in enumerate((5, 50, 10, 40, 20)):
            server.now = START + 100 * number
            server.serve(output=output, streams=3, key=None if number % 2 else "ann")
        server.now += 100
        server.serve(model="n", finish="failed", trace_id=TRACE, client=own_id("zażółć /1/"))
        server.refuse()
    with closing(History(path)) as history:
        yield history


@pytest.fixture
def ledger():
    return Ledger(["m"], sinks=[])


@pytest.fixture
def app(ledger, history):
    return create_app(ledger, history=history)


def pages(app, **params):
    page = get(app, "/v1/history", **params).json()
    assert page["entries"]
    return page["entries"] + (
        pages(app, **params | {"cursor": page["next_cursor"]}) if page["next_cursor"] else []
    )


@pytest.mark.parametrize(("order", "field"), [("newest", "time"), ("oldest", "time"), ("slowest", "seconds")])
@pytest.mark.parametrize("limit", [1, 2, 17])
def test_pages_hold_each_entry_once_and_in_order(app, order, field, limit):
    entries = pages(app, order=order, limit=limit)
    assert len({entry["id"] for entry in entries}) == len(entries) == 17
    values = [entry[field] for entry in entries]
    assert values == sorted(values, reverse=order != "oldest")


@pytest.mark.parametrize(
    ("filters", "count"),
    [
        ({"model": "n"}, 1),
        ({"key": "ann"}, 9),
        ({"outcome": "refused"}, 1),
        ({"since": START + 100, "until": START + 300}, 6),
        ({"since": datetime.fromtimestamp(START + 100, UTC).isoformat(), "key": "ann"}, 6),
        ({"last": 3600, "until": START + 50, "model": ""}, 3),
        ({"last": 5}, 0),
        ({"since": "29991231"}, 0),
        ({"model": "m' OR 1 --"}, 0),
    ],
)
def test_filters(app, filters, count):
    assert len(get(app, "/v1/history", **filters).json()["entries"]) == count


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("", "limit", 1001),
        ("", "since", "yesterday"),
        ("", "since", "nan"),
        ("", "outcome", "done"),
        ("", "cursor", "newest_1_" + "9" * 30),
        ("", "cursor", "slowest_1.5_3"),
        ("", "modle", "m"),
        ("/series", "last", 10**9),
        ("/report", "by", "day; --"),
        ("/report", "days", 0),
    ],
)
def test_a_bad_parameter_is_named(app, path, name, value):
    response = get(app, f"/v1/history{path}", **{name: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_a_request_of_an_earlier_server_is_found_by_any_of_its_ids(app):
    [entry] = get(app, "/v1/history", model="n").json()["entries"]
    for any_id in (entry["id"], entry["id"] + "/", TRACE, TRACE.upper(), "zażółć /1/"):
        found = get(app, f"/v1/requests/{any_id}").json()
        assert found.pop("explanation").startswith("It failed after")
        assert found == entry
    assert get(app, "/v1/requests/zażółć").status_code == 404
    for path in ("/v1/requests", "/v1/requests/"):
        assert get(app, path).json() == {"entries": [], "next_cursor": 0}


def test_a_request_is_found_in_flight_and_then_as_it_ended(app, ledger):
    account = ledger.open("live", "m", ledger.clock() - 3, client=own_id("zażółć /1/"))
    for any_id in ("live", "zażółć /1/"):
        found = get(app, f"/v1/requests/{any_id}").json()
        assert (found["id"], found["outcome"], found["finish"]) == ("live", "in_flight", None)
        assert found["causes"]["waiting"] == found["queue_seconds"] == found["seconds"] >= 3
    assert ledger.books["m"].work.queue_seconds == 0
    ledger.close(account, ledger.clock(), "aborted")
    assert get(app, "/v1/requests/zażółć /1/").json()["outcome"] == "aborted"


@pytest.mark.parametrize("path", ["/v1/history", "/v1/history/series", "/v1/history/report"])
def test_a_history_that_is_off_or_unfit_says_so(ledger, tmp_path, path):
    assert get(create_app(ledger), path).json()["error"]["code"] == "history_off"
    with closing(History(tmp_path)) as history:
        wait_for(lambda: not history.up)
        response = get(create_app(ledger, history=history), path)
    assert response.status_code == 503
    assert response.json()["error"]["message"] == "The history cannot be used: it is not a file"
