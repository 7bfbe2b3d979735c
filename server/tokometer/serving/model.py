"""Reads all of a model but its weights. This imports PyTorch and transformers, which takes seconds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tokometer_exporter.records import ModelFacts

from ..engine.grammar import Grammars
from ..engine.sizing import wanted_context
from ..engine.startup import EngineConfig
from ..errors import StartupError
from ..generation import Capability
from ..models.checkpoint import Checkpoint, read_checkpoint
from ..models.hub import locate
from ..models.stamp import Stamp
from ..models.templates import read_template
from ..settings import Settings
from .constrainer import Constrainer
from .draft_model import check_mtp, read_draft_model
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

    def download(self, name: str, on_progress: Callable[[float], None]) -> list[Path]:
        """The model's path, and then its draft model's, if it has one."""
        own = self._settings.of(name)
        speculate = self._settings.engine_of(name).speculate
        # A mistake must not cost a download.
        if own.chat_template:
            read_template(own.chat_template)
        if own.draft and speculate == "mtp":
            raise StartupError("--draft and --speculate mtp exclude each other; leave one out")
        names = [str(own.path or name)]
        if own.draft and speculate != "off":
            names.append(own.draft)
        return [locate(each, on_progress) for each in names]

    def read(self, name: str, path: Path, draft_path: Path | None = None) -> Model:
        own = self._settings.of(name)
        engine = self._settings.engine_of(name)
        stamp = Stamp(path, draft_path) if draft_path else Stamp(path)
        checkpoint = read_checkpoint(path, own.chat_template, engine.max_image_tokens)
        checkpoint = replace(checkpoint, sampling=replace(checkpoint.sampling, **own.sampling))
        config = checkpoint.config
        preparer = Preparer(name, checkpoint, engine.quantize)
        grammars = grammars_of(checkpoint) if "completion" in checkpoint.capabilities else None
        draft = read_draft_model(checkpoint, draft_path) if draft_path else None
        if grammars and engine.speculate == "mtp":
            check_mtp(checkpoint)
        return Model(
            preparer,
            Constrainer(grammars.tokenizer, checkpoint.tokenizer.get_added_vocab()) if grammars else None,
            EngineConfig(path, config, grammars, engine, vision=checkpoint.vision, draft=draft),
            ModelFacts(architecture=config.architecture, moe=config.moe),
            ctx=wanted_context(config, engine),
            stamp=stamp,
            capabilities=checkpoint.capabilities,
            image_reader=ImageReader(checkpoint.vision) if checkpoint.vision else None,
            pooling_preparer=None if grammars else PoolingPreparer(checkpoint, preparer.vocabulary),
        )
