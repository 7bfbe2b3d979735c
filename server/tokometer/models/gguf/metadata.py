"""Takes checked values from a GGUF file's metadata."""

from typing import Any

from ...errors import BadValue
from ..files import checked
from .header import Header, refusal


class Metadata:
    """The keys under one prefix, such as `llama.`. A rule is a type that pydantic knows.

    A value that breaks its rule raises a StartupError that names the file and the whole key.
    """

    def __init__(self, header: Header, prefix: str = "") -> None:
        self.header = header
        self._prefix = prefix

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self.header.metadata

    def get(self, key: str, rule: Any, default: Any = None) -> Any:
        return self.require(key, rule) if key in self else default

    def require(self, key: str, rule: Any) -> Any:
        whole = self._prefix + key
        if key not in self:
            raise refusal(self.header.path, f"it lacks the key {whole}")
        try:
            return checked({whole: self.header.metadata[whole]}, {whole: rule})[whole]
        except BadValue as error:
            raise refusal(self.header.path, error) from error

    def uniform(self, key: str, rule: Any) -> Any:
        """A value that a file may list for each layer. It must be the same for all."""
        values = self.require(key, list[rule] | rule)
        if not isinstance(values, list):
            return values
        if len(set(values)) != 1:
            raise self.bad(key, "only one value for all layers is supported")
        return values[0]

    def largest(self, key: str, rule: Any) -> Any:
        """Of a value that a file may list for each layer."""
        return max(self.by_layer(key, list[rule] | rule))

    def by_layer(self, key: str, rule: Any, count: int = 1) -> list[Any]:
        """A value for each of at least `count` layers. One that is no list holds for all."""
        values = self.require(key, rule)
        if not isinstance(values, list):
            return [values] * count
        if len(values) < count:
            raise self.bad(key, "should have an entry for each layer")
        return values

    def bad(self, key: str, rule: str) -> Exception:
        """The error for a value that passes its own rule, but does not fit the others or our decoder."""
        whole = self._prefix + key
        return refusal(self.header.path, BadValue(whole, self.header.metadata.get(whole), rule))
