"""A stream has the same bytes whether or not its tokens are written through stencils."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.apis import PATHS, request_body
from tokometer.api import ollama, openai_common, segments
from tokometer.api.json_pieces import PIECE_CHARACTERS
from tokometer.api.protocols import PROTOCOLS
from tokometer.api.stencil import BLANK, are_plain
from tokometer.generation import End, Reasoning, Text, ToolCall
from tokometer.sampling import SamplingParams
from tokometer_exporter.records import Work

TEXTS = st.text(max_size=4) | st.sampled_from([BLANK, "{}", "{", '"\\u0000"', "\n\n", "\u2028", "🦙"])
EVENTS = st.builds(Text, TEXTS) | st.builds(Reasoning, TEXTS) | st.just(ToolCall("id", "look", "{}"))
BATCHES = st.lists(st.lists(st.tuples(st.integers(0, 1), EVENTS), min_size=1, max_size=3), max_size=8)
SEVERAL_CHOICES = ("/v1/chat/completions", "/v1/completions")
HIDDEN_REASONING = {"thinking": {"type": "adaptive", "display": "omitted"}}
TOOL = {"tools": [{"type": "function", "name": "look"}]}


def written(path, more, batches):
    adapter = dict(PROTOCOLS)[path](request_body(path, "Hi", 8, True, **more), "resp_1")
    adapter.model = '{} "model"'
    adapter.created = 0
    adapter.job = SimpleNamespace(
        prepared=SimpleNamespace(sampling=SamplingParams(), fingerprint="fp", prompts=[[1]]),
        account=SimpleNamespace(work=Work()),
        choices=[SimpleNamespace(index=0, finish=None)],
        reasoning_tokens=0,
    )
    pieces = []
    for batch in batches:
        events = batch if path in SEVERAL_CHOICES else [(0, event) for _, event in batch]
        pieces += adapter.stream(events, last=False)
        pieces += adapter.heartbeat()
    return "".join([*pieces, *adapter.stream([(0, End("length"))], last=True)])


@pytest.mark.parametrize(
    ("path", "more"),
    [
        *((path, TOOL if path == "/v1/responses" else {}) for path in PATHS),
        ("/v1/messages", HIDDEN_REASONING),
    ],
)
@given(batches=BATCHES)
def test_stencils_change_no_byte(path, more, batches):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ollama, "timestamp", lambda: "now")
        with_stencils = written(path, more, batches)
        for module in (ollama, openai_common, segments):
            patch.setattr(module, "are_plain", lambda _: False)
        assert with_stencils == written(path, more, batches)


def test_a_long_text_is_left_to_be_written_in_pieces():
    assert are_plain([(0, Text("a")), (0, Reasoning("b"))])
    assert not are_plain([(0, Text("a")), (0, Text("a" * (PIECE_CHARACTERS + 1)))])
