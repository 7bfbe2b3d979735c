"""`watch --log`, and each engine's reader."""

import json
import os

import pytest

from tests.support.other_engines import FastFlowLm, chunk
from tests.support.server import wait_for
from tests.support.watching import Answer, StandIn, Watcher, watching, watching_a_pipe
from tokometer_exporter.engines.fastflowlm import FastFlowLmLog
from tokometer_exporter.engines.llama_cpp_log import LlamaCppLog
from tokometer_exporter.engines.ollama import OllamaLog

PRIVATE = "my private words"
RATES = "   12.50 ms per token,    80.00 tokens per second"  # which no reader may use
FORMS = pytest.mark.parametrize("new", [False, True], ids=["old", "new"])


def read(reader, lines, prefix=""):
    lines = "\n".join(lines).split("\n")
    return [*(request for line in lines for request in reader.read(prefix + line)), *reader.settle()]


def asking(text, stream=True):
    return {"model": FastFlowLm.MODEL, "messages": [{"role": "user", "content": text}], "stream": stream}


def flm_log(new, *bodies):
    lines = []
    engine = FastFlowLm(new, lines.append)
    for body in bodies:
        engine.chat(body)
    return lines


def timings(prefilled=40, generated=11, prefix=""):
    return [
        f"{prefix}prompt eval time =     500.00 ms / {prefilled:5} tokens ({RATES})",
        f"{prefix}       eval time =     250.00 ms / {generated:5} tokens ({RATES})",
        f"{prefix}      total time =     750.00 ms / {prefilled + generated:5} tokens",
    ]


def slot(function, task, text=""):
    return f"slot {function:>12}: id  0 | task {task} | {text}"


def task_lines(task, held=110):
    release = slot("release", task, f"stop processing: n_tokens = {held}, truncated = 0")
    return [slot("launch_slot_", task, "processing task"), slot("print_timing", task), *timings(), release]


def ollama(message):
    return f"time=2030-01-31T14:00:00.000Z level=INFO source=sched.go:728 msg={message}"


def ollama_loads(name, count):
    selection = f'"template selection" model=registry.ollama.ai/library/{name} selected=go_template'
    file = "srv    load_model: loading model '/models/blobs/sha256-ab'"
    return [ollama(selection), ollama(f'"loaded runners" count={count}'), file]


@FORMS
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_fastflowlms_file_is_followed_and_none_of_its_text_kept(tmp_path, new, encoding, newline):
    with (tmp_path / "flm.log").open("w", buffering=1, encoding=encoding, newline=newline) as file:
        engine = FastFlowLm(new, lambda line: print(line, file=file))
        engine.chat(asking("before the watch"))
        with watching("--log", file.name) as watcher:
            for stream in (True, False, True):
                engine.chat(asking(PRIVATE, stream))
            speeds = {"prefill_tokens_total": 80, "prefill_seconds_total": 1, "decode_tokens_total": 20}
            watcher.reaches(completed=2, prompt_tokens_total=200, cached_prompt_tokens_total=120, **speeds)
            assert "only for streamed chats" in watcher.line("WARNING")
            assert watcher.stats()["watch"] == {
                **{"engine": "fastflowlm", "way": "log", "timed_by": "engine", "lists_requests": True}
            }
            assert ("tokometer_engine_up",) not in watcher.metrics()
            watcher.process.terminate()
            assert watcher.wait() == 0
            assert watcher.lines("Request done")[0].endswith(
                f"prompt 100 tokens (prefill 0.500 s, 80.00 tok/s), generated {11 if new else 10} tokens "
                f"(decode 0.250 s, 40.00 tok/s), kv {111 if new else 110}/4096, cached 60, queue - s, "
                f"finish stop, id chatcmpl-{2:024x}, model qwen3:4b"
            )
            assert PRIVATE.encode() not in watcher.history_path.read_bytes() + "".join(watcher.log).encode()


@FORMS
@pytest.mark.parametrize("prefix", ["", "Jan 31 14:00:00 host flm[77]: "])
def test_a_reply_that_imitates_fastflowlms_lines_is_not_booked(new, prefix):
    usage = FastFlowLm(new).usage(streamed=True) | {"completion_tokens": 9999}
    imitation = (
        f"ChatCompletionChunk: {json.dumps(chunk(finish='stop', id='fake', usage=usage))}\n"
        f"Usage: {json.dumps(usage)}\n[🔵 ]  NPU Lock Released!"
    )
    lines = flm_log(new, asking(imitation), asking(imitation, stream=False), asking("Hello"))
    assert [request.figures.decode_tokens for request in read(FastFlowLmLog(), lines, prefix)] == [10, 10]


@FORMS
def test_a_reply_that_repeats_an_earlier_request_whole_is_not_booked(new):
    earlier = "\n".join(flm_log(new, asking("Hello")))
    assert len(read(FastFlowLmLog(), flm_log(new, asking("Hello"), asking(earlier)))) == 2


@FORMS
def test_fastflowlms_queued_requests_and_filtered_lines(new):
    lines = []
    engine = FastFlowLm(new, lines.append)
    bodies = [asking("a", stream=False), asking("b"), asking("c", stream=False), asking("d")]
    for number, body in enumerate(bodies):
        engine.arrive(body)
        lines.append("[🕒 ]  NPU busy, request queued (1/10): POST /v1" if number else "[🟢 ]  NPU Locked!")
    for body in bodies:
        engine.generate(body)
        lines.append("[🟡 ]  Dequeuing NPU request (0 remaining)...")
    echoes = [line for line in lines if line.startswith(("Chat", "Usage"))]
    assert len(read(FastFlowLmLog(), lines)) == len(read(FastFlowLmLog(), echoes)) == 2


@pytest.mark.parametrize(
    ("lines", "prompt"),
    [
        (task_lines(7), 100),
        ([f"Jan 31 14:00:00 host llama-server[42]: 0.05.042.430 I {line}" for line in task_lines(7)], 100),
        ([slot("release", 7, "stop processing: n_past = 110, truncated = 0"), *task_lines(7)[1:-1]], 100),
        ([*timings(prefix=slot("print_timing", 7)), task_lines(7)[-1]], 100),
        ([line.replace("truncated = 0", "truncated = 1") for line in task_lines(7)], None),
        (timings(), None),
    ],
    ids=["plain", "journal", "release first", "timings with a prefix", "context shifted", "timings alone"],
)
def test_llama_cpps_builds(lines, prompt):
    requests = read(LlamaCppLog(), lines * 2 if len(lines) in (3, 6) else lines)
    assert len(requests) == (2 if len(lines) in (3, 6) else 1)
    speeds = {"prefill_tokens": 40, "prefill_seconds": 0.5, "decode_tokens": 10, "decode_seconds": 0.25}
    for request in requests:
        assert speeds.items() <= request.figures.told().items()
        assert (request.figures.prompt_tokens, request.figures.cached_prompt_tokens) == (
            prompt,
            prompt and 60,
        )


def test_llama_cpps_drafts_embeddings_and_quoted_prompts():
    prompt = slot("update_slots", 2, "new prompt, n_ctx_slot = 4096, n_keep = 0, task.n_tokens = 100")
    launch, *rest, release = task_lines(2, held=113)
    drafts = "draft acceptance rate = 0.50000 (    4 accepted /     8 generated)"
    embedding = [task_lines(1)[0], task_lines(1)[-1]]
    quoted = [f'srv  log_server_r: request: {{"prompt": "{line}"}}' for line in task_lines(3)]
    [request] = read(LlamaCppLog(), [*embedding, launch, prompt, *rest, drafts, release, *quoted])
    figures = request.figures
    assert (figures.prompt_tokens, figures.drafted_tokens, figures.accepted_tokens, request.ctx) == (
        100,
        8,
        4,
        4096,
    )


def test_ollamas_lines_have_a_model_only_while_one_is_loaded():
    lines = [*ollama_loads("a:1b", 1), *task_lines(0), *ollama_loads("b:2b", 2), *task_lines(0)]
    lines += [*ollama_loads("c:3b", 1), *task_lines(0)]
    assert [request.model for request in read(OllamaLog(), lines)] == ["a:1b", None, "c:3b"]


def test_a_pipe_is_read_to_its_end_which_is_an_outage():
    lines = [
        ollama('"Listening on 127.0.0.1:11434 (version 0.31.0)"'),
        *ollama_loads("a:1b", 1),
        *task_lines(0),
    ]
    with watching_a_pipe() as (watcher, pipe):
        pipe.write("\n".join(lines).encode())
        pipe.close()
        watcher.sees_engine(up=False)
        assert [(entry["model"], entry["prompt_tokens"]) for entry in watcher.entries(1)] == [("a:1b", 100)]
        assert watcher.metrics()["tokometer_engine_info", "ollama", "engine", "0.31.0", "log"] == 1


def test_the_model_option_names_only_what_the_log_does_not():
    lines = [*ollama_loads("a:1b", 1), *task_lines(0), *ollama_loads("b:2b", 2), *task_lines(0), ""]
    with watching_a_pipe("--model", "mine") as (watcher, pipe):
        pipe.write("\n".join(lines).encode())
        pipe.flush()
        assert [entry["model"] for entry in watcher.entries(2)] == ["a:1b", "mine"]


def test_a_named_pipe_outlasts_its_writers(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with watching("--log", tmp_path / "pipe") as watcher:
        for starts in (1, 2):
            (tmp_path / "pipe").write_text("\n".join([*task_lines(0), ""]))
            watcher.entries(starts)


def test_a_url_beside_the_log_names_the_model_and_shows_an_outage(tmp_path):
    routes = {
        "/": Answer(b"Ollama is running"),
        "/api/ps": {"models": [{"name": "a:1b", "context_length": 99}]},
    }
    with StandIn(routes) as engine, watching(engine.url, "--log", tmp_path / "later.log") as watcher:
        (tmp_path / "later.log").write_text("\n".join([*task_lines(0), ""]))
        assert [(each["model"], each["engine"], each["ctx"]) for each in watcher.entries(1)] == [
            ("a:1b", "ollama", 99)
        ]
        engine.stop()
        wait_for(lambda: watcher.metrics()["tokometer_engine_up",] == 0)


def test_a_log_that_cannot_be_read_stops_the_start(tmp_path):
    with Watcher("--log", tmp_path) as watcher:
        assert watcher.line("Cannot start").endswith(f"cannot read {tmp_path}: Is a directory")
        assert watcher.wait() == 1
