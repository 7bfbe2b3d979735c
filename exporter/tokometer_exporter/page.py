"""Serves the live page, a few static files that read the public routes."""

from importlib.resources import files
from pathlib import PurePath
from string import Template

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

GREETING = "Tokometer is running"  # for any caller but a browser
POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
# Not from `mimetypes`: Windows' registry often calls a script plain text, which no browser would run.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


class LivePage:
    """The page's files, read once. Its chat box shows only with `chat`: it needs /v1/chat/completions."""

    def __init__(self, chat: bool, greeting: str = GREETING) -> None:
        self._greeting = greeting
        folder = files("tokometer_exporter") / "live"
        self._files = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}
        index = Template(self._files["index.html"].decode())
        self._files["index.html"] = index.substitute(chat_hidden="" if chat else "hidden").encode()

    async def index(self, request: Request) -> Response:
        if "text/html" in request.headers.get("accept", ""):
            return self._file("index.html")
        return PlainTextResponse(self._greeting)

    async def asset(self, request: Request) -> Response:
        return self._file(request.path_params["name"])

    def _file(self, name: str) -> Response:
        if name not in self._files:
            raise HTTPException(404)
        headers = {
            "Content-Security-Policy": POLICY,
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-cache",
        }
        return Response(self._files[name], headers=headers, media_type=MEDIA_TYPES.get(PurePath(name).suffix))
