"""Opens a model's weights with the reader for their kind of file."""

from pathlib import Path

from .config import DecoderConfig, ModelConfig
from .gguf.weights import GgufWeights
from .safetensors_weights import SafetensorsWeights
from .weights import OnProgress, Weights


def open_weights(path: Path, config: ModelConfig, on_progress: OnProgress = lambda _: None) -> Weights:
    """`path` and `config` are those of one Checkpoint. Raises StartupError."""
    if path.is_dir():
        return SafetensorsWeights(path, on_progress)
    assert isinstance(config, DecoderConfig), "a GGUF file never takes the slow path"
    return GgufWeights(path, config, on_progress)
