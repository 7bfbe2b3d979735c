"""Chooses the `model` label, so that no client can put its own text there, or add series without end."""

import re
from collections import deque
from collections.abc import Sequence

from ..settings import OLLAMA_TAG

OTHER_MODEL = "(other)"
MOST_MODELS = 32
LONGEST_NAME = 200
PLAIN_NAME = re.compile(r"[\w./][\w ./:@+()-]{0,199}")


class ModelNames:
    """A label is a name that the engine lists. Only if it lists none is a reply's word taken."""

    def __init__(self, usual: str | None = None) -> None:
        self.listed: Sequence[str] | None = None
        self._usual = usual  # the operator's name for a model that has no other
        self._labels: set[str] = set()
        self._aliases: deque[int] = deque(maxlen=MOST_MODELS)  # hashes of names that it serves unlisted

    def of_engine(self, name: str) -> str:
        """For a name that no client has had a hand in."""
        label = name[:LONGEST_NAME].encode(errors="replace").decode()
        if len(self._labels) < MOST_MODELS:
            self._labels.add(label)
        return label if label in self._labels else OTHER_MODEL

    def of_request(self, name: str | None) -> str:
        """For what a client asked for, which the engine may not have."""
        if model := self._find(name):
            return self.of_engine(model)
        if self._usual:
            return self.of_engine(self._usual)
        if self.listed and len(self.listed) == 1:  # such engines answer to any name
            return self.of_engine(self.listed[0])
        return OTHER_MODEL

    def of_reply(self, name: str | None) -> str:
        """For the name under which the engine has served a request. Some repeat the client's."""
        if self.listed is None and name and PLAIN_NAME.fullmatch(name):
            return self.of_engine(self._find(name) or name)
        return self.of_request(name)

    def may_be_new(self, name: str | None) -> bool:
        """Whether the engine may have gained this model since it last listed them."""
        is_unlisted = self.listed is not None and bool(name) and not self._find(name)
        return is_unlisted and hash(name) not in self._aliases

    def note_served(self, name: str | None) -> None:
        if self.may_be_new(name):
            self._aliases.append(hash(name))

    def _find(self, name: str | None) -> str | None:
        def plain(model: str) -> str:
            return model.removesuffix(OLLAMA_TAG).casefold()

        wanted = plain(name or "")
        models = self._labels if self.listed is None else self.listed
        return next((model for model in models if plain(model) == wanted), None)
