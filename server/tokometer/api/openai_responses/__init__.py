"""OpenAI's Responses API, in the form that Open Responses specifies."""

from .adapter import OpenAiResponse
from .routes import stored_response_routes

__all__ = ["OpenAiResponse", "stored_response_routes"]
