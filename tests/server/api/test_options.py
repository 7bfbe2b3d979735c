"""Filling in the middle, and the options that other servers' clients send, on a scripted model."""

import json

import pytest
from transformers import AutoTokenizer

from tests.support.apis import PATHS, ask, error_message, request_body
from tests.support.checkpoints import save_scripted
from tests.support.server import serving, stream_payloads
from tokometer.api.catalog import ollama_memory
from tokometer.api.ollama import OllamaChat, OllamaGenerate
from tokometer.errors import RequestError
from tokometer.generation import Message
from tokometer_exporter.records import ModelFacts

LINES = ["first", "\n  second", "\nthird"]
MIDDLE = "".join(LINES)
SCRIPT = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", *LINES, "<|fim_pad|>", "beyond", "<|end|>"]
GAP = {"input_prefix": "a", "input_suffix": "b", "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("coder"), SCRIPT)


@pytest.fixture(scope="module")
def coder(folder):
    with serving(folder) as server:
        yield server


@pytest.fixture(scope="module")
def token(folder):
    return AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids


def complete(server, prompt="<|fim_middle|>", **options):
    reply = server.complete(prompt, **options).raise_for_status().json()
    [choice] = reply["choices"]
    return choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prefix", ["a", ""])
@pytest.mark.parametrize("path", ["/v1/completions", "/api/generate"])
def test_a_suffix_asks_for_the_middle(coder, path, prefix, stream):
    answer = ask(coder, path, prefix, 9, stream, suffix="b")
    assert (answer.text, coder.done(answer.id)["prompt"]) == (MIDDLE, len(prefix) + 4)


def test_a_raw_prompt_is_sent_as_it_is_whatever_its_suffix(coder):
    assert ask(coder, "/api/generate", "<|fim_pad|>", raw=True, suffix="b").text == "beyond"


def test_infill_answers_as_llama_cpp_does(coder):
    extra = [{"filename": "c", "text": "d", "time": 1}]
    result = coder.post(
        "/infill", **GAP, prompt="xy", input_extra=extra, samplers=["infill"], id_slot=0
    ).json()
    assert (result["content"], result["stop"], result["stop_type"]) == (MIDDLE, True, "eos")
    assert (result["tokens_evaluated"], result["tokens_predicted"], result["tokens_cached"]) == (12, 4, 16)
    assert (result["generation_settings"]["n_ctx"], result["truncated"]) == (2048, False)


@pytest.mark.parametrize(
    ("options", "content", "stop_type"),
    [
        ({}, MIDDLE, "eos"),
        ({"n_predict": 1}, "first", "limit"),
        ({"stop": ["sec"]}, "first\n  ", "word"),
        ({"n_indent": 2}, "first\n  second\n", "limit"),
        ({"n_indent": 2, "stop": ["third!"]}, "first\n  second\n", "limit"),
        ({"t_max_predict_ms": 1e-6}, "first", "limit"),
    ],
)
def test_infill_ends_in_the_same_place_whole_and_streamed(coder, options, content, stop_type):
    whole = coder.post("/infill", **GAP, **options).json()
    *pieces, last = stream_payloads(coder.post("/infill", **GAP, **options, stream=True).text)
    assert whole["content"] == "".join(piece["content"] for piece in pieces) == content
    assert whole["stop_type"] == last["stop_type"] == stop_type
    assert (any(piece["stop"] for piece in pieces), last["stop"], last["content"]) == (False, True, "")


def test_infill_gives_a_list_for_several_choices_and_only_the_fields_asked_for(coder):
    fields = ["content", "timings/predicted_n", "content/none", "none"]
    results = coder.post("/infill", **GAP, n_cmpl=2, response_fields=fields).json()
    assert results == [{"content": MIDDLE, "timings/predicted_n": 8}] * 2


def test_infill_with_nothing_to_predict_warms_the_cache(coder):
    extra = [{"text": letter * 600} for letter in "wxyz"]  # the context has room for two
    empty = {"input_prefix": "", "input_suffix": "", "n_predict": 0, "response_fields": [""]}
    assert coder.post("/infill", **empty, input_extra=extra).json() == {}
    result = coder.post("/infill", **GAP, input_extra=extra, n_predict=128).json()
    assert 1200 <= result["timings"]["cache_n"] < result["tokens_evaluated"] < 1300


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"input_suffix": None}, "input_suffix: Field required"),
        ({"input_extra": ["a"]}, "input_extra[0]"),
        ({"n_probs": 2}, "use logprobs"),
        ({"input_prefix": "a" * 3000}, "maximum context length"),
    ],
)
def test_infill_refuses_in_llama_cpps_shape(coder, body, said):
    error = coder.post("/infill", **GAP | body).json()["error"]
    assert (error["code"], error["type"]) == (400, "invalid_request_error")
    assert said in error["message"]


def test_only_a_model_with_the_tokens_can_insert(coder, scripted):
    assert "insert" in coder.post("/api/show").json()["capabilities"]
    assert "insert" not in scripted.post("/api/show").json()["capabilities"]
    assert [".Suffix" in each.post("/api/show").json()["template"] for each in (coder, scripted)] == [
        True,
        False,
    ]
    for response in (scripted.post("/infill", **GAP), scripted.complete(suffix="b")):
        assert response.status_code == 400
        assert "no tokens to fill in the middle; serve a code model" in response.text


def test_stop_token_ids_end_a_reply_even_under_ignore_eos(coder, token):
    assert complete(coder, stop_token_ids=[token("\nthird")]) == ("first\n  second", "stop", 3)
    assert complete(coder, "beyond", stop_token_ids=[0], ignore_eos=True) == ("", "stop", 2)


def test_a_stop_token_may_end_a_grammar_but_not_break_into_it(coder, token):
    stop = token("<|start|>")
    options = {"json_schema": {"const": 12}, "stop_token_ids": [stop], "logit_bias": {stop: 100}}
    reply = coder.complete("a", **options, logprobs=0).json()
    assert reply["choices"][0]["logprobs"]["tokens"] == ["1", "2", "<|start|>"]


def test_min_tokens_holds_back_end_tokens_and_stop_tokens(coder, token):
    assert complete(coder, "<|fim_pad|>", min_tokens=1) == ("beyond", "stop", 2)
    assert complete(coder, "<|fim_pad|>", min_tokens=2, max_tokens=2) == ("beyond!", "length", 2)
    options = {"stop_token_ids": [token("first")], "logit_bias": {token("first"): 100}}
    assert complete(coder, min_tokens=3, **options) == ("!!!", "stop", 4)


def test_min_tokens_holds_back_stop_strings(coder):
    assert complete(coder, stop=["\n"], min_tokens=2) == ("first\n  second", "stop", 3)


def test_a_complete_grammar_ends_a_reply_before_min_tokens(coder):
    assert complete(coder, json_schema={"const": 1}, min_tokens=9) == ("1", "stop", 2)


def test_n_predict_is_the_limit(coder):
    assert complete(coder, n_predict=1, max_tokens=9) == ("first", "length", 1)
    assert complete(coder, "a", n_predict=-1, stop=["!" * 20])[1:] == ("stop", 20)
    assert coder.chat(n_predict=3).json()["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize(
    "option",
    [
        {"json_schema": {"const": [7]}},
        {"guided_json": '{"const": [7]}'},
        {"structured_outputs": {"json": {"const": [7]}}},
        {"guided_json": {"const": [7]}, "response_format": {"type": "json_object"}},
    ],
)
def test_other_servers_names_for_a_schema(coder, option):
    assert json.loads(ask(coder, "/v1/chat/completions", "Hi", 99, **option).text) == [7]


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ({"min_tokens": 17}, "raise max_tokens"),
        ({"stop_token_ids": [300]}, "from 0 to 299"),
        ({"stop_token_ids": [-1]}, "from 0 to 299"),
        ({"repeat_last_n": -2}, "greater"),
        ({"echo": True, "suffix": "b"}, "leave it out"),
        ({"guided_json": "{"}, "must be a JSON schema"),
        ({"guided_json": {"const": 1}, "json_schema": {"const": 2}}, "send only one"),
        ({"guided_choice": ["a"]}, "use response_format"),
        ({"mirostat": 2}, "leave it out, or send 0"),
    ],
)
def test_a_refusal_says_what_to_do(coder, option, said):
    response = coder.complete(**option)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(option)))
    assert said in error_message("/v1/completions", response.json())


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_every_answer_has_the_same_fingerprint(coder, path):
    payloads = ask(coder, path, "Hi").payloads + ask(coder, path, "Ho", stream=True).payloads
    [fingerprint] = {payload["system_fingerprint"] for payload in payloads}
    assert fingerprint.startswith("fp_")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_openais_routes_answer_without_v1(coder, path):
    body = request_body(path, "Hi", 2, False)
    assert (
        coder.post(path.removeprefix("/v1"), **body).json()["object"]
        == coder.post(path, **body).json()["object"]
    )


def drafts_counted(server):
    server.idle()
    metrics = server.metrics()
    return [metrics[f"tokometer_{name}_tokens_total",] for name in ("drafted", "accepted")]


def test_requests_drafts_sum_to_the_engines(coder):
    before = drafts_counted(coder)
    answers = [ask(coder, path, "Hi", 200, stream, n=2) for path in PATHS for stream in (False, True)]
    sums = [sum(answer.timings[name] for answer in answers) for name in ("draft_n", "draft_n_accepted")]
    assert sums == [now - then for now, then in zip(drafts_counted(coder), before, strict=True)]
    assert all(sums)


def test_ollamas_default_options_are_accepted(coder):
    defaults = {
        **{"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.0, "typical_p": 1.0, "tfs_z": 1},
        **{"repeat_last_n": 64, "repeat_penalty": 1.1, "presence_penalty": 0.0, "frequency_penalty": 0.0},
        **{"mirostat": 0, "mirostat_eta": 0.1, "mirostat_tau": 5.0, "penalize_newline": True, "seed": 0},
        **{
            "num_predict": -1,
            "num_keep": 4,
            "num_ctx": 2048,
            "num_batch": 512,
            "num_gpu": -1,
            "num_thread": 0,
        },
    }
    assert ask(coder, "/api/generate", "a", suffix="b", options=defaults).text == MIDDLE


@pytest.mark.parametrize(("window", "expected"), [(0, "!!!!"), (1, '!"!"'), (2, '!"#!'), (-1, '!"#$')])
def test_repeat_last_n_is_the_penalties_window(coder, window, expected):
    """After a token that is not in the script all logits are equal, and the lowest id wins."""
    options = {"temperature": 0, "presence_penalty": 1, "repeat_last_n": window}
    assert ask(coder, "/api/generate", "a", raw=True, options=options | {"num_predict": 4}).text == expected
    assert ask(coder, "/v1/completions", "a", 4, **options).text == expected


def test_ollama_counts_cached_tokens_within_the_prompts(coder):
    [last] = [ask(coder, "/api/generate", "q" * 40, raw=True) for _ in range(2)][-1].payloads
    assert (last["prompt_eval_count"], last["prompt_eval_cached_count"]) == (40, 32)


def test_ollamas_version_is_one_that_codex_accepts(coder):
    version = coder.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 13, 4)


def test_ollama_ps_finds_a_model_wholly_on_one_device(coder):
    [running] = coder.http.get("/api/ps").json()["models"]
    assert running["size"] > 0
    assert running["size_vram"] == (0 if coder.device == "cpu" else running["size"])
    assert ollama_memory(ModelFacts(weight_bytes=5, vram_bytes=8)) == {"size": 8, "size_vram": 8}


def test_a_thinking_message_is_the_reasoning_of_the_reply_after_it():
    turns = [
        ("User", "a"),
        ("thinking", "b"),
        ("thinking", "c"),
        ("assistant", "d"),
        ("thinking", "e"),
        ("user", "f"),
    ]
    body = {"messages": [{"role": role, "content": content} for role, content in turns]}
    assert OllamaChat(body, "id").generation.source.messages == [
        Message("user", "a"),
        Message("assistant", "d", reasoning="b\nc"),
        Message("assistant", reasoning="e"),
        Message("user", "f"),
    ]


@pytest.mark.parametrize("adapter", [OllamaChat, OllamaGenerate])
def test_a_level_of_thinking_reaches_the_template(adapter):
    def options(think):
        chat = adapter({"think": think}, "id").generation.source
        return chat.thinking, chat.template_variables

    assert options("high") == (True, {"reasoning_effort": "high"})
    assert [options(switch) for switch in (True, False, None)] == [(True, {}), (False, {}), (None, {})]
    with pytest.raises(RequestError, match=r"^think: must be true, false or one of"):
        options("hard")


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/completions", {"logit_bias": {"needle": 1}}, "logit_bias"),
        ("/v1/completions", {"logit_bias": {"123456": 999}}, "logit_bias"),
        ("/v1/completions", {"logit_bias": {"[123456].needle": 1}}, "logit_bias"),
        ("/v1/chat/completions", {"messages": [{"role": "needle"}]}, "messages[0].role"),
        ("/api/chat", {"options": {"mirostat": 2}}, "options.mirostat"),
        ("/v1/completions", {"prompt": "needle" * 400}, "prompt"),
    ],
)
def test_a_refusal_is_logged_with_its_model_and_field_and_no_text_of_the_clients(
    coder, folder, path, body, param
):
    request_id = coder.post(path, **request_body(path, "Hi", 1, False, model="needle", **body)).headers[
        "x-request-id"
    ]
    entry = coder.http.get(f"/v1/requests/{request_id}").json()
    assert folder.name in entry["model"]
    assert entry["param"] == param
    assert coder.line(request_id).endswith(f"id {request_id}, model {entry['model']}, param {param}")


def test_a_path_of_unknown_origin_is_logged_only_as_far_as_its_first_field():
    params = ["tools[0].needle", "logit_bias.needle", None]
    assert [RequestError("", param).logged_param for param in params] == ["tools", "logit_bias", None]
