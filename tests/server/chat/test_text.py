"""Tokens to text: pieces, stop strings and the BOS."""

from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import TokenizersBackend

from tests.support.checkpoints import END, START, byte_tokenizer
from tokometer.chat.shape import ReplyShape
from tokometer.chat.stops import StopScanner, StopStrings
from tokometer.chat.tables import ReplyTables
from tokometer.chat.transcriber import Transcriber
from tokometer.chat.vocabulary import Vocabulary
from tokometer.generation import Chat, Message
from tokometer.serving.prepare import TokenizerThread

BYTES = byte_tokenizer()


def sentencepiece_tokenizer():
    words = ["<s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(
        models.BPE({word: n for n, word in enumerate(words)}, [("▁", "a")], byte_fallback=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return TokenizersBackend(
        tokenizer_object=backend, bos_token="<s>", chat_template="{{ bos_token }}{{ messages[0].content }}"
    )


def transcribe(tokenizer, tokens, new_text=True):
    transcriber = Transcriber(
        Vocabulary(tokenizer), frozenset(), ReplyTables(ReplyShape()), ReplyShape(), new_text
    )
    events = [event for token in tokens for event in transcriber.feed(token)]
    return "".join(event.text for event in events + transcriber.finish("length")[0])


@given(st.lists(st.integers(0, 255) | st.sampled_from([END, START, 259, 299]), max_size=30))
def test_any_tokens_give_the_tokenizers_own_text(tokens):
    assert transcribe(BYTES, tokens) == BYTES.backend_tokenizer.decode(tokens, skip_special_tokens=True)


def test_sentencepiece_pads_only_the_start_of_a_text():
    tokenizer = sentencepiece_tokenizer()
    tokens = tokenizer.encode("a 🦙 a")
    assert (transcribe(tokenizer, tokens), transcribe(tokenizer, tokens, new_text=False)) == (
        "a 🦙 a",
        " a 🦙 a",
    )


def test_there_is_one_bos():
    thread = TokenizerThread(sentencepiece_tokenizer())
    prompts = [
        thread.template.encode(Chat([Message("user", "a")]), "messages", 512),
        thread.encode("a", "prompt", 512),
        thread.encode("<s>a", "prompt", 512),
    ]
    assert [(prompt[0], prompt.count(0)) for prompt in prompts] == [(0, 1)] * 3


@given(
    st.lists(st.text("ab", max_size=4), max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
)
def test_stops_do_not_depend_on_where_the_pieces_split(pieces, stops):
    scanner, whole, passed = StopScanner(StopStrings(stops)), "".join(pieces), ""
    for piece in pieces:
        passed += "" if scanner.found else scanner.feed(piece)
    ends = [whole[:end] for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops))]
    expected = ends[0].removesuffix(max(filter(ends[0].endswith, stops), key=len)) if ends else whole
    assert (passed + scanner.flush(), bool(scanner.found)) == (expected, bool(ends))


def test_a_character_takes_few_moves_whatever_the_stops_and_the_held_text():
    class Counted(StopStrings):
        moves = 0

        def _child(self, state, code):
            self.moves += 1
            return super()._child(state, code)

    stops = Counted(["a" * 1022 + f"{number:02}" for number in range(64)])
    stops.moves = 0
    scanner = StopScanner(stops)
    text = ("a" * 3000 + "b") * 3
    assert "".join(map(scanner.feed, text)) == text
    assert stops.moves <= 2 * len(text)
