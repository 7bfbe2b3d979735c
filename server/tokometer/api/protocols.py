"""The APIs that the server speaks. A new one is an adapter, and a row here."""

from .adapter import BaseAdapter
from .anthropic import AnthropicMessage
from .llama_infill import LlamaInfill
from .ollama import OllamaAdapter, OllamaChat, OllamaGenerate
from .ollama_embed import OllamaEmbed, OllamaEmbeddings
from .openai_chat import ChatCompletion
from .openai_completions import TextCompletion
from .openai_embeddings import OpenAiEmbeddings
from .openai_responses import OpenAiResponse
from .rerank import Rerank

PROTOCOLS: tuple[tuple[str, type[BaseAdapter]], ...] = (
    ("/v1/chat/completions", ChatCompletion),
    ("/v1/completions", TextCompletion),
    ("/v1/responses", OpenAiResponse),
    ("/v1/messages", AnthropicMessage),
    ("/api/chat", OllamaChat),
    ("/api/generate", OllamaGenerate),
    ("/infill", LlamaInfill),
    ("/v1/embeddings", OpenAiEmbeddings),
    ("/api/embed", OllamaEmbed),
    ("/api/embeddings", OllamaEmbeddings),
    ("/v1/rerank", Rerank),
    ("/v2/rerank", Rerank),  # Cohere's
    ("/v1/reranking", Rerank),  # llama.cpp's
    # For clients whose base URL lacks /v1. llama.cpp has a /completions of its own, which this is not.
    ("/chat/completions", ChatCompletion),
    ("/completions", TextCompletion),
    ("/responses", OpenAiResponse),
    ("/embeddings", OpenAiEmbeddings),
    ("/rerank", Rerank),
)


def protocol_of(path: str) -> type[BaseAdapter]:
    """The API in whose shape an error on this path is given. The path need not be a route."""
    if path.startswith("/api/"):
        return OllamaAdapter
    if path.startswith("/v1/messages"):
        return AnthropicMessage
    if path == "/infill":
        return LlamaInfill
    return BaseAdapter
