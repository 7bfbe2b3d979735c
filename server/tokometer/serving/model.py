"""Reads all of a model but its weights. This imports PyTorch and transformers, which takes seconds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tokometer_exporter.records import ModelFacts

from ..engine.grammar import Grammars
from ..engine.sizing import wanted_context
from ..engine.startup import EngineConfig
from ..generation import Capability
from ..models.checkpoint import Checkpoint, read_checkpoint
from ..models.hub import locate
from ..models.stamp import Stamp
from ..models.templates import read_template
from ..settings import Settings
from .constrainer import Constrainer
from .image_reader import ImageReader
from .prepare import Preparer
from .prepare_pooling import PoolingPreparer


@dataclass(frozen=True)
class Model:
    """What the front keeps of a model, whether it is loaded or not."""

    preparer: Preparer
    constrainer: Constrainer | None  # if it generates
    engine_config: EngineConfig
    facts: ModelFacts  # the few that are known before a load
    ctx: int  # the model's own limit; a load may find memory for less
    stamp: Stamp  # of the files that all this came from
    capabilities: tuple[Capability, ...] = ("completion",)
    image_reader: ImageReader | None = None  # if it reads images
    pooling_preparer: PoolingPreparer | None = None  # if it embeds or reranks

    @property
    def file_format(self) -> str:
        return "safetensors" if self.engine_config.path.is_dir() else "gguf"


def grammars_of(checkpoint: Checkpoint) -> Grammars:
    tokenizer = checkpoint.tokenizer
    # Most models pad their vocabulary, but Gemma 3 1B lacks its tokenizer's last token.
    vocabulary = max(checkpoint.config.vocabulary, max(tokenizer.get_vocab().values()) + 1)
    return Grammars(tokenizer.backend_tokenizer.to_str(), vocabulary, checkpoint.stop_tokens)


class ModelReader:
    """Reads the models of one server. Both methods block, and raise StartupError."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def download(self, name: str, on_progress: Callable[[float], None]) -> Path:
        own = self._settings.of(name)
        if own.chat_template:
            read_template(own.chat_template)  # a mistyped path must not cost a download
        return locate(str(own.path or name), on_progress)

    def read(self, name: str, path: Path) -> Model:
        own = self._settings.of(name)
        engine = self._settings.engine_of(name)
        stamp = Stamp(path)
        checkpoint = read_checkpoint(path, own.chat_template, engine.max_image_tokens)
        checkpoint = replace(checkpoint, sampling=replace(checkpoint.sampling, **own.sampling))
        config = checkpoint.config
        preparer = Preparer(name, checkpoint, engine.quantize)
        grammars = grammars_of(checkpoint) if "completion" in checkpoint.capabilities else None
        return Model(
            preparer,
            Constrainer(grammars.tokenizer, checkpoint.tokenizer.get_added_vocab()) if grammars else None,
            EngineConfig(path, config, grammars, engine, vision=checkpoint.vision),
            ModelFacts(architecture=config.architecture, moe=config.moe),
            ctx=wanted_context(config, engine),
            stamp=stamp,
            capabilities=checkpoint.capabilities,
            image_reader=ImageReader(checkpoint.vision) if checkpoint.vision else None,
            pooling_preparer=None if grammars else PoolingPreparer(checkpoint, preparer.vocabulary),
        )
