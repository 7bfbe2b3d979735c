"""Gives a prepared request its grammar."""

import asyncio
from dataclasses import replace

from ..chat.constraints import constrain
from ..errors import RequestError
from .prepare import Prepared


class Constrainer:
    """Writes and checks the grammars of one model's requests."""

    async def apply(self, prepared: Prepared) -> Prepared:
        """The same request, held to its schemas. Raises a RequestError. It may be cancelled."""
        generation = prepared.generation
        constraint = await asyncio.to_thread(constrain, generation, prepared.shape, prepared.vocabulary)
        if constraint.grammar and generation.ignore_eos:
            raise RequestError(
                "ignore_eos cannot be combined with a schema, or a tool that is required or strict",
                "ignore_eos",
            )
        return replace(
            prepared,
            sampling=replace(prepared.sampling, grammar=constraint.grammar),
            shape=replace(prepared.shape, constrained=constraint.grammar is not None),
            skipped_schema_parts=constraint.skipped,
        )
