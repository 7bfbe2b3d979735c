"""Starts real servers, draws every kind of response from them, and notes what they offer."""

import json
import re

import torch
from transformers import AutoModelForSequenceClassification

from tests.release import items, metrics, request_fields
from tests.support.apis import PATHS, request_body
from tests.support.checkpoints import HYBRID, byte_tokenizer, random_model, save, save_scripted
from tests.support.devices import ON_CPU
from tests.support.embedders import framing_tokenizer, random_network, save_embedder
from tests.support.server import Server, engine_paused
from tokometer_exporter.books import ModelFacts
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.stats import stats
from tokometer_exporter.summary import Summary

LISTS = ("routes", "fields", "request_fields", "metrics", "log")

KEY = "the-secret"  # serves as the monitoring token too
ORIGIN = "http://app.localhost"
OPTIONS = ("--api-key", KEY, "--monitoring-token", KEY, "--allow-origin", ORIGIN, "--threads", 1)
HEADERS = {"Authorization": f"Bearer {KEY}", "traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
NO_KEY = {"Authorization": ""}

CALL = '{"name": "add", "arguments": {"x": 1}}'
SCRIPT = ["\n", "<think>", "Hmm.", "</think>", "Sure.", "<tool_call>", CALL, "</tool_call>", "<|end|>"]
POISON = "~"  # makes the hybrid model's logits NaN

TOOL = {"name": "add", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": TOOL}]
LOGPROBS = {"logprobs": True, "top_logprobs": 1}
USAGE = {"stream_options": {"include_usage": True}}
# What each API needs to answer with all that it can: reasoning, tool calls, log-probabilities and usage.
EVERYTHING = {
    "/v1/chat/completions": {"tools": TOOLS, **LOGPROBS, **USAGE},
    "/v1/completions": {"prompt": "Hi\n", "logprobs": 1, "echo": True, **USAGE},
    "/v1/responses": {"tools": [{"type": "function", **TOOL}]},
    "/v1/messages": {"tools": [{"name": "add", "input_schema": {}}], "thinking": {"type": "enabled"}},
    "/api/chat": {"tools": TOOLS, **LOGPROBS},
    "/api/generate": LOGPROBS,
}
GET_ROUTES = (
    *("/", "/health", "/metrics", "/v1/stats", "/v1/requests", "/v1/models"),
    *("/v1/history", "/v1/history/series", "/v1/history/report"),
    *("/api/version", "/api/tags", "/api/ps"),
)
POST_ROUTES = {
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
    "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": "Hi"}]},
    "/api/show": {},
}
CUT = {"model": "embedder", "truncate": True, "truncation": True, "truncate_prompt_tokens": 9}
POOLING_EXAMPLES = [
    {
        "routes": ["/v1/embeddings", "/embeddings"],
        "body": CUT | {"input": "Hi", "dimensions": 2, "encoding_format": "float"},
    },
    {
        "routes": ["/api/embed"],
        "body": {"model": "embedder", "input": "Hi", "dimensions": 2, "truncate": True, "keep_alive": "1h"},
    },
    {"routes": ["/api/embeddings"], "body": {"model": "embedder", "prompt": "Hi", "keep_alive": "1h"}},
    {
        "routes": ["/v1/rerank", "/v2/rerank", "/v1/reranking", "/rerank"],
        "body": CUT
        | {"model": "reranker", "query": "Hi", "documents": ["Ho"]}
        | {"top_n": 1, "return_documents": True, "max_tokens_per_doc": 9},
    },
]


class Visit:
    """Calls one server, and adds the items of each response to `found`, which has a set for each list."""

    def __init__(self, server, found):
        self.server = server
        self.found = found
        server.listening().http.headers.update(HEADERS)

    def call(self, route, url=None, **options):
        """`route` is a method and a path, and may go on with a remark."""
        method, path, *_ = route.split()
        response = self.server.http.request(method, url or path, **options)
        subject = f"{route} {response.status_code}"
        self.found["routes"].update(items.response_envelope(subject, response))
        self.found["fields"].update(items.response_fields(subject, response))
        return response

    def generate(self, path, text="Hi", max_tokens=20, stream=False, headers=None, **more):
        body = request_body(path, text, max_tokens, stream, **more)
        return self.call(f"POST {path}" + (" streamed" if stream else ""), json=body, headers=headers)


def while_loading(visit):
    with engine_paused(visit.server):
        visit.call("GET /health")
        for path in PATHS:
            visit.generate(path)
    visit.server.ready()


def replies(visit):
    for path in PATHS:
        for stream in (False, True):
            visit.generate(path, stream=stream, **EVERYTHING[path])
            visit.generate(path, stream=stream)
            visit.generate(path, stream=stream, max_tokens=4)
    for stream in (False, True):
        visit.generate("/v1/messages", stream=stream, stop_sequences=["Sure"])
    only_the_call_is_left = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Sure."}]
    visit.generate("/v1/chat/completions", only_the_call_is_left, tools=TOOLS, continue_final_message=True)
    visit.call("POST /api/chat to load", json={})
    visit.call("POST /api/generate to load", json={})
    visit.call(
        "POST /v1/completions with x-api-key", json={"prompt": "\n"}, headers=NO_KEY | {"x-api-key": KEY}
    )


def refusals(visit):
    for path in PATHS:
        visit.generate(path, headers=NO_KEY)
        visit.generate(path, headers={"Origin": "http://other.localhost"})
        visit.generate(path, text="a" * 3000)
        visit.call(f"POST {path}", json={"stream": "wrong"})
        visit.call(f"POST {path}", content="not JSON")
        visit.call(f"GET {path}")
    visit.generate("/v1/completions", best_of=2)
    for route in ("GET /unknown", "GET /v1/requests?since=wrong", "GET /v1/requests?limit=wrong"):
        visit.call(route)


def other_routes(visit):
    for path in GET_ROUTES:
        visit.call(f"GET {path}")
        visit.call(f"HEAD {path}")
        visit.call(f"GET {path} without a key", headers=NO_KEY)
    for path, body in POST_ROUTES.items():
        visit.call(f"POST {path}", json=body)
        visit.call(f"POST {path} without a key", json=body, headers=NO_KEY)
    done = visit.generate("/v1/completions").headers.get("x-request-id")
    refused = visit.generate("/v1/completions", headers=NO_KEY).headers.get("x-request-id")
    for request_id in (done, refused, "unknown"):
        visit.call("GET /v1/requests/{id}", f"/v1/requests/{request_id}")
    stored = visit.generate("/v1/responses").json()["id"]
    for method in ("GET", "DELETE", "GET"):
        visit.call(f"{method} /v1/responses/{{id}}", f"/v1/responses/{stored}")
    visit.call("GET /v1/models/{name}", "/v1/models/org/name")
    visit.call("GET /metrics as OpenMetrics", headers=metrics.OPENMETRICS)
    visit.call("GET /v1/models from another origin", headers={"Origin": ORIGIN})
    visit.call("OPTIONS /v1/models", headers={"Origin": ORIGIN, "Access-Control-Request-Method": "GET"})
    page = visit.call("GET / in a browser", headers={"Accept": "text/html"})
    for asset in re.findall(r'"(live/[^"]+)"', page.text):
        visit.call("GET /live/{name}", f"/{asset}")


def pooling(visit):
    for example in POOLING_EXAMPLES:
        for path in example["routes"]:
            visit.call(f"POST {path}", json=example["body"])
            visit.call(f"POST {path}", json=example["body"] | {"model": "hybrid"})
    visit.found["request_fields"].update(request_fields.read_by(visit.server, POOLING_EXAMPLES))


def failures(visit):
    for path in PATHS:
        visit.generate(path, model="unknown")
        for stream in (False, True):
            visit.generate(path, POISON, stream=stream, model="hybrid")


def while_full_and_stopping(visit):
    """One request that cannot advance gets a heartbeat, fills the queue, and keeps the server draining."""
    server = visit.server
    body = request_body("/v1/messages", "Hi", 1, True, model="hybrid")
    with engine_paused(server), server.http.stream("POST", "/v1/messages", json=body) as held:
        lines = held.iter_lines()
        events = (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: "))
        heartbeat = next(event for event in events if event["type"] != "message_start")
        visit.found["fields"].update(items.fields("POST /v1/messages streamed 200 heartbeat", heartbeat))
        for path in PATHS:
            visit.generate(path, model="hybrid")
        server.process.terminate()
        server.line("Shutting down")
        visit.call("GET /health")


def visit_scripted(folder, found):
    """On the CPU, which the released log names."""
    save_scripted(folder / "scripted", SCRIPT)
    with Server("scripted", *OPTIONS, cwd=folder, env=ON_CPU) as server:
        visit = Visit(server, found)
        while_loading(visit)
        replies(visit)
        refusals(visit)
        other_routes(visit)
        found["metrics"].update(metrics.scraped(server))
        found["request_fields"].update(request_fields.read_by(server))
    found["log"].update(items.log_formats(server.log))


def visit_hybrid(folder, found):
    """The first of several models, on a server that logs JSON."""
    model = random_model("qwen3_5_text", **HYBRID, tie_word_embeddings=False)
    model.model.embed_tokens.weight[byte_tokenizer().encode(POISON)] = torch.nan
    save(model, folder / "hybrid")
    save_embedder(random_network("bert"), folder / "embedder", {"pooling_mode": "mean"})
    reranker = random_network("bert", AutoModelForSequenceClassification, num_labels=1)
    save(reranker, folder / "reranker", framing_tokenizer())
    options = ("--log-format", "json", "--max-queue", 1, "--heartbeat", 0.5)
    with Server("hybrid", "scripted", "embedder", "reranker", *OPTIONS, *options, cwd=folder) as server:
        visit = Visit(server.ready(), found)
        visit.generate("/v1/completions", max_tokens=2, ignore_eos=True, model="hybrid")
        failures(visit)
        visit.call("GET /v1/stats of a hybrid")
        pooling(visit)
        while_full_and_stopping(visit)
    for record in (json.loads(line) for line in server.log if line.startswith("{")):
        if record.get("level") == "INFO" and record.get("outcome") != "aborted":
            found["fields"].update(items.fields(f"log {record.get('outcome', 'message')}", record))


def gpu_fields():
    facts = ModelFacts(ctx=9, gpu_name="made up", gpu_uuid="GPU-0", gpu_total_bytes=9)
    view = stats(Ledger(["model"]), [Summary("model", facts, loaded=True)])
    return [item for item in items.fields("GET /v1/stats on a GPU", view) if ".gpus" in item]


def survey(folder):
    """Today's items, by the name of their list."""
    found = {name: set() for name in LISTS}
    visit_scripted(folder, found)
    visit_hybrid(folder, found)
    found["fields"].update(gpu_fields())
    found["metrics"].update(metrics.of_sensors())
    return found
