"""What an operator can set of a server and a watcher alike. It needs no slow library."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

OLLAMA_TAG = ":latest"  # Ollama's clients add it to a name, or leave it out


@dataclass(frozen=True)
class AccessSettings:
    api_key: str | None = field(default=None, repr=False)
    api_key_file: Path | None = None
    monitoring_token: str | None = field(default=None, repr=False)
    allow_origin: tuple[str, ...] = ()
    allow_host: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class AccountingSettings:
    log_format: Literal["text", "json"] = "text"
    slo_ttft: float = 5
    slo_token_gap: float = 0.2
    history: str | None = None  # a file, or OFF
    history_days: int = 90
    history_size: int = 10**9
