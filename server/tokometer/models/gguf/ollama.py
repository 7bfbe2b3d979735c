"""Recognises the files of Ollama's own converter, whose keys and tensors have other names and meanings."""

from collections.abc import Iterable, Mapping
from typing import Any

OWN_ARCHITECTURES = ("gptoss",)  # gpt-oss; the first such files also have a tensor type of their own
OWN_KEYS = (
    *("rope.global.freq_base", "rope.local.freq_base"),  # Gemma 3
    *("rope.scaling_beta", "rope.scaling.beta_fast", "rope.scaling.mscale_all_dim"),  # Ministral 3
    "ssm.v_head_reordered",  # Qwen3.5
)
OWN_TENSORS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")  # llama.cpp keeps these in other files
TOKENIZER_KEY = "tokenizer.ggml.model"


def ollama_signs(metadata: Mapping[str, Any], tensors: Iterable[str] = ()) -> list[str]:
    """What the file has that only Ollama writes."""
    architecture = metadata.get("general.architecture")
    signs = [key for key in OWN_KEYS if f"{architecture}.{key}" in metadata]
    signs += [name for name in tensors if name.startswith(OWN_TENSORS) or name.endswith(".ssm_dt")]
    if architecture in OWN_ARCHITECTURES:
        signs.append(f"the architecture {architecture}")
    if architecture == "gemma4" and metadata.get(TOKENIZER_KEY) == "llama":
        signs.append(f"llama as its {TOKENIZER_KEY}")
    return signs


def ollama_cause(signs: list[str]) -> str:
    return (
        f"it is in Ollama's own dialect of GGUF (it has {signs[0]}); "
        "serve the model from the Hub, as owner/repo:Q4_K_M"
    )
