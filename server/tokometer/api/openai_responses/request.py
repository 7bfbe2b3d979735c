"""The fields of a request, and the Generation that they ask for."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from ...errors import RequestError
from ...generation import Chat, Generation, Message
from ..effort import Effort, Verbosity, effort_options, with_verbosity
from ..fields import Alternatives, Count, Many, SamplingFields, Schema, missing, unsupported
from ..openai_common import ResponseFormat
from .choice import ToolChoice, ToolChoiceFields
from .items import Item, Items, ReasoningOptions, conversation, declared_in, updated_effort
from .tools import Declarations, Toolset

LOGPROBS = "message.output_text.logprobs"
# What the server cannot honour, and what to do instead.
REFUSED = {
    "conversation": "this server has no conversations; use previous_response_id, or send the whole input",
    "prompt": "this server has no stored prompts; send the text as instructions or input",
    "moderation": "this server has no moderation model; leave the option out",
}


def as_items(value: Any) -> Any:
    return [{"content": value}] if isinstance(value, str) else value


class TextFormat(ResponseFormat):
    name: str = ""
    description: str | None = None


class TextOptions(Schema):
    verbosity: Verbosity = "medium"
    format: TextFormat = Field(default_factory=TextFormat)


class ResponsesRequest(SamplingFields):
    """Options that change nothing here are not read.

    `truncation` and `context_management` matter only once the context is full, which is always an error.
    A `background` request is answered when it is complete, so the client need not poll.
    """

    model: str | None = None
    input: Annotated[Items, BeforeValidator(as_items)] = []
    previous_response_id: str = ""
    store: bool = True
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Count | None = None
    include: Many[str] = Field(default_factory=list)
    top_logprobs: Alternatives = 0
    tools: Declarations = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoiceFields)
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    # These are only repeated in the response.
    max_tool_calls: int | None = None  # it counts calls of built-in tools
    metadata: Any = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _can_be_honoured(cls, data: Any) -> Any:
        for name, reason in REFUSED.items():
            if data.get(name) is not None:
                raise unsupported(reason, name)
        if data.get("input") is None and not data.get("previous_response_id"):
            raise missing("input")
        return data

    @model_validator(mode="after")
    def _asks_for_a_reply(self) -> Self:
        if self.input and self.input[-1].type == "compaction_trigger":
            raise unsupported("this server does not compact; ask the model for a summary instead", "input")
        return self

    @property
    def refers_to_store(self) -> bool:
        return bool(self.previous_response_id) or any(item.type == "item_reference" for item in self.input)

    @property
    def logprobs(self) -> int | None:
        """How many alternatives each token is to have, or None if no token is to be scored."""
        return self.top_logprobs if self.top_logprobs or LOGPROBS in self.include else None


@dataclass(frozen=True)
class Turn:
    """A request, with what follows from the items of its whole conversation."""

    request: ResponsesRequest
    messages: list[Message]
    toolset: Toolset
    effort: Effort | None

    @classmethod
    def of(cls, request: ResponsesRequest, items: list[Item]) -> Self:
        toolset = Toolset([*request.tools, *declared_in(items)])
        effort = updated_effort(items) or (request.reasoning.effort if request.reasoning else None)
        return cls(request, conversation(items, toolset), toolset, effort)

    def check(self) -> None:
        """What can be judged only once the stored items are there too."""
        if not self.messages:
            raise RequestError("input: it holds no message", "input")
        self.request.tool_choice.check(self.toolset)

    def generation(self) -> Generation:
        request = self.request
        instructions = [Message("system", request.instructions)] if request.instructions else []
        chat = Chat(
            with_verbosity([*instructions, *self.messages], request.text.verbosity),
            self.toolset.tools(),
            has_built_in_tools=self.toolset.has_built_in_tools,
            parallel_tool_calls=request.parallel_tool_calls,
            **request.tool_choice.options(self.toolset),
            **effort_options(self.effort, request.chat_template_kwargs),
        )
        return Generation(
            chat,
            model=request.model,
            stream=request.stream,
            sampling=request.sampling(logprobs=request.logprobs),
            max_tokens=request.max_output_tokens,
            json_schema=request.text.format.wanted("text.format"),
            strict_schema=request.text.format.is_strict,
            source_field="input",
            schema_field="text.format",
        )
