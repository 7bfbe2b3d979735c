"""Writes and tries one request's grammar, in a fork. The Constrainer is at the other end."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from llguidance import LLTokenizer

from ..chat.constraints import Constraint, ConstraintWriter, Demand, cannot_enforce
from ..chat.grammar.grammar_check import cause_in
from ..engine.forking import Channel, Job
from ..engine.job_limits import limit_memory, limit_time, step_aside
from ..engine.matchers import COMPILE_BYTES, STACK_BYTES, Failed, TokenizerSpec, build
from ..errors import RequestError


@dataclass(frozen=True)
class Refusal:
    """A RequestError as plain data, which can be sent and kept."""

    message: str
    param: str | None
    code: str

    @classmethod
    def of(cls, error: RequestError) -> "Refusal":
        return cls(error.message, error.param, error.code)


def set_up(spec: TokenizerSpec, added_tokens: dict[str, int]) -> Job:
    threading.stack_size(STACK_BYTES // 4)  # so that what passes here has room in the engine's processes
    return partial(serve, spec.load(), added_tokens)


def serve(tokenizer: LLTokenizer | Failed, added_tokens: dict[str, int], channel: Channel) -> None:
    """Receive a pickled Demand, its seconds and whether it is slow. Answer with a Constraint or a Refusal."""
    demand, seconds, slow = channel.receive()
    if slow:
        step_aside()
    limit_memory(COMPILE_BYTES)
    with limit_time(seconds), ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(compile_demand, tokenizer, added_tokens, pickle.loads(demand)).result()
    channel.send(outcome)


def compile_demand(
    tokenizer: LLTokenizer | Failed, added_tokens: dict[str, int], demand: Demand
) -> Constraint | Refusal:
    try:
        constraint = ConstraintWriter(demand, added_tokens.get).write()
    except RequestError as error:
        return Refusal.of(error)
    built = build(tokenizer, constraint.grammar)  # all that the engine will do before the first token
    if isinstance(built, Failed):
        return Refusal.of(cannot_enforce(demand.field, "the schema", cause_in(built.error)))
    return constraint
