"""What a reply may hold beside its answer. The parser and the grammar are both built from this."""

import unicodedata
from dataclasses import dataclass, field, replace

from ..generation import Chat, Message, Tool
from .formats import ReasoningFormat, ToolFormat
from .vocabulary import Vocabulary

PROMPT_TAIL_TOKENS = 64  # enough to hold a reasoning tag and the white space after it, a byte to a token


@dataclass(frozen=True)
class ReplyShape:
    reasoning: ReasoningFormat | None = None  # None: no reasoning is looked for
    starts_reasoning: bool = False  # the prompt has already opened it
    tool_format: ToolFormat | None = None  # None: no call is looked for
    tools: list[Tool] = field(default_factory=list)  # those that may be called
    single_call: bool = False  # the reply ends with its first call
    barred_tools: frozenset[str] = frozenset()  # the model is shown these, but may not call them
    continues_reasoning: bool = False  # the prompt holds some of it, so white space at the start is text
    answer_tags: tuple[str, str] | None = None  # the prompt closed reasoning whose answer stands in these
    constrained: bool = False  # a grammar holds the reply, so its calls are well formed and need no repair
    starts_answer: bool = False  # the prompt ends inside a message of Harmony's final channel

    @property
    def channels(self) -> bool:
        """The reply is in the Harmony format."""
        has_calls = self.tool_format is not None and self.tool_format.body == "harmony"
        return has_calls or (self.reasoning is not None and self.reasoning.channels)

    @property
    def markers(self) -> frozenset[str]:
        """The tags that the parser must see, even where they are special tokens."""
        formats = [format for format in (self.reasoning, self.tool_format) if format]
        return frozenset(self.answer_tags or ()).union(*(format.markers for format in formats))

    def tool(self, name: str) -> Tool | None:
        return next((tool for tool in self.tools if tool.name == name), None)


def reply_shape(
    chat: Chat,
    prompt: list[int],
    vocabulary: Vocabulary,
    reasoning: ReasoningFormat | None,
    tool_format: ToolFormat | None,
) -> ReplyShape:
    tools = chat.callable_tools
    shape = ReplyShape(
        tool_format=tool_format if tools else None,
        tools=tools,
        single_call=not chat.parallel_tool_calls or chat.required_tool is not None,
        barred_tools=frozenset(tool.name for tool in chat.tools) - {tool.name for tool in tools},
    )
    if not reasoning:
        return shape
    begun = chat.messages[-1] if chat.continue_last and chat.messages else Message("assistant")
    # No token is shorter than a byte, so these cover the message.
    length = len((begun.reasoning + begun.content).encode(errors="replace")) + PROMPT_TAIL_TOKENS
    return with_reasoning(shape, reasoning, begun, vocabulary.text(prompt[-length:]))


def with_reasoning(shape: ReplyShape, tags: ReasoningFormat, begun: Message, tail: str) -> ReplyShape:
    """Work out whether the prompt ends before the reasoning, inside it or after it.

    `begun` is as much of the reply as the prompt holds, and `tail` is the prompt's end. Only tags in that
    message, or straight before it, count: a template may open the reasoning there, or close it to switch
    it off. Any other tag belongs to an earlier turn.
    """
    content = comparable(begun.content)
    thought = comparable(begun.reasoning)
    before = comparable(tail).removesuffix(content)
    if content.startswith(tags.open) and tags.close not in content:
        thought = content.removeprefix(tags.open).removeprefix(tags.label)
    elif tags.close in content or before.endswith(tags.close):
        if tags.channels:
            return replace(shape, reasoning=tags, starts_answer=True)
        if tags.label:  # Gemma may open its channel again, and the label is no answer
            return replace(shape, reasoning=tags)
        return replace(shape, answer_tags=tags.answer_tags)
    elif before.removesuffix(thought).endswith(tags.opening):
        thought += content
    else:
        return replace(shape, reasoning=tags)
    return replace(shape, reasoning=tags, starts_reasoning=True, continues_reasoning=bool(thought))


def comparable(text: str) -> str:
    """The text without what may change on its way into tokens: templates trim, and tokenizers normalise."""
    # A character at a time, since sorting a run of combining marks takes quadratic time.
    decomposed = "".join(unicodedata.normalize("NFKD", character) for character in text)
    return "".join(part for part in decomposed if not (part.isspace() or unicodedata.combining(part)))
