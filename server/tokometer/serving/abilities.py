"""The refusal of a request that its model cannot answer, which names a model that can."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MappingProxyType

from ..errors import Incapable, RequestError
from ..generation import Capability
from ..settings import DEFAULT_MODEL
from .pool import ModelPool
from .supervisor import Supervisor

# What a model with each capability does, and one that could be served for it.
ABILITIES = MappingProxyType(
    {
        "completion": ("generate text", DEFAULT_MODEL),
        "vision": ("read images", "HuggingFaceTB/SmolVLM-256M-Instruct"),
        "embedding": ("make embeddings", "sentence-transformers/all-MiniLM-L6-v2"),
        "rerank": ("rerank", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    }
)


def check_able(supervisor: Supervisor, capability: Capability) -> None:
    if capability not in supervisor.capabilities:
        asked, _ = ABILITIES[capability]
        own, _ = ABILITIES[supervisor.capabilities[0]]
        raise Incapable(f"model: {supervisor.name} can {own}, but cannot {asked}", "model", capability)


@contextmanager
def naming_able_models(pool: ModelPool) -> Iterator[None]:
    """Adds to an `Incapable` the models to use instead."""
    try:
        yield
    except Incapable as error:
        ability, example = ABILITIES[error.capability]
        if able := pool.able_to(error.capability):
            advice = f"To {ability}, use {' or '.join(able)}"
        else:
            advice = f"No model here can {ability}; add one to `tokometer serve`, such as {example}"
        raise RequestError(f"{error.message}. {advice}", error.param, error.code) from None
