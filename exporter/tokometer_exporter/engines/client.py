"""Asks an engine about itself."""

from collections.abc import Iterable
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from .values import LARGEST, parsed

ANSWER_SECONDS = 5
NOT_RUNNING = "it refuses connections"
NEEDS_A_KEY = (401, 403)
IDLE_CONNECTION_SECONDS = 2  # llama.cpp and vLLM close theirs after 5 s, and must not be the first


class EngineFault(Exception):
    """The engine gave no usable answer this time. The message is a clause that says why, and holds no key."""


class NoAnswer(EngineFault):
    """It took too long."""


class Unpollable(EngineFault):
    """It is up, and has no counters to offer. The message says what to do instead."""


def unreachable(error: Exception) -> str:
    """An error's own text may quote a request or a reply."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ConnectionRefusedError):
            return NOT_RUNNING
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror
        if isinstance(cause, BaseExceptionGroup):  # one for each address of its name
            cause = cause.exceptions[-1]
            continue
        cause = cause.__cause__ or cause.__context__
    return f"the connection failed ({type(error).__name__})"


class EngineClient:
    """Each method sends one GET under the engine's root, and raises an EngineFault if nothing answers."""

    def __init__(self, root: httpx.URL, key: str | None) -> None:
        headers = {"User-Agent": "tokometer-exporter"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        limits = httpx.Limits(keepalive_expiry=IDLE_CONNECTION_SECONDS)
        # It follows no redirect and heeds no proxy variable, so it reaches this address alone.
        transport = httpx.AsyncHTTPTransport(limits=limits)
        self._http = httpx.AsyncClient(base_url=root, headers=headers, transport=transport, trust_env=False)

    async def get(self, path: str, seconds: float = ANSWER_SECONDS, **query: str | int) -> httpx.Response:
        """Whatever its status."""
        try:
            return await self._http.get(path, params=query, timeout=seconds)
        except httpx.TimeoutException as error:
            raise NoAnswer(f"{path} gave no answer in {seconds:g} s") from error
        except httpx.RequestError as error:
            raise EngineFault(unreachable(error)) from error

    async def optional(self, path: str, seconds: float = ANSWER_SECONDS, **query: str | int) -> Any:
        """Its JSON, or None if the engine does not offer it."""
        response = await self.get(path, seconds, **query)
        return parsed(response.content) if response.is_success else None

    async def json(self, path: str, **query: str | int) -> dict[str, Any]:
        body = parsed(successful(await self.get(path, ANSWER_SECONDS, **query), path).content)
        if not isinstance(body, dict):
            raise EngineFault(f"{path} answers with no JSON object")
        return body


def successful(response: httpx.Response, path: str) -> httpx.Response:
    if not response.is_success:
        hint = "; give the right --engine-key" if response.status_code in NEEDS_A_KEY else ""
        raise EngineFault(f"{path} answers {response.status_code}{hint}")
    return response


def samples_of(response: httpx.Response) -> Iterable[Sample]:
    """Those of a page of Prometheus metrics whose values can be amounts."""
    try:
        families = list(text_string_to_metric_families(successful(response, "/metrics").text))
    except ValueError as error:
        raise EngineFault("/metrics is not in Prometheus's format") from error
    return [sample for family in families for sample in family.samples if 0 <= sample.value <= LARGEST]
