import pytest

from tests.support.checkpoints import TEMPLATE, byte_tokenizer
from tokometer.chat.template import ChatTemplate
from tokometer.errors import RequestError
from tokometer.generation import Chat, Message, Tool, ToolCall

TURN = "[{{ m.role }}:{{ m.content }}]"
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}" + TURN + "{% endfor %}"
)
FIRST_SYSTEM_ONLY = (
    "{% for m in messages %}{% if loop.first or m.role != 'system' %}" + TURN + "{% endif %}{% endfor %}"
)


def render(template, *messages, **options):
    tokenizer = byte_tokenizer(template)
    messages = [Message(*message.split(":")) if isinstance(message, str) else message for message in messages]
    return tokenizer.decode(ChatTemplate(tokenizer).encode(Chat(messages, **options), "messages", 512))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (FIRST_SYSTEM_ONLY, "[system:a\n\nb][user:c][assistant:d][user:e\n\nf]"),
        (ALTERNATING, "[user:a\n\nb\n\nc][assistant:d][user:e\n\nf]"),
    ],
)
def test_system_messages_that_a_template_would_drop_stay_in_place(template, expected):
    assert render(template, "system:a", "system:b", "user:c", "assistant:d", "system:e", "user:f") == expected


def test_calls_and_results_that_a_template_would_drop_are_written_out():
    call = Message("assistant", tool_calls=[ToolCall("1", "f", '{"x": 1}')])
    assert render("{# <tool_call> #}" + ALTERNATING, "user:a", call, "tool:b", "tool:c") == (
        '[user:a][assistant:<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>][user:b\n\nc]'
    )


@pytest.mark.parametrize(("rest", "expected"), [("", "[user:b]"), ("\n\na", "[system:a][user:b]")])
def test_the_billing_header_is_dropped_and_the_rest_of_its_message_kept(rest, expected):
    system = Message("system", f"x-anthropic-billing-header: cch=1;{rest}")
    assert render(FIRST_SYSTEM_ONLY, system, "user:b") == expected


@pytest.mark.parametrize(("sign", "shown"), [("<tool_call>", "1"), ("<|start_header_id|>", "0")])
def test_forbidden_tools_are_hidden_only_where_a_call_has_no_opening_token(sign, shown):
    template = "{{ (tools or []) | length }}{{ tools | tojson }}{# " + sign + " #}"
    assert render(template, "user:a", tools=[Tool("f")], tool_choice="none").startswith(shown)


def test_a_last_assistant_message_can_be_continued():
    assert render(TEMPLATE, "user:a", "assistant:Well", continue_last=True).endswith("assistant\nWell")


@pytest.mark.parametrize(
    ("template", "options", "said"),
    [
        (None, {}, "no chat template"),
        (ALTERNATING, {}, "roles must alternate"),
        (TEMPLATE, {"tools": [Tool("f", parameters={"<|end|>": 1})]}, "control token"),
    ],
)
def test_what_cannot_be_rendered_is_a_clear_error(template, options, said):
    with pytest.raises(RequestError, match=said):
        render(template, "user:a", "user:b", **options)
