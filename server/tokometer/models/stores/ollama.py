"""Reads the user's Ollama store. Nothing here writes to it."""

import json
import operator
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ...errors import StartupError

HOST = "registry.ollama.ai"
NAMESPACE = "library"
TAG = "latest"
SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # where its installer for Linux puts the models
NAME = re.compile(  # no part can be .. or hold a slash, so no name leads out of the store
    r"(?:(?:(?P<host>\w[\w.:-]*)/)?(?P<namespace>\w[\w-]*)/)?(?P<model>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?",
    re.ASCII,
)
DIGEST = re.compile(r"sha256[:-](?P<hex>[0-9a-fA-F]{64})")
JSON_ERRORS = (ValueError, KeyError, TypeError, AttributeError, RecursionError)  # bad syntax, or a bad shape
LAYER_PREFIX = "application/vnd.ollama.image."
REFUSED_LAYERS = MappingProxyType(
    {
        "adapter": "has a LoRA adapter, which is not applied; serve a GGUF file that has it merged in",
        "tensor": "is in Ollama's own format of tensors; serve a GGUF or safetensors copy from the Hub",
    }
)
UNUSED_LAYERS = MappingProxyType(
    {"template": "template", "system": "system prompt", "messages": "messages", "params": "parameters"}
)


@dataclass(frozen=True)
class OllamaName:
    """A name with all that Ollama lets one leave out. As text, it is what `ollama list` shows."""

    host: str
    namespace: str
    model: str
    tag: str

    def __str__(self) -> str:
        short = f"{self.model}:{self.tag}"
        if self.host != HOST:
            return self.full
        return short if self.namespace == NAMESPACE else f"{self.namespace}/{short}"

    @property
    def full(self) -> str:
        return f"{self.host}/{self.namespace}/{self.model}:{self.tag}"

    def is_tag_of(self, other: "OllamaName") -> bool:
        """Whether the two are the same but for their tags. Case never counts in Ollama."""
        return self.full.lower().rpartition(":")[0] == other.full.lower().rpartition(":")[0]


def parse_ollama_name(name: str) -> OllamaName | None:
    """None if Ollama could have no such model."""
    match = NAME.fullmatch(name)
    if not match:
        return None
    return OllamaName(
        match["host"] or HOST, match["namespace"] or NAMESPACE, match["model"], match["tag"] or TAG
    )


@dataclass(frozen=True)
class OllamaModel:
    path: Path  # of its GGUF file, which is named for its hash and has no suffix
    recipe: str | None  # such as Q4_K_M
    unused: tuple[str, ...]  # what else Ollama would apply to each chat


@dataclass(frozen=True)
class Layer:
    kind: str  # such as model or template
    blob: Path
    nbytes: int


@dataclass(frozen=True)
class Manifest:
    """The list of one model's layers, each of which is a file in the store's blobs."""

    name: OllamaName
    store: Path
    path: Path

    def read(self) -> OllamaModel:
        """Raises StartupError if the model is damaged, or is more than its GGUF file."""
        try:
            values = json.loads(self.path.read_bytes())
            layers = [self._layer(each) for each in values["layers"] or []]
        except OSError as error:
            raise StartupError(f"cannot read {self.path}: {error.strerror}") from error
        except JSON_ERRORS as error:
            raise self._refusal(
                f"has a damaged manifest, {self.path}; run ollama pull {self.name}"
            ) from error
        kinds = {layer.kind for layer in layers}
        for kind, cause in REFUSED_LAYERS.items():
            if kind in kinds:
                raise self._refusal(cause)
        weights = self._only_file({layer for layer in layers if layer.kind == "model"})
        unused = tuple(word for kind, word in UNUSED_LAYERS.items() if kind in kinds)
        return OllamaModel(weights, self._recipe(values), unused)

    def _layer(self, values: Any) -> Layer:
        digest = DIGEST.fullmatch(values["digest"])
        if not digest:
            raise ValueError("a layer's digest is no SHA-256")
        blob = self.store / "blobs" / f"sha256-{digest['hex']}"
        return Layer(values["mediaType"].removeprefix(LAYER_PREFIX), blob, operator.index(values["size"]))

    def _only_file(self, layers: set[Layer]) -> Path:
        if not layers:
            raise self._refusal("has no weights on this machine, as a cloud model has none")
        if len(layers) > 1:
            raise self._refusal("has several files of weights; serve a GGUF copy from the Hub")
        [layer] = layers
        blob = layer.blob
        try:
            nbytes = blob.stat().st_size
        except FileNotFoundError as error:
            raise self._refusal(f"has lost its file {blob}; run ollama pull {self.name}") from error
        except OSError as error:
            raise StartupError(f"cannot read {blob}: {error.strerror}") from error
        if nbytes != layer.nbytes:
            raise self._refusal(
                f"has {nbytes:,} bytes in {blob}, and should have {layer.nbytes:,}; "
                f"run ollama rm {self.name}, and pull it again"
            )
        return blob

    def _recipe(self, values: Any) -> str | None:
        """It is only shown, so a model is served without it."""
        with suppress(OSError, *JSON_ERRORS):
            recipe = json.loads(self._layer(values["config"]).blob.read_bytes())["file_type"]
            if re.fullmatch(r"\w+", recipe) and recipe != "unknown":
                return str(recipe)
        return None

    def _refusal(self, cause: str) -> StartupError:
        return StartupError(f"Ollama's {self.name} {cause}")


def stores() -> list[Path]:
    """In the order in which they are searched."""
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(chosen)]
    try:
        return [Path.home() / ".ollama" / "models", SERVICE_STORE]
    except RuntimeError:  # the user has no home, as in some containers
        return [SERVICE_STORE]


def closed_stores() -> list[Path]:
    """Those that this user may not read, as the service's often is."""
    closed = []
    for store in stores():
        try:
            next((store / "manifests").iterdir(), None)
        except PermissionError:
            closed.append(store)
        except OSError:
            continue
    return closed


def manifests() -> list[Manifest]:
    """Those of every store that can be read."""
    found = []
    for store in stores():
        with suppress(OSError):
            for path in sorted(store.glob("manifests/*/*/*/*")):
                name = OllamaName(*path.relative_to(store / "manifests").parts)
                if parse_ollama_name(name.full) == name and path.is_file():
                    found.append(Manifest(name, store, path))
    return found


def find_manifest(name: OllamaName) -> Manifest | None:
    fitting = [each for each in manifests() if each.name.full.lower() == name.full.lower()]
    return min(fitting, key=lambda each: each.name != name, default=None)  # the same case is best


def other_tags(name: OllamaName) -> list[str]:
    """The names under which the stores have this model."""
    return list(dict.fromkeys(str(each.name) for each in manifests() if each.name.is_tag_of(name)))
