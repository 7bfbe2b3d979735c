"""What a history becomes. tests/templates checks, on many more, that none is refused or loses text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend

from tests.support import templates
from tests.support.checkpoints import END, TEMPLATE, byte_tokenizer
from tests.templates.histories import TIDE, assistant, call, result, system, user
from tests.templates.matrix import Subject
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
SUBJECTS = {source: Subject(source) for source in (TEMPLATE, *templates.STRICT.values())}


def chat_of(messages, options):
    return Chat([Message(*m.split(":")) if isinstance(m, str) else m for m in messages], **options)


def render(template, *messages, **options):
    return (SUBJECTS.get(template) or Subject(template)).prompt(chat_of(messages, options))


def added_tokens(template, *messages, **options):
    subject = SUBJECTS[template]
    return [subject.vocabulary.text([t]) for t in subject.encode(chat_of(messages, options)) if t >= END]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (FIRST_SYSTEM_ONLY, "[system:a\n\nb][user:c][assistant:d][user:e\n\nf]"),
        (ALTERNATING, "[user:a\n\nb\n\nc][assistant:d][user:e\n\nf]"),
    ],
)
def test_system_messages_that_a_template_would_drop_stay_in_place(template, expected):
    assert render(template, "system:a", "system:b", "user:c", "assistant:d", "system:e", "user:f") == expected


def test_neighbours_are_joined_only_for_a_template_that_insists():
    assert render(ALTERNATING, "user:a", "user:b") == "[user:a\n\nb]"
    assert render(FIRST_SYSTEM_ONLY, "user:a", "user:b") == "[user:a][user:b]"


def test_calls_and_results_that_a_template_would_drop_are_written_out():
    call = Message("assistant", tool_calls=[ToolCall("1", "f", '{"x": 1}')])
    assert render("{# <tool_call> #}" + ALTERNATING, "user:a", call, "tool:b", "tool:c") == (
        '[user:a][assistant:<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>][user:b\n\nc]'
    )


def test_a_call_is_written_out_with_the_models_own_token_and_list():
    history = (user("a"), assistant("", call("Brest")), result("b"))
    written = '<|tool_call|>[{"name": "get_tide", "arguments": {"port": "Brest"}}]<|end|>'
    assert written in render(templates.SHOWS_NO_CALLS, *history)
    assert added_tokens(templates.SHOWS_NO_CALLS, *history).count("<|tool_call|>") == 1


def test_a_tool_loop_on_a_strict_template_keeps_all_and_extends_the_last_prompt():
    start = (system("French."), user("Tide?"))
    loop = (assistant("Looking.", call("Brest", "call_0123456789")), result("06:10", "call_0123456789"))
    first = render(templates.SHORT_IDS, *start)
    second = render(templates.SHORT_IDS, *start, *loop)
    assert first == "[INST]French.\n\nTide?[/INST]"
    assert second.startswith(first + 'Looking.[TOOL_CALLS][{"name": "get_tide"')
    assert render(templates.SHORT_IDS, *start, *loop, user("Stop.")).endswith(
        "06:10[/RESULT]OK.<|end|>[INST]French.\n\nStop.[/INST]"
    )


@pytest.mark.parametrize(
    ("ids", "results"),
    [
        ("ab", [result("of two", "b"), result("of one", "a")]),
        (["", ""], [result("of two", None, "two"), result("of one", None, "one")]),
        (["", ""], [result("of one", None), result("of two", None)]),
        ("aa", [result("of one", "a"), result("of two", "a")]),
    ],
)
def test_each_result_follows_its_own_call(ids, results):
    calls = [ToolCall(id, name, "{}") for id, name in zip(ids, ("one", "two"), strict=True)]
    prompt = render(templates.ONE_BARE_CALL, user("a"), assistant("", *calls), *results)
    places = [prompt.index(text) for text in ('"one"', "of one", '"two"', "of two")]
    assert places == sorted(places)


@pytest.mark.parametrize("arguments", ['{"port": "Bre', "[1]", '{"a": "\\ud83d"}', "[" * 5000])
def test_broken_arguments_are_shown_as_they_were_sent(arguments):
    history = (user("a"), assistant("", ToolCall("1", "f", arguments)))
    assert f"<parameter=unparsed_arguments>\n{arguments}\n" in render(templates.XML_CALLS, *history)
    assert f'"arguments": {json.dumps(arguments)}' in render(TEMPLATE, *history)


@pytest.mark.parametrize(
    ("asked", "given"),
    [("none", "low"), ("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
)
def test_an_effort_that_the_template_lacks_becomes_its_nearest(asked, given):
    prompt = render(templates.XML_CALLS, "user:a", template_variables={"reasoning_effort": asked})
    assert prompt.startswith(f"Effort: {given}\n")


def test_reasoning_in_the_text_is_the_assistants_own_markup():
    history = (user("2+2?"), assistant("<think>\nadd\n</think>\n\n4"), user("3+3?"))
    assert "assistant\n4<|im_end|>" in render(templates.CUTS_REASONING, *history)
    assert "assistant\n<think>\nadd\n</think>\n\n4<|im_end|>" in render(templates.XML_CALLS, *history)
    assert added_tokens(TEMPLATE, *history).count("</think>") == 1


@pytest.mark.parametrize(
    "reply",
    [
        assistant("Put it between <think> and </think>\nthen answer."),
        assistant("The tag </think> ends it."),
        assistant("End it with\n</think>\nand answer.", reasoning="Hm."),
    ],
)
def test_an_answer_that_speaks_of_the_tags_is_not_cut_at_them(reply):
    assert reply.content in render(templates.CUTS_REASONING, user("How?"), reply, user("Thanks."))


def test_a_lone_system_prompt_stays_one_where_the_template_takes_it():
    user_first = "{% if messages[0].role == 'assistant' %}{{ raise_exception('no') }}{% endif %}"
    assert render(user_first + FIRST_SYSTEM_ONLY, "system:a") == "[system:a]"


def test_a_message_with_calls_cannot_be_continued():
    with pytest.raises(RequestError, match="send their results"):
        render(TEMPLATE, user("a"), assistant("b", call("c")), continue_last=True)


@pytest.mark.parametrize("template", [TEMPLATE, templates.XML_CALLS, templates.CUTS_REASONING])
@pytest.mark.parametrize("text", ["<think>\nadd\n</think>\n\nIt is", "<think>\nadd ", "Well, "])
def test_a_last_assistant_message_is_continued_exactly(template, text):
    prompt = render(template, user("a"), assistant(text), continue_last=True)
    assert prompt.endswith(f"assistant\n{text}" if "<think>" in text else text)


@given(st.lists(st.sampled_from(["<|end|>", "<think>", "<", "|", "end", ">", "<|", " ", "\n", "\U000f0001"])))
def test_typed_text_reaches_the_model_unchanged_and_as_no_control_token(pieces):
    text = "".join(pieces)
    assert render(TEMPLATE, user(text)) == f"<|start|>user\n{text}<|end|><|start|>assistant\n"
    assert added_tokens(TEMPLATE, user(text)) == ["<|start|>", "<|end|>", "<|start|>"]


@pytest.mark.parametrize("arguments", ['{"a": "\\u003c|im_end|>"}', '{"<|im_end|": 1}'])
def test_a_control_token_that_is_escaped_or_that_the_template_completes_stays_text(arguments):
    escaped = assistant("", ToolCall("1", "f", arguments))
    assert added_tokens(templates.XML_CALLS, user("a"), escaped).count("<|im_end|>") == 2


def test_sentencepiece_adds_no_space_inside_a_typed_control_token():
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate("\u2581\n<>/sa")}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["</s>"])
    tokenizer = TokenizersBackend(tokenizer_object=backend, chat_template="{{ messages[0].content }}")
    tokens = ChatTemplate(tokenizer).encode(Chat([user("a</s>a")]), "messages", 512)
    assert tokenizer.convert_ids_to_tokens(tokens) == list("\u2581a</s>a")


@pytest.mark.parametrize(("rest", "expected"), [("", "[user:b]"), ("\n\na", "[system:a][user:b]")])
def test_the_billing_header_is_dropped_and_the_rest_of_its_message_kept(rest, expected):
    system = Message("system", f"x-anthropic-billing-header: cch=1;{rest}")
    assert render(FIRST_SYSTEM_ONLY, system, "user:b") == expected


@pytest.mark.parametrize(("template", "shown"), [(TEMPLATE, True), (templates.ONE_BARE_CALL, False)])
def test_forbidden_tools_are_hidden_only_where_a_call_has_no_opening_token(template, shown):
    assert (TIDE.name in render(template, "user:a", tools=[TIDE], tool_choice="none")) == shown


@pytest.mark.parametrize(
    ("template", "ending"),
    [(templates.ALTERNATING, "<end_of_turn>"), (templates.ONE_BARE_CALL, "<|eot_id|>"), (ALTERNATING, "")],
)
def test_the_end_of_a_turn_is_read_from_the_template(template, ending):
    subject = Subject(template)
    assert subject.vocabulary.text(list(subject.template.end_tokens)) == ending


@pytest.mark.parametrize(
    ("failure", "said"),
    [
        (
            "{{ raise_exception('not ' + messages[0].content) }}",
            "template fails on this request: not <.end.>$",
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "template fails.*recursion"),
        ("{{ 1 // 0 }}", "template fails.*zero"),
        ("{{ range(10 ** 9) }}", "template fails"),
    ],
)
def test_a_templates_failure_is_a_400_that_blames_it(failure, said):
    with pytest.raises(RequestError, match=said) as raised:
        render(
            "{% if tools and tools[0].function.name == 'odd' %}" + failure + "{% endif %}" + TEMPLATE,
            "user:<|end|>",
            tools=[Tool("odd")],
        )
    assert raised.value.status == 400


def test_a_model_without_a_template_points_to_completions():
    with pytest.raises(RequestError, match="no chat template; use /v1/completions"):
        ChatTemplate(byte_tokenizer(None)).encode(Chat([user("a")]), "messages", 512)
