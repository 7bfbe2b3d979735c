"""Routes that describe the models or their tokens, and generate nothing."""

import hashlib
import math
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, TypeVar

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from tokometer_exporter.access import Access
from tokometer_exporter.records import ModelFacts
from tokometer_exporter.responses import json_response

from ..connections.connection import HALF_CLOSED_SECONDS
from ..errors import RequestError
from ..generation import Chat
from ..json_size import VALUE_BYTES
from ..serving.service import Service
from ..serving.supervisor import Supervisor
from .adapter import Json
from .anthropic import MessagesRequest
from .caller import caller_of
from .fields import MAX_MESSAGES, Many, Schema
from .ollama import timestamp
from .openai_messages import ChatMessage, ChatTools, tool_options
from .sending import LargeJsonResponse

if TYPE_CHECKING:  # it imports transformers, which takes seconds
    from ..serving.prepare import TokenizerThread

T = TypeVar("T")
# Continue takes a model to fill in the middle only if its template names Ollama's variable for the suffix.
SUFFIX_MARK = "{# .Suffix is taken too #}"
OLLAMA_VERSION = "0.13.4"  # clients choose features by it; this is the oldest that `codex --oss` accepts
NEVER = "9999-01-01T00:00:00Z"  # `ollama ps` shows it as Forever


class ModelRequest(Schema):
    model: str | None = None


class ShowRequest(ModelRequest):
    name: str | None = None  # the field's older name


class TokenizeRequest(ModelRequest):
    prompt: str | None = None  # vLLM's name
    content: str | None = None  # llama.cpp's
    add_special_tokens: bool | None = None
    messages: Annotated[Many[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)] | None = None
    tools: ChatTools = []

    def chat(self) -> Chat | None:
        messages = [message.message() for message in self.messages or ()]
        return Chat(messages, **tool_options(self.tools)) if messages else None

    def encode_text(self, thread: "TokenizerThread", ctx: int) -> list[int]:
        text = self.content if self.prompt is None else self.prompt
        if text is None:
            raise RequestError(
                "prompt: give prompt, content or messages", "prompt", "missing_required_parameter"
            )
        by_default = self.prompt is not None  # vLLM adds special tokens, and llama.cpp does not
        special = by_default if self.add_special_tokens is None else self.add_special_tokens
        return thread.encode(text, "prompt", ctx, special)


class DetokenizeRequest(ModelRequest):
    tokens: Many[int]


def ollama_memory(facts: ModelFacts) -> Json:
    """`ollama ps` shows the share of `size` that is `size_vram` as the GPU's. A model is never split."""
    return {"size": facts.vram_bytes or facts.weight_bytes, "size_vram": facts.vram_bytes}


def ollama_expiry(seconds_left: float) -> str:
    return timestamp(time.time() + seconds_left) if math.isfinite(seconds_left) else NEVER


class Catalog:
    """The endpoints that answer from a model's config and tokenizer. They load no model and book nothing."""

    def __init__(self, service: Service, access: Access) -> None:
        self._service = service
        self._access = access
        self._pool = service.pool
        self._created = int(time.time())

    async def models(self, request: Request) -> Response:
        entries = [self._openai_entry(name) for name in self._pool.names.offered]
        return json_response({"object": "list", "data": entries})

    async def model(self, request: Request) -> Response:
        return json_response(self._openai_entry(self._pool.names.match(request.path_params["name"])))

    async def tokenize(self, request: Request) -> Response:
        asked, chat = await self._read(
            request, lambda body: (given := TokenizeRequest.read(body), given.chat())
        )
        supervisor = self._find(asked.model)
        ctx = supervisor.ctx
        if chat:
            tokens = await self._tokenize_chat(request, supervisor, chat)
        else:
            tokens = await self._use_tokenizer(request, supervisor, partial(asked.encode_text, ctx=ctx))
        caller = caller_of(request)
        caller.hold(len(tokens) * VALUE_BYTES)
        return LargeJsonResponse(caller, {"tokens": tokens, "count": len(tokens), "max_model_len": ctx})

    async def detokenize(self, request: Request) -> Response:
        asked = await self._read(request, DetokenizeRequest.read)
        supervisor = self._find(asked.model)
        preparer = self._service.preparer(supervisor)
        limit = self._service.settings.max_body_bytes

        def decode(thread: "TokenizerThread") -> str:
            preparer.check_tokens(asked.tokens, "tokens")
            if sum(len(preparer.vocabulary.piece(token)) for token in asked.tokens) > limit:
                message = f"tokens: their text is over {limit} bytes (--max-body-bytes); send fewer at a time"
                raise RequestError(message, "tokens", "reply_too_large")
            return thread.decode(asked.tokens)

        text = await self._use_tokenizer(request, supervisor, decode)
        caller = caller_of(request)
        caller.hold(len(text))
        return LargeJsonResponse(caller, {"prompt": text, "content": text})

    async def count_tokens(self, request: Request) -> Response:
        asked, chat = await self._read(
            request, lambda body: (ModelRequest.read(body), MessagesRequest.read(body).chat())
        )
        tokens = await self._tokenize_chat(request, self._find(asked.model), chat)
        return json_response({"input_tokens": len(tokens)})

    async def ollama_version(self, request: Request) -> Response:
        return json_response({"version": OLLAMA_VERSION})

    async def ollama_tags(self, request: Request) -> Response:
        entries = [self._ollama_entry(name) for name in self._pool.names.offered]
        return json_response({"models": entries})

    async def ollama_running(self, request: Request) -> Response:
        running = [
            self._ollama_entry(supervisor.name)
            | ollama_memory(supervisor.facts)
            | {"expires_at": ollama_expiry(supervisor.seconds_to_expiry), "context_length": supervisor.ctx}
            for supervisor in self._pool.supervisors.values()
            if supervisor.state.loaded
        ]
        return json_response({"models": running})

    async def ollama_show(self, request: Request) -> Response:
        asked = await self._read(request, ShowRequest.read)
        supervisor = self._pool.find(asked.model or asked.name)
        preparer = self._service.preparer(supervisor)
        entry = self._ollama_entry(supervisor.name)
        facts = supervisor.facts
        template = preparer.template
        capable: dict[str, object] = {
            **dict.fromkeys(supervisor.capabilities, True),
            "tools": template.takes_tools and template.tool_format,
            "insert": preparer.infill_template.supported and "completion" in supervisor.capabilities,
            "thinking": template.reasoning_format,
        }
        model_info = {
            "general.architecture": facts.architecture,
            "general.basename": supervisor.name,
            f"{facts.architecture}.context_length": supervisor.ctx,
        }
        if capable.get("embedding") and supervisor.model.pooling_preparer:
            model_info[f"{facts.architecture}.embedding_length"] = (
                supervisor.model.pooling_preparer.dimensions
            )
        return json_response(
            {
                "modelfile": "",
                "parameters": f"num_ctx {supervisor.ctx}",
                "template": template.source + (SUFFIX_MARK if capable["insert"] else ""),
                "details": entry["details"],
                "model_info": model_info,
                "capabilities": [name for name, has in capable.items() if has],
                "modified_at": entry["modified_at"],
            }
        )

    def _find(self, asked: str | None) -> Supervisor:
        """With no name, the tokens are those of the model that a chat would go to."""
        return self._pool.find(asked or self._pool.first_able_to("completion"))

    async def _read(self, request: Request, read: Callable[[Json], T]) -> T:
        """What `read` makes of the request's JSON."""
        caller = caller_of(request)
        caller.grace_seconds = HALF_CLOSED_SECONDS
        body = await caller.read_body(request, self._access.check_key(request.headers))
        async with caller.while_present():
            return await caller.parse(body, read)

    async def _use_tokenizer(
        self, request: Request, supervisor: Supervisor, work: Callable[["TokenizerThread"], T]
    ) -> T:
        caller = caller_of(request)
        async with caller.while_present():
            return await self._service.use_tokenizer(supervisor, work, caller.key, caller.keys, caller.cost)

    async def _tokenize_chat(self, request: Request, supervisor: Supervisor, chat: Chat) -> list[int]:
        caller = caller_of(request)
        async with caller.while_present():
            return await self._service.tokenize_chat(supervisor, chat, caller.key, caller.keys, caller.cost)

    def _openai_entry(self, name: str) -> Json:
        supervisor = self._pool.find(name)
        entry = {"id": name, "object": "model", "created": self._created, "owned_by": "tokometer"}
        # The last three are what Anthropic's SDK reads from the same route.
        return entry | {
            "max_model_len": supervisor.ctx,
            "abilities": list(supervisor.capabilities),  # Anthropic's `capabilities` has another shape
            "type": "model",
            "display_name": name,
            "created_at": timestamp(self._created),
        }

    def _ollama_entry(self, name: str) -> Json:
        """An alias has its model's digest, as a copy has in Ollama."""
        supervisor = self._pool.find(name)
        facts = supervisor.facts
        quantize = self._service.settings.engine_of(supervisor.name).quantize
        return {
            "name": name,
            "model": name,
            "modified_at": timestamp(self._created),
            "size": facts.weight_bytes,
            "digest": hashlib.sha256(f"{supervisor.name} {quantize}".encode()).hexdigest(),
            "details": {
                "parent_model": "",
                "format": supervisor.file_format,
                "family": facts.architecture,
                "families": [facts.architecture],
                "parameter_size": f"{facts.parameters / 1e9:.2f}B",
                "quantization_level": facts.weights.upper(),
            },
        }
