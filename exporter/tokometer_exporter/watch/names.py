"""Chooses the `model` label, so that no client can put its own text there, or add series without end."""

import re
from collections.abc import Sequence

OTHER_MODEL = "(other)"
MOST_MODELS = 32
LONGEST_NAME = 200
OLLAMA_TAG = ":latest"  # Ollama's clients add it to a name, or leave it out
PLAIN_NAME = re.compile(r"[\w./][\w ./:@+()-]{0,199}")


class ModelNames:
    """A label is a name that the engine lists. Only if it lists none is a reply's word taken."""

    def __init__(self, usual: str | None = None) -> None:
        self.listed: Sequence[str] | None = None
        self._usual = usual  # the operator's name for a model that has no other
        self._labels: set[str] = set()

    def of_engine(self, name: str) -> str:
        """For a name that no client has had a hand in."""
        label = name[:LONGEST_NAME].encode(errors="replace").decode()
        if len(self._labels) < MOST_MODELS:
            self._labels.add(label)
        return label if label in self._labels else OTHER_MODEL

    def of_request(self, name: str | None) -> str:
        """For what a client asked for, which the engine may not have."""
        plain = (name or "").removesuffix(OLLAMA_TAG).casefold()
        for model in self._labels if self.listed is None else self.listed:
            if model.removesuffix(OLLAMA_TAG).casefold() == plain:
                return self.of_engine(model)
        if self._usual:
            return self.of_engine(self._usual)
        if self.listed and len(self.listed) == 1:  # such engines answer to any name
            return self.of_engine(self.listed[0])
        return OTHER_MODEL

    def of_reply(self, name: str | None) -> str:
        """For the name under which the engine has served a request. Some repeat the client's."""
        if self.listed is None and not self._usual and name and PLAIN_NAME.fullmatch(name):
            known = self.of_request(name)
            return self.of_engine(name) if known == OTHER_MODEL else known
        return self.of_request(name)
