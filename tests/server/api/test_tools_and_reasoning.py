"""The form that each API gives a scripted reply: reasoning, a word, and two calls."""

import json

import anthropic
import ollama
import openai
import pytest

from tests.support.apis import ask
from tests.support.checkpoints import save_scripted
from tests.support.server import serving

USER = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLS = [("add", {"x": 1}), ("sub", {})]


def choice_of(server, **body):
    return server.chat(USER, **{"tools": TOOLS, "max_tokens": 99} | body).json()["choices"][0]


def test_chat_completions(scripted):
    reply = scripted.chat(USER, tools=TOOLS, max_tokens=99).json()
    [choice] = reply["choices"]
    message = choice["message"]
    assert (message["reasoning_content"], message["content"], choice["finish_reason"]) == (
        "Let me see.",
        "Sure.",
        "tool_calls",
    )
    assert [
        (call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in message["tool_calls"]
    ] == CALLS
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 2}  # those between the tags
    assert scripted.done(reply["id"])["finish"] == "tool_calls"


def test_streamed_calls_have_an_index_an_id_and_string_arguments(scripted):
    chunks = ask(scripted, "/v1/chat/completions", "Hi", 99, True, tools=TOOLS).payloads
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert [(call["index"], call["function"]) for call in calls] == [
        (0, {"name": "add", "arguments": '{"x": 1}'}),
        (1, {"name": "sub", "arguments": "{}"}),
    ]
    assert len({call["id"] for call in calls}) == 2


def test_running_out_of_tokens_inside_a_call_finishes_with_length(scripted):
    choice = choice_of(scripted, max_tokens=8)
    assert (choice["finish_reason"], choice["message"]["content"]) == (
        "length",
        'Sure.\n<tool_call>{"name": "add",' + " ",
    )
    assert "tool_calls" not in choice["message"]


def test_tool_choice_none_and_no_parallel_calls(scripted):
    message = choice_of(scripted, tool_choice="none", max_tokens=9)["message"]
    assert "tool_calls" not in message
    assert message["content"].startswith("Sure.")
    assert "<tool_call>" not in message["content"]
    choice = choice_of(scripted, parallel_tool_calls=False)
    assert (len(choice["message"]["tool_calls"]), choice["finish_reason"]) == (1, "tool_calls")


def test_a_tool_is_called_only_if_it_is_allowed(tmp_path):
    """The call is one token, because a grammar spells the bytes that it forces in tokens that it picks."""
    script = ["\n", "<tool_call>", '{"name": "add", "arguments": {"x": 1}}', "</tool_call>", "<|end|>"]
    add, sub = tools = [*TOOLS, {"type": "function", "function": {"name": "sub"}}]

    def reply(allowed):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [allowed]}}
        return choice_of(server, tools=tools, tool_choice=choice, temperature=0)["message"]

    with serving(save_scripted(tmp_path, script)) as server:
        assert [call["function"]["name"] for call in reply(add)["tool_calls"]] == ["add"]
        steered = json.dumps(reply(sub))
    assert "sub" in steered
    assert "add" not in steered


@pytest.mark.parametrize(("stop", "content"), [(["see", "re."], "Su"), (["</think>"], "")])
def test_of_the_stop_strings_only_its_closing_tag_ends_the_reasoning(scripted, stop, content):
    choice = choice_of(scripted, stop=stop)
    message = choice["message"]
    assert (message["reasoning_content"], message["content"] or "", choice["finish_reason"]) == (
        "Let me see.",
        content,
        "stop",
    )


@pytest.mark.parametrize(
    "switch", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_reasoning_can_be_switched_off(scripted, switch):
    assert choice_of(scripted, **switch)["message"].keys() == {"role", "content", "tool_calls"}


def test_reasoning_is_closed_at_once_if_the_template_ignores_the_switch(scripted):
    ignored = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": "ignored"}}
    message = choice_of(scripted, **ignored)["message"]
    assert (message.get("reasoning_content"), message["content"]) == (None, "Sure.")


def test_a_null_template_variable_is_absent(scripted):
    switch = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": None}}
    counts = [scripted.chat(USER, **options).json()["usage"]["prompt_tokens"] for options in (switch, {})]
    assert counts[0] == counts[1] + 2  # the template's <think></think>


def test_a_strict_tool_is_held_to_its_schema_when_the_model_chooses_to_call(scripted):
    parameters = {"type": "object", "properties": {"x": {"const": 7}}, "required": ["x"]}
    tools = [{"type": "function", "function": FUNCTION | {"parameters": parameters, "strict": True}}]
    # Off its script the model has no preferences, and would pad.
    space = scripted.post("/tokenize", content=" \n\t").json()["tokens"]
    options = {"tools": tools, "parallel_tool_calls": False, "logit_bias": dict.fromkeys(space, -1)}
    message = choice_of(scripted, **options)["message"]
    assert (message["reasoning_content"], message["content"]) == ("Let me see.", "Sure.")
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "add", "arguments": '{"x": 7}'}]


def test_a_schema_applies_after_the_reasoning(scripted):
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [[1]]}}}
    message = choice_of(scripted, tools=None, response_format=schema)["message"]
    assert (message["reasoning_content"], json.loads(message["content"])) == ("Let me see.", [1])


def test_anthropic_blocks(scripted):
    options = {
        "model": "any",
        "messages": USER,
        "max_tokens": 99,
        "tools": [{"name": "add", "input_schema": FUNCTION["parameters"]}],
    }
    with anthropic.Anthropic(base_url=scripted.url, api_key="none") as client:
        with client.messages.stream(**options, thinking={"type": "adaptive"}) as stream:
            assert [event.index for event in stream if event.type == "content_block_start"] == [0, 1, 2, 3]
            streamed = stream.get_final_message()
        whole = client.messages.create(**options, thinking={"type": "adaptive"})
        brief = client.messages.create(**options, thinking={"type": "enabled", "budget_tokens": 1})
        stopped = client.messages.create(**options, stop_sequences=["re."])
    for message in (streamed, whole):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Let me see.", "Sure.", "tool_use")
        assert [(call.name, call.input) for call in calls] == CALLS
    assert brief.content[0].thinking == "Let me"
    assert (stopped.content[0].text.strip(), stopped.stop_reason, stopped.stop_sequence) == (
        "Su",
        "stop_sequence",
        "re.",
    )


def test_anthropic_thinking_can_be_omitted(scripted):
    thinking = {"type": "adaptive", "display": "omitted"}
    blocks = ask(scripted, "/v1/messages", "Hi", 5, thinking=thinking).payloads[0]["content"]
    assert blocks == [{"type": "thinking", "thinking": "", "signature": ""}, {"type": "text", "text": "Sure"}]


def test_responses_items(scripted):
    options = {"model": "any", "input": "Hi", "tools": [{"type": "function", **FUNCTION}]}
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="none") as client:
        with client.responses.stream(**options) as stream:
            numbers = [event.sequence_number for event in stream]
            streamed = stream.get_final_response()
        whole = client.responses.create(**options)
        cut = client.responses.create(**options, max_output_tokens=2)
    assert numbers == list(range(len(numbers)))
    for response in (streamed, whole):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text, response.status) == (
            "Let me see.",
            "Sure.",
            "completed",
        )
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    openai.types.responses.Response.model_validate(whole.to_dict())
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_ollama_messages_and_durations(scripted):
    with ollama.Client(scripted.url) as client:
        reply = client.chat("any", USER, tools=TOOLS, think=True)
    assert (reply.message.thinking, reply.message.content, reply.done_reason) == (
        "Let me see.",
        "Sure.",
        "stop",
    )
    assert [(call.function.name, call.function.arguments) for call in reply.message.tool_calls] == CALLS
    entry = scripted.http.get("/v1/requests?limit=1").json()["entries"][0]
    durations = [reply.load_duration, reply.prompt_eval_duration, reply.eval_duration]
    assert durations == pytest.approx(
        [entry[f"{phase}_seconds"] * 1e9 for phase in ("queue", "prefill", "decode")], abs=1000
    )
    assert (reply.total_duration, reply.eval_count) == (sum(durations), entry["completion_tokens"])
