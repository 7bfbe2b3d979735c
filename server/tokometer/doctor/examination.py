"""The order of the doctor's checks. The quick ones come first, and need no PyTorch."""

from collections.abc import Iterator

from tokometer_exporter.access import Access, is_loopback

from ..errors import StartupError
from ..process import prepare_libraries
from ..settings import Settings
from . import folders, machine
from .findings import Finding
from .gpu import gpu_findings

REINSTALL = "Install again, with: make clean serve"


def access(settings: Settings) -> Finding:
    try:
        names = Access(settings.access, is_loopback(settings.host)).key_names
    except StartupError as error:
        return Finding("access", str(error), "fail")
    return Finding("access", f"names of API keys: {len(names)}" if names else "no API key is asked for")


def examine(settings: Settings, own_models: bool) -> Iterator[Finding]:
    """Without `own_models`, a tiny random model takes the place of those in the settings."""
    yield machine.software()
    yield machine.system()
    yield machine.processor()
    yield machine.cores(settings.engine.threads)
    yield machine.memory()
    yield machine.descriptors()
    yield from gpu_findings()
    yield access(settings)
    yield from folders.caches(settings.engine)
    yield folders.history(settings.history)

    prepare_libraries()
    try:
        from .trial import try_models  # puts off PyTorch and transformers
    except Exception as error:  # a broken install raises many kinds
        yield Finding("libraries", f"they do not load: {error}", "fail", REINSTALL)
    else:
        yield from try_models(settings, own_models)
