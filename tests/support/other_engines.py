"""Stand-ins for the engines that need an NPU or a GPU, written from their source.

The old forms are those of FastFlowLM 0.9.45 and FreeToken 0.1.2.
"""

import json
import uuid
from itertools import count

from tests.support.watching import EVENTS, Answer, StandIn, sse

DONE = "[DONE]"


def chunk(content=None, finish=None, index=0, **more):
    choice = {"index": index, "delta": {"content": content}, "finish_reason": finish}
    return {"object": "chat.completion.chunk", "choices": [choice], **more}


def listing(*models, owner="someone"):
    return {"object": "list", "data": [{"id": model, "owned_by": owner} for model in models]}


def asks_for_usage(body):
    return bool((body.get("stream_options") or {}).get("include_usage"))


class FastFlowLm(StandIn):
    """Each chat has a prompt of 100 tokens with 60 cached, in 0.5 s, and 10 decode steps in 0.25 s.

    `log` gets each line that it would print. A reply repeats the last message.
    """

    MODEL = "qwen3:4b"

    def __init__(self, new, log=lambda line: None):
        self.new = new
        self.log = log
        self._ids = (f"chatcmpl-{number:024x}" for number in count(1))
        super().__init__(
            {
                "/v1/models": listing(self.MODEL, "llama3.2:1b", owner="FastFlowLM"),
                "/api/version": {"version": "1.0.10" if new else "0.9.45"},
                "/v1/chat/completions": lambda call: self.chat(call.json),
                "/api/chat": self.ollama_chat,
            }
        )

    def usage(self, streamed):
        # The old form counts neither the cached tokens nor the first generated one.
        counts = {"prompt_tokens": 40, "completion_tokens": 10}
        if self.new:
            counts = {
                "prompt_tokens": 100,
                "completion_tokens": 11,
                "prompt_tokens_details": {"cached_tokens": 60},
            }
        cache = {"active_kv_tokens": 110, "max_kv_token_capacity": 4096} if streamed else {}
        times = {"load_duration": 1e-6, "prefill_duration_ttft": 0.5, "decoding_duration": 0.25}
        speeds = {"prefill_speed_tps": 80.0, "decoding_speed_tps": counts["completion_tokens"] / 0.25}
        return counts | cache | times | speeds

    def ollama_chat(self, call):
        """Lines of JSON under the type of events, with a total that leaves out any wait."""
        usage = self.usage(streamed=True)
        counts = {"prompt_eval_count": usage["prompt_tokens"], "eval_count": usage["completion_tokens"]}
        times = {"total_duration": 76 * 10**7, "prompt_eval_duration": 5 * 10**8, "eval_duration": 25 * 10**7}
        lines = [
            {"message": {"content": "a"}, "done": False},
            {"done": True, "done_reason": "stop"} | counts | times,
        ]
        return Answer([f"{json.dumps(line)}\n".encode() for line in lines], content_type=EVENTS)

    def arrive(self, body):
        self.log("=" * 48)
        self.log("[⬇️ ]  Incoming Request: POST")
        self.log("[LOG]  Target: /v1/chat/completions")
        self.log("[LOG]  Body: ")
        self.log(json.dumps(body, indent=4))

    def chat(self, body):
        self.arrive(body)
        self.log("[🟢 ]  NPU Locked!")
        answer = self.generate(body)
        self.log("[🔵 ]  NPU Lock Released!")
        return answer

    def generate(self, body):
        reply = body["messages"][-1]["content"]
        self.log("[FLM]  Start prefill...")
        self.log("[FLM]  Start generating...")
        self.log(f"\n[FLM]  Model RAW Output: \n{reply}")
        if not body.get("stream"):
            choice = {"index": 0, "message": {"content": reply}, "finish_reason": "stop"}
            names = {"id": "fastflowlm-chat-completion", "model": body["model"]}
            return {**names, "choices": [choice], "usage": self.usage(streamed=False)}
        names = {"id": next(self._ids), "model": body["model"]}
        usage = self.usage(streamed=True)
        if not self.new:
            ending = [chunk(finish="stop", **names, usage=usage)]
        elif asks_for_usage(body):
            names["usage"] = None
            ending = [chunk(finish="stop", **names), {**names, "choices": [], "usage": usage}]
        else:
            ending = [chunk(finish="stop", **names)]
        self.log(f"ChatCompletionChunk: {json.dumps(ending[0], separators=(',', ':'))}")
        if self.new:
            self.log(f"Usage: {json.dumps(usage, separators=(',', ':'))}")
        return Answer(sse(chunk(reply, **names), *ending, DONE), content_type=EVENTS)


class FreeToken(StandIn):
    """`generate` books a prompt of 100 tokens with 60 cached, in 0.5 s, and 11 tokens in 0.25 s more."""

    MODEL = "Qwen3.5-35B-A3B"

    def __init__(self, new):
        self.new = new
        self.active = 0
        self.reset()
        super().__init__(
            {
                "/health": {"status": "ok", "version": "0.2.0" if new else "0.1.2"},
                "/v1/models": listing(self.MODEL, owner="FreeToken"),
                "/v1/stats": self.stats,
                "/v1/requests": self.requests,
            }
        )

    def reset(self):
        self.instance = str(uuid.uuid4())
        self.rows = []

    def generate(self, streamed=True, error=None):
        times = {"duration_ms": 750, "ttft_ms": 500 if streamed else None}
        counts = {"prompt_tokens": 100, "completion_tokens": 11}
        call = {"method": "POST", "path": "/v1/chat/completions", "status": 500 if error else 200}
        self.rows.append(call | times | counts | {"model": self.MODEL, "stream": streamed, "error": error})

    def stats(self, call):
        served = len(self.rows)
        requests = {
            "active": self.active,
            "completed": sum(not row["error"] for row in self.rows),
            "p95_ms": 750,
            "ttft_mean_ms": 500,
            "prompt_tokens_total": 100 * served,
            "completion_tokens_total": 11 * served,
        }
        if self.new:
            requests |= {
                "cached_prompt_tokens_total": 60 * served,
                "decode_tokens_total": 10 * served,
                "prefill_seconds_total": 0.5 * served,
                "decode_seconds_total": 0.25 * served,
            }
        return {
            "instance_id": self.instance,
            "model": {"id": self.MODEL, "ctx": 32768, "attn": "hybrid_linear", "moe": True},
            "uptime_s": 5,
            "kv": {"used_pages": 25, "total_pages": 100, "page_size": 16} if served else None,
            "mamba": None,
            "swa": None,
            "vram_bytes": 0,
            "throughput": {"decode_tps": 44.0, "prefill_tps": 1e9},
            "requests": requests,
        }

    def requests(self, call):
        rows = list(self.rows)
        return {"entries": rows[int(call.query["since"]) :], "next_cursor": len(rows)}
