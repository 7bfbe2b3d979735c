"""POST /v1/rerank, in the shape that Cohere, Jina and llama.cpp share."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, PlainValidator

from tokometer_exporter.timings import timings

from ..pooling import PoolingRequest
from .adapter import Json
from .fields import Count, Many
from .pooling import MAX_INPUTS, PoolingAdapter, PoolingFields


def document_text(document: Any) -> str:
    match document:
        case str(text) | {"text": str(text)}:
            return text
    raise ValueError("must be a string, or an object whose text is one")


class RerankRequest(PoolingFields):
    refused: ClassVar = PoolingFields.refused | {"rank_fields": (["text"], []), "max_chunks_per_doc": (1,)}
    instead: ClassVar = {
        "rank_fields": "documents that are strings",
        "max_chunks_per_doc": "shorter documents",
    }

    query: str
    documents: Annotated[
        Many[Annotated[str, PlainValidator(document_text)]], Field(min_length=1, max_length=MAX_INPUTS)
    ]
    top_n: Annotated[int, Field(ge=0, validation_alias=AliasChoices("top_n", "top_k"))] = 0  # all
    return_documents: bool = False
    max_tokens_per_doc: Count | None = None


class Rerank(PoolingAdapter):
    id_prefix = "rerank-"

    def read(self, body: Json) -> PoolingRequest:
        self._asked = asked = RerankRequest.read(body)
        return replace(
            asked.request([*asked.documents]),
            query=asked.query,
            most_document_tokens=asked.max_tokens_per_doc,
            field="documents",
        )

    def whole(self) -> Json:
        scores = [float(self.vector(index)[0]) for index in range(len(self.job.vectors))]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self._asked.top_n or None]
        return {
            "id": self.id,
            "object": "list",
            "model": self.model,
            "results": [self._result(index, scores[index]) for index in best],
            "usage": self.usage(),
            "timings": timings(self.job.account.work),
        }

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self._asked.return_documents:
            result["document"] = {"text": self._asked.documents[index]}
        return result
