"""Which model a request means."""

from collections.abc import Sequence

from ..errors import QUOTED_CHARACTERS, RequestError

OLLAMA_TAG = ":latest"  # Ollama's clients add it


class ModelNames:
    """The one resolver of names, for a single server and for an entry point alike."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self.first = names[0]

    def resolve(self, asked: str | None) -> str:
        """A sole model answers to any name, and the first of several to none. Raises a 404."""
        if not asked or len(self._names) == 1:
            return self.first
        for name in (asked, asked.removesuffix(OLLAMA_TAG)):
            if name in self._names:
                return name
        served = ", ".join(self._names)
        message = f"The model {asked[:QUOTED_CHARACTERS]!r} is not served here. The models are: {served}"
        raise RequestError(message, "model", "model_not_found", 404)
