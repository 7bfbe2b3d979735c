"""Loads a model as a server would, in an engine process of its own, and tells what came of it."""

import asyncio
import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path

import torch

from tokometer_exporter.ledger import Ledger

from ..errors import StartupError
from ..serving.model import Model, ModelReader
from ..serving.pool import ModelPool
from ..serving.supervisor import Supervisor, describe
from ..settings import OFF, ModelSettings, Settings
from .advice import advice_for
from .findings import Finding
from .tiny_model import save_tiny_model

TINY_MODEL = "a tiny random model"
MOST_WARNINGS = 1000


class CheckingReader(ModelReader):
    """Its models have their kernels compared with the reference on a CPU too."""

    def read(self, name: str, path: Path, draft_path: Path | None = None) -> Model:
        model = super().read(name, path, draft_path)
        return replace(model, engine_config=replace(model.engine_config, check_cpu=True))


@contextmanager
def logged_warnings() -> Iterator[list[logging.LogRecord]]:
    handler = BufferingHandler(MOST_WARNINGS)
    handler.setLevel(logging.WARNING)
    logging.root.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.root.removeHandler(handler)


async def load(settings: Settings, name: str) -> Supervisor:
    """Its engine has been stopped again. Raises StartupError."""
    alone = replace(settings, models=(name,))
    supervisor = ModelPool(alone, Ledger(alone.models, sinks=[])).supervisors[name]
    try:
        await supervisor.read(CheckingReader(alone))
        await supervisor.start()
    finally:
        await supervisor.stop()
    return supervisor


def try_model(settings: Settings, name: str) -> list[Finding]:
    with logged_warnings() as records:
        try:
            supervisor = asyncio.run(load(settings, name))
        except StartupError as error:
            cause = " ".join(str(error).split())
            outcome = [Finding("model", f"{name} cannot be served: {cause}", "fail", advice_for(cause))]
        else:
            facts = supervisor.facts
            outcome = [
                Finding("kernels' check", f"{facts.instruction_set} on {facts.device}: {supervisor.checked}"),
                Finding("model", f"{describe(name, facts)}, engine {facts.version}"),
            ]
    messages = dict.fromkeys(record.getMessage() for record in records)  # each attempt may repeat one
    return [*(Finding("start", text, "warn", advice_for(text)) for text in messages), *outcome]


def try_tiny_model(settings: Settings) -> list[Finding]:
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            save_tiny_model(Path(folder))
        except Exception as error:  # on a full disk, tokenizers raises just this
            advice = "Free some space in the temporary folder, or name another in TMPDIR."
            return [Finding("model", f"{TINY_MODEL} cannot be written: {error}", "fail", advice)]
        tiny = replace(
            settings,
            per_model={TINY_MODEL: ModelSettings(path=Path(folder))},
            engine=replace(settings.engine, quantize_cache=OFF, speculate="off"),  # it has no MTP head
        )
        return try_model(tiny, TINY_MODEL)


def try_models(settings: Settings, own_models: bool) -> Iterator[Finding]:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    yield Finding("PyTorch", f"built {build}")
    if own_models:
        for name in settings.models:
            yield from try_model(settings, name)
        return
    yield from try_tiny_model(settings)
