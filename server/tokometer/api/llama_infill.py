"""POST /infill, which llama.cpp's editor plugins call"""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from tokometer_exporter.timings import timings

from ..errors import RequestError
from ..generation import ContextFile, End, Generation, Infill, LineLimits, Reply, Text
from .adapter import Adapter, Events, Json, Pieces, collect
from .fields import MAX_CHOICES, Limit, Many, Schema
from .openai_common import OpenAiRequest, data

MAX_FILES = 1024
MAX_RESPONSE_FIELDS = 64


class ExtraFile(Schema):
    text: str
    filename: str = ""


class InfillRequest(OpenAiRequest):
    """`samplers`, `cache_prompt`, `id_slot` and `t_max_prompt_ms` are left unread, and have no effect."""

    refused: ClassVar = OpenAiRequest.refused | {"n_probs": (0,)}
    instead: ClassVar = OpenAiRequest.instead | {"n_probs": "logprobs with suffix on /v1/completions"}

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[Many[ExtraFile], Field(max_length=MAX_FILES)] = []
    prompt: str = ""  # the cursor's line, as far as it has been typed
    max_tokens: Limit = None
    n_cmpl: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    n_indent: int = 0
    t_max_predict_ms: float = 0  # 0 or less is no limit
    response_fields: Annotated[Many[str], Field(max_length=MAX_RESPONSE_FIELDS)] = []


def select(result: Json, paths: list[str]) -> Json:
    """A path such as timings/prompt_n becomes a key as it is. One that leads nowhere is left out."""
    selected = {}
    for path in paths:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected


def stop_type(end: End) -> str:
    if end.finish == "length":
        return "limit"
    return "eos" if end.stop_string is None else "word"


class LlamaInfill(Adapter):
    """A response is one result, or a list with one for each choice.

    A stream is pieces of text, and for each choice a result that has none. No event marks its end.
    """

    id_prefix = "infill-"

    @staticmethod
    def error_body(error: RequestError) -> Json:
        """OpenAI's shape, but that `code` is the status."""
        return {"error": Adapter.error_body(error)["error"] | {"code": error.status}}

    def read(self, body: Json) -> Generation:
        request = InfillRequest.read(body)
        self._response_fields = request.response_fields
        files = [ContextFile(file.filename, file.text) for file in request.input_extra]
        seconds = request.t_max_predict_ms / 1000 if request.t_max_predict_ms > 0 else None
        generation = request.generation(
            [request.input_prefix + request.prompt],
            logprobs=None,
            max_tokens=request.max_tokens,
            infill=Infill(request.input_suffix, files, suffix_field="input_suffix"),
            line_limits=LineLimits(request.n_indent, seconds),
            source_field="input_prefix",
        )
        return replace(generation, n=request.n_cmpl or request.n)

    def whole(self, events: Events) -> Any:
        results = [self._result(index, reply) for index, reply in enumerate(collect(self.job, events))]
        return results if len(results) > 1 else results[0]

    def stream(self, events: Events, last: bool) -> Pieces:
        payloads = []
        for index, event in events:
            if isinstance(event, Text):
                payloads.append(self._piece(index, event.text))
            elif isinstance(event, End):
                payloads.append(self._result(index, Reply(end=event)))
        return [data(payload) for payload in payloads]

    def heartbeat(self) -> Pieces:
        index = next(choice.index for choice in self.job.choices if not choice.finish)
        return [data(self._piece(index, ""))]

    def failure(self, error: RequestError) -> Pieces:
        return [data(self.error_body(error))]

    def _piece(self, index: int, text: str) -> Json:
        return {"index": index, "content": text, "stop": False}

    def _result(self, index: int, reply: Reply) -> Json:
        assert reply.end
        job = self.job
        prompt_tokens = len(job.prepared.prompts[0])
        reply_tokens = job.choices[index].tokens
        result = self._piece(index, reply.text) | {
            "stop": True,
            "stop_type": stop_type(reply.end),
            "stopping_word": reply.end.stop_string or "",
            "model": self.model,
            "tokens_evaluated": prompt_tokens,
            "tokens_predicted": reply_tokens,
            "tokens_cached": prompt_tokens + reply_tokens,  # the plugins show it as the context in use
            "truncated": prompt_tokens + reply_tokens >= job.ctx,
            "generation_settings": {"n_ctx": job.ctx},
            "timings": timings(job.account.work),
        }
        return select(result, self._response_fields) if self._response_fields else result
