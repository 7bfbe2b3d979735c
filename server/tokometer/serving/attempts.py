"""What a load tries next, when its start on a GPU has failed."""

from dataclasses import replace

from tokometer_exporter.records import Fallback, Memory

from ..engine.messages import Proof
from ..errors import StartupError
from ..settings import EngineSettings


class Attempts:
    """The settings of one load, which step down from a GPU with graphs, to one without, to the CPU.

    Only --device auto steps down. Each attempt needs a new process, since a CUDA error spoils the context
    for good, and only a process's end gives all of a GPU's memory back.
    """

    def __init__(self, settings: EngineSettings, last_fallback: Fallback | None) -> None:
        self._last_fallback = last_fallback  # of the model's load before this one
        self.settings = settings  # for the next attempt
        self.fallback: Fallback | None = None
        self.cause = ""  # of the last step down
        self.logged: set[str] = set()  # by the engines so far, each of which would repeat the one before

    def may_make_room(self, memory: Memory) -> bool:
        """A model that has failed on the GPU is likely to fail again, so it drives no other from there."""
        return memory == "host" or self._last_fallback != "cpu"

    def step_down(self, cause: str, proving: Proof | None) -> None:
        """An attempt has failed, while it proved this. Raises StartupError if there is no other to make."""
        if proving is None:
            on_gpu_too = f"; on the GPU: {self.cause}" if self.cause not in ("", cause) else ""
            raise StartupError(cause + on_gpu_too)
        if self.settings.device != "auto":
            way_out = "--no-cuda-graphs does without graphs" if proving == "graphs" else "--device is cuda"
            raise StartupError(f"{cause} ({way_out})")
        self.cause = cause
        if proving == "graphs":
            self.fallback = "no_graphs"
            self.settings = replace(self.settings, cuda_graphs=False)
        else:
            self.fallback = "cpu"
            self.settings = replace(self.settings, device="cpu")

    def warning(self, model: str) -> str | None:
        """For a load that has succeeded. Until then, the fault may be the model's and not the GPU's."""
        if self.fallback == "cpu":
            return f"{model} runs on the CPU, which is many times slower than the GPU: {self.cause}"
        if self.fallback == "no_graphs":
            return f"{model} runs without CUDA graphs, which slows its decode: {self.cause}"
        return None
