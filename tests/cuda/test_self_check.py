"""The start's check, on the CUDA back end."""

import pytest
import torch

from tests.cuda.forms import recording
from tests.cuda.interpreter import INTERPRETER
from tests.cuda.models import MODELS, SMALL, load
from tests.support.checkpoints import random_model, save
from tests.support.engines import Bench
from tokometer.engine.self_check.checks import check_kernels, comparisons_for
from tokometer.engine.self_check.probe import LARGEST_ERROR, Probe
from tokometer.engine.self_check.rowwise import compare_decoding
from tokometer_kernels.blocks import BLOCK_FORMATS
from tokometer_kernels.cuda.backend import CudaKernels


def tiny(name, kernels, folder):
    model_type, shape, _, quantize = MODELS[name]
    return load(kernels, save(random_model(model_type, **SMALL | shape), folder), quantize)


def test_a_model_of_quantised_experts_passes_in_bf16(kernels, tmp_path):
    checked = check_kernels(tiny("experts-int8", kernels, tmp_path), max_rows=4)
    assert 0 < checked.worst_error < LARGEST_ERROR / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_format_is_found_to_decode_rightly(kernels, dtype):
    probe = Probe(CudaKernels(kernels.gpu, dtype), max_rows=1)
    assert (
        max(compare_decoding(probe, each) for each in ("int8", "int4", *BLOCK_FORMATS)) < LARGEST_ERROR / 10
    )


@pytest.mark.parametrize("name", MODELS)
def test_the_check_launches_every_form_of_kernel_that_the_warm_up_does(tmp_path, name):
    model = tiny(name, CudaKernels(INTERPRETER, torch.bfloat16), tmp_path)
    with recording() as served:
        bench = Bench(model, max_batch=2, prefill_chunk=700)
        bench.engine.warm_up()
    with recording() as checked:
        probe = Probe(model.kernels, bench.engine.runners[0].max_rows)
        for compare in comparisons_for(model).values():
            compare(probe)
    assert len(served) > 5
    assert not set(served) - set(checked)
