"""POST /api/embed, and the older /api/embeddings"""

from typing import Annotated

from pydantic import BeforeValidator, Field

from tokometer_exporter.timings import timings

from ..errors import RequestError
from ..pooling import PoolingRequest
from .adapter import Json
from .fields import Many, Schema, as_list
from .json_pieces import Mapped
from .keep_alive import KeepAlive
from .ollama import OllamaAdapter, nanoseconds
from .pooling import MAX_INPUTS, PoolingAdapter, unit_length


class OllamaFields(Schema):
    model: str | None = None
    keep_alive: KeepAlive = None


class EmbedRequest(OllamaFields):
    input: Annotated[Many[str], Field(max_length=MAX_INPUTS), BeforeValidator(as_list)] = []
    truncate: bool = True
    dimensions: Annotated[int, Field(ge=0)] = 0  # all


class OlderEmbedRequest(OllamaFields):
    prompt: str = ""
    truncate: bool = False


class OllamaPooling(PoolingAdapter):
    """A request with no input asks Ollama to load the model, or with a keep_alive of 0 to unload it."""

    id_prefix = "embd-"

    @staticmethod
    def error_body(error: RequestError) -> Json:
        return OllamaAdapter.error_body(error)

    @property
    def only_unloads(self) -> bool:
        return not self.request.inputs and self.keep_alive == 0


class OllamaEmbed(OllamaPooling):
    """Its vectors always have unit length, as Ollama's have."""

    def read(self, body: Json) -> PoolingRequest:
        request = EmbedRequest.read(body)
        if "prompt" in body and not request.input:  # it would otherwise get no vector, and no error
            raise RequestError("input: this route takes input; send prompt to /api/embeddings", "input")
        return PoolingRequest(
            [] if body.get("input") == "" else [*request.input],
            model=request.model,
            truncate=request.truncate,
            dimensions=request.dimensions or None,
            keep_alive=request.keep_alive,
            is_list=isinstance(body.get("input"), list),
        )

    def answer_at_once(self) -> Json | None:
        return None if self.request.inputs else {"model": self.model, "embeddings": []}

    def whole(self) -> Json:
        work = self.job.account.work
        indices = range(len(self.job.vectors))
        return {
            "model": self.model,
            "embeddings": Mapped(lambda index: unit_length(self.vector(index)).tolist(), indices, batch=1),
            "total_duration": nanoseconds(work.queue_seconds) + nanoseconds(work.prefill_seconds),
            "load_duration": nanoseconds(work.queue_seconds),
            "prompt_eval_count": work.prompt_tokens,
            "timings": timings(work),
        }


class OllamaEmbeddings(OllamaPooling):
    def read(self, body: Json) -> PoolingRequest:
        request = OlderEmbedRequest.read(body)
        if "input" in body and not request.prompt:  # it would otherwise get an empty vector
            raise RequestError("prompt: this route takes prompt; send input to /api/embed", "prompt")
        return PoolingRequest(
            [request.prompt] if request.prompt else [],
            model=request.model,
            truncate=request.truncate,
            keep_alive=request.keep_alive,
            field="prompt",
            is_list=False,
        )

    def answer_at_once(self) -> Json | None:
        return None if self.request.inputs else {"embedding": []}

    def whole(self) -> Json:
        return {"embedding": self.vector(0).tolist()}
