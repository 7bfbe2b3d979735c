"""Takes from a GGUF file's metadata what a folder has in generation_config.json."""

from .. import rules
from ..files import Values
from .header import Header
from .metadata import Metadata

# For each of our names, its key under general.sampling.
SAMPLING_KEYS = (
    ("temperature", "temp"),
    ("top_p", "top_p"),
    ("top_k", "top_k"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
)
STORED_DIGITS = 6  # 0.95 comes back from 32 bits as 0.949999988


def generation_values(header: Header) -> Values:
    keys = Metadata(header, "general.sampling.")
    given = {name: keys.require(key, rules.SAMPLING[name]) for name, key in SAMPLING_KEYS if key in keys}
    sampling = {name: round(value, STORED_DIGITS) for name, value in given.items()}
    suppressed = Metadata(header).get("tokenizer.ggml.suppress_tokens", rules.GENERATION["suppress_tokens"])
    return sampling | {"suppress_tokens": suppressed}
