"""Masks from other processes: their sharing, their limits and their end."""

import os
import pickle
import sys

import psutil
import pytest
import torch

from tests.support.checkpoints import END, byte_tokenizer
from tests.support.server import gone, wait_for
from tokometer.engine import grammar as grammar_module
from tokometer.engine.grammar import Grammars
from tokometer.engine.sequence import SequenceError

TOKENIZER = byte_tokenizer()
LETTERS = 'start: "a" /[bc]/ | "d" /[ef]/'
SLOW_BUILD = "start: /(?i)" + r"[\s\S]" * 5000 + "/"
# After an "a", a mask reads ahead through 400 MB of text that has no alternative.
SLOW_MASK = f'start: "b" /[bc]/ | "a" text{{20000}}\ntext: "{"ab " * 7000}"'

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the limit needs Linux")


def descendants():
    return {child for child in psutil.Process().children(recursive=True) if not gone(child)}


@pytest.fixture
def grammars():
    original = Grammars(TOKENIZER.backend_tokenizer.to_str(), len(TOKENIZER), frozenset({END}))
    return pickle.loads(pickle.dumps(original))


@pytest.fixture
def server(grammars):
    """The process that the others are forked from. It has one child, which holds LETTERS."""
    before = descendants()
    state = grammars.start(LETTERS)
    allowed(state)
    state.close()
    [process] = set(psutil.Process().children()) - before
    wait_for(lambda: len(process.children(recursive=True)) == 1)
    return process


def allowed(state):
    logits = torch.zeros(len(TOKENIZER))
    state.mask(logits)
    return TOKENIZER.decode(logits.isfinite().nonzero().flatten().tolist())


def after(grammars, grammar, text):
    state = grammars.start(grammar)
    for token in TOKENIZER.encode(text):
        state.advance(token)
    return state


def test_choices_share_one_build_and_go_their_own_ways(grammars, server):
    [built] = server.children()
    states = [after(grammars, LETTERS, "ad"[number % 2]) for number in range(16)]
    assert [allowed(state) for state in states] == ["bc", "ef"] * 8
    assert (states[0].ready(), allowed(states[0])) == (True, "bc")
    assert server.children() == [built]
    for state in states:
        state.close()
    wait_for(lambda: server.children(recursive=True) == [built])


def test_a_slow_build_holds_up_no_other_and_ends_with_its_last_sequence(grammars, server):
    slow = [grammars.start(SLOW_BUILD) for _ in range(128)]
    wait_for(lambda: len(server.children()) == 2)
    assert allowed(grammars.start("start: /[xy]/")) == "xy"
    assert not any(state.ready() for state in slow)
    for state in slow:
        state.close()
    wait_for(lambda: len(server.children()) == 2)
    assert not grammars.start(SLOW_BUILD).ready(0.05)  # a failure would have been kept


def test_a_mask_over_its_limit_fails_only_its_own_sequence(grammars):
    other = after(grammars, SLOW_MASK, "b")
    slow = after(grammars, SLOW_MASK, "a")
    assert (allowed(other), slow.ready()) == ("bc", False)
    with pytest.raises(SequenceError, match=r"takes over (1 s|128 MiB)"):
        allowed(slow)
    assert slow.ready()
    assert allowed(after(grammars, SLOW_MASK, "b")) == "bc"


@on_linux
def test_slow_work_moves_to_one_core_at_a_low_priority(grammars, server):
    [quick] = server.children()
    state = grammars.start(SLOW_BUILD)
    [slow] = wait_for(lambda: set(server.children()) - {quick})

    def slowed_threads():
        return [each.id for each in slow.threads() if os.getpriority(os.PRIO_PROCESS, each.id) > quick.nice()]

    [thread] = wait_for(slowed_threads)
    assert len(os.sched_getaffinity(thread)) == 1
    state.close()


@on_linux
def test_a_sequence_is_moved_in_the_middle_of_a_slow_mask(grammars, server):
    [quick] = server.children()
    state = grammars.start(SLOW_MASK)
    allowed(state)
    [built] = set(server.children()) - {quick}
    [sequence] = built.children()
    assert (sequence.nice(), sequence.cpu_affinity()) == (quick.nice(), quick.cpu_affinity())
    state.advance(TOKENIZER.encode("a")[0])
    wait_for(lambda: sequence.nice() > quick.nice())
    assert (len(sequence.cpu_affinity()), state.ready()) == (1, False)


def test_the_grammars_that_were_used_longest_ago_are_dropped(grammars, server, monkeypatch):
    monkeypatch.setattr(grammar_module, "CACHE_BYTES", 2 * grammar_module.LEAST_GRAMMAR_BYTES)
    [in_use] = server.children()
    running = grammars.start(LETTERS)
    for letter in "vwxyz":
        state = grammars.start(f'start: "{letter}"')
        assert allowed(state) == letter
        state.close()
    wait_for(lambda: len(server.children()) == 3)
    assert (in_use in server.children(), allowed(running)) == (True, "ad")


def test_a_token_that_the_grammar_forbids_fails_the_next_mask(grammars):
    with pytest.raises(SequenceError, match="the grammar failed"):
        allowed(after(grammars, LETTERS, "zz"))


def test_processes_that_were_killed_are_replaced(grammars, server):
    running = grammars.start(LETTERS)
    allowed(running)
    processes = [server, *server.children(recursive=True)]
    for process in processes:
        process.kill()
    wait_for(lambda: all(map(gone, processes)))
    running.advance(TOKENIZER.encode("a")[0])
    with pytest.raises(SequenceError, match="its process"):
        allowed(running)
    assert allowed(grammars.start(LETTERS)) == "ad"


def test_a_spawn_that_fails_is_not_remembered(grammars, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/nonexistent")
        with pytest.raises(SequenceError, match="could not start"):
            allowed(grammars.start(LETTERS))
    assert allowed(grammars.start(LETTERS)) == "ad"
