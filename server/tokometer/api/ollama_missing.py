"""Ollama's routes that this server lacks. Each says what to do instead."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..errors import RequestError

NOT_IMPLEMENTED = 501
METHODS = ("POST", "DELETE", "HEAD")  # a client asks with HEAD whether a blob is there
CREATE = "To serve a model with another template, name or defaults, run: tokometer serve --config FILE.toml"
ADVICE = (
    (
        "/api/pull",
        "Requests download no models. On the server's machine, run: tokometer serve owner/repo:Q4_K_M. "
        "A model from Ollama's library needs: ollama pull NAME, then: tokometer serve NAME",
    ),
    ("/api/push", "This server publishes no models; run ollama push against Ollama itself"),
    ("/api/create", CREATE),
    ("/api/blobs/{digest}", CREATE),
    ("/api/copy", "To give a model another name, run: tokometer serve MODEL --alias NAME"),
    (
        "/api/delete",
        "Requests delete no models. On the server's machine, run: hf cache rm model/owner/repo, "
        "or for a model in Ollama's store, ollama rm against Ollama itself",
    ),
)


async def advise(advice: str, request: Request) -> Response:
    raise RequestError(advice, None, "not_implemented", NOT_IMPLEMENTED)


def missing_ollama_routes() -> list[Route]:
    return [Route(path, partial(advise, advice), methods=METHODS) for path, advice in ADVICE]
