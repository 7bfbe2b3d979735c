"""Compiles, for one architecture and with no GPU, what the back end would launch for real models' layers.

The back end runs on tensors that have no memory, so Triton specialises each kernel exactly as it would on
a GPU. Run as a program, since a process that interprets Triton cannot also compile it. Prints JSON.
With --every-type after the architecture, it adds every block type in every kernel, which takes minutes.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tokometer_kernels.blocks import BLOCK_FORMATS, Blocks, block_size
from tokometer_kernels.cuda.backend import CudaKernels
from tokometer_kernels.cuda.gpu import Gpu
from tokometer_kernels.cuda.sampling import sample
from tokometer_kernels.interface import (
    Attention,
    Batch,
    ClampedGate,
    DeltaRule,
    Experts,
    LayerNorm,
    Norm,
    Sampling,
)

GPUS = {
    "sm_80": Gpu("meta", "sm_80", 108, 163 << 10),
    "sm_89": Gpu("meta", "sm_89", 128, 99 << 10),
    "sm_90": Gpu("meta", "sm_90", 132, 227 << 10),
}
floats = partial(torch.empty, device="meta")
halves = partial(floats, dtype=torch.bfloat16)
indices = partial(floats, dtype=torch.int32)


def batch_of(rows, sequences):
    per_row, per_sequence = indices(rows), indices(sequences)
    table = indices(sequences, 8192)
    return Batch(per_row, indices(sequences + 1), per_sequence, table, per_row, per_sequence, per_row)


def layers(kernels):
    """A step through layers shaped like Llama-3.1-8B's and Qwen3.6-35B-A3B's, in a mixture of formats."""
    norm, head_norm = Norm(floats(4096), 1e-6), Norm(floats(256), 1e-6)
    attentions = [
        Attention(32, 8, 128, floats(64, 128), 0.1),
        Attention(16, 2, 256, floats(64, 64), 0.1, 1024, head_norm, head_norm, gated=True),
    ]
    rule = DeltaRule(16, 32, 128, 128, floats(4, 8192), floats(32), floats(32), Norm(floats(128), 1e-6))
    head = kernels.pack(halves(128256, 4096))
    gate_up = kernels.pack(halves(4096, 4096), floats(4096), "silu", "int4")
    expert = kernels.pack(halves(1024, 4096), gate="silu"), kernels.pack(halves(4096, 512), quantize="int8")
    experts = Experts(*((matrix,) * 17 for matrix in expert), 8, True, True, indices(1))

    def step(rows, sequences):
        batch, hidden, logits = batch_of(rows, sequences), halves(rows, 4096), floats(sequences, 128256)
        kernels.embed(head, batch.tokens, hidden)
        for attention, width in zip(attentions, (6144, 9216), strict=True):
            kernels.attend(halves(rows, width), attention, kernels.new_cache(attention, 9), batch, hidden)
        kernels.recur(halves(rows, 12352), rule, kernels.new_states(rule, 9), batch, hidden)
        kernels.linear(hidden, gate_up, halves(rows, 2048), norm=norm)
        kernels.mix(hidden, halves(rows, 17), experts, hidden, norm)
        kernels.add_normed(hidden, norm, hidden)
        kernels.linear(hidden, head, logits, rows=batch.lengths, norm=norm)
        sample(logits, [Sampling(1, 0, 1, 0, 0)] * sequences)

    return step


def encoder_layer(kernels):
    """A step through a layer shaped like MiniLM's, but with rotary axes, so that one step compiles both."""
    attention = Attention(12, 12, 32, floats(64, 32), 0.1, rope_axes=indices(16))
    up, norm = kernels.pack(halves(1536, 384), floats(1536)), LayerNorm(floats(384), floats(384), 1e-12)

    def step(rows, sequences):
        batch = replace(batch_of(rows, sequences), horizons=indices(rows), positions=indices(rows, 3))
        hidden = halves(rows, 384)
        kernels.attend(halves(rows, 1152), attention, kernels.new_cache(attention, 9), batch, hidden)
        kernels.layer_norm(hidden, norm, hidden)
        kernels.linear(hidden, up, halves(rows, 1536), activation="gelu")

    return step


def gemma_4_layer(kernels):
    """A step through a layer shaped like Gemma 4's global ones, with sinks and query scales as well."""
    norm = Norm(floats(512), 1e-6)
    attention = Attention(16, 2, 512, floats(64, 128), 1.0, None, norm, norm, value_norm=norm)
    attention = replace(
        attention, rope_spread=True, keys_as_values=True, sinks=floats(16), query_scales=floats(64)
    )

    def step(rows, sequences):
        batch, cache = batch_of(rows, sequences), kernels.new_cache(attention, 9)
        for layer in (attention, replace(attention, queries_only=True)):
            kernels.attend(halves(rows, 512 * sum(layer.qkv_heads)), layer, cache, batch, halves(rows, 8192))
        kernels.clear(halves(rows, 2560))
        kernels.rescale(halves(rows, 2560), 0.5)
        kernels.multiply(halves(rows, 10752)[:, 256:512], halves(rows, 256))
        kernels.soft_cap(floats(sequences, 262144), 30)

    return step


def blocks_of(format, outputs, inputs):
    weights, nbytes = block_size(format)
    return Blocks(format, floats(outputs, inputs // weights * nbytes, dtype=torch.uint8))


def block_layers(kernels, products, gate_ups):
    """A step through an embedding of each block type, a matrix of these parts, and experts of these types.

    The experts have biases, scales and a clamped gate.
    """
    tables = [kernels.pack(blocks_of(format, 64, 4096)) for format in BLOCK_FORMATS]
    matrix = kernels.pack([blocks_of(format, 1024, 4096) for format in products])
    down = kernels.pack(
        halves(4096, 512), quantize="int8"
    )  # as in `layers`, so its kernels are compiled once
    mixtures = []
    for format in gate_ups:
        gate_up = kernels.pack(blocks_of(format, 1024, 4096), floats(1024), "silu")
        experts = Experts((gate_up,) * 16, (down,) * 16, 8, True, False, indices(1))
        mixtures.append(replace(experts, scales=floats(16), clamp=ClampedGate(7, 1.702)))

    def step(rows, _):
        hidden = halves(rows, 4096)
        for table in tables:
            kernels.embed(table, indices(rows), hidden)
        kernels.linear(hidden, matrix, halves(rows, matrix.outputs))
        for experts in mixtures:
            kernels.mix(hidden, halves(rows, 16), experts, hidden, Norm(floats(4096), 1e-6))

    return step


def describe(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "wgmma" if "wgmma" in ptx else "mma" if "mma.sync" in ptx else None,
        "fetches_ahead": "cp.async.cg" in ptx,
    }


def compile_for(gpu, every_type):
    """The kernels that a warm-up compiles, and any that other batches add to them."""
    target, compiled, run = GPUTarget("cuda", int(gpu.architecture[3:]), 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )

    def compile_only(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    kernels = CudaKernels(gpu, torch.bfloat16)
    steps = [layers(kernels), encoder_layer(kernels), gemma_4_layer(kernels)]
    if not find_spec("gguf"):
        print("The gguf package is not installed, so no block type is compiled", file=sys.stderr)
    elif every_type:
        steps.append(block_layers(kernels, products=BLOCK_FORMATS, gate_ups=BLOCK_FORMATS))
    else:
        steps.append(block_layers(kernels, products=["q5_1"], gate_ups=["iq4_xs"]))

    def step(rows, sequences):
        for each in steps:
            each(rows, sequences)

    for rows in (1, 64, 1024):
        step(rows, 1)
    warm = list(compiled.values())
    for rows, sequences in [
        (2, 2),
        (3, 1),
        (16, 16),
        (17, 5),
        (33, 1),
        (48, 48),
        (255, 31),
        (300, 130),
        (777, 2),
    ]:
        step(rows, sequences)
    return warm, list(compiled.values())[len(warm) :]


if __name__ == "__main__":
    warm, late = compile_for(GPUS[sys.argv[1]], every_type="--every-type" in sys.argv)
    print(json.dumps({"warm": list(map(describe, warm)), "late": list(map(describe, late))}))
