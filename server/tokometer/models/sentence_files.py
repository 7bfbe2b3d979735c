"""Reads the files in which sentence-transformers says how a checkpoint embeds a text."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, Field, StrictStr, TypeAdapter, ValidationError

from ..errors import BadValue, StartupError
from .config import Pooling, PoolingMode
from .files import Rules, read_json, read_values, unusable
from .kinds import MODULES
from .rules import Count, Positions, Switch

# Older files have a switch for each mode. The modes that are on are joined in this order.
MODE_SWITCHES: tuple[tuple[str, PoolingMode], ...] = (
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_max_tokens", "max"),
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("pooling_mode_weightedmean_tokens", "weightedmean"),
    ("pooling_mode_lasttoken", "lasttoken"),
)
Modes = Annotated[
    list[PoolingMode],
    Field(min_length=1),
    BeforeValidator(lambda modes: [modes] if isinstance(modes, str) else modes),
]
POOLING_RULES: Rules = {
    "pooling_mode": Modes | None,
    "include_prompt": Switch,
    **{switch: Switch for switch, _ in MODE_SWITCHES},
}
TRANSFORMER_RULES: Rules = {
    "max_seq_length": Positions | None,
    "do_lower_case": Switch,
    "modality_config": {},
}
# Keys that change the vectors or scores, each with the values that we follow. An empty value passes too.
FOLLOWED_VALUES: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        "transformer_task": ("feature-extraction", "sequence-classification"),
        "module_output_name": ("token_embeddings", "scores"),
        **dict.fromkeys(("processing_kwargs", "query_length", "document_length", "query_expansion"), ()),
    }
)
MODEL_RULES: Rules = {
    "prompts": dict[StrictStr, StrictStr | None] | None,
    "default_prompt_name": StrictStr | None,
    "activation_fn": StrictStr | None,
    "truncate_dim": Count | None,
}


class Module(BaseModel):
    type: StrictStr
    path: StrictStr = ""

    @property
    def kind(self) -> str:
        """The class's name, since its package has moved between releases."""
        return self.type.rpartition(".")[2]


@dataclass(frozen=True)
class InputRules:
    """What is done to a text before it is tokenised, and how long it may be."""

    prompt: str = ""  # goes before every text
    lower_case: bool = False
    most_tokens: int | None = None


def read_modules(folder: Path) -> list[Module]:
    path = folder / MODULES
    if not path.exists():
        return []
    try:
        return TypeAdapter(list[Module]).validate_python(read_json(path))
    except ValidationError as error:
        raise unusable(path, "it should be a list of modules, each with a type and a path") from error


def read_pooling(folder: Path) -> Pooling | None:
    """None unless the files make the checkpoint an embedder. Raises StartupError."""
    modules = read_modules(folder)
    kinds = [module.kind for module in modules]
    if "Pooling" not in kinds:
        return None
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise StartupError(
            f"{folder / MODULES} has the modules {', '.join(kinds)}; "
            "only Transformer, Pooling and Normalize are run, in that order"
        )
    path = folder / modules[1].path / "config.json"
    if not path.exists():
        raise StartupError(f"{path} is missing, so the pooling is unknown; download the model again")
    values = read_values(path, POOLING_RULES)
    modes = values.get("pooling_mode") or [mode for switch, mode in MODE_SWITCHES if values.get(switch)]
    if not modes:
        raise unusable(path, BadValue("pooling_mode", None, f"should be one of {get_args(PoolingMode)}"))
    if values.get("include_prompt") == 0 and default_prompt(folder):
        raise StartupError(f"{path} leaves the default prompt out of the pooling, which is not supported")
    return Pooling(tuple(modes), "Normalize" in kinds, model_values(folder).get("truncate_dim"))


def model_values(folder: Path) -> dict[str, Any]:
    return read_values(folder / "config_sentence_transformers.json", MODEL_RULES)


def default_prompt(folder: Path) -> str:
    values = model_values(folder)
    return (values.get("prompts") or {}).get(values.get("default_prompt_name")) or ""


def read_input_rules(folder: Path) -> InputRules:
    """Raises StartupError if the files ask for more than we do to an input."""
    path = folder / "sentence_bert_config.json"
    values = read_values(path, TRANSFORMER_RULES)
    if "message" in (values.get("modality_config") or {}):
        raise StartupError(f"{path} sends every input through the chat template, which is not supported")
    for key, followed in FOLLOWED_VALUES.items():
        if values.get(key) and values[key] not in followed:
            raise StartupError(f"{path}: {BadValue(key, values[key], 'that is not supported')}")
    return InputRules(default_prompt(folder), bool(values.get("do_lower_case")), values.get("max_seq_length"))


def scores_by_sigmoid(folder: Path, source: Any) -> bool:
    """Whether a cross-encoder's score is the sigmoid of its logit, or else the logit. Raises BadValue."""
    in_config = getattr(source, "sentence_transformers", None)
    name = (
        model_values(folder).get("activation_fn")
        or (in_config.get("activation_fn") if isinstance(in_config, dict) else None)
        or getattr(source, "sbert_ce_default_activation_function", None)
        or "Sigmoid"
    )
    kind = str(name).rpartition(".")[2]
    if kind not in ("Sigmoid", "Identity"):
        raise BadValue("activation_fn", name, "should be PyTorch's Sigmoid or Identity")
    return kind == "Sigmoid"
