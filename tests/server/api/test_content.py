"""Blocks other than plain text, and tools that the model cannot call."""

import base64

import pytest

from tests.support.apis import ask, error_message, request_body
from tokometer.api.anthropic import AnthropicMessage
from tokometer.api.ollama import OllamaChat
from tokometer.api.openai_chat import ChatCompletion
from tokometer.api.openai_responses import OpenAiResponse

USER = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Hello"}
TEXT = {"type": "text", "text": "the words"}
ENCODED = base64.b64encode("\ufeffthe words".encode()).decode()
ADAPTERS = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/responses": OpenAiResponse,
    "/v1/messages": AnthropicMessage,
    "/api/chat": OllamaChat,
}
IMAGES = {
    "/v1/chat/completions": {"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
    "/v1/responses": {"content": [{"type": "input_image", "image_url": "data:,"}]},
    "/v1/messages": {"content": [{"type": "image", "source": {}}]},
    "/api/chat": {"images": ["AAAA"]},
}
FUNCTION = {"type": "function", "name": "add", "function": {"name": "add"}}


def messages_of(path, *messages):
    return ADAPTERS[path](request_body(path, list(messages), 1, False), "id").generation.source.messages


@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "the words"}},
        {"type": "document", "source": {"type": "content", "content": [TEXT]}, "title": "A"},
        {"type": "document", "source": {"type": "base64", "media_type": "text/plain", "data": ENCODED}},
        {"type": "search_result", "source": "kb", "title": "A", "content": [TEXT]},
        {"type": "tool_reference", "tool_name": "the words"},
        {"type": "file", "file": {"filename": "a.md", "file_data": f"data:text/markdown;base64,{ENCODED}"}},
        {"type": "input_file", "filename": "a.txt", "file_data": ENCODED},
        {"type": "input_file", "file_data": "data:text/plain,the%20words"},
        {"type": "resource", "resource": {"uri": "file:///a", "text": "the words"}},
        {"type": "input_file", "filename": "a.ts", "file_data": f"data:video/mp2t;base64,{ENCODED}"},
        {"type": "json", "data": {"a": "the words"}},
        {"type": "compaction", "content": "the words"},
        {"type": "mcp_tool_result", "tool_use_id": "1", "content": [TEXT]},
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "the words"}},
        {
            "type": "web_search_tool_result",
            "content": [{"type": "web_search_result", "title": "the words", "encrypted_content": "secret"}],
        },
        {
            "type": "bash_code_execution_tool_result",
            "content": {
                "type": "result",
                "stdout": "the words",
                "content": [{"type": "out", "file_id": "f"}],
            },
        },
    ],
    ids=lambda block: block["type"],
)
def test_a_block_that_holds_text_is_read_as_text(block):
    in_a_result = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
    for path, part in [*((path, block) for path in ADAPTERS), ("/v1/messages", in_a_result)]:
        [message] = messages_of(path, USER | {"content": [part]})
        assert "the words" in message.content
        assert "secret" not in message.content
        assert "\ufeff" not in message.content
        assert message.left_out is None


def test_a_zero_in_a_result_is_kept():
    [message] = messages_of("/v1/messages", REPLY | {"content": [{"type": "result", "return_code": 0}]})
    assert message.content == '{"return_code":0}'


@pytest.mark.parametrize("path", ADAPTERS)
@pytest.mark.parametrize("kind", ["", "tool"])
def test_a_tool_with_a_schema_is_offered_whatever_its_type(path, kind):
    tool = FUNCTION | {"type": kind, "parameters": {}, "input_schema": {}}
    chat = ADAPTERS[path](request_body(path, "Hi", 1, False, tools=[tool]), "id").generation.source
    assert ([tool.name for tool in chat.tools], chat.has_built_in_tools) == (["add"], False)


def test_thinking_among_the_parts_is_reasoning():
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, TEXT]
    [message] = messages_of("/v1/chat/completions", REPLY | {"content": parts})
    assert (message.reasoning, message.content) == ("Hm.", "the words")


@pytest.mark.parametrize(
    ("block", "said"),
    [
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "holds a sound"),
        ({"type": "file", "file": {"file_data": "data:application/pdf;base64,JVBERi0x"}}, "is not text"),
        ({"type": "file", "file": {"filename": "a.pdf", "file_data": "JVBERi0x"}}, "is not text"),
        ({"type": "file", "file": {"file_data": "data:text/plain;base64,/w=="}}, "is not UTF-8"),
        ({"type": "document_url", "document_url": "data:application/pdf;base64,JVBERi0x"}, "holds a file"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "a link to a file"),
        ({"type": "file", "file": {"file_data": "A"}}, "base64"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(scripted, block, said):
    response = scripted.chat([USER | {"content": [block]}])
    assert response.status_code == 400
    assert said in response.json()["error"]["message"]


@pytest.mark.parametrize("path", IMAGES)
def test_the_model_is_told_that_an_earlier_image_was_left_out(scripted, path):
    history = [USER | IMAGES[path], REPLY, USER]
    assert "An image was left out" in messages_of(path, *history)[0].content
    assert "Sure." in ask(scripted, path, history, 20).text


def test_an_agent_goes_on_after_a_tool_returns_an_image(scripted):
    call = {"type": "tool_use", "id": "1", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1"} | IMAGES["/v1/messages"]
    history = [USER, REPLY | {"content": [call]}, USER | {"content": [result]}]
    assert "An image was left out" in messages_of("/v1/messages", *history)[-1].content
    assert "Sure." in ask(scripted, "/v1/messages", history, 20).text


@pytest.mark.parametrize("path", ADAPTERS)
def test_tools_are_left_out_for_a_template_that_has_none_with_one_warning(smol, path):
    tool = FUNCTION | {"type": "custom"} if path == "/v1/messages" else FUNCTION
    answer = ask(smol, path, "Hi", tools=[tool])
    assert answer.text == ask(smol, path, "Hi").text
    smol.done(answer.id)
    assert len(smol.lines("template does not support tools")) == 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_built_in_tools_are_left_out_unless_a_call_is_required(scripted, path):
    tool = FUNCTION | {"type": "custom"} if path == "/v1/messages" else FUNCTION
    tools = [{"type": "web_search_20250305"}, tool]
    answer = ask(scripted, path, "Hi", 20, tools=tools)
    assert (
        scripted.done(answer.id)["prompt"]
        == scripted.done(ask(scripted, path, "Hi", tools=[tool]).id)["prompt"]
    )
    assert len(scripted.lines("runs no built-in tools")) == 1

    required = {"type": "any"} if path == "/v1/messages" else "required"
    response = scripted.post(path, **request_body(path, "Hi", 4, False, tools=tools, tool_choice=required))
    assert response.status_code == 400
    assert "set tool_choice to auto" in error_message(path, response.json())
