"""Runs `tokometer serve` as a user would: a real process on a real socket."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.devices import ON_CPU, with_device
from tests.support.forked import Fork
from tests.support.forked_engines import ENGINE_NAME

PATIENCE_SECONDS = 120
GPU_PATIENCE_SECONDS = 600  # a load may have to compile every kernel
DONE = re.compile(
    r"Request done: prompt (?P<prompt>\d+) tokens "
    r"\(prefill (?P<prefill>[\d.]+) s, (?P<prefill_tps>[\d.]+) tok/s\), "
    r"generated (?P<generated>\d+) tokens \(decode (?P<decode>[\d.]+) s, (?P<decode_tps>[\d.]+) tok/s\), "
    r"kv (?P<kv>\d+)/(?P<ctx>\d+), cached (?P<cached>\d+), queue (?P<queue>[\d.]+) s, "
    r"finish (?P<finish>\w+), id (?P<id>[^,]+), model (?P<model>[^,]+)"
)


def wait_for(condition, seconds=PATIENCE_SECONDS):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def parse_done(line):
    fields = DONE.search(line).groupdict()
    return {
        name: value if name in ("finish", "id", "model") else json.loads(value)
        for name, value in fields.items()
    }


def parse_metrics(text):
    """Each sample's value, by its name and its label values other than the model."""
    return {
        (sample.name, *(value for label, value in sample.labels.items() if label != "model")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def stream_payloads(text):
    """The JSON of each server-sent event, or of each line of an Ollama stream."""
    lines = [line.removeprefix("data: ") for line in text.splitlines()]
    return [json.loads(line) for line in lines if line.startswith("{")]


class Server:
    """A `tokometer serve` that starts from nothing. It is killed at the end of its `with` block."""

    subcommand = "serve"

    def __init__(
        self, *arguments, env=None, command=(sys.executable, "-m", "tokometer"), cwd=None, stdin=None
    ):
        ours = {name: value for name, value in os.environ.items() if not name.startswith("TOKOMETER_")}
        self._state = tempfile.TemporaryDirectory()
        self.history_path = Path(self._state.name, "tokometer", "history.db")
        usual = {"TOKOMETER_PORT": "0", "XDG_STATE_HOME": self._state.name}
        self.arguments = arguments
        self.cwd = cwd
        self.given_env = env or {}
        chosen = with_device(self.given_env)
        self.device = chosen["TOKOMETER_DEVICE"]
        variables = ours | usual | chosen
        self._patience = PATIENCE_SECONDS if self.device == "cpu" else GPU_PATIENCE_SECONDS
        self.process = self._start(command, [self.subcommand, *map(str, arguments)], variables, stdin)
        self.log = []
        self.http = None
        self._reader = threading.Thread(target=self._read_log)
        self._reader.start()

    def _start(self, command, arguments, env, stdin):
        return subprocess.Popen(
            [*command, *arguments], env=env, stdin=stdin, stderr=subprocess.PIPE, text=True, cwd=self.cwd
        )

    def _read_log(self):
        for line in self.process.stderr:
            self.log.append(line.rstrip("\n"))

    def lines(self, text):
        return [line for line in list(self.log) if text in line]

    def line(self, text):
        """The first log line that holds this text, once there is one."""
        wait_for(lambda: self.lines(text) or not self._reader.is_alive(), self._patience)
        assert self.lines(text), "\n".join(self.log)
        return self.lines(text)[0]

    def listening(self):
        self.port = int(re.search(r"Listening on http://\S+:(\d+)", self.line("Listening on"))[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = self.http or httpx.Client(base_url=self.url, timeout=self._patience, trust_env=False)
        return self

    def ready(self):
        self.listening().line("Ready: ")
        return self

    def wait(self):
        status = self.process.wait(60)
        self._reader.join()
        return status

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.http:
            self.http.close()
        self.process.kill()
        self.wait()
        self.process.stderr.close()
        self._state.cleanup()

    @property
    def engine(self):
        [child] = self.engines()
        return child

    def engines(self):
        """Oldest first."""
        engines = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if "tokometer.engine.process" in child.cmdline() or child.name() == ENGINE_NAME:
                    engines.append((child.create_time(), child.pid, child))
        return [engine for *_, engine in sorted(engines)]

    def peers(self):
        """The far ends of the sockets that the front holds."""
        return {connection.raddr for connection in psutil.Process(self.process.pid).net_connections()}

    def post(self, path, headers=None, **body):
        return self.http.post(path, json=body, headers=headers)

    def chat(self, content="Hello", **body):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.post(
            "/v1/chat/completions", **{"messages": messages, "max_tokens": 8, "temperature": 0} | body
        )

    def complete(self, prompt="Once upon a time", **body):
        return self.post("/v1/completions", **{"prompt": prompt, "temperature": 0} | body)

    def stats(self):
        return self.http.get("/v1/stats").raise_for_status().json()

    def requests(self, key):
        return self.stats()["requests"][key]

    def metrics(self, **options):
        return parse_metrics(self.http.get("/metrics", **options).raise_for_status().text)

    def by_model(self, metric, **labels):
        """Each model's sum over the samples that have these labels."""
        sums = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text):
            for sample in family.samples:
                if sample.name == f"tokometer_{metric}" and labels.items() <= sample.labels.items():
                    model = sample.labels["model"]
                    sums[model] = sums.get(model, 0) + sample.value
        return sums

    def done(self, request_id):
        return parse_done(self.line(f"id {request_id}"))

    def idle(self):
        return wait_for(lambda: (s := self.stats())["requests"]["active"] == s["kv"]["used_pages"] == 0 and s)

    @contextmanager
    def connection(self, path, body, headers=""):
        """A bare socket that has sent one request, and is closed without a word."""
        payload = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(payload)}\r\n{headers}\r\n"
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.settimeout(120)
            client.connect(("127.0.0.1", self.port))
            client.sendall(head.encode() + payload)
            yield client


class ForkedServer(Server):
    """One that spends no time on imports."""

    def __init__(self, *arguments, prepare=None, **options):
        self._prepare = prepare
        super().__init__(*arguments, **options)

    def _start(self, command, arguments, env, stdin):
        return Fork(arguments, env, self.cwd, self._prepare)


def needs_a_new_interpreter(arguments, env=None, cwd=None, prepare=None, **process_options):
    """Python and the libraries read their variables at the start, and Ray copies its parent's module path."""
    foreign_variables = [name for name in env or {} if not name.startswith("TOKOMETER_")]
    return bool(foreign_variables or process_options) or "--replicas" in arguments


def starting(*arguments, **options):
    """It is forked if it can be. To test the imports, or which processes there are, use a `Server`."""
    kind = Server if needs_a_new_interpreter(arguments, **options) else ForkedServer
    return kind(*arguments, **options)


@contextmanager
def serving(*arguments, **options):
    with starting(*arguments, **options) as server:
        yield server.ready()


@contextmanager
def on_cpu(server):
    """This server if it runs on the CPU, or else a twin that does."""
    if server.device == "cpu":
        yield server
    else:
        with serving(*server.arguments, env=server.given_env | ON_CPU, cwd=server.cwd) as twin:
            yield twin


@contextmanager
def engine_paused(server):
    """Just after the start this holds the server in its loading phase, and later it holds requests."""
    engine = wait_for(server.engines)[0]
    engine.suspend()
    try:
        yield
    finally:
        engine.resume()
