"""The device of a server under test: the GPU if there is one, unless the test asks for the CPU."""

from tokometer_kernels.select import has_gpu

# The `env` of a test that depends on the CPU's kernels, speed or memory, or on its exact rounding.
ON_CPU = {"TOKOMETER_DEVICE": "cpu"}
# The longest context of any model under test. By default, the first server would take most of the GPU.
GPU_KV_TOKENS = 65536


def with_device(env):
    """The variables of a server whose test has given these."""
    if not has_gpu() or env.get("TOKOMETER_DEVICE") == "cpu":
        return ON_CPU | env
    # Under `auto`, a fault on the GPU would be a warning, and the test would pass on the CPU.
    return {"TOKOMETER_DEVICE": "cuda", "TOKOMETER_KV_CACHE_TOKENS": str(GPU_KV_TOKENS)} | env
