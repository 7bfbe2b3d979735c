"""Texts that are tokenised alone and then framed, against the tokenizer's own pairs."""

import random

import pytest
from transformers import AutoTokenizer, XLMRobertaTokenizer

from tests.support.embedders import MS_MARCO, framing_tokenizer, random_network, save_embedder
from tokometer.chat.vocabulary import Vocabulary
from tokometer.errors import RequestError
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.hub import locate
from tokometer.pooling import PoolingRequest
from tokometer.serving.frame import Frame
from tokometer.serving.prepare_pooling import PoolingPreparer

PIECES = ["<s>", "<pad>", "</s>", "<unk>", "\u2581a", "\u2581b"]
TOKENIZERS = {
    "bert": lambda: AutoTokenizer.from_pretrained(locate(MS_MARCO)),
    "xlm-roberta": lambda: XLMRobertaTokenizer([(piece, 0.0) for piece in PIECES]),
    "bytes": framing_tokenizer,
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_pair_is_framed_and_cut_as_its_tokenizer_would(name):
    tokenizer = TOKENIZERS[name]()
    frame = Frame.of(tokenizer, pair=True, has_types=True)
    draw = random.Random(0)
    for _ in range(300):
        texts = [" ".join(letter * draw.randrange(12)) for letter in "ab"]
        limit = draw.randrange(6, 30)
        theirs = tokenizer(*([text] for text in texts), truncation=True, max_length=limit)
        ours = frame.around(*tokenizer(texts, add_special_tokens=False)["input_ids"], limit)
        assert [ours.tokens] == theirs["input_ids"]
        [types] = theirs.get("token_type_ids", [[]])
        assert ours.second_text == (types.index(1) if 1 in types else 0)


def test_an_input_is_cut_to_the_context_that_a_load_finds(tmp_path):
    checkpoint = read_checkpoint(save_embedder(random_network("bert"), tmp_path, {"pooling_mode": "mean"}))
    preparer = PoolingPreparer(checkpoint, Vocabulary(checkpoint.tokenizer))
    cut, whole = (
        preparer.prepare(checkpoint.tokenizer, PoolingRequest(["x" * 50], truncate=truncate), ctx=100)
        for truncate in (True, False)
    )
    cut.check_length(20)
    assert cut.input(0, 20).tokens == checkpoint.tokenizer.encode("x" * 18)
    with pytest.raises(RequestError, match="has 52 tokens"):
        whole.check_length(20)
