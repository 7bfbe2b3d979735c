"""Where --quantize keeps what it makes."""

import logging
from pathlib import Path

from huggingface_hub.constants import HF_ASSETS_CACHE

from ..settings import OFF, EngineSettings

log = logging.getLogger("tokometer.engine")


def cache_folder(settings: EngineSettings) -> Path | None:
    """By default it is beside the downloads, which are on a disk that has room for models."""
    if settings.quantize_cache == OFF:
        return None
    folder = Path(settings.quantize_cache or Path(HF_ASSETS_CACHE, "tokometer"))
    try:
        return folder.expanduser()
    except RuntimeError:  # a container's user may have no home
        if settings.quantize:
            log.warning("The quantised weights are not kept, since %s is in no home folder", folder)
        return None
