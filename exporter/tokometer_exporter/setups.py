"""A setup is all that an operator chose, or was given, that bears on a model's speed."""

import hashlib
import json

from .records import ModelFacts

ID_BYTES = 5
# The fields of ModelFacts. One that is empty or 0 is left out, so a new one keeps the ids that lack it.
SETUP_FACTS = (
    "version",
    "weights",
    "parameters",
    "device",
    "gpu_name",
    "instruction_set",
    "threads",
    "kv_cache",
    "speculate",
    "max_batch",
    "prefill_chunk",
)

Setup = dict[str, str | int]


def setup_of(facts: ModelFacts) -> Setup:
    return {name: value for name in SETUP_FACTS if (value := getattr(facts, name))}


def setup_id(model: str, facts: ModelFacts) -> str | None:
    """The same in every server that has this setup. None until the model has loaded."""
    setup = setup_of(facts)
    if not setup:
        return None
    return hashlib.sha256(json.dumps([model, setup], sort_keys=True).encode()).digest()[:ID_BYTES].hex()
