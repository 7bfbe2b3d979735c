import httpx
import pytest

from tests.support.exporter import exporter_alone
from tests.support.server import parse_metrics


@pytest.fixture(scope="module")
def http():
    with exporter_alone() as url, httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        yield client


def test_every_view_is_served_without_the_server(http):
    assert http.get("/health").json() == {"status": "ok"}
    assert http.get("/v1/stats").json()["requests"]["decode_tokens_total"] == 3
    [entry] = http.get("/v1/requests").json()["entries"]
    assert (entry["id"], entry["prefill_tps"], entry["ctx"]) == ("first", 5, 64)
    assert http.get("/v1/requests/first").json()["cursor"] == entry["cursor"]
    assert "<title>Tokometer</title>" in http.get("/", headers={"Accept": "text/html"}).text
    assert "javascript" in http.get("/live/main.js").headers["content-type"]

    metrics = parse_metrics(http.get("/metrics").text)
    assert metrics["tokometer_completion_tokens_total",] == 4
    assert metrics["tokometer_http_requests_total", "/live/{name}", "200"] == 1


@pytest.mark.parametrize(
    ("path", "status", "param", "said"),
    [
        ("/v1/requests?limit=0", 400, "limit", "limit: Input should be greater than or equal to 1"),
        ("/v1/requests?since=x", 400, "since", "since: Input should be a valid integer"),
        ("/v1/requests/second", 404, "id", "None of the last 512 requests"),
    ],
)
def test_a_bad_query_is_named(http, path, status, param, said):
    response = http.get(path)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
    assert response.json()["error"]["message"].startswith(said)


def test_health_follows_the_published_status():
    with exporter_alone(ready=False) as url:
        response = httpx.get(f"{url}/health", timeout=60, trust_env=False)
    assert (response.status_code, response.json()) == (503, {"status": "unavailable"})
