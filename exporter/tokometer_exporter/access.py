"""Who may call the server: by API key, browser origin and host name."""

import hashlib
import hmac
import ipaddress
import json
import re
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from .errors import RequestError, StartupError
from .settings import AccessSettings

DEFAULT_KEY_NAME = "default"
# A space alone is no separator: the title "API keys" would become a key that anyone can guess.
KEY_LINE = re.compile(
    r"""(?P<name>[\w.@-]{1,64})\s*[=:]\s*(?!#)(?P<quote>["']?)(?P<key>[!-~]+?)(?P=quote)(?:\s+#.*)?"""
)
QUOTES = frozenset("\"'")


def is_mistyped(key: str) -> bool:
    """Only separators, as in `name ==`, or a quote that has no partner."""
    return not key.strip("=:") or key[0] in QUOTES or key[-1] in QUOTES


def read_key_file(path: Path) -> list[tuple[str, str]]:
    """Lines of `name = key`. No error repeats a line, which may hold a key."""
    try:
        raw = path.read_bytes()
        lines = raw.decode(json.detect_encoding(raw)).splitlines()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise StartupError(f"cannot read {path}: save it as UTF-8") from None
    keys = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        match = KEY_LINE.fullmatch(line)
        if not match or is_mistyped(match["key"]):
            raise StartupError(
                f"{path}, line {number}: expected `name = key`, in ASCII and without spaces in either"
            )
        keys.append((match["name"], match["key"]))
    if not keys:
        raise StartupError(f"{path} holds no keys")
    return keys


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def host_name(header: str) -> str:
    try:
        return (urlsplit(f"//{header}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def listed_host(host: str) -> str:
    if not (name := host_name(host.rpartition("://")[2])):
        raise StartupError(f"--allow-host {host}: expected a name such as llm.example.org")
    return name


def listed_origin(origin: str) -> str:
    """As a browser sends it: with no path and no default port."""
    scheme, _, rest = origin.lower().partition("://")
    if not rest and origin not in ("*", "null"):
        raise StartupError(f"--allow-origin {origin}: expected an origin such as https://app.example.org")
    default_port = {"http": ":80", "https": ":443"}.get(scheme, "")
    return f"{scheme}://{rest.partition('/')[0].removesuffix(default_port)}" if rest else origin


def given_secret(secret: str, option: str) -> str:
    """A value read from a file often ends in a newline. An empty one must not open the server."""
    if not re.fullmatch(r"[ -~]+", secret.strip()):
        raise StartupError(f"{option} must be printable ASCII, and not empty")
    return secret.strip()


def digest(secret: str) -> bytes:
    """Digests have one length, so comparing them tells nothing of a key's."""
    return hashlib.sha256(secret.encode()).digest()


def offered_secrets(headers: Headers) -> list[bytes]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [digest(secret.strip()) for secret in offered if secret]


def named_keys(settings: AccessSettings) -> list[tuple[str, str]]:
    keys = []
    if settings.api_key is not None:
        keys.append((DEFAULT_KEY_NAME, given_secret(settings.api_key, "--api-key")))
    if settings.api_key_file:
        keys += read_key_file(settings.api_key_file)
    return keys


class Access:
    """Judges a request by its headers alone. Each check raises a RequestError if it refuses the request.

    The checks are independent, so a route calls each one that it needs. A check for a key or a token
    passes everyone if the server has none. Bad settings raise a StartupError.
    """

    def __init__(self, settings: AccessSettings, on_loopback: bool) -> None:
        keys = named_keys(settings)
        self._keys = {digest(key): name for name, key in keys}
        if len(self._keys) < len(keys):
            raise StartupError("the same API key is given twice")
        token = settings.monitoring_token
        self._monitoring = None if token is None else digest(given_secret(token, "--monitoring-token"))
        self._hosts = {listed_host(host) for host in settings.allow_host}
        # A server that listens beyond loopback cannot know its names, unless some are listed.
        self._any_host = "*" in settings.allow_host or not (on_loopback or self._hosts)
        self.origins = [listed_origin(origin) for origin in settings.allow_origin]
        self.key_names = list(dict.fromkeys(self._keys.values()))

    def check_browser(self, headers: Headers) -> None:
        """Keeps web pages out: from other origins, and from names that were rebound to this machine."""
        host = headers.get("host", "localhost").lower()
        name = host_name(host)
        if not (self._any_host or is_loopback(name) or name in self._hosts):
            raise RequestError(
                "This Host is not allowed; list it with --allow-host", None, "host_not_allowed", 403
            )
        origin = headers.get("origin")
        allowed = [f"http://{host}", f"https://{host}", *self.origins]
        if origin is not None and origin.lower() not in allowed and "*" not in self.origins:
            raise RequestError(
                "This Origin is not allowed; list it with --allow-origin", None, "origin_not_allowed", 403
            )

    def check_key(self, headers: Headers) -> str | None:
        """The name of the caller's key, if keys are in use."""
        offered = offered_secrets(headers)
        names = [
            name for key, name in self._keys.items() for secret in offered if hmac.compare_digest(key, secret)
        ]
        if self._keys and not names:
            raise RequestError("The API key is missing or wrong", None, "invalid_api_key", 401)
        return names[0] if names else None

    def check_monitor(self, headers: Headers) -> None:
        if self._monitoring is None:
            return
        if not any(hmac.compare_digest(self._monitoring, secret) for secret in offered_secrets(headers)):
            raise RequestError("The monitoring token is missing or wrong", None, "invalid_token", 401)
