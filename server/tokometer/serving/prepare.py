"""Works out all that a request needs before it is queued: tokens, sampling, grammar, reply shape."""

import asyncio
import copy
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..chat.constraints import reply_grammar
from ..chat.formats import THINK_CLOSE, THINK_OPEN
from ..chat.length import check_rough_length, too_long
from ..chat.reply import ReplyShape
from ..chat.template import ChatTemplate, tool_json
from ..chat.transcriber import Transcriber
from ..chat.vocabulary import Vocabulary
from ..errors import RequestError
from ..generation import Chat, Generation, Prompt
from ..heap import trim_heap
from ..models.checkpoint import Checkpoint
from ..sampling import ReasoningBudget, SamplingParams

T = TypeVar("T")
LARGE_REQUEST_BYTES = 256 << 10
PROMPT_TAIL_TOKENS = 8  # enough to hold a reasoning tag and the white space after it


@dataclass(frozen=True)
class Prepared:
    """A generation that has passed every check, in the tokens of one model. It is ready to be queued."""

    generation: Generation
    prompts: list[list[int]]
    sampling: SamplingParams
    stop_tokens: frozenset[int]
    shape: ReplyShape
    vocabulary: Vocabulary

    def new_transcriber(self) -> Transcriber:
        source = self.generation.source
        new_text = isinstance(source, Chat) and not source.continue_last
        return Transcriber(self.vocabulary, self.stop_tokens, self.generation.stop, self.shape, new_text)


class TokenizerThread:
    """A thread with a tokenizer of its own, since tokenizers change their state as they encode."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer)
        self._executor = ThreadPoolExecutor(1, "tokenize")

    def encode(self, text: str, field: str, ctx: int, add_special_tokens: bool = True) -> list[int]:
        check_rough_length(self.tokenizer, text, ctx, field)
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        # A client that applied the template itself has already written the BOS.
        doubled_bos = add_special_tokens and tokens[:2] == [self.tokenizer.bos_token_id] * 2
        return tokens[1:] if doubled_bos else tokens

    async def run(self, work: Callable[["TokenizerThread"], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, work, self)


class Preparer:
    """Prepares the requests of one model. It needs the checkpoint's tokenizer and settings, but no engine.

    Templating, tokenising and compiling a grammar all block, so pass `prepare`, and any other use of
    the tokenizer, to `run`. Whatever is wrong with a request raises a RequestError.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.vocabulary = Vocabulary(checkpoint.tokenizer)
        self._thread = TokenizerThread(checkpoint.tokenizer)
        # Large requests must hold up no small ones. Copying holds the GIL for a second, so it is done now.
        self._large_thread = TokenizerThread(copy.deepcopy(checkpoint.tokenizer))
        self.template = self._thread.template
        self.reasons = THINK_OPEN in self.template.source

    async def run(self, size: int, work: Callable[[TokenizerThread], T]) -> T:
        """Do `work` on the thread for requests of this size, which is the body's, in bytes."""
        if size <= LARGE_REQUEST_BYTES:
            return await self._thread.run(work)
        try:
            return await self._large_thread.run(work)
        finally:
            await self._large_thread.run(lambda _: trim_heap())

    def check_tokens(self, tokens: list[int], field: str) -> None:
        size = self.checkpoint.config.vocabulary
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise RequestError(f"{field}: token ids must be from 0 to {size - 1}", field)

    def prepare(self, thread: TokenizerThread, generation: Generation, ctx: int) -> Prepared:
        source = generation.source
        sampling = replace(self.checkpoint.sampling, **generation.sampling)
        self.check_tokens(list(sampling.logit_bias), "logit_bias")
        prompts = self._prompts(thread, generation, ctx)
        shape = self._shape(source, prompts[0]) if isinstance(source, Chat) else ReplyShape()
        grammar = self._grammar(generation, shape)
        if grammar and generation.ignore_eos:
            raise RequestError(
                "ignore_eos cannot be combined with a schema, or a tool that is required or strict",
                "ignore_eos",
            )
        stop_tokens = frozenset[int]() if generation.ignore_eos else self.checkpoint.stop_tokens
        sampling = replace(
            sampling,
            grammar=grammar,
            reasoning_budget=self._budget(generation, shape),
            logit_bias=sampling.logit_bias | self._bans(generation),
        )
        return Prepared(generation, prompts, sampling, stop_tokens, shape, self.vocabulary)

    def check_length(self, prepared: Prepared, ctx: int) -> None:
        """Check the prompts again, against a context that may be shorter than the one that `prepare` had."""
        for prompt in prepared.prompts:
            self._check_prompt(prompt, prepared.generation, ctx)

    def _prompts(self, thread: TokenizerThread, generation: Generation, ctx: int) -> list[list[int]]:
        source = generation.source
        field = generation.source_field
        given: list[Prompt] = (
            [thread.template.encode(source, field, ctx)] if isinstance(source, Chat) else source
        )
        prompts = []
        for prompt in given:
            tokens = thread.encode(prompt, field, ctx) if isinstance(prompt, str) else prompt
            self._check_prompt(tokens, generation, ctx)
            self.check_tokens(tokens, field)
            prompts.append(tokens)
        return prompts

    def _check_prompt(self, prompt: list[int], generation: Generation, ctx: int) -> None:
        field = generation.source_field
        if not prompt:
            raise RequestError(f"{field} must not be empty", field)
        shortest_reply = 0 if generation.max_tokens == 0 else 1
        if len(prompt) + shortest_reply > ctx:
            raise too_long(ctx, str(len(prompt)), field)

    def _shape(self, chat: Chat, prompt: list[int]) -> ReplyShape:
        # A template may end the prompt by opening the reasoning, or by closing it to switch it off.
        tail = self.vocabulary.text(prompt[-PROMPT_TAIL_TOKENS:]).rstrip()
        may_call = bool(chat.tools) and chat.tool_choice != "none"
        return ReplyShape(
            may_reason=self.reasons and not tail.endswith(THINK_CLOSE),
            starts_reasoning=self.reasons and tail.endswith(THINK_OPEN) and not chat.continue_last,
            tool_format=self.template.tool_format if may_call else None,
            tools=[tool_json(tool) for tool in chat.tools],
            single_call=not chat.parallel_tool_calls or chat.required_tool is not None,
        )

    def _bans(self, generation: Generation) -> dict[int, float]:
        """Under tool_choice none the tools stay in the prompt, for the cache, but no call can open."""
        chat = generation.source
        format = self.template.tool_format
        if not (isinstance(chat, Chat) and chat.tool_choice == "none" and format):
            return {}
        token = self.vocabulary.added_token(format.open)
        return {} if token is None else {token: -math.inf}

    def _budget(self, generation: Generation, shape: ReplyShape) -> ReasoningBudget | None:
        chat = generation.source
        if not isinstance(chat, Chat) or not shape.may_reason:
            return None
        # A template may have no switch, so reasoning that is switched off is closed as it opens.
        tokens = 0 if chat.thinking is False else chat.thinking_budget
        if tokens is None:
            return None
        opening = self.vocabulary.added_token(THINK_OPEN)
        closing = self.vocabulary.added_token(THINK_CLOSE)
        if opening is not None and closing is not None:
            return ReasoningBudget(tokens, None if shape.starts_reasoning else opening, closing)
        # The sampler can force only a tag that is one token.
        if tokens or shape.starts_reasoning:
            raise RequestError(
                "thinking: this model's reasoning cannot be limited or switched off",
                "thinking",
                "unsupported_value",
            )
        return None

    def _grammar(self, generation: Generation, shape: ReplyShape) -> str | None:
        """The grammar for the first of these that applies: a required call, a schema, a strict tool."""
        chat = generation.source
        schema = generation.json_schema
        if isinstance(chat, Chat) and chat.tool_choice == "required":
            tools = [tool for tool in chat.tools if chat.required_tool in (None, tool.name)]
            if not tools:
                raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
            return reply_grammar(self.vocabulary, shape, None, tools, "tools")
        tools = chat.tools if isinstance(chat, Chat) and shape.tool_format else []
        if schema is not None:
            return reply_grammar(self.vocabulary, shape, schema, tools, generation.schema_field)
        if any(tool.strict for tool in tools):
            return reply_grammar(self.vocabulary, shape, None, tools, "tools", free_text=True)
        return None
