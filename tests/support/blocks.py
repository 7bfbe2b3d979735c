"""Random valid blocks of GGML's types, most of which the gguf package can read but not write."""

import torch

from tokometer_kernels.blocks import Blocks, block_size

# Where a block has its 16-bit floats. Any value of its other bytes is valid.
SCALES_AT = {"q4_1": (0, 2), "q5_1": (0, 2), "q2_k": (80, 82), "q3_k": (108,), "q4_k": (0, 2), "q5_k": (0, 2)}
SCALES_AT |= {"q6_k": (208,), "tq1_0": (52,), "tq2_0": (64,)}


def random_blocks(format, outputs, inputs, fill=None):
    """Their weights are about as large as those of a trained matrix: 1 / sqrt(inputs).

    With `fill`, every byte but those of the floats has that value.
    """
    weights, nbytes = block_size(format)
    data = torch.randint(256, (outputs, inputs // weights, nbytes), dtype=torch.uint8)
    if fill is not None:
        data.fill_(fill)
    blocks = Blocks(format, data.flatten(1))
    if format == "mxfp4":
        data[..., 0] = torch.randint(3, data.shape[:2]) + 125 - inputs.bit_length() // 2
        return blocks
    places = SCALES_AT.get(format, (0,))
    scales = torch.randn(len(places), *data.shape[:2], 1)
    size = 1.0
    for _ in range(2):  # the first round finds how large the weights come out
        for place, scale in zip(places, scales, strict=True):
            data[..., place : place + 2] = (scale / size).half().view(torch.uint8)
        size = float(blocks.float().square().mean().sqrt()) * inputs**0.5 or 1.0
    return blocks
