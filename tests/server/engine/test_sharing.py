"""How the engines of several models share the memory."""

from types import SimpleNamespace

import pytest

from tests.support.engines import NO_WINDOW
from tokometer.engine.messages import Allowance
from tokometer.engine.sizing import fit, fit_among_models
from tokometer.errors import ShortOfMemory, StartupError
from tokometer.settings import EngineSettings

GB = 1 << 30
# With its weights and working memory, one context of this model takes 1.5 GB.
MODEL = (
    SimpleNamespace(kv_bytes_per_token=1 << 16, state_bytes=0, positions=8192, **NO_WINDOW),
    EngineSettings(),
    3 * GB // 4,
)


def test_a_sole_model_is_held_to_the_budget_and_to_what_is_free():
    assert fit_among_models(*MODEL, 64 * GB, Allowance(5 * GB)).footprint == fit(*MODEL, 5 * GB)
    assert fit_among_models(*MODEL, 5 * GB, Allowance(64 * GB)).footprint == fit(*MODEL, 5 * GB)


@pytest.mark.parametrize(("taken", "tokens"), [(0, 57344), (5, 20480), (6.5, 8192)])
def test_one_of_several_keeps_its_context_and_takes_a_part_of_the_rest(taken, tokens):
    got = fit_among_models(*MODEL, 64 * GB, Allowance(8 * GB, int(taken * GB), models=2)).footprint
    assert 16 * got.pages == tokens
    assert got.nbytes == GB + 16 * got.pages * (1 << 16)


@pytest.mark.parametrize(("free", "taken"), [(64, 7), (1, 1)])
def test_it_is_short_if_others_were_promised_the_memory_or_really_have_it(free, taken):
    with pytest.raises(ShortOfMemory) as short:
        fit_among_models(*MODEL, free * GB, Allowance(8 * GB, taken * GB, models=2))
    assert short.value.needed_bytes == 1.5 * GB


def test_no_other_is_unloaded_for_a_model_that_can_never_fit():
    with pytest.raises(StartupError) as error:
        fit_among_models(*MODEL, 64 * GB, Allowance(GB, GB // 2, models=2))
    assert not isinstance(error.value, ShortOfMemory)
