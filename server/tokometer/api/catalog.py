"""Routes that describe the models or their tokens, and generate nothing."""

import hashlib
from typing import Annotated

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from ..errors import RequestError
from ..generation import Chat
from ..serving.model import ServedModel
from ..serving.service import Service
from .adapter import Json
from .anthropic import MessagesRequest
from .fields import MAX_MESSAGES, MAX_TOOLS, FunctionTool, Schema
from .generate import read_request
from .ollama import timestamp
from .openai_chat import ChatMessage
from .respond import json_response

OLLAMA_VERSION = "0.12.11"  # clients choose by it which features to use


class ModelRequest(Schema):
    model: str | None = None


class ShowRequest(ModelRequest):
    name: str | None = None  # the field's older name


class TokenizeRequest(ModelRequest):
    prompt: str | None = None  # vLLM's name
    content: str | None = None  # llama.cpp's
    add_special_tokens: bool | None = None
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)] | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS)] = []


class DetokenizeRequest(ModelRequest):
    tokens: list[int]


class Catalog:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._created = int(service.ledger.started + service.ledger.unix_offset)

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._openai_entry, self._service.models))})

    async def model(self, request: Request) -> Response:
        return json_response(self._openai_entry(self._service.find(request.path_params["name"])))

    async def tokenize(self, request: Request) -> Response:
        asked, size = await read_request(request, self._service, TokenizeRequest.read)
        model = self._service.find(asked.model)
        preparer, text = (
            self._service.preparer(model),
            asked.content if asked.prompt is None else asked.prompt,
        )
        if asked.messages:
            chat = Chat(
                [message.message() for message in asked.messages],
                [tool.function.tool() for tool in asked.tools],
            )
            tokens = await preparer.run(
                size, lambda thread: thread.template.encode(chat, "messages", model.ctx)
            )
        elif text is not None:
            special = (
                asked.prompt is not None if asked.add_special_tokens is None else asked.add_special_tokens
            )
            tokens = await preparer.run(
                size, lambda thread: thread.encode(text, "prompt", model.ctx, special)
            )
        else:
            raise RequestError(
                "prompt: give prompt, content or messages", "prompt", "missing_required_parameter"
            )
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": model.ctx})

    async def detokenize(self, request: Request) -> Response:
        asked, size = await read_request(request, self._service, DetokenizeRequest.read)
        preparer = self._service.preparer(self._service.find(asked.model))
        preparer.check_tokens(asked.tokens, "tokens")
        text = await preparer.run(size, lambda thread: thread.tokenizer.decode(asked.tokens))
        return json_response({"prompt": text, "content": text})

    async def count_tokens(self, request: Request) -> Response:
        (asked, chat), size = await read_request(
            request, self._service, lambda body: (ModelRequest.read(body), MessagesRequest.read(body).chat())
        )
        preparer = self._service.preparer(model := self._service.find(asked.model))
        tokens = await preparer.run(size, lambda thread: thread.template.encode(chat, "messages", model.ctx))
        return json_response({"input_tokens": len(tokens)})

    async def ollama_version(self, request: Request) -> Response:
        return json_response({"version": OLLAMA_VERSION})

    async def ollama_tags(self, request: Request) -> Response:
        return json_response({"models": list(map(self._ollama_entry, self._service.models))})

    async def ollama_running(self, request: Request) -> Response:
        running = [
            self._ollama_entry(model)
            | {"expires_at": "9999-01-01T00:00:00Z", "size_vram": 0, "context_length": model.ctx}
            for model in self._service.models
            if model.books.loaded
        ]
        return json_response({"models": running})

    async def ollama_show(self, request: Request) -> Response:
        asked, _ = await read_request(request, self._service, ShowRequest.read)
        model = self._service.find(asked.model or asked.name)
        preparer, entry = self._service.preparer(model), self._ollama_entry(model)
        facts, template = model.books.facts, preparer.template
        capable = {
            "completion": True,
            "tools": template.takes_tools and template.tool_format,
            "thinking": preparer.reasons,
        }
        return json_response(
            {
                "modelfile": "",
                "parameters": f"num_ctx {model.ctx}",
                "template": template.source,
                "details": entry["details"],
                "model_info": {
                    "general.architecture": facts.architecture,
                    "general.basename": model.name,
                    f"{facts.architecture}.context_length": model.ctx,
                },
                "capabilities": [name for name, has in capable.items() if has],
                "modified_at": entry["modified_at"],
            }
        )

    def _openai_entry(self, model: ServedModel) -> Json:
        entry = {"id": model.name, "object": "model", "created": self._created, "owned_by": "tokometer"}
        # The last three are what Anthropic's SDK reads from the same route.
        return entry | {
            "max_model_len": model.ctx,
            "type": "model",
            "display_name": model.name,
            "created_at": timestamp(self._created),
        }

    def _ollama_entry(self, model: ServedModel) -> Json:
        name, facts = model.name, model.books.facts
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
