"""The APIs that the server speaks. A new one is an `Adapter`, and a row here."""

from .adapter import Adapter
from .anthropic import AnthropicMessage
from .llama_infill import LlamaInfill
from .ollama import OllamaAdapter, OllamaChat, OllamaGenerate
from .openai_chat import ChatCompletion
from .openai_completions import TextCompletion
from .openai_responses import OpenAiResponse

PROTOCOLS: tuple[tuple[str, type[Adapter]], ...] = (
    ("/v1/chat/completions", ChatCompletion),
    ("/v1/completions", TextCompletion),
    ("/v1/responses", OpenAiResponse),
    ("/v1/messages", AnthropicMessage),
    ("/api/chat", OllamaChat),
    ("/api/generate", OllamaGenerate),
    ("/infill", LlamaInfill),
    # For clients whose base URL lacks /v1. llama.cpp has a /completions of its own, which this is not.
    ("/chat/completions", ChatCompletion),
    ("/completions", TextCompletion),
    ("/responses", OpenAiResponse),
)


def protocol_of(path: str) -> type[Adapter]:
    """The API in whose shape an error on this path is given. The path need not be a route."""
    if path.startswith("/api/"):
        return OllamaAdapter
    if path.startswith("/v1/messages"):
        return AnthropicMessage
    if path == "/infill":
        return LlamaInfill
    return Adapter
