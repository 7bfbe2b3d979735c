"""What the adapters of the embedding and the reranking APIs share."""

from abc import abstractmethod
from contextlib import suppress
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..generation import Capability, Prompt
from ..json_size import VALUE_COST
from ..pooling import PoolingRequest
from ..serving.pooling_job import PoolingJob
from .adapter import BaseAdapter, Json
from .caller import Caller
from .fields import Schema
from .respond import unanswered_response
from .sending import sending

MAX_INPUTS = 16384
MODEL_LIMIT = -1  # vLLM's truncate_prompt_tokens for as many as the model reads


def as_switch(truncate: Any) -> Any:
    """Cohere's API names a side, and NVIDIA's too."""
    if not isinstance(truncate, str):
        return truncate
    if truncate.upper() in ("START", "LEFT"):
        raise ValueError("only an input's end can be cut; send true")
    return {"END": True, "RIGHT": True, "NONE": False}.get(truncate.upper(), truncate)


class PoolingFields(Schema):
    """Each server has its own way to ask for truncation, and all are taken."""

    refused: ClassVar = {"truncation_side": ("right",), "truncation_direction": ("right", "Right")}

    model: str | None = None
    truncate: Annotated[bool, BeforeValidator(as_switch)] = False
    truncation: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=MODEL_LIMIT)] | None = None

    def request(self, inputs: list[Prompt]) -> PoolingRequest:
        most_tokens = self.truncate_prompt_tokens
        return PoolingRequest(
            inputs,
            model=self.model,
            truncate=self.truncate or self.truncation or most_tokens is not None,
            most_tokens=None if most_tokens == MODEL_LIMIT else most_tokens,
        )


def unit_length(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    length = np.linalg.norm(vector)
    return vector / length if length else vector


class PoolingAdapter(BaseAdapter):
    """One request in one protocol: reads it into a PoolingRequest, and writes the job's vectors back.

    The constructor calls `read`, which raises a RequestError for a bad body. `whole` may be called on a
    thread. Its JSON is written by `json_pieces`.
    """

    job: PoolingJob  # set once the request is queued

    def __init__(self, body: Json, request_id: str) -> None:
        super().__init__(body, request_id)
        self.request = self.read(body)

    @property
    def asked_model(self) -> str | None:
        return self.request.model

    @property
    def capability(self) -> Capability:
        return self.request.capability

    @property
    def keep_alive(self) -> float | None:
        return self.request.keep_alive

    @abstractmethod
    def read(self, body: Json) -> PoolingRequest: ...

    @abstractmethod
    def whole(self) -> Json: ...

    def vector(self, index: int) -> NDArray[np.float32]:
        """One that `dimensions` has shortened has unit length, as OpenAI's and Ollama's have."""
        vector = np.frombuffer(self.job.vectors[index], np.float32)
        dimensions = self.request.dimensions or len(vector)
        return unit_length(vector[:dimensions]) if dimensions < len(vector) else vector

    def usage(self) -> Json:
        tokens = self.job.account.work.prompt_tokens
        return {"prompt_tokens": tokens, "total_tokens": tokens}


class PoolingResponse(Response):
    """Sends a job's results once it has ended. Whatever ends this response early also aborts the job."""

    def __init__(self, adapter: PoolingAdapter, caller: Caller) -> None:
        super().__init__()
        self._adapter = adapter
        self._caller = caller

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        adapter = self._adapter
        job = adapter.job
        self._caller.gone.add_done_callback(lambda _: job.abort())
        try:
            with suppress(OSError):  # TimeoutError among them: a client that stopped reading
                await job.ended.wait()
                if response := unanswered_response(job, adapter):
                    await response(scope, receive, send)
                    return
                value = await self._caller.write(len(job.vectors) * VALUE_COST, adapter.whole)
                async with sending(self._caller, scope, send) as sender:
                    await sender.send_json(value, {"X-Request-Id": adapter.id})
        finally:
            job.abort()
