"""OpenAI's options, through the official SDK."""

import json
import math

import openai
import pydantic
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.apis import ask, error_message, request_body, text_in
from tests.support.checkpoints import SMOL

# The SDK marks the text completions API itself so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

USER = [{"role": "user", "content": "Name a city."}]
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture
def client(smol):
    with openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none") as client:
        yield client


@pytest.fixture
def cpu_client(cpu_smol):
    with openai.OpenAI(base_url=f"{cpu_smol.url}/v1", api_key="none") as client:
        yield client


def test_any_model_name_is_served(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("a/b").id] == [SMOL]
    reply = client.chat.completions.create(model="gpt-4o", messages=USER, max_tokens=2)
    assert openai.types.chat.ChatCompletion.model_validate(reply.to_dict()).model == SMOL


def test_sampling_options(cpu_smol):
    def text(**options):
        return cpu_smol.complete(
            **{"prompt": "A list of animals:", "temperature": 2, "seed": 1} | options
        ).json()["choices"][0]["text"]

    greedy = text(temperature=0)
    assert text() == text()
    assert len({greedy, text(), text(seed=2), text(seed=-2)}) == 4
    assert text(top_k=1) == text(top_p=0) == text(min_p=1) == greedy
    for penalty in ({"repetition_penalty": 5}, {"presence_penalty": 2}, {"frequency_penalty": 2}):
        assert text(temperature=0, max_tokens=40, **penalty) != text(temperature=0, max_tokens=40)


@pytest.mark.parametrize(
    ("path", "option", "wish"),
    [
        ("/v1/chat/completions", {"verbosity": "high"}, "Answer in detail."),
        ("/v1/responses", {"text": {"verbosity": "low"}}, "Answer briefly."),
    ],
)
def test_verbosity_is_a_line_in_the_system_prompt(cpu_smol, path, option, wish):
    def outcome(system, **more):
        reply = cpu_smol.post(
            path, **request_body(path, [{"role": "system", "content": system}, *USER], 4, False, **more)
        ).json()
        return text_in(path, reply, False), cpu_smol.done(reply["id"])["prompt"]

    assert outcome("Be kind.", **option) == outcome(f"Be kind.\n\n{wish}")


def test_ignore_eos(smol):
    bias = {smol.post("/tokenize", content="<|im_end|>").json()["tokens"][0]: 100}
    counts = [
        smol.chat(logit_bias=bias, ignore_eos=ignore).json()["usage"]["completion_tokens"]
        for ignore in (False, True)
    ]
    assert counts == [1, 8]


def test_a_list_of_prompts_with_several_choices(client, smol):
    tokens = smol.post("/tokenize", prompt="Monday, Tuesday,").json()["tokens"]
    options = {
        "model": "any",
        "prompt": ["one, two, three,", tokens],
        "n": 2,
        "max_tokens": 1,
        "temperature": 0,
    }
    reply = client.completions.create(**options)
    expected = [(0, " four"), (1, " four"), (2, " Wednesday"), (3, " Wednesday")]
    assert [(choice.index, choice.text) for choice in reply.choices] == expected
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6 + len(tokens), 4)
    chunks = client.completions.create(**options, stream=True)
    assert (
        sorted((choice.index, choice.text) for chunk in chunks for choice in chunk.choices if choice.text)
        == expected
    )


def test_chat_logprobs(cpu_client):
    options = {
        "model": "any",
        "messages": USER,
        "max_tokens": 4,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 3,
    }
    [choice] = cpu_client.chat.completions.create(**options).choices
    assert (
        b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content
    )
    for entry in choice.logprobs.content:
        assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (entry.token, entry.logprob)
        assert 0 < sum(math.exp(other.logprob) for other in entry.top_logprobs) <= 1
    with cpu_client.chat.completions.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].logprobs.content
    assert [entry.token for entry in streamed] == [entry.token for entry in choice.logprobs.content]


def test_echo_scores_a_prompt_like_transformers_even_when_it_is_cached(cpu_client, cpu_smol):
    text = "The quick brown fox jumps over the lazy dog, and the café is shut. " * 3
    tokens = cpu_smol.post("/tokenize", prompt=text).json()["tokens"]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)(
            torch.tensor([tokens])
        ).logits[0]
    expected = logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()
    for _ in range(2):
        reply = cpu_client.completions.create(model="any", prompt=text, echo=True, logprobs=1, max_tokens=0)
        [choice] = reply.choices
        assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (text, "length", 0)
        assert choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=0.1)
        assert all(map(text.startswith, choice.logprobs.tokens, choice.logprobs.text_offset))


def test_structured_output(client, smol):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        coastal: bool

    options = {"model": "any", "messages": USER, "temperature": 0}
    assert isinstance(
        client.chat.completions.parse(**options, response_format=City).choices[0].message.parsed, City
    )
    assert isinstance(client.responses.parse(model="any", input=USER, text_format=City).output_parsed, City)
    schema = City.model_json_schema() | {"additionalProperties": False}
    City.model_validate_json(ask(smol, "/api/chat", USER, 99, format=schema).text)
    City.model_validate_json(
        ask(
            smol,
            "/v1/messages",
            USER,
            99,
            output_config={"format": {"type": "json_schema", "schema": schema}},
        ).text
    )
    question = 'Reply with the JSON {"a": 1}'
    assert isinstance(
        json.loads(
            ask(smol, "/v1/chat/completions", question, 99, response_format={"type": "json_object"}).text
        ),
        dict,
    )


@pytest.mark.parametrize(
    ("body", "param", "said"),
    [
        ({"messages": None}, "messages", "required"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "king"}]}, "messages[0].role", "'system'"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content", "string"),
        ({"temperature": "hot"}, "temperature", "number"),
        ({"max_tokens": 0}, "max_tokens", "greater"),
        ({"logit_bias": {"49152": 1}}, "logit_bias", "0 to 49151"),
        ({"tools": [TOOL], "tool_choice": "required"}, "tools", "does not support tools"),
        ({"tool_choice": "required"}, "tool_choice", "not in tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs a schema"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"type": "array", "uniqueItems": True}, "strict": True},
                }
            },
            "response_format",
            "uniqueItems",
        ),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs", "may not set"),
    ],
)
def test_a_bad_request_names_its_field(smol, body, param, said):
    response = smol.chat(**body)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert said in error["message"]


@pytest.mark.parametrize(
    ("path", "option"),
    [
        ("/v1/chat/completions", {"modalities": ["audio"]}),
        ("/v1/chat/completions", {"functions": [{"name": "f"}]}),
        ("/v1/chat/completions", {"guided_regex": "a+"}),
        ("/v1/chat/completions", {"add_generation_prompt": False}),
        ("/v1/chat/completions", {"documents": [{"text": "a"}]}),
        ("/v1/completions", {"include_stop_str_in_output": True}),
        ("/v1/completions", {"skip_special_tokens": False}),
        ("/v1/responses", {"conversation": "conv_1"}),
        ("/v1/completions", {"suffix": "end"}),
        ("/v1/completions", {"best_of": 3}),
        ("/v1/responses", {"tools": [{"type": "web_search"}], "tool_choice": "required"}),
        (
            "/v1/messages",
            {"tools": [{"type": "bash_20250124", "name": "bash"}], "tool_choice": {"type": "any"}},
        ),
        ("/api/chat", {"options": {"mirostat": 2}}),
        ("/api/generate", {"context": [1, 2]}),
        ("/api/generate", {"images": ["AAAA"], "raw": True}),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(smol, path, option):
    response = smol.post(path, **request_body(path, "Hi", 4, True, **option))
    assert response.status_code == 400
    assert error_message(path, response.json()).startswith(next(iter(option)))
    assert "unsupported_value" in smol.line(response.headers["x-request-id"])


@pytest.mark.parametrize(
    ("path", "option"),
    [
        ("/v1/completions", {"skip_special_tokens": True, "n_predict": -1, "best_of": 1}),
        ("/v1/responses", {"include": ["reasoning.encrypted_content"], "store": True}),
        ("/api/generate", {"options": {"temperature": 0, "num_predict": 2, "repeat_last_n": 64}}),
    ],
)
def test_a_value_that_changes_nothing_is_accepted(smol, path, option):
    assert ask(smol, path, "Hi", 2, **option).text == ask(smol, path, "Hi", 2).text


@pytest.mark.parametrize("path", ["/v1/moderations", "/v1/messages/batches", "/api/signout"])
def test_an_unknown_route_answers_in_its_apis_shape(smol, path):
    response = smol.post(path)
    assert (response.status_code, error_message(path, response.json())) == (404, f"Not Found: POST {path}")
