"""The request type that the embedding and the reranking APIs are adapters for."""

from dataclasses import dataclass

from .generation import Capability, Prompt


@dataclass(frozen=True)
class PoolingRequest:
    """Asks for a vector of each input or, with a query, a score for each. It is in no API's terms."""

    inputs: list[Prompt]
    query: str | None = None
    model: str | None = None
    truncate: bool = False  # an input that is too long is cut, and not refused
    most_tokens: int | None = None  # cut to this many, if that is fewer than the model reads
    most_document_tokens: int | None = None  # cut each document to this many, or to what its query leaves
    dimensions: int | None = None  # keep so many of each vector's first numbers
    keep_alive: float | None = None  # as in a Generation
    # What the API calls the things that an error may have to name.
    field: str = "input"
    is_list: bool = True

    @property
    def capability(self) -> Capability:
        return "embedding" if self.query is None else "rerank"

    def path_of(self, index: int) -> str:
        return f"{self.field}[{index}]" if self.is_list else self.field
