"""Every kind of engine. A new one is a file beside this, and a name in these lists."""

from .client import EngineClient
from .engine import Engine, LogReader
from .fastflowlm import FastFlowLm, FastFlowLmLog
from .freetoken import FreeToken
from .llama_cpp import LlamaCpp
from .llama_cpp_log import LlamaCppLog
from .ollama import Ollama, OllamaLog
from .other import Other
from .tokometer import Tokometer
from .vllm import Vllm

# llama.cpp comes before vLLM, whose test would wake it. Tokometer comes before the two that it resembles.
ENGINES: tuple[type[Engine], ...] = (LlamaCpp, Tokometer, Ollama, FreeToken, FastFlowLm, Vllm)
# An earlier one's log may hold the lines of a later one.
LOG_READERS: tuple[type[LogReader], ...] = (FastFlowLmLog, OllamaLog, LlamaCppLog)


async def identify(client: EngineClient) -> Engine:
    """Raises an EngineFault if nothing answers."""
    for kind in ENGINES:
        if await (engine := kind(client)).recognise():
            return engine
    return Other(client)
