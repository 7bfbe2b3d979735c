"""Tells a hung engine from a slow one."""

import asyncio
from collections.abc import Callable

from ..waiting import FEWEST_TICKS, LONGEST_TICK_SECONDS
from .engine_client import EngineClient

STILL_SECONDS = 5


class Hang(Exception):
    """The engine is given up. The message says why."""


async def watch(engine: EngineClient, limit: float, holds_others_up: Callable[[], bool]) -> None:
    """Raises Hang once the engine has owed progress for `limit` seconds. Until then it runs on.

    While it holds another model up, it gets only a few seconds, unless it is computing a step or compiling.
    Seconds are counted in ticks, so the time for which the whole server was suspended is not among them.
    """
    tick = min(limit / FEWEST_TICKS, LONGEST_TICK_SECONDS)
    progress = engine.progress()
    cpu_seconds = engine.cpu_seconds()
    stuck_ticks = 0
    still_ticks = 0
    while True:
        await asyncio.sleep(tick)
        earlier_progress, progress = progress, engine.progress()
        earlier_cpu_seconds, cpu_seconds = cpu_seconds, engine.cpu_seconds()
        stuck = progress is not None and progress == earlier_progress
        stuck_ticks = stuck_ticks + 1 if stuck else 0
        may_compute = engine.loaded or engine.proving is not None  # a GPU's kernels take long to compile
        computing = may_compute and cpu_seconds != earlier_cpu_seconds
        still_ticks = still_ticks + 1 if stuck and not computing else 0
        if stuck_ticks * tick >= limit:
            what = "finished no step" if engine.loaded else "got no further with its load"
            raise Hang(f"the engine {what} in {limit:g} s (--step-timeout)")
        if still_ticks * tick >= STILL_SECONDS and holds_others_up():
            raise Hang(f"the engine stood still for {STILL_SECONDS} s, while another model waited for it")
