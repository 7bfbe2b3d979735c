"""Reads the replies of each API, whole or event by event: their counts, their end, and when output came."""

from dataclasses import replace
from typing import Any, ClassVar

from ..engines.engine import finish_of
from ..engines.values import NANOSECONDS, count_at, objects_at, seconds_at, text_at, value_at
from ..figures import Figures
from ..records import Finish

MOST_CHOICES = 1024


class Reply:
    """What has been seen of one reply. It keeps no text but the id and the model's name.

    Give `take` each event of a stream, or the whole body. A value of the wrong type counts as left out.
    """

    hides_usage: ClassVar[bool] = False  # a stream has its counts only if they are asked for
    streams_lines: ClassVar[bool] = False  # of JSON, whatever type it gives them

    def __init__(self) -> None:
        self.id: str | None = None
        self.model: str | None = None
        self.finish: Finish | None = None
        self.generates = True  # Ollama's empty request only loads or unloads a model
        self.usage = Figures()  # by the API's own fields
        self.last_word: Any = None  # the event that had them, where an engine puts fields of its own
        self.events = 0
        self.outputs = 0  # events that had any
        self.is_whole = False  # the engine has sent all, whether or not it said why it ended
        self._shows_reasoning = False
        self._reasoning_tokens = 0
        self.spans: dict[int, list[float]] = {}  # when each choice had its first output, and its last
        self._ended: set[int] = set()

    @property
    def ended(self) -> bool:
        every_choice = bool(self._ended) and self._ended >= self.spans.keys()
        return self.is_whole or self.finish == "failed" or every_choice

    @property
    def hid_reasoning(self) -> bool:
        return self._reasoning_tokens > 0 and not self._shows_reasoning

    @property
    def choices(self) -> int:
        return max(1, len(self._ended | self.spans.keys()))

    def take(self, event: Any, at: float) -> None:
        if not isinstance(event, dict):
            return
        self.events += 1
        if event.get("error") or event.get("type") == "error":
            self.finish = "failed"
        self._name(event)
        self._take(event, at)

    def _take(self, event: dict[str, Any], at: float) -> None:
        raise NotImplementedError

    def _name(self, body: Any) -> None:
        self.id = self.id or text_at(body, "id")
        self.model = self.model or text_at(body, "model")

    def _output(self, at: float, choice: int = 0) -> None:
        self.outputs += 1
        self.spans.setdefault(choice, [at, at])[1] = at

    def _end(self, reason: str | None, at: float, choice: int = 0) -> None:
        """The end token is generated too, and has no text."""
        if choice in self.spans and choice not in self._ended:
            self.spans[choice][1] = at
        self._ended.add(choice)
        if self.finish in (None, "stop"):
            self.finish = finish_of(reason) or self.finish


def has_output(part: Any, names: tuple[str, ...]) -> bool:
    return isinstance(part, dict) and any(part.get(name) for name in names)


class Completion(Reply):
    """OpenAI's chat and text completions."""

    hides_usage = True
    REASONING = ("reasoning_content", "reasoning")
    OUTPUTS = ("content", "tool_calls", "refusal", *REASONING)

    def _take(self, event: dict[str, Any], at: float) -> None:
        for choice in objects_at(event, "choices"):
            index = min(count_at(choice, "index") or 0, MOST_CHOICES)
            if choice.get("text") or has_output(choice.get("delta"), self.OUTPUTS):
                self._output(at, index)
            self._shows_reasoning |= has_output(choice.get("delta"), self.REASONING)
            if reason := text_at(choice, "finish_reason"):
                self._end(reason, at, index)
        if count_at(event, "usage", "prompt_tokens") or count_at(event, "usage", "completion_tokens"):
            self.last_word = event
            self._reasoning_tokens = (
                count_at(event, "usage", "completion_tokens_details", "reasoning_tokens") or 0
            )
            self.usage = Figures(
                prompt_tokens=count_at(event, "usage", "prompt_tokens"),
                cached_prompt_tokens=count_at(event, "usage", "prompt_tokens_details", "cached_tokens"),
                completion_tokens=count_at(event, "usage", "completion_tokens"),
            )
        elif event.get("timings"):
            self.last_word = event


class Response(Reply):
    """OpenAI's Responses API."""

    def _take(self, event: dict[str, Any], at: float) -> None:
        kind = text_at(event, "type") or ""
        if kind.endswith(".delta") and event.get("delta"):
            self._output(at)
            self._shows_reasoning |= "reasoning" in kind
        response = event.get("response", event)
        self._name(response)
        status = text_at(response, "status")
        if status in ("completed", "incomplete", "failed"):
            calls = any(text_at(item, "type") == "function_call" for item in objects_at(response, "output"))
            self._end("tool_calls" if calls and status == "completed" else status, at)
            self.last_word = event if "timings" in event else response
            self._reasoning_tokens = (
                count_at(response, "usage", "output_tokens_details", "reasoning_tokens") or 0
            )
            self.usage = Figures(
                prompt_tokens=count_at(response, "usage", "input_tokens"),
                cached_prompt_tokens=count_at(response, "usage", "input_tokens_details", "cached_tokens"),
                completion_tokens=count_at(response, "usage", "output_tokens"),
            )


class Message(Reply):
    """Anthropic's Messages API. A stream's last counts overrule its first, which may be estimates."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: dict[str, int] = {}

    def _take(self, event: dict[str, Any], at: float) -> None:
        message = event.get("message", event)
        self._name(message)
        for name in (
            "input_tokens",
            "cache_read_input_tokens",
            "cache_creation_input_tokens",
            "output_tokens",
        ):
            if (count := count_at(message, "usage", name)) is not None:
                self._counts[name] = count
        if event.get("type") == "content_block_delta":
            self._output(at)
        if event.get("timings"):
            self.last_word = event
        if reason := text_at(event, "delta", "stop_reason") or text_at(event, "stop_reason"):
            self._end(reason, at)
            inputs = [count for name, count in self._counts.items() if name != "output_tokens"]
            self.usage = Figures(
                prompt_tokens=sum(inputs) if "input_tokens" in self._counts else None,
                cached_prompt_tokens=self._counts.get("cache_read_input_tokens"),
                completion_tokens=self._counts.get("output_tokens"),
            )


class OllamaReply(Reply):
    """Ollama's chat and generate."""

    streams_lines = True
    OUTPUTS = ("response", "content", "thinking", "tool_calls")

    def _take(self, event: dict[str, Any], at: float) -> None:
        if has_output(event.get("message", event), self.OUTPUTS):
            self._output(at)
        if value_at(event, "message", "tool_calls"):
            self.finish = self.finish or "tool_calls"
        if not event.get("done"):
            return
        reason = text_at(event, "done_reason")
        self.generates = reason not in ("load", "unload")
        self._end(reason, at)
        self.last_word = event
        total = seconds_at(event, "total_duration", unit=NANOSECONDS)
        prefill = seconds_at(event, "prompt_eval_duration", unit=NANOSECONDS)
        decode = seconds_at(event, "eval_duration", unit=NANOSECONDS)
        self.usage = Figures(
            prompt_tokens=count_at(event, "prompt_eval_count"),
            cached_prompt_tokens=count_at(event, "prompt_eval_cached_count"),
            completion_tokens=count_at(event, "eval_count"),
            prefill_seconds=prefill,
            decode_seconds=decode,
        )
        if total and prefill is not None and decode is not None:  # load_duration lacks the wait for a slot
            self.usage = replace(self.usage, queue_seconds=max(0.0, total - prefill - decode))


class Infill(Reply):
    """llama.cpp's own routes, whose counts are in their `timings`."""

    def _take(self, event: dict[str, Any], at: float) -> None:
        index = min(count_at(event, "index") or 0, MOST_CHOICES)
        if event.get("content"):
            self._output(at, index)
        if event.get("stop"):
            self._end(text_at(event, "stop_type"), at, index)
        if event.get("timings"):
            self.last_word = event


# By the end of the path, since some engines put a prefix of their own before it. The first match counts.
GENERATION_ROUTES: dict[str, type[Reply]] = {
    "/chat/completions": Completion,
    "/v1/completions": Completion,
    "/v0/completions": Completion,
    "/responses": Response,
    "/v1/messages": Message,
    "/api/chat": OllamaReply,
    "/api/generate": OllamaReply,
    "/infill": Infill,
    "/completion": Infill,
    "/completions": Infill,
}


def reply_to(path: str) -> Reply | None:
    """None for a route that generates nothing."""
    return next((kind() for ending, kind in GENERATION_ROUTES.items() if path.endswith(ending)), None)
