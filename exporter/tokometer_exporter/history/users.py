"""Feeds the model of capacity with a setup's mean request, from the totals."""

import sqlite3

from ..ledger import Objectives
from ..logline import rounded
from .capacity import ClosedLoop, MeanRequest, StepTime, estimate
from .cells import Cells
from .rows import Row

LEAST_REQUESTS = 5
NEEDED_MEANS = ("prefill_seconds", "prefill_tokens", "decode_tokens")
NEEDED_PARTS = ("max_batch", "prefill_chunk")  # of the setup, which not every engine tells

MEAN_REQUEST = """
    SELECT
        total(requests) AS requests,
        total(sequences) / sum(requests) AS sequences,
        total(cause_preparing) / sum(requests) AS preparing_seconds,
        total(cause_own_prefill) / sum(requests) AS prefill_seconds,
        total(cause_own_images) / sum(requests) AS image_seconds,
        total(prompt_tokens) / sum(requests) AS prompt_tokens,
        total(prompt_tokens - cached_prompt_tokens) / sum(requests) AS prefill_tokens,
        total(completion_tokens) / sum(requests) AS completion_tokens,
        total(decode_tokens) / sum(requests) AS decode_tokens
    FROM totals WHERE day >= ? AND setup = ? AND outcome = 'completed'
"""


def capacity_of(connection: sqlite3.Connection, setup: Row, decode: Cells, first_day: str) -> Row:
    """Its `users` is None if the setup has had too little traffic to tell."""
    mean = connection.execute(MEAN_REQUEST, [first_day, setup["id"]]).fetchone()
    row = {
        "model": setup["model"],
        "setup": setup["id"],
        "slo_ttft": setup["slo_ttft"],
        "slo_token_gap": setup["slo_token_gap"],
        **{name: rounded(mean[name]) for name in ("prompt_tokens", "completion_tokens")},
        **dict.fromkeys(("users", "limit", "largest_batch")),
    }
    parts = setup["parts"]
    measured = mean["requests"] >= LEAST_REQUESTS and decode and all(mean[name] for name in NEEDED_MEANS)
    if not (measured and all(name in parts for name in NEEDED_PARTS)):
        return row

    # A request of several sequences loads the engine as so many smaller ones do.
    sequences = mean["sequences"]
    request = MeanRequest(
        preparing_seconds=mean["preparing_seconds"],
        prefill_seconds=(mean["prefill_seconds"] + mean["image_seconds"]) / sequences,
        prefill_tokens=mean["prefill_tokens"] / sequences,
        decode_tokens=mean["decode_tokens"] / sequences,
        image_seconds=mean["image_seconds"] / sequences,
    )
    fit_the_cache = int(setup["kv_tokens"] * sequences / (mean["prompt_tokens"] + mean["completion_tokens"]))
    loop = ClosedLoop(
        request,
        StepTime(decode, request.token_seconds),
        slots=max(1, min(parts["max_batch"], fit_the_cache)),
        prefill_chunk=parts["prefill_chunk"],
    )
    capacity = estimate(loop, Objectives(setup["slo_ttft"], setup["slo_token_gap"]))
    return row | capacity._asdict() | {"users": round(capacity.users / sequences)}
