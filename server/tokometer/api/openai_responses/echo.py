"""The fields in which a response repeats its request, with every default filled in."""

from ...sampling import SamplingParams
from ..adapter import Json
from .request import TextOptions, Turn
from .tools import Toolset

# Open Responses has fewer levels. Here, minimal switches reasoning off.
NEAREST_EFFORT = {"minimal": "none", "max": "xhigh"}
SUMMARIES = ("auto", "concise", "detailed")
SAMPLING_FIELDS = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


def functions(toolset: Toolset) -> list[Json]:
    """Open Responses has no other type of tool."""
    return [
        {
            "type": "function",
            **offer.address.fields(),
            "description": offer.tool.description,
            "parameters": offer.tool.parameters,
            "strict": offer.tool.strict,
        }
        for offer in toolset.by_flat_name.values()
        if offer.kind == "function"
    ]


def text_options(text: TextOptions) -> Json:
    format: Json = {"type": text.format.type}
    if text.format.type == "json_schema":
        format |= {
            "name": text.format.name,
            "description": text.format.description,
            # Open Responses' document allows only null, but OpenAI's SDKs and our released form have it.
            "schema": text.format.wanted("text.format"),
            "strict": text.format.is_strict,
        }
    return {"format": format, "verbosity": text.verbosity}


def reasoning_options(turn: Turn) -> Json | None:
    asked = turn.request.reasoning
    if not (asked or turn.effort):
        return None
    return {
        "effort": NEAREST_EFFORT.get(turn.effort, turn.effort) if turn.effort else None,
        "summary": asked.summary if asked and asked.summary in SUMMARIES else None,
    }


def request_fields(turn: Turn) -> Json:
    """They are in the terms of Open Responses, which lacks some that a request may use."""
    request = turn.request
    return {
        "previous_response_id": request.previous_response_id or None,
        "instructions": request.instructions,
        "tools": functions(turn.toolset),
        "tool_choice": request.tool_choice.reported(turn.toolset),
        "parallel_tool_calls": request.parallel_tool_calls,
        "max_tool_calls": request.max_tool_calls,
        "max_output_tokens": request.max_output_tokens,
        "text": text_options(request.text),
        "reasoning": reasoning_options(turn),
        "top_logprobs": request.top_logprobs,
        "store": request.store,
        "metadata": request.metadata,
        "prompt_cache_key": request.prompt_cache_key,
        "safety_identifier": request.safety_identifier,
        "truncation": "disabled",
        "background": False,
        "service_tier": "default",
    }


def sampling_fields(sampling: SamplingParams) -> Json:
    """A whole number is written as one, so that a client that sent 0 gets 0 back."""
    values = {name: getattr(sampling, name) for name in SAMPLING_FIELDS}
    return {name: int(value) if value % 1 == 0 else value for name, value in values.items()}
