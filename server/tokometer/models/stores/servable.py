"""Tells, in a moment and without transformers, the models that plainly cannot be served.

One that passes may still be refused by `serve`, which reads all of it.
"""

from pathlib import Path
from typing import Any

from ...errors import StartupError
from ..gguf.header import MAX_KEYS, Cursor, check_start, refusal
from ..gguf.ollama import ollama_cause, ollama_signs
from ..kinds import CROSS_ENCODER_CLASS, ENCODER_FAMILIES, MODULES
from ..quantization import config_values, read_scheme
from ..shards import CONFIG

CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")  # how their names end


def pools(folder: Path, values: dict[str, Any]) -> bool:
    """Whether it may be an embedder or a reranker. Which decoders are known takes transformers to tell."""
    is_embedder = (folder / MODULES).exists()
    if values.get("model_type") not in ENCODER_FAMILIES:
        return is_embedder and "num_key_value_heads" in values
    return is_embedder or CROSS_ENCODER_CLASS in str(values.get("architectures"))


def checkpoint_recipe(folder: Path) -> str | None:
    """How its weights are stored, such as fp8 or bfloat16, if its config says. Raises StartupError."""
    values = config_values(folder / CONFIG)
    scheme = read_scheme(values, folder / CONFIG)
    classes = values.get("architectures")
    causal = not isinstance(classes, list) or any(str(each).endswith(CAUSAL_CLASSES) for each in classes)
    if not (causal or pools(folder, values)) or values.get("is_encoder_decoder"):
        raise StartupError("it is not a causal language model, or an embedder or a reranker of a known kind")
    if scheme and scheme.recipe:
        return scheme.recipe
    dtype = values.get("dtype") or values.get("torch_dtype")
    return dtype if isinstance(dtype, str) and dtype.isidentifier() else None


def check_gguf(path: Path) -> None:
    """Raises StartupError or OSError."""
    metadata = metadata_before_vocabulary(path)
    if metadata.get("general.type", "model") != "model":
        raise refusal(path, "it is no whole model, but an adapter or the like")
    if metadata.get(f"{metadata.get('general.architecture')}.pooling_type"):
        raise refusal(path, "it is an embedding model, and those are served from safetensors")
    if signs := ollama_signs(metadata):
        raise refusal(path, ollama_cause(signs))


def metadata_before_vocabulary(path: Path) -> dict[str, Any]:
    """The vocabulary takes tenths of a second to read, and comes after the keys that describe the model."""
    metadata = {}
    with path.open("rb") as file:
        cursor = Cursor(path, file)
        check_start(cursor)
        cursor.integer(8)  # the number of tensors
        for _ in range(cursor.count(8, MAX_KEYS, "keys")):
            key = cursor.name()
            if key.startswith("tokenizer."):
                break
            metadata[key] = cursor.value(key)
    return metadata
