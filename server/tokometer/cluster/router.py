"""Keeps a conversation on the replica that has its earlier turns in the prefix cache."""

import hashlib
import random
from collections import OrderedDict

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from ..generation import Chat, Generation, ImageSource, Message

OPENING = 256  # characters or tokens of a bare prompt
REMEMBERED = 100_000  # conversations
TOLERATED_LEAD = 4  # requests that a replica may have over the least busy one, and still keep a conversation


def image_sizes(message: Message) -> list[int]:
    """These tell most images apart, and hashing the images would hold up the event loop."""
    return [len(part.text) for part in message.parts if isinstance(part, ImageSource)]


def conversation(generation: Generation, key: str | None) -> str:
    """Names what every turn repeats: all up to the first user message, or a prompt's start."""
    source = generation.source
    opening: object
    if isinstance(source, Chat):
        first = next((index for index, message in enumerate(source.messages) if message.role == "user"), 0)
        opening = [(message.content, image_sizes(message)) for message in source.messages[: first + 1]]
    else:
        opening = [prompt[:OPENING] for prompt in source[:1]]
    return hashlib.blake2s(repr((key, generation.model, opening)).encode(), digest_size=12).hexdigest()


class ConversationRouter(RequestRouter):
    """Ray tries the ranks in order, and takes the shortest queue within one."""

    # At Ray's 0.1 s, a replica on busy cores would lose its conversations.
    queue_len_response_deadline_s = 1.0

    def initialize_state(self, **_: object) -> None:
        self._homes: OrderedDict[str, ReplicaID] = OrderedDict()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        ready = [replica for replica in candidate_replicas if replica.routing_stats.get("ready", True)]
        replicas = ready or list(candidate_replicas)
        random.shuffle(replicas)  # a tie goes to the first
        if not pending_request:
            return [replicas]
        pending_request.routing_context.should_backoff = True
        loads = {r.replica_id: self.replica_queue_len_cache.get(r.replica_id) or 0 for r in replicas}
        home = self._homes.get(pending_request.metadata.session_id)
        if home in loads and loads[home] <= min(loads.values()) + TOLERATED_LEAD:
            return [[replica for replica in replicas if replica.replica_id == home], replicas]
        return [replicas]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        if session := pending_request.metadata.session_id:
            self._homes[session] = replica_id
            self._homes.move_to_end(session)
            if len(self._homes) > REMEMBERED:
                self._homes.popitem(last=False)
