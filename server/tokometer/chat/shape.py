"""What a reply may hold beside its answer. The parser and the grammar are both built from this."""

from dataclasses import dataclass, field

from ..generation import Chat, Tool
from .formats import ReasoningFormat, ToolFormat
from .vocabulary import Vocabulary

PROMPT_TAIL_TOKENS = 8  # enough to hold a reasoning tag and the white space after it


@dataclass(frozen=True)
class ReplyShape:
    reasoning: ReasoningFormat | None = None  # None: no reasoning is looked for
    starts_reasoning: bool = False  # the prompt has already opened it
    tool_format: ToolFormat | None = None  # None: no call is looked for
    tools: list[Tool] = field(default_factory=list)  # those that may be called
    single_call: bool = False  # the reply ends with its first call

    @property
    def markers(self) -> frozenset[str]:
        """The tags that the parser must see, even where they are special tokens."""
        reasoning = frozenset({self.reasoning.open, self.reasoning.close} if self.reasoning else ())
        return reasoning | self.tool_format.markers if self.tool_format else reasoning


def reply_shape(
    chat: Chat,
    prompt: list[int],
    vocabulary: Vocabulary,
    reasoning: ReasoningFormat | None,
    tool_format: ToolFormat | None,
) -> ReplyShape:
    # A template may end the prompt by opening the reasoning, or by closing it to switch it off.
    tail = vocabulary.text(prompt[-PROMPT_TAIL_TOKENS:]).rstrip()
    return ReplyShape(
        reasoning=None if reasoning and tail.endswith(reasoning.close) else reasoning,
        starts_reasoning=bool(reasoning and tail.endswith(reasoning.open)) and not chat.continue_last,
        tool_format=tool_format if chat.callable_tools else None,
        tools=chat.callable_tools,
        single_call=not chat.parallel_tool_calls or chat.required_tool is not None,
    )
