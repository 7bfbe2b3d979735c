"""Compiles a few forms that between them take every branch of every kernel. matrix.py compiles all."""

import os
import pickle
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import get_args
from unittest.mock import patch

import pytest

import tokometer_kernels.cuda
from tests.cuda.architectures import BEST_TENSOR_CORES, GPUS
from tests.cuda.compiling import PRODUCTS, Job, Report, faults
from tests.cuda.covering import cover, switches
from tests.cuda.listing import DRAFTED, MetaServer, Setup, checkpoint_of, setups_of
from tests.cuda.matrix import stages
from tests.cuda.random_networks import MIXED, Storage
from tests.cuda.shapes import SHAPES
from tokometer.engine.device_runner import DeviceRunner
from tokometer.models.encoder_families import encoder_config
from tokometer.models.families import FAMILIES
from tokometer.models.kinds import ENCODER_FAMILIES
from tokometer.models.vision.reading import VISION_FAMILIES
from tokometer.settings import DEFAULT_MODEL
from tokometer_kernels.blocks import BLOCK_FORMATS
from tokometer_kernels.cuda.block_layout import layout_of
from tokometer_kernels.cuda.pointwise import Pointwise
from tokometer_kernels.interface import Activation, Gate

DEFAULT = Setup(DEFAULT_MODEL.split("/")[1])
FP16 = Setup("Llama-3.1-8B", Storage("f16"))
WITHOUT_ROPE = Setup("SmolLM3-3B")
INT8 = Setup(DEFAULT.model, Storage(quantize="int8"))
INT4_EXPERTS = Setup("Qwen3-30B-A3B", Storage(quantize="int4"))
WIDE_GATED_HEADS = Setup("Qwen3.5-9B")
# These are listed for each architecture of the suite, and the others for the first alone.
EVERYWHERE = [
    DEFAULT,
    FP16,
    WITHOUT_ROPE,
    INT8,
    INT4_EXPERTS,
    WIDE_GATED_HEADS,
    Setup("Qwen3.5-35B-A3B", Storage("f16", "int4"), images=True, draft="mtp"),
    Setup("gemma-4-26B-A4B", Storage(gguf=MIXED)),
    Setup("all-MiniLM-L6-v2"),
]
ONCE = [
    Setup("gemma-3-4b", images=True),
    Setup("Qwen3.5-9B", Storage("f16", gguf="f16")),
    Setup(DRAFTED, Storage("f16"), draft=Storage(gguf="q5_1")),
    *(Setup(DRAFTED, Storage(gguf=each)) for each in BLOCK_FORMATS),
    *map(Setup, SHAPES),
]
SETUPS = list(dict.fromkeys(EVERYWHERE + ONCE))
ARCHITECTURES = ["sm_120", "sm_100", "sm_89", "sm_90", "sm_80"]
# Between them they have every tile and depth of pipeline. sm_89 has sm_120's, and sm_100 has sm_90's.
WITH_EVERY_TILE = ["sm_120", "sm_90", "sm_80"]
TILE = ("TILE_ROWS", "TILE_OUTPUTS", "TILE_KEYS", "num_warps")
LARGE_TILE_WARPS = 8
LARGE_TILE_ROWS = 64
OLDEST_AND_NEWEST = ["sm_80", "sm_120"]
# Forms that many users meet first, as a setup, a kernel and some of its constants.
COMMON = [
    (FP16, "attention_kernel", {"TILE_ROWS": 16}),
    (WITHOUT_ROPE, "rope_kernel", {"HALF": 0}),
    (INT8, "embed_kernel", {"BITS": 8}),
    (INT4_EXPERTS, "grouped_kernel", {"BITS": 4, "TILE_ROWS": 16}),
    (WIDE_GATED_HEADS, "attention_kernel", {"TILE_ROWS": 64}),  # the likeliest to spill
]
# The interface allows these, and tests/cuda/checks.py runs them, but no model asks for them.
UNLAUNCHED_BRANCHES = {
    ("normalise_kernel", "weight is not None", False),
    ("rope_kernel", "rope_axes is None", True),
}


@pytest.fixture(scope="module")
def servers():
    return {setup: MetaServer(setup, GPUS[ARCHITECTURES[0]]) for setup in SETUPS}


@pytest.fixture(scope="module")
def launched(servers):
    return {setup: server.launched() for setup, server in servers.items()}


@pytest.fixture(scope="module")
def checked(servers, launched):
    return {setup: servers[setup].checked() for setup in (DEFAULT, INT8)}


@pytest.fixture(scope="module")
def forms(servers, launched, checked):
    return {
        (setup, architecture): server.forms_on(GPUS[architecture])
        for setup, server in servers.items()
        for architecture in (ARCHITECTURES if setup in EVERYWHERE else ARCHITECTURES[:1])
    }


@pytest.fixture(scope="module")
def jobs(forms):
    return list(dict.fromkeys(Job(form, each) for (_, each), own in forms.items() for form in own))


def common_jobs(forms):
    for architecture in OLDEST_AND_NEWEST:
        yield from (Job(form, architecture) for form in forms[DEFAULT, architecture])
        for setup, kernel, constants in COMMON:
            own = forms[setup, architecture]
            [form, *_] = (
                each for each in own if each.kernel == kernel and constants.items() <= each.constants.items()
            )
            yield Job(form, architecture)


def features(job):
    """Each switch somewhere, and each kernel on each architecture. Products compile slowly, and get less."""
    form, architecture = job
    constants = form.constants
    if form.kernel not in PRODUCTS:
        return switches(form) | {(architecture, form.kernel)}
    own = switches(form)
    if constants.get("LAYOUT"):  # they read blocks with the embedding's code, which gets every layout
        own = {each for each in own if each[1] not in ("LAYOUT", "BITS")} | {(form.kernel, "blocks")}
    if architecture in WITH_EVERY_TILE:
        return own | {(architecture, form.kernel, *(constants.get(name) for name in TILE))}
    is_large = constants["num_warps"] == LARGE_TILE_WARPS and constants["TILE_ROWS"] >= LARGE_TILE_ROWS
    return own | {(architecture, form.kernel)} if is_large else own


@pytest.fixture(scope="module")
def reports(forms, jobs, pytestconfig, tmp_path_factory):
    required = list(common_jobs(forms))
    covered = set().union(*map(features, required))
    chosen = required + cover(jobs, lambda job: features(job) - covered)
    results = tmp_path_factory.mktemp("compiled") / "reports"
    subprocess.run(
        [sys.executable, "-m", "tests.cuda.compiling", results],
        input=pickle.dumps(chosen),
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        check=True,
    )
    return {job: Report(*each) for job, each in zip(chosen, pickle.loads(results.read_bytes()), strict=True)}


def test_every_family_has_a_shape():
    assert {shape.model_type for shape in SHAPES.values()} == {*FAMILIES, *ENCODER_FAMILIES}
    towers = {VISION_FAMILIES[shape.multimodal_type] for shape in SHAPES.values() if shape.multimodal_type}
    assert towers == set(VISION_FAMILIES.values())


@pytest.mark.parametrize(
    "name", [name for name, shape in SHAPES.items() if shape.model_type in ENCODER_FAMILIES]
)
def test_an_encoder_has_the_config_that_the_server_would_read(name, tmp_path):
    checkpoint = checkpoint_of(name)
    checkpoint.source.architectures = ["ForSequenceClassification"]
    assert checkpoint.config == encoder_config(tmp_path, checkpoint.source, checkpoint.config.pooling)


def test_the_matrix_has_all_that_is_tested_here(jobs):
    assert [setup for setup in SETUPS if setup not in setups_of(setup.model)] == []
    covering, once, whole = stages(jobs, ARCHITECTURES).values()
    assert set(covering) < set(whole) == set(jobs)
    assert sorted(map(str, (job.form for job in once))) == sorted(map(str, {job.form for job in jobs}))


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_no_other_batch_compiles_again(launched, setup):
    assert list(map(str, launched[setup].late)) == []


def test_a_form_that_warm_up_misses_is_noticed(launched):
    with patch.object(DeviceRunner, "warm_up"):
        cold = MetaServer(INT8, GPUS[ARCHITECTURES[0]]).launched()
    assert {form.kernel for form in cold.late} == {form.kernel for form in launched[INT8].warm}


def test_the_forms_that_only_the_starts_check_launches_are_listed(launched, checked, forms):
    own = set(checked[INT8]) - set(launched[INT8].warm)
    assert "embed_kernel" in {form.kernel for form in own}
    assert own < set(forms[INT8, ARCHITECTURES[0]])


@pytest.mark.parametrize("architecture", ARCHITECTURES[1:])
def test_another_gpus_forms_are_those_of_a_start_on_it(forms, architecture):
    warm, late = MetaServer(INT4_EXPERTS, GPUS[architecture]).launched()
    assert (warm, late) == (forms[INT4_EXPERTS, architecture], [])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles(reports, architecture):
    sources = "".join(path.read_text() for path in Path(tokometer_kernels.cuda.__file__).parent.glob("*.py"))
    names = {
        job.form.kernel
        for job, report in reports.items()
        if job.architecture == architecture and not report.error
    }
    assert names == set(re.findall(r"def (\w+_kernel)\(", sources))


def test_each_fits_hardly_spills_and_if_a_product_uses_tensor_cores_and_fetches_ahead(reports):
    assert [f"{job}: {fault}" for job, report in reports.items() for fault in faults(job, report)] == []


def test_a_run_finds_the_results_of_one_that_took_the_kernels_in_another_order(reports, pytestconfig):
    program = (
        "import pickle, sys; from tests.cuda.compiling import stored_report; "
        "sys.exit(not all(map(stored_report, pickle.load(sys.stdin.buffer))))"
    )
    subprocess.run(
        [sys.executable, "-c", program],
        input=pickle.dumps(list(reversed(reports))),
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        check=True,
    )


def test_a_tile_for_a_larger_gpu_is_a_fault_on_a_smaller(reports):
    job = max(reports, key=lambda each: reports[each].shared_bytes)
    [fault] = faults(job._replace(architecture="sm_120"), reports[job])
    assert "shared memory" in fault


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_products_use_their_architectures_own_instructions(reports, architecture):
    best = BEST_TENSOR_CORES.get(architecture, "mma")
    own = {job: report for job, report in reports.items() if job.architecture == architecture}
    assert {job.form.kernel for job, report in own.items() if report.tensor_cores == best} == PRODUCTS
    assert {report.tensor_cores for report in own.values()} <= {None, "mma", best}


def test_every_branch_that_a_constant_decides_is_compiled_both_ways(reports):
    taken = {tuple(branch) for report in reports.values() for branch in report.branches}
    possible = {(function, condition, value) for function, condition, _ in taken for value in (True, False)}
    assert possible - taken == UNLAUNCHED_BRANCHES


def test_every_value_of_a_switch_is_compiled(reports):
    values = defaultdict(set)
    for job in reports:
        for kernel, name, value in switches(job.form):
            values[kernel, name].add(value)
    assert values["finish_kernel", "GATE"] == {None, *get_args(Gate)}
    assert values["finish_kernel", "ACTIVATION"] == {None, *get_args(Activation)}
    assert values["pointwise_kernel", "KIND"] == set(get_args(Pointwise))
    assert values["embed_kernel", "LAYOUT"] == {None, *map(layout_of, BLOCK_FORMATS)}
    assert values["grouped_kernel", "BITS"] >= {4, 8, 16}
    assert all(values[kernel, "x"] == {"*bf16", "*fp16"} for kernel in ("quantised_kernel", "grouped_kernel"))
