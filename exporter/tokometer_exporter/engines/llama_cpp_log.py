"""llama.cpp's log, which Ollama's holds too."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PureWindowsPath

from ..figures import Figures
from .engine import CACHED, USAGE, LogReader, Observation
from .values import MILLISECONDS

MOST_TASKS = 1024  # whose end has not been seen

# Builds and journals differ in their prefixes. A verbose log also has prompts, but only within quotes.
PREFIX = r'[^"]*?'
NUMBER = r"\d{1,15}"
CHILD = re.compile(PREFIX + r"\[ *(\d{1,5})\] ")  # a router puts each server's port before its lines
TASK = re.compile(PREFIX + rf"\bslot .{{1,20}}: id +\d+ \| task ({NUMBER}) \|")
TIME = re.compile(
    PREFIX + rf"\b(prompt eval|eval) time = +({NUMBER}[.,]\d+) ms / +({NUMBER}) (?:tokens|runs)"
)
DRAFTS = re.compile(PREFIX + rf"draft acceptance.*\( *({NUMBER}) accepted / +({NUMBER}) generated")
PROMPT = re.compile(rf"new prompt, n_ctx_slot = ({NUMBER}),.*(?:task\.n_tokens|n_prompt_tokens) = ({NUMBER})")
RELEASE = re.compile(rf"stop processing: n_(?:tokens|past) = ({NUMBER}), truncated = (\d)")
CANCEL = re.compile(PREFIX + rf"cancel task, id_task = ({NUMBER})")
CONTEXT = re.compile(PREFIX + rf"new slot,? n_ctx(?:_slot)? = ({NUMBER})")
FILE = re.compile(PREFIX + r"load_model: loading model '(.+)'")
ROUTE = re.compile(PREFIX + r"(?:instance with name=|proxying request to model )(\S+) on port (\d+)")
SERVER = re.compile(PREFIX + r"\bsrv +[\w()]+: ")


@dataclass
class Task:
    child: str  # the port of a router's server, or empty
    shares_prompt: bool = False  # a further choice, which repeats the first one's prefill figures
    cancelled: bool = False
    released: bool = False
    prompt: int | None = None
    held: int | None = None  # the tokens in its slot at the end
    prefill: tuple[float, int] | None = None  # seconds and tokens
    decode: tuple[float, int] | None = None
    accepted: int | None = None
    drafted: int | None = None

    def figures(self) -> Figures:
        if not (self.prefill and self.decode):
            return Figures()
        prefill_seconds, prefilled = self.prefill
        decode_seconds, generated = self.decode
        prompt = self.prompt
        if prompt is None and self.held is not None and not self.drafted:
            prompt = self.held - (generated - 1)  # the last token is never put in
        if self.shares_prompt:
            prompt, prefilled, prefill_seconds = 0, 0, 0.0
        if prompt is not None and prompt < prefilled:
            prompt = None
        return Figures(
            prompt_tokens=prompt,
            cached_prompt_tokens=None if prompt is None else prompt - prefilled,
            prefill_tokens=prefilled,
            completion_tokens=generated,
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
            prefill_seconds=prefill_seconds,
            decode_seconds=decode_seconds,
        ).derived()


class LlamaCppLog(LogReader):
    """A task's timings and its release come in either order, and the tasks of several slots interleave."""

    engine = "llama.cpp"
    tells = (*USAGE, *CACHED)

    def __init__(self) -> None:
        super().__init__()
        self._tasks: dict[tuple[str, str], Task] = {}  # by child and id
        self._timed: dict[str, str] = {}  # by child: the task that the next timings are of
        self._routed: dict[str, str] = {}  # by child: its model
        self._contexts: dict[str, int] = {}

    @staticmethod
    def claims(line: str) -> bool:
        return any(pattern.match(line) for pattern in (SERVER, TASK, TIME))

    def read(self, line: str) -> Iterator[Observation]:
        child = match[1] if (match := CHILD.match(line)) else ""
        self._read_setup(line, child)
        if match := TASK.match(line):
            begins = "processing task" in line
            yield from self._settled(child, all_but=None if begins else match[1])
            self._timed[child] = match[1]
            if begins:  # ids start again with each process, so one may be left over
                self._tasks[child, match[1]] = Task(child, shares_prompt="is_child = 1" in line)
            task = self._task(child)
            self._read_task(line, task)
            if task.released and (task.decode or task.cancelled):  # a busy log may never go quiet
                yield from self._settled(child)
        if match := TIME.match(line):
            timing = (float(match[2].replace(",", ".")) / MILLISECONDS, int(match[3]))
            if match[1] == "eval":
                self._task(child).decode = timing
            else:
                if self._task(child).decode:  # a build whose timings name no task
                    yield from self._settled(child)
                self._task(child).prefill = timing
        elif match := DRAFTS.match(line):
            self._task(child).accepted = int(match[1])
            self._task(child).drafted = int(match[2])
        elif (match := CANCEL.match(line)) and (child, match[1]) in self._tasks:
            self._tasks[child, match[1]].cancelled = True

    def settle(self) -> Iterator[Observation]:
        for child in {task.child for task in self._tasks.values()}:
            yield from self._settled(child)

    def _read_setup(self, line: str, child: str) -> None:
        if match := ROUTE.match(line):
            self._routed[match[2]] = match[1]
        elif match := CONTEXT.match(line):
            self._contexts[child] = int(match[1])
        elif not child and (match := FILE.match(line)):
            self._note_file(PureWindowsPath(match[1]).name)  # it takes either slash

    def _note_file(self, name: str) -> None:
        self.model = name

    def _read_task(self, line: str, task: Task) -> None:
        if match := PROMPT.search(line):
            self._contexts[task.child] = int(match[1])
            task.prompt = int(match[2])
        elif match := RELEASE.search(line):
            task.released = True
            task.held = int(match[1]) if match[2] == "0" else None

    def _task(self, child: str) -> Task:
        if len(self._tasks) > MOST_TASKS:
            del self._tasks[next(iter(self._tasks))]
        return self._tasks.setdefault((child, self._timed.get(child, "")), Task(child))

    def _settled(self, child: str, all_but: str | None = None) -> Iterator[Observation]:
        """A server writes all of a task's last lines before it turns to another task."""
        for (owner, number), task in list(self._tasks.items()):
            if owner == child and number != all_but and (task.decode or task.released):
                del self._tasks[owner, number]
                if task.decode or task.cancelled:  # any other was an embedding, or refused
                    yield self._observation(task)

    def _observation(self, task: Task) -> Observation:
        return Observation(
            task.figures(),
            model=self._routed.get(task.child) if task.child else self.model,
            finish=None if task.decode else "aborted",
            ctx=self._contexts.get(task.child),
        )
