"""Routes that describe the models or their tokens, and generate nothing."""

import hashlib
import time
from collections.abc import Callable
from typing import Annotated, TypeVar

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from tokometer_exporter.records import ModelFacts
from tokometer_exporter.responses import json_response

from ..errors import RequestError
from ..generation import Chat
from ..serving.service import Service
from ..serving.supervisor import Supervisor
from .adapter import Json
from .anthropic import MessagesRequest
from .body import read_body
from .fields import MAX_MESSAGES, Schema
from .generate import parse
from .ollama import timestamp
from .openai_messages import ChatMessage, ChatTools, tool_options

T = TypeVar("T")
# Continue takes a model to fill in the middle only if its template names Ollama's variable for the suffix.
SUFFIX_MARK = "{# .Suffix is taken too #}"
OLLAMA_VERSION = "0.13.4"  # clients choose features by it; this is the oldest that `codex --oss` accepts


class ModelRequest(Schema):
    model: str | None = None


class ShowRequest(ModelRequest):
    name: str | None = None  # the field's older name


class TokenizeRequest(ModelRequest):
    prompt: str | None = None  # vLLM's name
    content: str | None = None  # llama.cpp's
    add_special_tokens: bool | None = None
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)] | None = None
    tools: ChatTools = []


class DetokenizeRequest(ModelRequest):
    tokens: list[int]


def ollama_memory(facts: ModelFacts) -> Json:
    """`ollama ps` shows the share of `size` that is `size_vram` as the GPU's. A model is never split."""
    return {"size": facts.vram_bytes or facts.weight_bytes, "size_vram": facts.vram_bytes}


class Catalog:
    """The endpoints that answer from a model's config and tokenizer. They load no model and book nothing."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._pool = service.pool
        self._created = int(time.time())

    async def models(self, request: Request) -> Response:
        entries = [self._openai_entry(supervisor) for supervisor in self._pool.supervisors.values()]
        return json_response({"object": "list", "data": entries})

    async def model(self, request: Request) -> Response:
        return json_response(self._openai_entry(self._pool.find(request.path_params["name"])))

    async def tokenize(self, request: Request) -> Response:
        asked, size = await self._read(request, TokenizeRequest.read)
        supervisor = self._pool.find(asked.model)
        preparer = self._service.preparer(supervisor)
        ctx = supervisor.ctx
        text = asked.content if asked.prompt is None else asked.prompt
        if asked.messages:
            chat = Chat(
                [message.message() for message in asked.messages],
                **tool_options(asked.tools),
            )
            tokens = await preparer.run(size, lambda thread: thread.template.encode(chat, "messages", ctx))
        elif text is not None:
            by_default = asked.prompt is not None  # vLLM adds special tokens, and llama.cpp does not
            special = by_default if asked.add_special_tokens is None else asked.add_special_tokens
            tokens = await preparer.run(size, lambda thread: thread.encode(text, "prompt", ctx, special))
        else:
            raise RequestError(
                "prompt: give prompt, content or messages", "prompt", "missing_required_parameter"
            )
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": ctx})

    async def detokenize(self, request: Request) -> Response:
        asked, size = await self._read(request, DetokenizeRequest.read)
        preparer = self._service.preparer(self._pool.find(asked.model))
        preparer.check_tokens(asked.tokens, "tokens")
        text = await preparer.run(size, lambda thread: thread.tokenizer.decode(asked.tokens))
        return json_response({"prompt": text, "content": text})

    async def count_tokens(self, request: Request) -> Response:
        (asked, chat), size = await self._read(
            request, lambda body: (ModelRequest.read(body), MessagesRequest.read(body).chat())
        )
        supervisor = self._pool.find(asked.model)
        preparer = self._service.preparer(supervisor)
        ctx = supervisor.ctx
        tokens = await preparer.run(size, lambda thread: thread.template.encode(chat, "messages", ctx))
        return json_response({"input_tokens": len(tokens)})

    async def ollama_version(self, request: Request) -> Response:
        return json_response({"version": OLLAMA_VERSION})

    async def ollama_tags(self, request: Request) -> Response:
        entries = [self._ollama_entry(supervisor) for supervisor in self._pool.supervisors.values()]
        return json_response({"models": entries})

    async def ollama_running(self, request: Request) -> Response:
        running = [
            self._ollama_entry(supervisor)
            | ollama_memory(supervisor.facts)
            | {"expires_at": "9999-01-01T00:00:00Z", "context_length": supervisor.ctx}
            for supervisor in self._pool.supervisors.values()
            if supervisor.state.loaded
        ]
        return json_response({"models": running})

    async def ollama_show(self, request: Request) -> Response:
        asked, _ = await self._read(request, ShowRequest.read)
        supervisor = self._pool.find(asked.model or asked.name)
        preparer = self._service.preparer(supervisor)
        entry = self._ollama_entry(supervisor)
        facts = supervisor.facts
        template = preparer.template
        capable = {
            "completion": True,
            "tools": template.takes_tools and template.tool_format,
            "insert": preparer.infill_template.supported,
            "thinking": template.reasoning_format,
        }
        return json_response(
            {
                "modelfile": "",
                "parameters": f"num_ctx {supervisor.ctx}",
                "template": template.source + (SUFFIX_MARK if capable["insert"] else ""),
                "details": entry["details"],
                "model_info": {
                    "general.architecture": facts.architecture,
                    "general.basename": supervisor.name,
                    f"{facts.architecture}.context_length": supervisor.ctx,
                },
                "capabilities": [name for name, has in capable.items() if has],
                "modified_at": entry["modified_at"],
            }
        )

    async def _read(self, request: Request, read: Callable[[Json], T]) -> tuple[T, int]:
        """What `read` makes of the request's JSON, and the body's size."""
        body = await read_body(request, self._service.settings)
        return await parse(body, read), len(body)

    def _openai_entry(self, supervisor: Supervisor) -> Json:
        entry = {"id": supervisor.name, "object": "model", "created": self._created, "owned_by": "tokometer"}
        # The last three are what Anthropic's SDK reads from the same route.
        return entry | {
            "max_model_len": supervisor.ctx,
            "type": "model",
            "display_name": supervisor.name,
            "created_at": timestamp(self._created),
        }

    def _ollama_entry(self, supervisor: Supervisor) -> Json:
        name = supervisor.name
        facts = supervisor.facts
        return {
            "name": name,
            "model": name,
            "modified_at": timestamp(self._created),
            "size": facts.weight_bytes,
            "digest": hashlib.sha256(f"{name} {self._service.settings.engine.quantize}".encode()).hexdigest(),
            "details": {
                "parent_model": "",
                "format": "safetensors",
                "family": facts.architecture,
                "families": [facts.architecture],
                "parameter_size": f"{facts.parameters / 1e9:.2f}B",
                "quantization_level": facts.weights.upper(),
            },
        }
