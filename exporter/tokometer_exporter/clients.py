"""Who sent a request, without any of the sender's text."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

UNKNOWN = "unknown"  # it sent no User-Agent
OTHER = "other"
READ_CHARACTERS = 256  # of a User-Agent
DIGEST_BYTES = 12
ID_HEADERS = ("x-client-request-id", "x-request-id")  # a proxy may add the second, so the first wins

# The first match counts. Programs come before the libraries that they are built on, which they often name.
PATTERNS = {
    "claude-code": r"^claude-(cli|code)\b",
    "codex": r"^codex[_/ -]",
    "opencode": r"^opencode\b",
    "cline": r"^cline\b",
    "roo-code": r"^roo-?code\b",
    "copilot": r"^githubcopilot",
    "zed": r"^zed/",
    "aider": r"^aider\b",
    "tokometer": r"^tokometer\b",
    "litellm": r"^litellm\b",
    "langchain": r"\blangchain",
    "openai-agents": r"^agents/(python|javascript)",
    "vercel-ai": r"^ai/|\bai-sdk/",
    "openai-python": r"^(async)?(azure)?openai/python",
    "openai-js": r"^(azure)?openai/js",
    "anthropic-python": r"^(async)?anthropic/python",
    "anthropic-js": r"^anthropic/js",
    "ollama": r"^ollama\b",
    "curl": r"^curl/",
    "python": r"^python\b",
    "node": r"^(node|undici|axios|bun|deno)\b",
    "go": r"^go-http-client/",
    "browser": r"^mozilla/",
}
PROGRAMS = (*PATTERNS, OTHER, UNKNOWN)


def program_of(user_agent: str) -> str:
    """One of PROGRAMS."""
    agent = user_agent[:READ_CHARACTERS].strip().lower()
    if not agent:
        return UNKNOWN
    return next((name for name, pattern in PATTERNS.items() if re.search(pattern, agent)), OTHER)


def id_digest(client_id: bytes) -> str:
    """A client's id could hold anything, so only this is kept. Histories hold these: never change it."""
    return hashlib.sha256(client_id).digest()[:DIGEST_BYTES].hex()


@dataclass(frozen=True, slots=True)
class Client:
    program: str = UNKNOWN
    id_digest: str | None = None  # of its own id for the request

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> Self:
        """The values are Latin-1, as Starlette gives them."""
        own_id = next((headers[name] for name in ID_HEADERS if headers.get(name)), None)
        digest = id_digest(own_id.encode("latin-1")) if own_id else None
        return cls(program_of(headers.get("user-agent", "")), digest)
