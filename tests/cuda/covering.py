"""Chooses a few forms that between them have all that many have."""

import heapq

from tokometer_kernels.cuda.steps import STEP

# These constants decide a kernel's layout in registers and shared memory. The others are sizes or switches.
TILING = ("TILE_ROWS", "TILE_OUTPUTS", "TILE_KEYS", "DIM", "BITS", "LAYOUT", "num_warps", "num_stages")


def switches(form):
    """The type of each tensor, and the value of each constant. Of a size, only whether it is 0, 1 or more."""
    values = dict(form.pointers)
    for name, value in form.constants.items():
        values[name] = min(value, 2) if type(value) is int and name != "BITS" else value
    constants = form.constants
    if "INPUTS" in constants:
        values["whole steps"] = constants["INPUTS"] % STEP.value == 0
    if "DIM" in constants:
        values["whole heads"] = constants["DIM"] == constants["DIM_BLOCK"]
    return {(form.kernel, name, value) for name, value in values.items()}


def tiling(form):
    return form.kernel, *(form.constants.get(name) for name in TILING)


def cover(candidates, features_of):
    """Takes the candidate that adds the most features, and the earliest of equals, until none adds any."""
    candidates = list(candidates)
    features = [features_of(each) for each in candidates]
    queue = [(-len(own), index) for index, own in enumerate(features)]
    heapq.heapify(queue)
    covered = set()
    chosen = []
    while queue:
        promised, index = heapq.heappop(queue)
        gain = len(features[index] - covered)
        if gain and gain == -promised:
            chosen.append(candidates[index])
            covered |= features[index]
        elif gain:
            heapq.heappush(queue, (-gain, index))
    return chosen
