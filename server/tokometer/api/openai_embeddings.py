"""POST /v1/embeddings"""

import base64
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import PlainValidator

from tokometer_exporter.timings import timings

from ..generation import Prompt
from ..pooling import PoolingRequest
from .adapter import Json
from .fields import Count, is_token_list, too_long
from .json_pieces import Mapped
from .pooling import MAX_INPUTS, PoolingAdapter, PoolingFields


def is_one_input(given: Any) -> bool:
    return isinstance(given, str) or (bool(given) and is_token_list(given))


def read_inputs(given: Any) -> list[Prompt]:
    if is_one_input(given):
        return [given]
    if not isinstance(given, list) or not (
        all(isinstance(each, str) for each in given) or all(map(is_token_list, given))
    ):
        raise ValueError("must be a string, a list of strings, a list of token ids or a list of such lists")
    if not given:
        raise ValueError("must not be empty")
    if len(given) > MAX_INPUTS:
        raise too_long("List", MAX_INPUTS, len(given))
    return given


class EmbeddingsRequest(PoolingFields):
    refused: ClassVar = PoolingFields.refused | {
        "add_special_tokens": (True,),
        "embed_dtype": ("float32",),
        "output_dtype": ("float",),
        "output_dimension": (),
        "prompt_name": (),
    }
    instead: ClassVar = {
        "output_dimension": "dimensions",
        "prompt_name": "the prompt's text at each input's start",
    }

    input: Annotated[list[Prompt], PlainValidator(read_inputs)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


class OpenAiEmbeddings(PoolingAdapter):
    id_prefix = "embd-"

    def read(self, body: Json) -> PoolingRequest:
        asked = EmbeddingsRequest.read(body)
        self._in_base64 = asked.encoding_format == "base64"
        is_list = not is_one_input(body["input"])
        return replace(asked.request(asked.input), dimensions=asked.dimensions, is_list=is_list)

    def whole(self) -> Json:
        return {
            "id": self.id,
            "object": "list",
            "created": self.created,
            "model": self.model,
            "data": Mapped(self._entry, range(len(self.job.vectors)), batch=1),
            "usage": self.usage(),
            "timings": timings(self.job.account.work),
        }

    def _entry(self, index: int) -> Json:
        vector = self.vector(index)
        embedding = (
            base64.b64encode(vector.astype("<f4").tobytes()).decode() if self._in_base64 else vector.tolist()
        )
        return {"object": "embedding", "index": index, "embedding": embedding}
