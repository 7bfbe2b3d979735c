"""What a poller sees of requests on real sockets."""

import random

import pytest

from tests.support.apis import CHAT_PATHS, PATHS, ask, request_body
from tests.support.checkpoints import SMOL
from tests.support.server import parse_done, wait_for

COUNTERS = {"prompt": "prompt_tokens", "cached": "cached_prompt_tokens", "generated": "completion_tokens"}


@pytest.mark.parametrize("path", PATHS)
def test_streamed_and_whole_give_the_same_text_counters_and_one_line(smol, path):
    question, results = "Count from one to twenty, in words, with commas:", []
    ask(smol, path, question, 1)  # so that both find the same prefix cached
    for stream in (False, True):
        before = smol.idle()["requests"]
        answer = ask(smol, path, question, 12, stream)
        after, line, scraped = smol.idle()["requests"], smol.done(answer.id), smol.metrics()
        assert len(smol.lines(answer.id)) == after["completed"] - before["completed"] == 1
        for field, counter in COUNTERS.items():
            assert after[f"{counter}_total"] - before[f"{counter}_total"] == line[field]
            assert after[f"{counter}_total"] == scraped[f"tokometer_{counter}_total",]
        assert [answer.timings[name] for name in ("cache_n", "predicted_n")] == [
            line["cached"],
            line["generated"],
        ]
        assert answer.timings["predicted_per_second"] == pytest.approx(line["decode_tps"], abs=0.006)
        seconds = after["decode_seconds_total"] - before["decode_seconds_total"]
        assert seconds == pytest.approx(answer.timings["predicted_ms"] / 1000, abs=1e-5)
        results.append((answer.text, [line[field] for field in COUNTERS], line["finish"]))
    assert results[0] == results[1]
    assert results[0][0]


def test_every_chat_api_gives_the_same_reply(smol):
    answers = [ask(smol, path, "Name the capital of France.", 30) for path in CHAT_PATHS]
    assert len({(answer.text, answer.timings["predicted_n"]) for answer in answers}) == 1
    assert "Paris" in answers[0].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/messages", "/v1/responses", "/api/chat"])
def test_a_hang_up_aborts_and_frees_everything(smol, path, stream):
    before = smol.idle()["requests"]
    body = request_body(path, "Write a very long story about a fox.", 8000, stream, ignore_eos=True)
    with smol.connection(path, body):
        wait_for(lambda: smol.requests("decode_tokens_total") > before["decode_tokens_total"])
        assert smol.stats()["kv"]["used_pages"] > 0
    after = smol.idle()["requests"]
    line = parse_done(wait_for(lambda: smol.lines("finish aborted")[before["aborted"] :])[0])
    assert (after["aborted"], after["completed"]) == (before["aborted"] + 1, before["completed"])
    assert 1 < line["generated"] == after["completion_tokens_total"] - before["completion_tokens_total"]


def test_a_poll_inside_a_long_prefill_gives_its_speed(cpu_smol):
    before, prompt = cpu_smol.idle()["requests"], random.Random(1).choices(range(1000, 9000), k=8000)
    with cpu_smol.connection("/v1/completions", {"prompt": prompt}):
        during = wait_for(
            lambda: (
                (r := cpu_smol.stats()["requests"])["prompt_tokens_total"] > before["prompt_tokens_total"]
                and r
            )
        )
    assert 0 < during["prompt_tokens_total"] - before["prompt_tokens_total"] < 8000
    assert during["prefill_seconds_total"] > before["prefill_seconds_total"]
    assert (during["running"], during["completion_tokens_total"]) == (1, before["completion_tokens_total"])
    assert cpu_smol.idle()["requests"]["prompt_tokens_total"] - before["prompt_tokens_total"] < 8000


def test_choices_share_one_request_and_one_prompt(smol):
    before = smol.idle()["requests"]
    reply = smol.chat("Invent a name for a cat.", n=3, temperature=1.5, seed=4, ignore_eos=True).json()
    after = smol.idle()["requests"]
    assert len({choice["message"]["content"] for choice in reply["choices"]}) == 3
    changes = [
        after[key] - before[key]
        for key in ("completed", "prompt_tokens_total", "completion_tokens_total", "decode_tokens_total")
    ]
    assert changes == [
        1,
        len(
            smol.post("/tokenize", messages=[{"role": "user", "content": "Invent a name for a cat."}]).json()[
                "tokens"
            ]
        ),
        24,
        21,
    ]


def test_a_refusal_is_booked_and_can_be_looked_up(smol):
    before = smol.requests("refused")
    request_id = smol.chat(temperature=-1).headers["x-request-id"]
    assert smol.line(request_id).endswith(
        f"INFO Request refused: 400 invalid_value, id {request_id}, model {SMOL}, param temperature"
    )
    assert smol.requests("refused") == before + 1
    found = smol.http.get(f"/v1/requests/{request_id}").json()
    [listed] = smol.http.get("/v1/requests?since=&limit=1").json()["entries"]
    assert "refused" in found.pop("explanation")
    assert found.pop("causes") == listed.pop("causes")
    assert found == pytest.approx(listed, abs=0.01)
    assert [smol.http.get(path).status_code for path in ("/v1/requests/none", "/v1/requests?limit=x")] == [
        404,
        400,
    ]


def test_labels_and_the_log_hold_no_text_of_a_client(smol):
    smol.chat("needle\nRequest done", model="needle", headers={"traceparent": f"00-{'c' * 32}-{'d' * 16}-01"})
    smol.http.get("/needle")
    smol.http.get("/v1/requests/needle")
    page = smol.http.get("/metrics", headers={"Accept": "application/openmetrics-text"}).text
    assert "needle" not in page + "".join(smol.log)
    assert f'trace_id="{"c" * 32}"' in page
    assert {
        ("tokometer_http_requests_total", route, "404") for route in ("other", "/v1/requests/{id}")
    } <= smol.metrics().keys()
