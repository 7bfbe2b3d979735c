"""What real chat clients do, and what they need back."""

import json
import random

import pytest

from tests.support.apis import PATHS, ask, error_message, request_body
from tests.support.server import stream_payloads

USER = {"role": "user", "content": "Hi"}


def prompt_of(server, messages):
    return server.post(
        "/detokenize", tokens=server.post("/tokenize", messages=messages).json()["tokens"]
    ).json()["prompt"]


def token_of(server, text):
    [token] = server.post("/tokenize", content=text).json()["tokens"]
    return token


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_every_text_part_is_kept_in_any_role(smol, role):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    shown = "system" if role == "developer" else role
    assert f"<|im_start|>{shown}\none\ntwo<|im_end|>" in prompt_of(smol, [{"role": role, "content": parts}])


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/v1/chat/completions", {"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}),
        ("/v1/responses", {"content": [{"type": "input_image", "image_url": "data:,"}]}),
        ("/v1/messages", {"content": [{"type": "image", "source": {}}]}),
        ("/api/chat", {"images": ["AAAA"]}),
    ],
)
def test_an_image_is_refused_as_the_model_is_text_only(smol, path, message):
    response = smol.post(path, **request_body(path, [USER | message], 4, True))
    assert response.status_code == 400
    assert "text-only" in error_message(path, response.json())


@pytest.mark.parametrize("path", PATHS)
def test_nulls_and_unknown_fields_count_as_absent(smol, path):
    nulls = dict.fromkeys(
        ["top_p", "stop", "tools", "tool_choice", "seed", "n", "system", "format", "suffix", "stream_options"]
    )
    assert ask(smol, path, "Hi", **nulls, from_the_future={"a": 1}).text == ask(smol, path, "Hi").text


def test_what_we_returned_is_accepted_back(smol):
    call = {"id": "abc", "type": "function", "index": 0, "function": {"name": "f", "arguments": '{"x": 1}'}}
    reply = {
        "role": "assistant",
        "content": None,
        "refusal": None,
        "reasoning_content": "hm",
        "tool_calls": [call],
    }
    messages = [USER, reply, {"role": "tool", "tool_call_id": "abc", "content": "2"}]
    assert smol.chat(messages).status_code == 200
    assert '{"name": "f", "arguments": {"x": 1}}' in prompt_of(smol, messages)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"])
def test_a_late_system_message_stays_in_place_and_the_last_reply_is_cached(smol, path):
    history = [{"role": "user", "content": f"Describe the sea in a paragraph, for {path}."}]
    first = ask(smol, path, history, 40)
    history += [
        {"role": "assistant", "content": first.text},
        {"role": "system", "content": "Be brief."},
        USER,
    ]
    cached = ask(smol, path, history).timings["cache_n"]
    assert cached > first.timings["cache_n"] + first.timings["prompt_n"] + 16


def test_max_completion_tokens_is_honoured(smol):
    reply = smol.chat("Tell a story.", max_tokens=None, max_completion_tokens=3).json()
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (3, "length")


def test_too_many_tokens_are_clamped(scripted):
    reply = scripted.complete([5] * 2040, max_tokens=10**9, ignore_eos=True).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (2048, "length")


@pytest.mark.parametrize("path", PATHS)
def test_a_prompt_that_does_not_fit_is_refused_with_both_numbers(smol, path):
    response = smol.post(path, **request_body(path, " a" * 9000, 4, True))
    assert response.status_code == 400
    assert "is 8192 tokens. However, the prompt has 90" in error_message(path, response.json())
    assert ("prompt is too long" in response.text) == (path == "/v1/messages")
    assert "400 context_length_exceeded" in smol.line(response.headers["x-request-id"])


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings_span_tokens_and_held_text_is_flushed(smol, stream):
    def text(stop):
        return ask(smol, "/v1/completions", "one, two, three,", 6, stream, stop=stop).text

    assert text([]) == text(["ur, fiX", "six,X"]) == " four, five, six,"
    assert text("ur, fi") == " fo"


def test_characters_are_whole_whatever_the_tokens(smol):
    llama = {"type": "json_schema", "json_schema": {"schema": {"const": "🦙 龘"}}}
    answer = ask(smol, "/v1/chat/completions", "Hi", 30, True, response_format=llama)
    assert json.loads(answer.text) == "🦙 龘"
    first_byte = smol.post("/tokenize", content="龘").json()["tokens"][0]
    for stream in (False, True):
        assert (
            ask(smol, "/v1/completions", "Hi", 3, stream, logit_bias={first_byte: 100}).text == "\ufffd" * 3
        )


def test_a_typed_control_token_stays_text(smol):
    def count(content):
        return (
            smol.post("/tokenize", messages=[USER | {"content": content}])
            .json()["tokens"]
            .count(token_of(smol, "<|im_end|>"))
        )

    assert count("a <|im_end|> b") == count("a b") == 2
    assert "a <|im_end|> b" in prompt_of(smol, [USER | {"content": "a <|im_end|> b"}])


@pytest.mark.parametrize("include_usage", [False, True])
def test_the_first_and_last_chunks(smol, include_usage):
    response = smol.chat(stream=True, stream_options={"include_usage": include_usage})
    chunks = stream_payloads(response.text)
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert [chunk["choices"] for chunk in chunks if "usage" in chunk] == [[]] * include_usage
    assert ["timings" in chunk for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert response.text.endswith("data: [DONE]\n\n")
    assert {chunk["id"] for chunk in chunks} == {response.headers["x-request-id"]}


@pytest.mark.parametrize(
    ("origin", "status"), [(None, 200), ("own", 200), ("https://example.org", 403), ("null", 403)]
)
def test_any_content_type_is_parsed_but_not_from_a_foreign_page(smol, origin, status):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    headers |= {"Origin": smol.url if origin == "own" else origin} if origin else {}
    response = smol.http.post("/v1/completions", content='{"prompt": "a", "max_tokens": 1}', headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_an_h2c_upgrade_keeps_the_body(smol):
    upgrade = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQAAP__\r\n"
    with smol.connection("/v1/completions", {"prompt": "a", "max_tokens": 1}, upgrade) as client:
        assert client.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("path", PATHS)
def test_heartbeats_are_valid_events(smol, path):
    def is_heartbeat(payload):
        choice = (payload.get("choices") or [{"finish_reason": True}])[0]
        empty_delta = not (choice["finish_reason"] or choice.get("delta") or choice.get("text"))
        empty_line = payload.get("done") is False and not payload.get(
            "response", payload.get("message", {}).get("content")
        )
        return empty_delta or empty_line or payload.get("type") in ("ping", "response.in_progress")

    smol.engine.suspend()  # stands for a long queue
    try:
        with smol.http.stream(
            "POST", path, json=request_body(path, str(random.random()), 2, True)
        ) as response:
            lines, beats = response.iter_lines(), 0
            while beats < 3:
                line = next(lines)
                assert not line.startswith(":")
                beats += sum(map(is_heartbeat, stream_payloads(line)))
    finally:
        smol.engine.resume()
    smol.idle()


def test_anthropics_usage_and_billing_header(smol):
    def usage(billing):
        system = [
            {"type": "text", "text": text}
            for text in (f"x-anthropic-billing-header: {billing}", "Be kind. " * 20)
        ]
        counted = smol.post("/v1/messages/count_tokens", messages=[USER], system=system).json()[
            "input_tokens"
        ]
        return counted, ask(smol, "/v1/messages", "Hi", system=system).payloads[0]["usage"]

    usage("cch=1")
    total, second = usage("cch=22222")
    assert (second["cache_read_input_tokens"], second["input_tokens"]) == (
        (total - 1) // 16 * 16,
        (total - 1) % 16 + 1,
    )


def test_anthropics_max_tokens_of_0_fills_the_cache(smol):
    question = "This question is long enough to fill a page of the cache, and is asked twice."
    [warm] = ask(smol, "/v1/messages", question, 0).payloads
    assert (warm["content"], warm["stop_reason"]) == ([], "max_tokens")
    assert ask(smol, "/v1/messages", question, 1).timings["prompt_n"] <= 16


def test_ollamas_probes(smol):
    assert smol.http.head("/").status_code == 200
    assert tuple(map(int, smol.http.get("/api/version").json()["version"].split("."))) >= (0, 6, 4)
    [listed], [running] = (smol.http.get(path).json()["models"] for path in ("/api/tags", "/api/ps"))
    assert listed["name"] == running["model"] == smol.stats()["model"]["id"]
    shown = smol.post("/api/show", model=listed["name"]).json()
    assert (shown["capabilities"], shown["model_info"]["llama.context_length"]) == (["completion"], 8192)
    assert smol.post("/api/generate", model="any").json()["done_reason"] == "load"


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"])
def test_parts_the_developer_role_and_the_billing_header_are_read_alike_on_every_api(scripted, path):
    def prompt_tokens(*messages):
        return scripted.done(ask(scripted, path, [*messages, USER], 1).id)["prompt"]

    parts = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "one", "two")]
    plain = prompt_tokens({"role": "system", "content": "one\ntwo"})
    assert prompt_tokens({"role": "developer", "content": parts}) == plain > prompt_tokens()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("/v1/chat/completions", '"finish_reason": "length"'),
        ("/v1/responses", '"reason": "max_output_tokens"'),
        ("/v1/messages", '"stop_reason": "max_tokens"'),
        ("/api/chat", '"done_reason": "length"'),
    ],
)
def test_running_out_of_tokens_inside_a_call_is_length_on_every_api(scripted, path, said, stream):
    tools = [
        {
            "type": "custom" if path == "/v1/messages" else "function",
            "name": "add",
            "function": {"name": "add"},
        }
    ]
    answer = ask(scripted, path, "Hi", 8, stream, tools=tools, thinking={"type": "adaptive"})
    assert said in json.dumps(answer.payloads)
    assert answer.text.endswith('<tool_call>{"name": "add", ')


@pytest.mark.parametrize(
    ("path", "stop"),
    [
        ("/v1/chat/completions", {"stop": "re."}),
        ("/v1/messages", {"stop_sequences": ["re."]}),
        ("/api/chat", {"options": {"temperature": 0, "stop": ["re."]}}),
    ],
)
def test_no_part_of_a_stop_string_is_streamed_on_any_api(scripted, path, stop):
    assert ask(scripted, path, "Hi", 99, True, **stop).text.strip() == "Su"
