"""Where --quantize keeps what it makes."""

from pathlib import Path

from huggingface_hub.constants import HF_ASSETS_CACHE

from ..settings import OFF, EngineSettings


def cache_folder(settings: EngineSettings) -> Path | None:
    """By default it is beside the downloads, which are on a disk that has room for models."""
    if settings.quantize_cache == OFF:
        return None
    return Path(settings.quantize_cache or Path(HF_ASSETS_CACHE, "tokometer")).expanduser()
