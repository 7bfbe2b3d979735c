"""How a response is kept, and how a later request's references become items again.

A response is three records, which leave the store separately: its input, its output and the response object.
Some clients send their whole history in each turn, and refer only to outputs. Their inputs are then never
used again, and go first. An input holds only its own turn, and names the response before it.
"""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from ...errors import RequestError
from ..adapter import Json
from ..fields import MAX_MESSAGES, SHOWN_KEY_LENGTH, Schema
from ..json_pieces import json_pieces
from ..store import Record, Records, Shelf
from .items import Item, Items

RESPONSE_PREFIX = "resp_"
ITEM_ID = re.compile(r"[a-z]+_(?P<response>[0-9a-f]+)_(?P<index>[0-9]{1,9})")
INPUT = "input"
OUTPUT = "output"
OBJECT = "object"
WHY_NOT_FOUND = (
    "A response that ran to its end is kept in memory for the API key that made it, unless store is false, "
    "until newer ones need the room (--max-stored-bytes) or the server restarts."
)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It says where the item is stored."""
    return f"{prefix}_{response_id.removeprefix(RESPONSE_PREFIX)}_{index}"


def record_name(response_id: str, part: str) -> str:
    return f"{part}/{response_id}"


def unescaped_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def document(value: Any) -> bytes:
    """A model can write half of a surrogate pair into a custom tool's input. `parse_json` replaces it."""
    written = io.BytesIO()
    for piece in json_pieces(value, unescaped_json):
        written.write(piece.encode(errors="surrogatepass"))
    return written.getvalue()


def without_logprobs(item: Json) -> Json:
    """A later turn does not read them, and they can be most of a response."""
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}


def records_of(response: Json, own_input: list[bytes]) -> dict[str, Record]:
    response_id = response["id"]
    output = tuple(document(without_logprobs(item)) for item in response["output"])
    return {
        record_name(response_id, OBJECT): Record((document(response),)),
        record_name(response_id, INPUT): Record(tuple(own_input), response["previous_response_id"]),
        record_name(response_id, OUTPUT): Record(output),
    }


def find(records: Records, response_id: str) -> bytes | None:
    """The response object's JSON."""
    record = records.get(record_name(response_id, OBJECT))
    return record.documents[0] if record else None


def forget(shelf: Shelf, response_id: str) -> bool:
    """Says whether anything was left of the response."""
    removed = [shelf.remove(record_name(response_id, part)) for part in (INPUT, OUTPUT, OBJECT)]
    return any(removed)


def quoted(given_id: str) -> str:
    return repr(given_id[:SHOWN_KEY_LENGTH])


def previous_not_found(response_id: str, is_last: bool) -> RequestError:
    cause = "not found" if is_last else "not found whole, since an earlier turn of its conversation is gone"
    message = (
        f"Previous response with id {quoted(response_id)} {cause}. {WHY_NOT_FOUND} "
        "Send the whole conversation as input, without previous_response_id."
    )
    return RequestError(message, "previous_response_id", "previous_response_not_found")


def referenced(records: Records, reference: str, position: int) -> bytes:
    if match := ITEM_ID.fullmatch(reference):
        output = records.get(record_name(RESPONSE_PREFIX + match["response"], OUTPUT))
        index = int(match["index"])
        if output and index < len(output.documents):
            return output.documents[index]
    message = (
        f"input[{position}]: Item with id {quoted(reference)} not found. {WHY_NOT_FOUND} "
        "Send the whole conversation, with each item in place of its reference."
    )
    raise RequestError(message, f"input[{position}].id", "item_not_found", 404)


def earlier_turns(records: Records, last_id: str) -> Iterator[tuple[bytes, ...]]:
    """The input and output of each, newest first."""
    response_id: str | None = last_id
    while response_id:
        given = records.get(record_name(response_id, INPUT))
        output = records.get(record_name(response_id, OUTPUT))
        if not (given and output):
            raise previous_not_found(last_id, is_last=response_id == last_id)
        yield given.documents + output.documents
        response_id = given.previous


class History(Schema):
    input: Items


class Recall:
    """A request's items with all that they refer to, as JSON. The constructor only looks them up.

    They obey the limits that they would if the client had sent them all: `room` is the bytes that its body
    had left. Raises a RequestError if they do not, or if any is missing.
    """

    def __init__(
        self, records: Records, previous_id: str, items: list[Item], documents: list[bytes], room: int
    ) -> None:
        self.size = 0  # of all that came from the store, in bytes
        self.own_input = list(documents)
        self._room = room
        self._count = len(items)
        self._field = "previous_response_id" if previous_id else "input"
        self._turns: list[tuple[bytes, ...]] = []  # newest first

        for position, item in enumerate(items):
            if item.type == "item_reference":
                self.own_input[position] = referenced(records, item.id, position)
                self._take(len(self.own_input[position]), count=0)
        for turn in earlier_turns(records, previous_id):
            self._turns.append(turn)
            # An empty turn counts too, so that the limit on items also bounds this walk.
            self._take(sum(map(len, turn)), count=max(len(turn), 1))

    def body(self) -> bytes:
        """All the items, as JSON for `History`."""
        earlier = [each for turn in reversed(self._turns) for each in turn]
        return b'{"input":[' + b",".join([*earlier, *self.own_input]) + b"]}"

    def _take(self, size: int, count: int) -> None:
        self.size += size
        self._count += count
        if self.size > self._room:
            raise self._too_long("is larger than a request may be (--max-body-bytes)")
        if self._count > MAX_MESSAGES:
            raise self._too_long(f"has more than {MAX_MESSAGES} items")

    def _too_long(self, cause: str) -> RequestError:
        message = (
            f"{self._field}: with its stored items the conversation {cause}; send a shorter one as input"
        )
        return RequestError(message, self._field, "limit_exceeded")
