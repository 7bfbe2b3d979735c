"""llama-cpp-python's server. Asking it for /v1/models ends whichever stream it is sending."""

from .engine import Engine, Status
from .values import text_at

SCHEMA = "/openapi.json"


class LlamaCppPython(Engine):
    name = "llama-cpp-python"

    async def recognise(self) -> bool:
        return "llama.cpp Python" in (text_at(await self.client.optional(SCHEMA), "info", "title") or "")

    async def status(self) -> Status:
        return Status(text_at(await self.client.json(SCHEMA), "info", "version"))
