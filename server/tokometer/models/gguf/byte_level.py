"""Builds a byte-level BPE tokenizer, which GGUF calls `gpt2`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from gguf import TokenType
from pydantic import StrictBool, StrictStr
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from .header import Header, damage, refusal
from .metadata import Metadata
from .token_table import PREFIX, TokenTable, read_merges, shown

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or the sign that a word may start with
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"
THREE_DIGITS_FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
CJK = r"[\x{4e00}-\x{9fa5}\x{800}-\x{4e00}\x{ac00}-\x{d7ff}]+"
GPT2_WORDS = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{SIGNS}|\s+(?!\S)|\s+"
WORDS_WITH_MARKS = (
    rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|{DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
)


def words(number: str) -> str:
    return rf"{CONTRACTION}|{LEAD}\p{{L}}+|{number}|{SIGNS}[\r\n]*|{SPACES}"


def words_by_case(number: str, ending: str = "") -> str:
    """A capital after a small letter starts a new word."""
    word = f"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}"
    return rf"{word}|{number}|{SIGNS}[\r\n/]*|{SPACES}"


@dataclass(frozen=True)
class Dialect:
    """What a name in `tokenizer.ggml.pre` stands for, since the file holds only the name."""

    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    nfc: bool = False
    ignore_merges: bool = False  # a piece that is a token is taken whole, whatever the merges would give
    adds_bos: bool = False  # for a file that does not say


LLAMA3 = Dialect((words(THREE_DIGITS),), ignore_merges=True, adds_bos=True)
LLAMA3_END_OF_TURN = 128_009
QWEN2 = Dialect((words(DIGIT),), nfc=True)
TEKKEN = Dialect((words_by_case(DIGIT),), ignore_merges=True, adds_bos=True)
GRANITE_ARCHITECTURES = ("granite", "granitemoe")
STARCODER = Dialect((DIGIT, GPT2_WORDS))
DIALECTS: Mapping[str, Dialect] = MappingProxyType(
    {
        "llama-bpe": LLAMA3,
        "llama3": LLAMA3,
        "llama-v3": LLAMA3,
        "smaug-bpe": replace(LLAMA3, adds_bos=False),  # SmolLM3
        "dbrx": Dialect(LLAMA3.patterns),  # Granite 4
        "qwen2": QWEN2,
        "deepseek-r1-qwen": QWEN2,
        "qwen35": Dialect((WORDS_WITH_MARKS,), nfc=True),
        "tekken": TEKKEN,
        "pixtral": TEKKEN,
        "tekken-num3": replace(TEKKEN, patterns=(words_by_case(THREE_DIGITS_FROM_THE_RIGHT),)),
        "smollm": STARCODER,
        "refact": STARCODER,
        "starcoder": STARCODER,
        "gpt-2": Dialect((GPT2_WORDS,)),
        "gpt-4o": Dialect((words_by_case(THREE_DIGITS, f"{CONTRACTION}?"),), ignore_merges=True),
        "deepseek-coder": Dialect((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, DIGIT)),
    }
)


def read_dialect(header: Header, table: TokenTable) -> Dialect:
    key = f"{PREFIX}pre"
    name = Metadata(header).get(key, StrictStr, "default")
    if name == "default":
        if table.ids.get("<|eot_id|>") == LLAMA3_END_OF_TURN:  # its first files are older than the key
            return LLAMA3
        cause = f"it does not say how text is split into words ({key})"
        raise refusal(header.path, f"{cause}; serve a newer file from the Hub, as owner/repo:Q4_K_M")
    if name not in DIALECTS:
        cause = f"its pre-tokenizer {shown(name)} ({key}) is not supported; serve the model's safetensors"
        raise refusal(header.path, cause)
    # The converter cannot tell Granite 3's tokenizer from Refact's, which also sets each digit apart.
    is_granite_3 = name == "refact" and header.metadata.get("general.architecture") in GRANITE_ARCHITECTURES
    return DIALECTS["gpt-2" if is_granite_3 else name]


def check_alphabet(header: Header, table: TokenTable) -> None:
    """Each character of an ordinary token stands for a byte."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    ordinary = table.of_type(TokenType.NORMAL)
    if not alphabet.issuperset("".join(ordinary)):
        text = next(text for text in ordinary if not alphabet.issuperset(text))
        raise damage(header.path, f"token {table.ids[text]}, {shown(text)}, is not a byte-level token")


def splitter(*patterns: str) -> pre_tokenizers.Sequence:
    """Cuts a text into words by each pattern in turn, and then spells those in bytes."""
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, to_bytes])


def byte_level_tokenizer(header: Header, table: TokenTable, dialect: Dialect) -> Tokenizer:
    """It has no added tokens yet. Raises StartupError."""
    check_alphabet(header, table)
    merges = read_merges(header, table.ids)
    tokenizer = Tokenizer(models.BPE(table.ids, merges, ignore_merges=dialect.ignore_merges))
    if Metadata(header, PREFIX).get("normalizer.nfc", StrictBool, dialect.nfc):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = splitter(*dialect.patterns)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
