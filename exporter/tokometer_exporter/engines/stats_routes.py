"""What FreeToken and Tokometer have in common: /v1/requests, and the layout of /v1/stats."""

from typing import Any

from .client import EngineClient
from .values import count_at, known, objects_at

LIMIT = 512  # all that either keeps


class Ring:
    """Gives each entry once, through the engine's restarts."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._instance: str | None = None
        self._cursor = 0

    async def read(self, instance: str | None) -> list[dict[str, Any]]:
        since = self._cursor if instance == self._instance else 0
        page = await self._client.json("/v1/requests", since=since, limit=LIMIT)
        self._instance = instance
        self._cursor = count_at(page, "next_cursor") or 0
        return objects_at(page, "entries")


def kv_gauges(stats: Any) -> dict[str, float]:
    pages = known(
        **{name: count_at(stats, "kv", name) for name in ("used_pages", "total_pages", "page_size")}
    )
    if not (pages.get("total_pages") and "used_pages" in pages):
        return {}
    gauges = pages | {"kv_usage": pages["used_pages"] / pages["total_pages"]}
    if "page_size" in pages:
        gauges["kv_tokens"] = pages["used_pages"] * pages["page_size"]
    return gauges
