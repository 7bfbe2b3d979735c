"""The checks of the matrix. They run the server's own template, parser and grammar on a byte tokenizer."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from jinja2 import TemplateError
from llguidance import LLMatcher, LLTokenizer

from tests.support.checkpoints import END, byte_tokenizer
from tests.support.replies import calls_of
from tokometer.chat import harmony
from tokometer.chat.constraints import ConstraintWriter, demand_of
from tokometer.chat.formats import HARMONY, write_calls
from tokometer.chat.shape import reply_shape
from tokometer.chat.tables import ReplyTables
from tokometer.chat.template import ChatTemplate
from tokometer.chat.transcriber import Transcriber
from tokometer.chat.vocabulary import Vocabulary
from tokometer.generation import Chat, Generation, Message, Reply, Tool, ToolCall
from tokometer.models.checkpoint import with_reply_ends

from .histories import LOOP, PLAIN, TIDE, TOOLS, assistant, call, chats, result, system, user

CONTEXT = 1 << 20
# A template comes without its tokenizer. These spellings are special tokens in the families that use them.
BAR = "[|\uff5c]"
SPECIAL = re.compile(rf"<{BAR}[^<>\s'\"]+{BAR}>|\[/?[A-Z_]{{4,}}\]|<(?:start|end)_of_turn>")
GEMMA_SPECIAL = re.compile(r'<\|\w+>|<\w+\|>|<\|"\|>')
MARK = re.compile(r"mark[0-9a-f]{4}")
WORD = re.compile(r"w[0-9A-Z]w")
ARGUMENTS = {
    "plain values": (TIDE.name, {"port": "Brest", "days": 2}),
    "no arguments": ("ping", {}),
    "digits in a string": (TIDE.name, {"port": "0012"}),
    "lines and quotes": (TIDE.name, {"port": '  "São"\n\tPaulo\\\n'}),
    "a closing tag in a string": (TIDE.name, {"port": "a </tool_call> b"}),
    "types behind references": ("book", {"level": "high", "when": {"day": 3}}),
    "optional strings": ("book", {"note": "quiet", "berth": "12"}),
    "a boolean and a null": ("book", {"note": None, "paid": True}),
    "a list": ("book", {"crew": ["Ann", "Bo"]}),
}


class Subject:
    """One template, as the server would hold it."""

    def __init__(self, source):
        found = {*SPECIAL.findall(source), *GEMMA_SPECIAL.findall(source)}
        if harmony.CALL in found:  # the model writes these, and a template may not
            found |= {harmony.CONSTRAIN, harmony.RETURN}
        self.special = sorted(found - {"<|end|>", "<|start|>"})
        self.tokenizer = byte_tokenizer(source, special=self.special)
        self.tokenizer.bos_token = "<|start|>"
        self.template = ChatTemplate(self.tokenizer)
        self.vocabulary = Vocabulary(self.tokenizer)
        self.tool_format = self.template.tool_format if self.template.takes_tools else None
        self.stop_tokens = self.template.end_tokens | with_reply_ends(frozenset({END}), self.tokenizer)
        self.channels = self.template.reasoning_format is HARMONY

    @cached_property
    def grammar_tokenizer(self):
        return LLTokenizer(self.tokenizer.backend_tokenizer.to_str(), eos_token=sorted(self.stop_tokens))

    def encode(self, chat):
        return self.template.encode(chat, "messages", CONTEXT)

    def prompt(self, chat):
        return self.vocabulary.text(self.encode(chat))

    def shape(self, chat):
        formats = (self.template.reasoning_format, self.tool_format)
        return reply_shape(chat, self.encode(chat), self.vocabulary, *formats)

    def reference(self, messages, **options):
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def read(self, chat, text, finish="stop"):
        shape = replace(self.shape(chat), constrained=chat.tool_choice == "required")
        transcriber = Transcriber(self.vocabulary, self.stop_tokens, ReplyTables(shape), shape, True)
        events = [event for token in self.tokenizer.encode(text) for event in transcriber.feed(token)]
        reply = Reply()
        for event in events + transcriber.finish(finish)[0]:
            reply.add(event)
        return reply

    def opening(self, chat):
        """What the model writes before its answer: the end of any reasoning that the prompt has opened."""
        return f"Hm.\n{self.template.reasoning_format.close}\n\n" if self.shape(chat).starts_reasoning else ""

    def said(self, text, channel=harmony.FINAL):
        """The text as the model writes it to the user."""
        if not (self.channels and text):
            return text
        return harmony.header(channel) + text + ("" if channel == harmony.FINAL else harmony.NEXT_MESSAGE)

    def written(self, calls):
        """Calls as the template itself shows them, which is how the model was taught to write them."""
        shown = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
            for call in calls
            for arguments in [json.loads(call.arguments)]
        ]
        turns = [
            {"role": "user", "content": "w1w"},
            {"role": "assistant", "content": "", "tool_calls": shown},
        ]
        with suppress(TemplateError):
            turn = self.reference(turns, tools=[]).rpartition("w1w")[2]
            start = turn.find("{" if self.tool_format.bare else self.tool_format.open)
            if self.channels:  # the prompt holds the start, and the template shows only one call a turn
                start = start + len(harmony.START + harmony.ROLE) if len(calls) == 1 else -1
            if start >= 0:
                end = max(turn.rfind(self.vocabulary.text([token])) for token in self.stop_tokens)
                return turn[start:end].rstrip()
        return write_calls(calls, self.tool_format)


def check_history(subject, chat):
    prompt = subject.prompt(chat)
    said = [text for m in chat.messages for text in (m.content, *(call.arguments for call in m.tool_calls))]
    words = sorted(WORD.findall(" ".join(said)))
    assert sorted(WORD.findall(prompt)) == words, f"lost or doubled text: {prompt[-200:]}"
    assert not MARK.search(prompt), f"a mark was left in: {prompt[-200:]}"
    places = [prompt.index(word) for word in words if word[1].isdigit()]
    assert places == sorted(places), f"out of order: {prompt[-200:]}"
    if chat.tools and subject.tool_format:
        assert all(tool.name in prompt for tool in chat.tools), "lost a tool"


def check_unchanged(subject, messages):
    given = [{"role": message.role, "content": message.content} for message in messages]
    try:
        expected = subject.reference(given, add_generation_prompt=True)
    except TypeError:  # the template needs a list of tools
        expected = subject.reference(given, tools=[], add_generation_prompt=True)
    assert subject.encode(Chat(messages)) == subject.tokenizer.encode(expected)


def check_reasoning_kept(subject):
    """A template that shows the reasoning before a call is given it."""
    function = {"name": TIDE.name, "arguments": {"port": "Brest"}}
    calling = {"role": "assistant", "content": "", "reasoning_content": "wRw", "thinking": "wRw"}
    calling["tool_calls"] = [{"id": "abcDEF123", "type": "function", "function": function}]
    shown = False
    for content in ("", [{"type": "thinking", "thinking": "wRw"}]):
        with suppress(TemplateError, TypeError):
            turns = [{"role": "user", "content": "a"}, calling | {"content": content}]
            text = subject.reference(turns, tools=[])
            shown |= bool(re.search(r"""(?<!['"])wRw""", text))  # and not as Python or JSON writes the list
    history = [user("a"), assistant("", call("Brest"), reasoning="wRw"), result("b")]
    assert ("wRw" in subject.prompt(Chat(history, TOOLS))) == shown


def check_efforts_differ(subject):
    """For a template that reads the effort."""
    prompts = {
        subject.prompt(Chat([user("a")], thinking=True, template_variables={"reasoning_effort": effort}))
        for effort in ("minimal", "max")
    }
    assert len(prompts) == 2


def check_continued(subject, text):
    prompt = subject.prompt(Chat([user("w1w"), assistant(text)], continue_last=True))
    assert "w1w" in prompt
    assert prompt.endswith("w2w")
    turn = prompt.rpartition("w1w")[2]
    assert turn.count("<think>") <= 1, turn
    assert ("Hm." in turn) == ("Hm." in text), turn


def check_control_tokens(subject):
    """Control tokens in each place where a client can write change no control token of the prompt."""

    def control_tokens(text, said):
        schema = {"type": "object", "properties": {text: {"type": "string", "description": text}}}
        typed_call = ToolCall("abcDEF123", "f", json.dumps({text: text}))
        messages = [
            system(text),
            user(text),
            assistant(said, typed_call),
            result(text),
            Message("user", text, name=text),
        ]
        tokens = subject.encode(Chat(messages, [Tool("f", text, schema)]))
        assert text in subject.vocabulary.text(tokens)
        return [token for token in tokens if token in control]

    tags = [tag for tag in ("<think>", "</think>", "<tool_call>") if tag in subject.template.source]
    control = set(subject.tokenizer.convert_tokens_to_ids([*subject.special, *tags, "<|end|>"]))
    typed = "".join([*subject.special, *tags, "<|end|>"]).replace("/think", "/ think")  # SmolLM3's switch
    assert control_tokens(typed, "<|end|>") == control_tokens("plain", "plain")


def check_end_of_turn(subject):
    """The first control token after a reply ends it. In Harmony that ends only a message."""
    if subject.channels:
        assert {subject.vocabulary.text([token]) for token in subject.stop_tokens} == {
            harmony.CALL,
            harmony.RETURN,
        }
        return
    prompt = subject.prompt(Chat(PLAIN["two rounds"]))
    after = subject.tokenizer.encode(prompt.partition("w2w")[2].lstrip())
    assert after[0] in subject.stop_tokens, subject.vocabulary.text(after)


def check_answer(subject, text):
    chat = Chat([user("w1w")], TOOLS if subject.tool_format else [])
    reply = subject.read(chat, subject.opening(chat) + subject.said(text))
    assert (reply.text, reply.tool_calls) == (text, [])


def check_reasoning(subject, messages):
    chat = Chat(messages, thinking=True)
    tags = subject.template.reasoning_format
    answer = "Four.".join(tags.answer_tags) if tags.answer_tags else "Four."
    opening = f"{tags.opening}\n" if tags.label else tags.open
    reply = subject.read(chat, (subject.opening(chat) or f"{opening}Hm.{tags.close}") + answer)
    assert (reply.reasoning, reply.text) == ("Hm.", "Four.")


def check_calls(subject, calls, before=""):
    chat = Chat([user("w1w")], TOOLS)
    written = subject.written([ToolCall("abcDEF123", name, json.dumps(given)) for name, given in calls])
    reply = subject.read(chat, subject.opening(chat) + subject.said(before, harmony.COMMENTARY) + written)
    assert calls_of(reply) == calls, written
    assert reply.text == before.strip()


def check_unclosed_call(subject):
    chat = Chat([user("w1w")], TOOLS)
    written = subject.written([call("Brest")]).removesuffix(subject.tool_format.close)
    reply = subject.read(chat, subject.opening(chat) + written)
    assert (reply.text, calls_of(reply)) == ("", [(TIDE.name, {"port": "Brest"})])


def check_cut_call(subject):
    chat = Chat([user("w1w")], TOOLS)
    written = subject.written([call("Brest")]).partition("est")[0]
    reply = subject.read(chat, subject.opening(chat) + written, "length")
    assert (reply.text, reply.tool_calls) == (written, [])


def check_required_call(subject, name, arguments):
    """The grammar allows the call and then the reply's end, and the parser reads it back."""
    chat = Chat([user("w1w")], TOOLS, tool_choice="required")
    demand = demand_of(Generation(chat), subject.shape(chat))
    grammar = ConstraintWriter(demand, subject.vocabulary.added_token).write().grammar
    text = subject.opening(chat) + write_calls(
        [ToolCall("abcDEF123", name, json.dumps(arguments, ensure_ascii=False))], subject.tool_format
    )
    matcher = LLMatcher(subject.grammar_tokenizer, grammar, log_level=0)
    assert matcher.consume_tokens(subject.tokenizer.encode(text)), text
    assert matcher.is_accepting(), text
    assert calls_of(subject.read(chat, text)) == [(name, arguments)]


def histories(subject):
    for name, chat in chats():
        yield name, partial(check_history, subject, chat)
    for name, messages in PLAIN.items():
        yield f"{name}, as in transformers", partial(check_unchanged, subject, messages)
    yield "a continued answer", partial(check_continued, subject, "It is w2w")
    yield (
        "continued after reasoning",
        partial(check_continued, subject, "<think>\nHm.\n</think>\n\nIt is w2w"),
    )
    yield "continued inside reasoning", partial(check_continued, subject, "<think>\nHm. w2w")
    yield "reasoning before a call", partial(check_reasoning_kept, subject)
    if "reasoning_effort" in subject.template.source:
        yield "efforts differ", partial(check_efforts_differ, subject)
    yield "typed control tokens", partial(check_control_tokens, subject)


def replies(subject):
    yield "the end of the turn", partial(check_end_of_turn, subject)
    yield "an answer", partial(check_answer, subject, "High tide is at 06:10.")
    yield "an answer in JSON", partial(check_answer, subject, '{"name": "Pat", "age": 31}')
    if subject.template.reasoning_format:
        yield "reasoning", partial(check_reasoning, subject, [user("w1w")])
        yield "reasoning after a result", partial(check_reasoning, subject, LOOP)
    if not subject.tool_format:
        return
    for name, made in ARGUMENTS.items():
        yield name, partial(check_calls, subject, [made])
        if "</tool_call>" not in str(
            made
        ):  # the tokenizer would make a token of it, which no string can hold
            yield f"{name}, required", partial(check_required_call, subject, *made)
    yield "two calls", partial(check_calls, subject, list(ARGUMENTS.values())[:2])
    yield "a call cut short", partial(check_cut_call, subject)
    if subject.tool_format.close:
        yield "a call with no closing tag", partial(check_unclosed_call, subject)
    if not subject.tool_format.bare:
        yield (
            "text before a call",
            partial(check_calls, subject, [ARGUMENTS["plain values"]], "Let me look.\n"),
        )


def cells(subject):
    """Each cell's kind and name, and a check that raises if the cell fails."""
    for kind in (histories, replies):
        for name, check in kind(subject):
            yield kind.__name__, name, check
