"""The front's compiles: their cache, their order and their limits."""

import asyncio
import dataclasses
import sys
from collections import Counter

import pytest

from tests.support.checkpoints import END, byte_tokenizer
from tests.support.schemas import closed, endless_forced_text, ordinary, slow_to_compile
from tokometer.chat.formats import TOOL_FORMATS
from tokometer.chat.shape import ReplyShape
from tokometer.engine.matchers import TokenizerSpec
from tokometer.errors import RequestError
from tokometer.generation import Chat, Generation, InputGrammar, Tool
from tokometer.sampling import SamplingParams
from tokometer.serving import constrainer as constrainer_module
from tokometer.serving.constrainer import Constrainer, Lane
from tokometer.serving.prepare import Prepared


class Counting(Constrainer):
    def __init__(self, tokenizer_json=None):
        tokenizer = byte_tokenizer()
        tokenizer_json = tokenizer_json or tokenizer.backend_tokenizer.to_str()
        spec = TokenizerSpec(tokenizer_json, len(tokenizer), frozenset({END}))
        super().__init__(spec, tokenizer.get_added_vocab())
        self.compiles = 0

    async def _attempt(self, data, seconds):
        self.compiles += seconds == self._lanes[0].seconds
        return await super()._attempt(data, seconds)

    async def grammar(self, schema=None, tools=(), **fields):
        """Or the error."""
        generation = Generation(Chat([], list(tools)), json_schema=schema, **fields)
        shape = ReplyShape(tool_format=TOOL_FORMATS[0] if tools else None, tools=list(tools))
        unread = dict.fromkeys(field.name for field in dataclasses.fields(Prepared))
        given = {"generation": generation, "sampling": SamplingParams(), "shape": shape}
        prepared = Prepared(**unread | given)
        try:
            return (await self.apply(prepared)).sampling.grammar
        except RequestError as error:
            return error


@pytest.fixture(scope="module")
def shared():
    return Counting()


@pytest.fixture
def constrainer(shared):
    shared.compiles = 0
    return shared


def together(*calls):
    async def gather():
        return await asyncio.gather(*calls)

    return asyncio.run(gather())


def test_a_request_without_a_constraint_needs_no_compile(constrainer):
    assert together(constrainer.grammar(), constrainer.grammar(tools=[Tool("loose")])) == [None, None]
    assert constrainer.compiles == 0


def test_equal_requests_share_one_compile_and_later_ones_need_none(constrainer):
    schema = closed(a=ordinary())

    def ask(description):
        return constrainer.grammar(tools=[Tool("tool", description, dict(schema), strict=True)])

    grammars = together(ask("one"), ask("two")) + together(ask("three"))
    assert (Counter(map(type, set(grammars))), constrainer.compiles) == ({str: 1}, 1)


def test_all_that_decides_the_outcome_is_in_the_key(constrainer):
    unique = {"type": "array", "uniqueItems": True}
    [lenient] = together(constrainer.grammar(unique))
    [strict] = together(constrainer.grammar(unique, strict_schema=True))
    [renamed] = together(constrainer.grammar(unique, strict_schema=True, schema_field="format"))
    assert (type(lenient), strict.param, renamed.param) == (str, "response_format", "format")
    in_order, swapped = together(*(constrainer.grammar(closed(**{a: {}, b: {}})) for a, b in ("ab", "ba")))
    assert in_order != swapped


def test_a_refusal_for_time_is_cached(constrainer):
    tool = Tool("tool", input_grammar=InputGrammar("regex", slow_to_compile()["pattern"]), strict=True)
    for _ in range(2):
        [error] = together(constrainer.grammar(tools=[tool]))
        assert (error.status, "over 2 s to compile" in error.message, constrainer.compiles) == (400, True, 1)


def test_the_first_mask_counts_as_compiling(constrainer, monkeypatch):
    monkeypatch.setattr(constrainer, "_lanes", [Lane(0.1)])
    [error] = together(constrainer.grammar(endless_forced_text()))  # valid, and built, in milliseconds
    assert (error.code, "s to compile" in error.message) == ("invalid_schema", True)


def test_what_the_engine_could_not_start_is_refused():
    [error] = together(Counting('{"not": "a tokenizer"}').grammar(ordinary()))
    assert (error.status, "tokenizer cannot follow a grammar" in error.message) == (400, True)


def test_a_huge_schema_is_refused_before_it_is_sent(constrainer):
    [error] = together(constrainer.grammar({"enum": list(range(1_000_000))}))
    assert (error.code, constrainer.compiles) == ("limit_exceeded", 0)


def test_the_cache_drops_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(constrainer_module, "CACHE_BYTES", 25_000)
    constrainer = Counting()
    compiles = []
    for letter in "abacab":
        together(constrainer.grammar({"enum": [letter * 10_000, 1]}))
        compiles.append(constrainer.compiles)
    assert compiles == [1, 2, 2, 3, 3, 4]


def test_a_compile_goes_on_while_any_of_its_requests_waits(constrainer):
    async def leave_one():
        schema = ordinary()
        leaving, staying = (asyncio.create_task(constrainer.grammar(schema)) for _ in range(2))
        await asyncio.sleep(0)
        leaving.cancel()
        return await staying

    assert (type(asyncio.run(leave_one())), constrainer.compiles) == (str, 1)


def test_a_spawn_that_fails_is_a_503_and_is_not_cached(monkeypatch):
    constrainer = Counting()
    schema = ordinary()
    for executable in ("/nonexistent", "false"):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", executable)
            assert together(constrainer.grammar(schema))[0].status == 503
    assert isinstance(together(constrainer.grammar(schema))[0], str)


def test_a_lane_takes_the_oldest_newest_and_smallest_and_skips_those_who_left():
    async def run():
        lane = Lane(1)
        order = []

        async def take_turn(number):
            async with lane.turn(size=abs(number - 4)):
                order.append(number)
                await asyncio.sleep(0)

        tasks = [asyncio.create_task(take_turn(number)) for number in range(7)]
        await asyncio.sleep(0)
        tasks[2].cancel()
        await asyncio.wait(tasks)
        return order

    assert asyncio.run(run()) == [0, 6, 4, 1, 5, 3]
