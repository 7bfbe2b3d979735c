"""POST /v1/responses"""

import json
import re
import time
from itertools import chain

from tokometer_exporter.timings import timings

from ...errors import RequestError
from ...generation import Generation, ScoredToken
from ...sampling import SamplingParams
from ..adapter import Events, Json, JsonReader, Offload, Pieces, named_events
from ..segments import Segment, SegmentAdapter
from ..stencil import BLANK, Stencil
from ..store import Records
from .echo import request_fields, sampling_fields
from .output import OutputItem, output_item
from .request import ResponsesRequest, Turn, as_items
from .scores import scores_first
from .stored import RESPONSE_PREFIX, History, Recall, document, records_of

FIRST_EVENT = re.compile(rb"event: response\.created\ndata: (.*)")
# `write` ends each event with its number. JSON escapes newlines, so no text can look like this.
EVENT_END = re.compile(rb'"sequence_number":(\d+)\}\n\n\Z')
EVENT_END_BYTES = 64  # more than it takes


class OpenAiResponse(SegmentAdapter):
    """OpenAI's Responses API. Each segment of the reply is an output item, and events are numbered.

    Until `recall`, the generation lacks whatever the request takes from stored responses. A response that
    reaches its end is stored before it is returned, whole or as the last event.
    """

    id_prefix = RESPONSE_PREFIX

    def __init__(self, body: Json, request_id: str) -> None:
        super().__init__(body, request_id)
        self._records: Records | None = None
        self._output: list[OutputItem] = []
        self._scores: list[ScoredToken] = []  # of tokens whose text is still held back
        self._events_sent = 0
        self._relayed_opening: bytes | None = None
        self._completed_at: int | None = None
        self._finished: Json | None = None

    def read(self, body: Json) -> Generation:
        request = ResponsesRequest.read(body)
        self._own_input: list[bytes] = []
        if request.store or request.refers_to_store:
            self._own_input = [document(item) for item in as_items(body.get("input")) or []]
        turn = Turn.of(request, request.input)
        if not request.refers_to_store:
            turn.check()
        return self._take_turn(turn)

    async def recall(self, records: Records, room: int, reader: JsonReader) -> None:
        request = self._turn.request
        self._records = records
        if not request.refers_to_store:
            return

        def read_history(history: Json) -> Generation:
            turn = Turn.of(request, History.read(history).input)
            turn.check()
            return self._take_turn(turn)

        recall = Recall(records, request.previous_response_id, request.input, self._own_input, room)
        self._own_input = recall.own_input
        reader.hold(recall.size)
        self.generation = await reader.parse(recall.body(), read_history)

    async def store(self, offload: Offload) -> None:
        response = self._finished
        if response and self._records and self._turn.request.store:
            records = await offload(lambda: records_of(response, self._own_input))
            for name, record in records.items():
                self._records.put(name, record)

    def response(self) -> Json:
        response = {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "completed_at": self._completed_at,
            "model": self.model,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [item.json() for item in self._output] if self.end else [],
            "usage": self._usage() if self.end else None,
            **self._request_fields,
            **sampling_fields(self._sampling),
        }
        return response | ({"timings": timings(self.job.account.work)} if self.end else {})

    def whole(self, events: Events) -> Json:
        self.advance(scores_first(events))
        return self._finish()

    def stream(self, events: Events, last: bool) -> Pieces:
        return super().stream(scores_first(events), last)

    def write(self, payloads: list[Json]) -> Pieces:
        numbered = [
            payload | {"sequence_number": self._events_sent + i} for i, payload in enumerate(payloads)
        ]
        self._events_sent += len(payloads)
        return super().write(numbered)

    def write_growth(self, segment: Segment, piece: str) -> str:
        if not segment.stencil:
            [payload] = self._output[-1].grew(BLANK, [])
            segment.stencil = Stencil(named_events([payload | {"sequence_number": BLANK}]))
        number = self._events_sent
        self._events_sent += 1
        return segment.stencil.fill(piece, number)

    def opening(self) -> Pieces:
        return chain(
            self.write([{"type": "response.created", "response": self.response()}]), self.heartbeat()
        )

    def heartbeat(self) -> Pieces:
        return self.write([{"type": "response.in_progress", "response": self.response()}])

    def relayed(self, piece: bytes) -> None:
        if first := FIRST_EVENT.match(piece):
            self._relayed_opening = first[1]
        if last := EVENT_END.search(piece[-EVENT_END_BYTES:]):
            self._events_sent = int(last[1]) + 1

    def failure(self, error: RequestError) -> Pieces:
        # Only the server that began the stream knows its model's sampling defaults.
        response = json.loads(self._relayed_opening)["response"] if self._relayed_opening else self.response()
        code = error.code if error.status < 500 else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": error.message}}
        return self.write([{"type": "response.failed", "response": response | failed}])

    def token_scored(self, score: ScoredToken) -> None:
        self._scores.append(score)

    def segment_opened(self, segment: Segment) -> list[Json]:
        self._output.append(output_item(segment, self.id, self._turn.toolset))
        return self._output[-1].opened()

    def segment_grew(self, segment: Segment, piece: str) -> list[Json]:
        scores, self._scores = self._scores, []
        return self._output[-1].grew(piece, scores)

    def segment_closed(self, segment: Segment) -> list[Json]:
        return self._output[-1].closed("incomplete" if self._status == "incomplete" else "completed")

    def closing(self) -> list[Json]:
        response = self._finish()
        # llama-swap looks for the timings at the top of an event.
        return [{"type": f"response.{self._status}", "response": response, "timings": response["timings"]}]

    def _finish(self) -> Json:
        if self._status == "completed":
            self._completed_at = int(time.time())
        self._finished = self.response()
        return self._finished

    def _take_turn(self, turn: Turn) -> Generation:
        """Does all whose time depends on the request's size, so that the event loop need not."""
        self._turn = turn
        generation = turn.generation()
        self._request_fields = request_fields(turn)
        return generation

    @property
    def _status(self) -> str:
        if not self.end:
            return "in_progress"
        return "incomplete" if self.end.finish == "length" else "completed"

    @property
    def _sampling(self) -> SamplingParams:
        if hasattr(self, "job"):
            return self.job.prepared.sampling
        return SamplingParams(**self.generation.sampling)  # an entry point has no job

    def _usage(self) -> Json:
        work = self.job.account.work
        return {
            "input_tokens": work.prompt_tokens,
            "input_tokens_details": {"cached_tokens": work.cached_prompt_tokens, "cache_write_tokens": 0},
            "output_tokens": work.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.job.reasoning_tokens},
            "total_tokens": work.prompt_tokens + work.completion_tokens,
        }
