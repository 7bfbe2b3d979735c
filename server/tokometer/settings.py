"""What an operator can set. options.py holds each option's help text."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from tokometer_exporter.settings import OLLAMA_TAG as OLLAMA_TAG
from tokometer_exporter.settings import AccessSettings as AccessSettings
from tokometer_exporter.settings import AccountingSettings
from tokometer_exporter.state import OFF as OFF

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
USUAL_HELD_BODIES = 32  # of the largest size
LEAST_USUAL_BODY_BUDGET = 256 << 20


@dataclass(frozen=True)
class EngineSettings:
    device: Literal["auto", "cpu", "cuda"] = "auto"
    cuda_graphs: bool = True
    quantize: Literal["int8", "int4"] | None = None
    quantize_cache: str | None = None  # a folder, or OFF
    speculate: Literal["off", "ngram", "mtp"] = "ngram"
    threads: int | None = None
    instruction_set: str | None = None
    context: int | None = None
    kv_cache: Literal["16-bit", "int8"] = "16-bit"
    kv_cache_tokens: int | None = None
    max_batch: int = 32
    prefill_chunk: int = 512
    step_timeout: float = 120
    max_image_tokens: int = 1280


@dataclass(frozen=True)
class ModelSettings:
    """What is set for one model alone."""

    path: Path | None = None  # where it is, if its name does not say: the name is relative to a config file
    aliases: tuple[str, ...] = ()
    chat_template: Path | None = None
    draft: str | None = None  # the name of a model that drafts for it
    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of SamplingParams, over the model's
    engine: Mapping[str, Any] = field(default_factory=dict)  # fields of EngineSettings, over the server's


@dataclass(frozen=True)
class Settings(AccountingSettings):
    models: tuple[str, ...] = (DEFAULT_MODEL,)
    per_model: Mapping[str, ModelSettings] = field(default_factory=dict)  # a model need not have an entry
    memory: int | None = None
    host_share: int | None = None  # a local replica's part of the host's memory, which `memory` overrules
    idle_unload: float | None = None
    replicas: tuple[int, int] | None = None  # the least and the most
    ray_address: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    max_queue: int = 256
    max_body_bytes: int = 8 << 20
    max_total_body_bytes: int | None = None
    max_reply_tokens: int = 1 << 20
    max_stored_bytes: int = 256 << 20
    heartbeat: float = 10
    client_timeout: float = 60
    shutdown_timeout: float = 30
    share_prefix_cache: bool = False
    engine: EngineSettings = field(default_factory=EngineSettings)
    access: AccessSettings = field(default_factory=AccessSettings)

    def of(self, model: str) -> ModelSettings:
        return self.per_model.get(model, ModelSettings())

    def engine_of(self, model: str) -> EngineSettings:
        return replace(self.engine, **self.of(model).engine)

    @property
    def body_budget(self) -> int:
        """The bytes that the bodies of all open requests may take together."""
        usual = max(USUAL_HELD_BODIES * self.max_body_bytes, LEAST_USUAL_BODY_BUDGET)
        return self.max_total_body_bytes or usual
