"""Every kind of engine. A new one is a file beside this, and a name in these lists."""

from .client import EngineClient
from .engine import Engine, LogReader
from .fastflowlm import FastFlowLm, FastFlowLmLog
from .freetoken import FreeToken
from .llama_cpp import LlamaCpp
from .llama_cpp_log import LlamaCppLog
from .llama_cpp_python import LlamaCppPython
from .ollama import Ollama, OllamaLog
from .other import Other
from .tokometer import Tokometer
from .vllm import Vllm

# A later one's test may disturb an earlier one, or mistake it: vLLM's would wake llama.cpp.
ENGINES: tuple[type[Engine], ...] = (LlamaCppPython, LlamaCpp, Tokometer, Ollama, FreeToken, FastFlowLm, Vllm)
# An earlier one's log may hold the lines of a later one.
LOG_READERS: tuple[type[LogReader], ...] = (FastFlowLmLog, OllamaLog, LlamaCppLog)


async def identify(client: EngineClient) -> Engine:
    """Raises an EngineFault if nothing answers."""
    for kind in ENGINES:
        if await (engine := kind(client)).recognise():
            return engine
    return Other(client)
