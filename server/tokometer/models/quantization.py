"""Reads from config.json how a safetensors checkpoint is quantised, and refuses the kinds that are not read.

It runs before weights are downloaded, so it imports neither torch nor transformers.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..errors import StartupError

Kind = Literal["int4", "mxfp4", "fp8"]
Values = dict[str, Any]

CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' old name
BLOCK_WEIGHTS = 32  # how many weights share a scale in each format that we translate to
FP8_TILE = (128, 128)  # transformers' default
LONGEST_NAME = 40  # the most of a config's own text that a message repeats
# What compressed-tensors calls each kind: its type and bits, and the formats that store it as we read it.
COMPRESSED_KINDS: tuple[tuple[Kind, str, int, tuple[str, ...]], ...] = (
    ("int4", "int", 4, ("pack-quantized",)),
    ("mxfp4", "float", 4, ("mxfp4-pack-quantized",)),
    ("fp8", "float", 8, ("float-quantized", "naive-quantized")),
)


@dataclass(frozen=True)
class Layout:
    """How a matrix is stored: its kind, and the rows and columns that share a scale. None is all of them."""

    kind: Kind
    rows: int | None
    columns: int | None
    zero_points: bool = False


FP8_BY_ROW = Layout("fp8", 1, None)
FP8_BY_TENSOR = Layout("fp8", None, None)
MXFP4 = Layout("mxfp4", 1, BLOCK_WEIGHTS)


@dataclass(frozen=True)
class Scheme:
    """The layouts that a checkpoint's matrices may have.

    Which matrix has which, and which are left as floats, shows in the tensors themselves.
    """

    layouts: tuple[Layout, ...]

    @property
    def recipe(self) -> str | None:
        """Such as fp8. None if only activations or the KV cache were quantised."""
        return "+".join(sorted({layout.kind for layout in self.layouts})) or None


class UnreadableKind(Exception):
    """The message names the kind of quantisation."""


def read_scheme(values: Values, path: Path) -> Scheme | None:
    """None if the checkpoint is not quantised. `values` are those of config.json, which is at `path`.

    Raises StartupError for a kind that is not read.
    """
    try:
        return scheme_of(values)
    except UnreadableKind as kind:
        raise StartupError(
            f"{path}: weights quantised with {kind} are not read. Serve the model's GGUF, FP8, MXFP4 or "
            "compressed-tensors int4 files, or its 16-bit ones with --quantize"
        ) from kind


def folder_scheme(folder: Path) -> Scheme | None:
    """`read_scheme` of a folder's config.json. With no such file, nothing is quantised."""
    path = folder / "config.json"
    return read_scheme(config_values(path), path) if path.exists() else None


def config_values(path: Path) -> Values:
    """Raises StartupError."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise StartupError(f"{path} is damaged ({error!r}); download it again") from error


def scheme_of(values: Values) -> Scheme | None:
    text = values.get("text_config")
    places = [values, text] if isinstance(text, dict) else [values]
    if any(isinstance(place.get("quantization"), dict) and place["quantization"] for place in places):
        raise UnreadableKind("MLX")
    configs = [place[key] for place in places for key in CONFIG_KEYS if place.get(key)]
    if not configs:
        return None
    layouts = [layout for config in configs for layout in layouts_of(as_object(config, CONFIG_KEYS[0]))]
    model_type = values.get("model_type", "gpt_oss")
    if model_type != "gpt_oss" and any(config.get("quant_method") == "mxfp4" for config in configs):
        # Nothing says in what order another model's gate and up rows would be.
        raise UnreadableKind(f"gpt-oss's layout of mxfp4 in a {named(model_type)} model")
    return Scheme(tuple(dict.fromkeys(layouts)))


def layouts_of(config: Values) -> list[Layout]:
    match config.get("quant_method"):
        case "fp8":
            return fp8_layouts(config)
        case "fbgemm_fp8":
            return [FP8_BY_ROW]
        case "mxfp4":
            return [MXFP4]
        case "compressed-tensors" | "compressed_tensors":
            return compressed_layouts(config)
        case None if config.get("load_in_4bit") or config.get("load_in_8bit"):
            raise UnreadableKind("bitsandbytes")
        case method:
            # NVIDIA's Model Optimizer names the format, such as NVFP4, under a key of its own.
            names = [named(name) for name in (method, config.get("quant_algo")) if name]
            raise UnreadableKind(" ".join(names) or "a method that quantization_config does not name")


def fp8_layouts(config: Values) -> list[Layout]:
    for key, usual in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
        if config.get(key) not in (None, usual):
            raise UnreadableKind(f"fp8 whose {key} is {named(config[key])}")
    if config.get("weight_block_size") is not None:
        return [fp8_by_tile(config["weight_block_size"])]
    # Without the key, transformers means its default, and vLLM one scale for a tensor or a row.
    return [FP8_BY_TENSOR, FP8_BY_ROW, fp8_by_tile(list(FP8_TILE))]


def fp8_by_tile(size: Any) -> Layout:
    if not (isinstance(size, list) and len(size) == len(FP8_TILE) and all(map(is_count, size))):
        raise UnreadableKind(f"fp8 in blocks of {named(size)}")
    rows, columns = size
    return Layout("fp8", rows, columns)


def compressed_layouts(config: Values) -> list[Layout]:
    sparsity = as_object(config.get("sparsity_config") or {}, "sparsity_config").get("format", "dense")
    if sparsity != "dense":  # dense means that the zeros are stored like any other weight
        raise UnreadableKind(f"compressed-tensors' sparsity ({named(sparsity)})")
    if config.get("moe_sparsity_config"):
        raise UnreadableKind("compressed-tensors' sparsity of experts (moe_sparsity_config)")
    if config.get("transform_config"):
        check_transforms(as_object(config["transform_config"], "transform_config"))
    named_groups = as_object(config.get("config_groups") or {}, "config_groups")
    groups = [as_object(group, "group in config_groups") for group in named_groups.values()]
    return [
        compressed_layout(as_object(group["weights"], "weights"), group.get("format") or config.get("format"))
        for group in groups
        if group.get("weights")
    ]


def check_transforms(config: Values) -> None:
    """A rotation that was multiplied into the weights is harmless. Any other has to run with the model."""
    for group in as_object(config.get("config_groups") or {}, "transform_config").values():
        uses = as_object(group, "transform_config").get("apply")
        for use in uses if isinstance(uses, list) else [uses]:
            location = as_object(use, "transform_config").get("location")
            if location not in ("weight_input", "weight_output"):
                raise UnreadableKind(f"compressed-tensors' online transforms (at {named(location)})")


def compressed_layout(weights: Values, format: Any) -> Layout:
    kind = compressed_kind(weights, format)
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise UnreadableKind("compressed-tensors' activation ordering by group (actorder, g_idx)")
    zero_points = not weights.get("symmetric", True)
    if zero_points and kind != "int4":
        raise UnreadableKind(f"compressed-tensors' {kind} with zero points")
    size = weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    match kind, strategy:
        case "mxfp4", "group" if size == BLOCK_WEIGHTS:
            return MXFP4
        case "int4", "group" if is_count(size) and not weights["group_size"] % BLOCK_WEIGHTS:
            return Layout(kind, 1, size, zero_points)
        case "int4" | "fp8", "channel":
            return Layout(kind, 1, None, zero_points)
        case "fp8", "tensor":
            return FP8_BY_TENSOR
        case "fp8", "block":
            return fp8_by_tile(weights.get("block_structure"))
        case _, "group":
            raise UnreadableKind(f"compressed-tensors' {kind} in groups of {named(size)}")
    raise UnreadableKind(f"compressed-tensors' {kind} scaled by {named(strategy)}")


def compressed_kind(weights: Values, format: Any) -> Kind:
    number = named(weights.get("type", "int"))
    bits = weights.get("num_bits", 8)
    for kind, its_number, its_bits, formats in COMPRESSED_KINDS:
        if (number, bits) == (its_number, its_bits) and format in (*formats, "mixed-precision"):
            return kind
    raise UnreadableKind(f"compressed-tensors' {number}{named(bits)} ({named(format)})")


def as_object(value: Any, key: str) -> Values:
    if not isinstance(value, dict):
        raise UnreadableKind(f"a malformed {key}")
    return value


def is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def named(value: Any) -> str:
    """A config's value, fit for a message of one line."""
    return " ".join(str(value).lower().split())[:LONGEST_NAME]
