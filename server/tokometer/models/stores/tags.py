"""Tells from names alone which GGUF files are models, and which of them a tag such as Q4_K_M means."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokometer_exporter.printing import printable

from ...errors import StartupError
from ..gguf.header import SPLIT_NAME, split_parts

SUFFIX = ".gguf"
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # as llama.cpp has them
# Image projectors, calibration data and draft heads. NAME-MTP-Q8_0 and NAME-Imatrix-Q4_0 are whole models.
COMPANION = re.compile(r"(?i:mmproj)|imatrix|mtp-|dflash-|eagle3-|dspark-")
RECIPE = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]+)*|(?:BF|FP?)(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![a-z0-9])",
    re.I,
)
WORD_START = re.compile(r"^|(?<=[-./])")  # not an underscore, or K_M would be a tag of Q4_K_M


@dataclass(frozen=True)
class GgufModel:
    """One file, or the parts of a split one. Its paths are relative to a repository or a folder."""

    stem: str  # the path, without the part's number and the suffix
    parts: tuple[str, ...]  # all that the name calls for, whether they exist or not

    @property
    def recipe(self) -> str | None:
        """The last one in its name, since NAME-BF16-Q8_0 was only made from BF16."""
        recipes: list[str] = RECIPE.findall(self.stem)
        return recipes[-1].upper() if recipes else None

    @property
    def endings(self) -> list[str]:
        """The last word of its stem, the last two words, and so on."""
        return [self.stem[start.start() :] for start in WORD_START.finditer(self.stem)][::-1]

    @property
    def is_companion(self) -> bool:
        return bool(COMPANION.search(Path(self.stem).name))


def is_gguf(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def model_of(name: str) -> GgufModel:
    """From the name of a GGUF file, or of any of its parts."""
    split = SPLIT_NAME.fullmatch(name)
    parts = tuple(part.as_posix() for part in split_parts(Path(name)))
    return GgufModel(split["stem"], parts) if split and parts else GgufModel(name[: -len(SUFFIX)], (name,))


def gguf_models(names: Iterable[str]) -> list[GgufModel]:
    """The models among these files. One that is there both whole and split counts once."""
    files = {name for name in names if is_gguf(name) and not Path(name).name.startswith(".")}
    models = {model for model in map(model_of, files) if not model.is_companion}
    best: dict[str, GgufModel] = {}
    for model in sorted(models, key=lambda each: (not files.issuperset(each.parts), len(each.parts))):
        best.setdefault(model.stem, model)
    return [best[stem] for stem in sorted(best)]


def matches(models: Sequence[GgufModel], tag: str) -> list[GgufModel]:
    """Those that the tag fits best. So Q4_K_XL means UD-Q4_K_XL only if there is no plain one."""
    wanted = tag.upper()
    by_stem = [model for model in models if model.stem.upper() == wanted]
    by_recipe = [model for model in models if model.recipe == wanted]
    by_ending = [model for model in models if wanted in map(str.upper, model.endings)]
    return by_stem or by_recipe or by_ending


def tag_of(model: GgufModel, models: Sequence[GgufModel]) -> str:
    """The shortest tag that means this model and no other, and that shows its recipe."""
    recipe = model.recipe or ""
    tags = [tag for tag in (recipe, *model.endings) if tag and recipe in tag.upper()]
    return next((tag for tag in tags if matches(models, tag) == [model]), model.parts[0])


def choose(repo: str, files: Sequence[str], tag: str | None) -> GgufModel:
    """The one model that the tag means. A tag may also be a file's name. Raises StartupError."""
    if tag and tag in files and (named := gguf_models([tag])):
        return named[0]
    models = gguf_models(files)
    if not models:
        raise StartupError(f"{repo} has no GGUF model, and a tag picks among those; leave the tag out")
    if tag:
        fitting = matches(models, model_of(tag).stem if is_gguf(tag) else tag)
    else:
        fitting = next(filter(None, (matches(models, default) for default in DEFAULT_TAGS)), models)
    if len(fitting) == 1:
        return fitting[0]
    tags = ", ".join(printable(tag_of(model, models)) for model in fitting or models)
    if not fitting:
        raise StartupError(f"{repo} has no GGUF model with the tag {tag}. Its tags are: {tags}")
    which = f"GGUF files with the tag {tag}" if tag else "GGUF files"
    raise StartupError(f"{repo} has several {which}; give {repo}:TAG with one of: {tags}")
