"""A server for the live page that a test directs: real routes over a ledger, and a script for the rest.

It starts, stops and restarts at once, and holds a state for as long as the test needs to look at it.
"""

import asyncio
import json
import queue
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import httpx
from starlette.applications import Starlette

from tokometer_exporter.ledger import Ledger
from tokometer_exporter.records import ModelFacts, ModelStatus
from tokometer_exporter.responses import error_json
from tokometer_exporter.routes import create_app, page_routes

PAGES = 100
TIME_STEP = 0.002  # an entry's time is in whole milliseconds, and lists are ordered by it
HANG_UP = object()


def loaded(ctx=4096):
    return ModelStatus(ModelFacts(ctx=ctx, total_pages=PAGES, page_size=16), ready=True, loaded=True)


def error(status, code, message):
    return status, error_json(status, message, None, code)


class Stage:
    def __init__(self, url):
        self.url = url
        self.lock = threading.RLock()  # a ledger belongs to one thread at a time
        self.script = {}  # by path: a function from the query to a status and a body
        self.asked = []  # each request's path and query
        self.token = None
        self.history = None  # from the next start
        self.chats = queue.Queue()  # a Reply for each chat request
        self.refusal = None  # a status and a body, for each chat request
        self._serial = 0
        self.start("alpha")

    def start(self, *models):
        """As a new server would, with new counters."""
        with self.lock:
            self.ledger = Ledger(models, sinks=[self.history] if self.history else [])
            for model in models:
                self.ledger.publish(model, loaded())
            monitoring = create_app(self.ledger, history=self.history)
            self.app = Starlette(routes=[*page_routes(chat=True), *monitoring.routes])
            self.up = True

    def stop(self):
        self.up = False

    def request(self, model="alpha", waiting=1.0, prefill=1.0, decode=2.0, tokens=40, **options):
        """Books one that ends now, and returns its id."""
        with self.lock:
            self._serial += 1
            end = self.ledger.clock()
            account = self.ledger.open(f"r{self._serial}", model, end - decode - prefill - waiting, **options)
            account.admit(end - decode - prefill)
            account.prefill(end - decode, 100)
            account.output(end - decode, 1)
            account.output(end, tokens)
            done = self.ledger.close(account, end, "stop")
        time.sleep(TIME_STEP)
        return done.id

    def queries(self, path):
        return [query for asked, query in list(self.asked) if asked == path]

    def answer(self, target, headers):
        path = urlsplit(target).path
        query = dict(parse_qsl(urlsplit(target).query))
        self.asked.append((path, query))
        if self.token and path.startswith("/v1/") and headers.get("Authorization") != f"Bearer {self.token}":
            status, body = error(401, "invalid_api_key", "No token")
        elif path in self.script:
            status, body = self.script[path](query)
        elif path == "/v1/models":
            status, body = 200, {"data": [{"id": model} for model in self.ledger.books]}
        else:
            with self.lock:
                return asyncio.run(self._ask_routes(target, headers))
        return httpx.Response(status, json=body)

    async def _ask_routes(self, target, headers):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self.app), base_url=self.url) as client:
            return await client.get(target, headers=dict(headers))


class Reply:
    """A chat stream, which the test writes."""

    def __init__(self, request):
        self.request = request
        self.events = queue.Queue()

    def say(self, content, finish=None):
        choice = {"delta": {"content": content}, "finish_reason": finish}
        self.events.put(json.dumps({"model": "alpha", "choices": [choice]}))

    def end(self, finish="stop"):
        self.say("", finish)
        self.events.put("[DONE]")
        self.hang_up()

    def fail(self, message):
        self.events.put(json.dumps({"error": {"message": message}}))
        self.hang_up()

    def hang_up(self):
        self.events.put(HANG_UP)


class Handler(BaseHTTPRequestHandler):
    """While the stage is down, it closes each connection unanswered."""

    def do_GET(self):
        if self.server.stage.up:
            response = self.server.stage.answer(self.path, self.headers)
            self.begin(response.status_code, response.headers)
            self.wfile.write(response.content)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.stage.refusal:
            status, body = self.server.stage.refusal
            self.begin(status, {"Content-Type": "application/json"})
            self.wfile.write(json.dumps(body).encode())
        elif self.server.stage.up:
            reply = Reply(request)
            self.server.replies.append(reply)
            self.server.stage.chats.put(reply)
            self.begin(200, {"Content-Type": "text/event-stream"})
            while (event := reply.events.get()) is not HANG_UP:
                self.wfile.write(f"data: {event}\n\n".encode())

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def handle(self):
        with suppress(ConnectionError):  # the browser has left the page
            super().handle()

    def log_message(self, *_):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size = 64  # a browser asks for the modules all at once


@contextmanager
def staged():
    with Listener(("127.0.0.1", 0), Handler) as server:
        server.stage = Stage(f"http://127.0.0.1:{server.server_port}")
        server.replies = []
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02})
        thread.start()
        try:
            yield server.stage
        finally:
            for reply in server.replies:
                reply.hang_up()
            server.shutdown()
            thread.join()
