"""Reads streamed completions from an OpenAI-compatible server."""

import json
from collections.abc import Generator
from typing import Any

import click
import httpx

CONNECT_SECONDS = 10


def connect(url: str, api_key: str | None) -> httpx.Client:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        return httpx.Client(
            base_url=base,
            headers=headers,
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            trust_env=False,
        )
    except httpx.InvalidURL as error:
        raise click.ClickException(f"{url} is not a URL: {error}") from error


def failure(response: httpx.Response) -> click.ClickException:
    response.read()
    try:
        return click.ClickException(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return click.ClickException(f"{response.url} answered {response.status_code}")


def first_model(http: httpx.Client) -> str:
    """The first that can chat, if any can."""
    try:
        response = http.get("/v1/models")
        models = response.json()["data"]
        can_chat = (each for each in models if "completion" in each.get("abilities", ["completion"]))
        return str(next(can_chat, models[0])["id"])
    except httpx.HTTPError as error:
        raise click.ClickException(f"cannot reach {http.base_url}: {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError):
        raise failure(response) from None


def chunks(http: httpx.Client, path: str, body: dict[str, Any]) -> Generator[dict[str, Any]]:
    """The chunks of a stream. A refusal, an error event or a lost connection raises a ClickException."""
    try:
        with http.stream("POST", path, json=body | {"stream": True}) as response:
            if response.is_error:
                raise failure(response)
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    if "error" in chunk:
                        raise click.ClickException(chunk["error"]["message"])
                    yield chunk
    except httpx.HTTPError as error:
        raise click.ClickException(f"lost {http.base_url}: {error}") from error
