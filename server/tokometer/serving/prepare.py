"""Works out all that a request needs before it is queued: tokens, sampling, reply shape."""

import copy
import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any, TypeVar

from ..chat import harmony
from ..chat.infill import InfillTemplate
from ..chat.length import check_rough_length, too_long
from ..chat.shape import ReplyShape, reply_shape
from ..chat.tables import ReplyTables
from ..chat.template import ChatTemplate
from ..chat.tool_policy import ToolPolicy
from ..chat.transcriber import Transcriber
from ..chat.vocabulary import Vocabulary
from ..engine.messages import PromptImage
from ..errors import RequestError
from ..generation import Chat, Generation, Image, Prompt
from ..heap import trim_heap
from ..models.checkpoint import Checkpoint
from ..sampling import ChannelBudget, ReasoningBudget, SamplingParams
from ..settings import Settings
from ..workers import LARGE_COST, Worker
from .reply_limit import within_reply_limit

T = TypeVar("T")
FINGERPRINT_BYTES = 5
MAX_PROMPT_TOKENS = 1 << 20  # of a list of prompts together
TOKEN_BYTES = 8  # a pointer, since all prompts share their integers
# Room for this many is kept even if fewer are asked for, so that a request that only warms the cache
# keeps the same files as the ones that follow it.
USUAL_MIDDLE_TOKENS = 256


def fingerprint(model: str, quantize: str | None) -> str:
    """Changes with the server's version, the model or its weight format, as a seeded reply may."""
    setup = repr((version("tokometer"), model, quantize))
    return "fp_" + hashlib.blake2s(setup.encode(), digest_size=FINGERPRINT_BYTES).hexdigest()


def check_prompt(prompt: list[int], generation: Generation, ctx: int) -> None:
    field = generation.source_field
    if not prompt:
        raise RequestError(f"{field} must not be empty", field)
    shortest_reply = 0 if generation.max_tokens == 0 else 1
    if len(prompt) + shortest_reply > ctx:
        raise too_long(ctx, str(len(prompt)), field)


def locate_images(prompt: list[int], images: list[Image], field: str) -> tuple[PromptImage, ...]:
    """`images` are in the prompt's order."""
    if not images:
        return ()
    token = images[0].layout.token
    places = [place for place, each in enumerate(prompt) if each == token]
    if len(places) != sum(image.layout.tokens for image in images):
        raise RequestError(f"{field}: the text holds the model's image token; leave that out", field)
    located = []
    first = 0
    for image in images:
        layout = image.layout
        start = places[first]
        first += layout.tokens
        end = places[first - 1] + 1
        located.append(
            PromptImage(image.file, image.digest, start, end, token, layout.tokens, layout.columns)
        )
    return tuple(located)


@dataclass(frozen=True)
class Prepared:
    """A generation that has passed every check, in the tokens of one model. It is ready to be queued."""

    generation: Generation
    prompts: list[list[int]]
    sampling: SamplingParams
    stop_tokens: frozenset[int]
    shape: ReplyShape
    vocabulary: Vocabulary
    fingerprint: str
    tables: ReplyTables
    echoes: list[str]  # each prompt as text, if the request asks for an echo
    skipped_schema_parts: tuple[str, ...] = ()
    images: tuple[PromptImage, ...] = ()  # of a chat's prompt

    @property
    def keep_alive(self) -> float | None:
        return self.generation.keep_alive

    @property
    def prompt_bytes(self) -> int:
        """The memory that its tokens, their echoes and its images take."""
        files = sum(len(image.file) for image in self.images)
        return sum(map(len, self.prompts)) * TOKEN_BYTES + sum(map(len, self.echoes)) + files

    def check_length(self, ctx: int) -> None:
        """Check the prompts again, against a context that may be shorter than the one that they had."""
        for prompt in self.prompts:
            check_prompt(prompt, self.generation, ctx)

    def new_transcriber(self) -> Transcriber:
        source = self.generation.source
        new_text = isinstance(source, Chat) and not source.continue_last
        return Transcriber(
            self.vocabulary, self.stop_tokens, self.tables, self.shape, new_text, self.sampling.min_tokens
        )


class TokenizerThread:
    """A thread with a tokenizer of its own, since tokenizers change their state as they encode."""

    def __init__(self, tokenizer: Any, chat_opening: str = "") -> None:
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, chat_opening)
        self.infill_template = InfillTemplate(tokenizer)
        self._worker = Worker("tokenize")

    def encode(self, text: str, field: str, ctx: int, add_special_tokens: bool = True) -> list[int]:
        check_rough_length(self.tokenizer, text, ctx, field)
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        # A client that applied the template itself has already written the BOS.
        doubled_bos = add_special_tokens and tokens[:2] == [self.tokenizer.bos_token_id] * 2
        return tokens[1:] if doubled_bos else tokens

    def decode(self, tokens: list[int]) -> str:
        backend = self.tokenizer.backend_tokenizer
        [text] = backend.decode_batch([tokens], skip_special_tokens=False)  # `decode` would hold the GIL
        return str(text)

    async def run(self, cost: int, work: Callable[["TokenizerThread"], T]) -> T:
        return await self._worker.run(cost, lambda: work(self))


class Preparer:
    """Prepares the requests of one model. It needs the checkpoint's tokenizer and settings, but no engine.

    Templating and tokenising block, so pass `prepare`, and any other use of
    the tokenizer, to `run`. Whatever is wrong with a request raises a RequestError.
    """

    def __init__(self, name: str, checkpoint: Checkpoint, quantize: str | None = None) -> None:
        self.checkpoint = checkpoint
        self._fingerprint = fingerprint(name, quantize)
        self.vocabulary = Vocabulary(checkpoint.tokenizer)
        self._token_ids = list(range(checkpoint.config.vocabulary))
        self._thread = TokenizerThread(checkpoint.tokenizer, checkpoint.chat_opening)
        # Large requests must hold up no small ones. Copying holds the GIL for a second, so it is done now.
        self._large_thread = TokenizerThread(copy.deepcopy(checkpoint.tokenizer), checkpoint.chat_opening)
        self.template = self._thread.template
        self.infill_template = self._thread.infill_template
        self._tool_policy = ToolPolicy(name, self.template)

    async def run(self, cost: int, work: Callable[[TokenizerThread], T]) -> T:
        """Do `work` on the thread for requests of this cost. If this is cancelled first, it is never done."""
        if cost <= LARGE_COST:
            return await self._thread.run(cost, work)

        def work_and_trim(thread: TokenizerThread) -> T:
            try:
                return work(thread)
            finally:
                trim_heap()  # the tokenizer needs many times the memory of its text

        return await self._large_thread.run(cost, work_and_trim)

    def check_tokens(self, tokens: list[int], field: str) -> None:
        size = self.checkpoint.config.vocabulary
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise RequestError(f"{field}: token ids must be from 0 to {size - 1}", field)

    def prepare(
        self,
        thread: TokenizerThread,
        generation: Generation,
        ctx: int,
        max_reply_tokens: int = Settings.max_reply_tokens,
    ) -> Prepared:
        if isinstance(generation.source, Chat):
            generation = replace(generation, source=self._tool_policy.apply(generation.source))
        sampling = replace(self.checkpoint.sampling, **generation.sampling)
        self.check_tokens(list(sampling.logit_bias), "logit_bias")
        self.check_tokens(list(generation.stop_tokens), "stop_token_ids")
        prompts, images = self._prompts(thread, generation, ctx)
        generation = within_reply_limit(generation, prompts, sampling, ctx, max_reply_tokens)
        shape = self._shape(generation, prompts[0])
        stop_tokens = self._stop_tokens(generation)
        sampling = replace(
            sampling,
            reasoning_budget=self._budget(thread, generation, shape),
            logit_bias=sampling.logit_bias | self._bans(generation),
        )
        return Prepared(
            generation,
            prompts,
            sampling,
            stop_tokens,
            shape,
            self.vocabulary,
            self._fingerprint,
            ReplyTables(shape, generation.stop),
            echoes=[self.vocabulary.text(prompt) for prompt in prompts if generation.echo],
            images=locate_images(prompts[0], images, generation.source_field),
        )

    def _stop_tokens(self, generation: Generation) -> frozenset[int]:
        """Every token that ends a reply to this request."""
        if generation.ignore_eos:
            return generation.stop_tokens
        tokens = generation.stop_tokens | self.checkpoint.stop_tokens
        if isinstance(generation.source, Chat):  # a base model's config may not name the end of a turn
            tokens |= self.template.end_tokens
        if generation.infill:
            tokens |= self.infill_template.end_tokens
        return tokens

    def _prompts(
        self, thread: TokenizerThread, generation: Generation, ctx: int
    ) -> tuple[list[list[int]], list[Image]]:
        """Their tokens, and the images that they show."""
        given = generation.source
        field = generation.source_field
        images: list[Image] = []
        if isinstance(given, Chat):
            chat_tokens, images = thread.template.encode_with_images(given, field, ctx)
            given = [chat_tokens]
        prompts: list[list[int]] = []
        for prompt in given:
            tokens = self._encode(thread, prompt, generation, ctx)
            check_prompt(tokens, generation, ctx)
            self.check_tokens(tokens, field)
            prompts.append([self._token_ids[token] for token in tokens])
            if len(prompts) > 1 and sum(map(len, prompts)) > MAX_PROMPT_TOKENS:
                message = f"{field}: together the prompts have more than {MAX_PROMPT_TOKENS} tokens"
                raise RequestError(message, field, "limit_exceeded")
        return prompts, images

    def _encode(self, thread: TokenizerThread, prompt: Prompt, generation: Generation, ctx: int) -> list[int]:
        field = generation.source_field
        if generation.infill:
            reply_room = min(max(generation.max_tokens or 0, USUAL_MIDDLE_TOKENS), ctx // 2)
            return thread.infill_template.encode(prompt, generation.infill, field, ctx, reply_room)
        if isinstance(prompt, str):
            return thread.encode(prompt, field, ctx, generation.add_special_tokens)
        return prompt

    def _shape(self, generation: Generation, prompt: list[int]) -> ReplyShape:
        chat = generation.source
        if not isinstance(chat, Chat):
            return ReplyShape()
        template = self.template
        return reply_shape(chat, prompt, self.vocabulary, template.reasoning_format, template.tool_format)

    def _bans(self, generation: Generation) -> dict[int, float]:
        """Under tool_choice none the tools stay in the prompt, for the cache, but no call can open."""
        chat = generation.source
        format = self.template.tool_format
        if not (isinstance(chat, Chat) and chat.tool_choice == "none" and format):
            return {}
        if format.body == "harmony":  # a grammar sees to it
            return {}
        token = self.vocabulary.added_token(format.open)
        return {} if token is None else {token: -math.inf}

    def _budget(
        self, thread: TokenizerThread, generation: Generation, shape: ReplyShape
    ) -> ReasoningBudget | ChannelBudget | None:
        chat = generation.source
        if not isinstance(chat, Chat) or not shape.reasoning:
            return None
        # A template may have no switch, so reasoning that is switched off is closed as it opens.
        tokens = 0 if chat.thinking is False else chat.thinking_budget
        if tokens is None:
            return None

        def tokens_of(text: str) -> list[int]:
            return thread.encode(text, generation.source_field, MAX_PROMPT_TOKENS, add_special_tokens=False)

        end = self.vocabulary.added_token(harmony.END)
        if shape.channels and end is not None:
            return ChannelBudget(tokens, tuple(tokens_of(shape.reasoning.open)), end, shape.starts_reasoning)
        opening = self.vocabulary.added_token(shape.reasoning.open)
        closing = self.vocabulary.added_token(shape.reasoning.close)
        if opening is not None and closing is not None:
            label = tuple(tokens_of(f"{shape.reasoning.label}\n")) if shape.reasoning.label else ()
            return ReasoningBudget(tokens, None if shape.starts_reasoning else opening, closing, label)
        # The sampler can force only a tag that is one token.
        if tokens or shape.starts_reasoning:
            raise RequestError(
                "thinking: this model's reasoning cannot be limited or switched off; "
                "switch it on, with no budget",
                "thinking",
                "unsupported_value",
            )
        return None
