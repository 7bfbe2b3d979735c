"""Which model a request means."""

from ..errors import QUOTED_CHARACTERS, RequestError
from ..settings import OLLAMA_TAG, Settings


def spellings(name: str) -> tuple[str, ...]:
    """The names that mean the same as this one, itself first."""
    return name, name.removesuffix(OLLAMA_TAG), name + OLLAMA_TAG


class ModelNames:
    """The one resolver of names, for a single server and for an entry point alike.

    A model has its own name, under which every figure is booked, and any number of aliases.
    """

    def __init__(self, settings: Settings) -> None:
        self.first = settings.models[0]
        self._sole = len(settings.models) == 1
        # Every name that a client may use, with the model that it means. A model's aliases follow it.
        self.offered = {
            name: model for model in settings.models for name in (model, *settings.of(model).aliases)
        }

    def resolve(self, asked: str | None) -> str:
        """The model's own name. Raises a 404."""
        return self.offered[self.match(asked)]

    def match(self, asked: str | None) -> str:
        """The own name or alias that was asked for, which is what a response repeats.

        A sole model answers to any name, and the first of several to none. Raises a 404.
        """
        if not asked:
            return self.first
        for name in spellings(asked):
            if name in self.offered:
                return name
        if self._sole:
            return self.first
        served = ", ".join(self.offered)
        message = f"The model {asked[:QUOTED_CHARACTERS]!r} is not served here. The models are: {served}"
        raise RequestError(message, "model", "model_not_found", 404)
