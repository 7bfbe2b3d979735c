"""The prompts that ask each family for a middle, and where a suggestion ends."""

from dataclasses import replace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, TokenizersBackend

from tests.support.checkpoints import GRANITE, byte_tokenizer
from tokometer.api.openai_completions import TextCompletion
from tokometer.chat.infill import InfillTemplate
from tokometer.chat.lines import LineCutter
from tokometer.errors import RequestError
from tokometer.generation import ContextFile, Generation, Infill, LineLimits, Text
from tokometer.models.checkpoint import read_checkpoint
from tokometer.serving.prepare import Preparer, fingerprint

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
STARCODER = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
DEEPSEEK = [f"<\uff5cfim▁{word}\uff5c>" for word in ("begin", "hole", "end")]
FILES = [ContextFile("a.py", "old\n"), ContextFile("b.py", "new\n")]


def encode(tokenizer, prefix="a", suffix="b", files=(), ctx=512, reply_room=0):
    return InfillTemplate(tokenizer).encode(prefix, Infill(suffix, list(files)), "prompt", ctx, reply_room)


def sentencepiece_tokenizer(markers):
    pieces = ["<s>", "▁", "a", "b", "\u263a", *markers]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return TokenizersBackend(tokenizer_object=backend, bos_token="<s>")


@pytest.mark.parametrize("markers", [QWEN, STARCODER, DEEPSEEK])
def test_the_prefix_and_the_suffix_go_between_the_familys_tokens(markers):
    tokenizer = byte_tokenizer(special=markers)
    assert encode(tokenizer) == tokenizer.encode("{}a{}b{}".format(*markers))


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (["▁<PRE>", "▁<SUF>", "▁<MID>"], "<s> ▁<PRE> ▁ a ▁<SUF> b ▁<MID>"),
        (["[PREFIX]", "[SUFFIX]"], "<s> [SUFFIX] b [PREFIX] ▁ a"),
    ],
)
def test_sentencepiece_puts_no_space_before_the_suffix(markers, expected):
    tokenizer = sentencepiece_tokenizer(markers)
    assert tokenizer.convert_ids_to_tokens(encode(tokenizer)) == expected.split()


def test_granite_4_is_asked_in_a_chat():
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    prefix, suffix = "def add(a, b):\n    ", "\n\nprint('é')\n"
    message = {"role": "user", "content": f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"}
    chat = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
    assert encode(tokenizer, prefix, suffix) == tokenizer.encode(chat)


@pytest.mark.parametrize("kind", ["special", "words"])
def test_a_control_token_in_code_is_text(kind):
    tokenizer = byte_tokenizer(**{kind: QWEN})
    code = "<|fim_middle|><|file_sep|><|end|><think>"
    tokens = encode(tokenizer, code, code, [ContextFile(code, code)])
    added = [tokenizer.decode(token) for token in tokens if token in tokenizer.added_tokens_decoder]
    assert added == ["<|repo_name|>", "<|file_sep|>", "<|file_sep|>", *QWEN[:3]]
    assert tokenizer.decode(tokens).count(code) == 4


def test_an_added_token_that_is_ordinary_text_is_kept():
    tokenizer = byte_tokenizer(special=QWEN, words=["    "])
    assert encode(tokenizer, "    a") == tokenizer.encode("{}    a{}b{}".format(*QWEN))


def test_other_files_come_first_and_the_oldest_are_dropped():
    tokenizer = byte_tokenizer(special=QWEN)
    gap = "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    both = f"<|repo_name|>project\n<|file_sep|>a.py\nold\n<|file_sep|>b.py\nnew\n<|file_sep|>file\n{gap}"
    needed = len(tokenizer.encode(both)) + 7
    texts = [
        tokenizer.decode(encode(tokenizer, files=FILES, ctx=ctx, reply_room=7))
        for ctx in (needed, needed - 1, 20)
    ]
    assert texts == [both, both.replace("<|file_sep|>a.py\nold\n", ""), gap]


def test_other_files_are_plain_text_for_a_family_with_no_separator():
    tokenizer = byte_tokenizer(special=DEEPSEEK)
    assert tokenizer.decode(encode(tokenizer, files=FILES)).startswith("a.py\nold\n\n\nb.py\nnew\n\n\n<")


def test_a_huge_file_is_dropped_and_a_huge_suffix_refused():
    tokenizer, huge = byte_tokenizer(special=QWEN), "x " * 2_000_000
    assert encode(tokenizer, files=[ContextFile("a", huge)]) == encode(tokenizer)
    with pytest.raises(RequestError, match="maximum context length"):
        encode(tokenizer, suffix=huge)


def test_only_a_middle_ends_at_the_familys_tokens(tiny_folder):
    tokenizer = byte_tokenizer(words=QWEN)
    preparer = Preparer("tiny", replace(read_checkpoint(tiny_folder), tokenizer=tokenizer))

    def stops(**options):
        prepared = preparer.prepare(preparer._thread, Generation(["a"], **options), 512)
        return set(tokenizer.convert_ids_to_tokens(list(prepared.stop_tokens)))

    assert stops() == {"<|end|>"}
    assert stops(infill=Infill("b")) == {"<|end|>", *QWEN}


def test_the_fingerprint_follows_the_model_and_its_weight_format():
    setups = [("a", None), ("a", None), ("a", "int8"), ("b", None)]
    assert len({fingerprint(*setup) for setup in setups}) == 3


@pytest.mark.parametrize("size", [1, 3, 99])
@pytest.mark.parametrize(
    ("text", "expected"),
    [("a\n  b\n\t\t c\n d\n  e", "a\n  b\n\t\t c\n "), ("a\n\n  b", "a\n"), ("a  b\n  ", "a  b\n  ")],
)
def test_a_suggestion_ends_at_a_line_that_is_indented_less(text, expected, size):
    cutter = LineCutter(LineLimits(least_indent=2))
    events = cutter.feed([Text(text[start : start + size]) for start in range(0, len(text), size)], 0)
    assert ("".join(event.text for event in events), cutter.cut) == (expected, text != expected)


def test_a_late_suggestion_finishes_its_line():
    cutter = LineCutter(LineLimits(seconds=1))
    passed = [cutter.feed([Text(text)], at) for text, at in (("a\n", 5), ("b", 7), ("c\nd", 8), ("e", 9))]
    assert passed == [[Text("a\n")], [Text("b")], [Text("c")], []]


def test_a_prompt_can_do_without_the_bos(tiny_folder):
    preparer = Preparer("tiny", replace(read_checkpoint(tiny_folder), tokenizer=sentencepiece_tokenizer([])))
    generations = [
        TextCompletion({"prompt": "a", "add_special_tokens": special}, "id").generation
        for special in (True, False)
    ]
    prompts = [preparer.prepare(preparer._thread, generation, 512).prompts for generation in generations]
    assert prompts == [[[0, 1, 2]], [[1, 2]]]
