"""The order of the doctor's checks. The quick ones come first, and need no PyTorch."""

from collections.abc import Iterator

from ..process import prepare_libraries
from ..settings import Settings
from . import folders, machine
from .findings import Finding
from .gpu import gpu_findings

REINSTALL = "Install again, with: make clean serve"


def examine(settings: Settings, own_models: bool) -> Iterator[Finding]:
    """Without `own_models`, a tiny random model takes the place of those in the settings."""
    yield machine.software()
    yield machine.system()
    yield machine.processor()
    yield machine.cores(settings.engine.threads)
    yield machine.memory()
    yield machine.descriptors()
    yield from gpu_findings()
    yield from folders.caches(settings.engine)
    yield folders.history(settings.history)

    prepare_libraries()
    try:
        from .trial import try_models  # puts off PyTorch and transformers
    except (ImportError, OSError) as error:
        yield Finding("libraries", f"they do not load: {error}", "fail", REINSTALL)
    else:
        yield from try_models(settings, own_models)
