"""What an operator can set of access. The options import this, so it needs no slow library."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class AccessSettings:
    api_key: str | None = field(default=None, repr=False)
    api_key_file: Path | None = None
    monitoring_token: str | None = field(default=None, repr=False)
    allow_origin: tuple[str, ...] = ()
    allow_host: tuple[str, ...] = ()
