"""How a load steps down from a GPU, on fake engines."""

import asyncio
import logging

import pytest

from tests.support.fake_engine import FakeEngine
from tests.support.rig import Reader, Rig, instantly
from tokometer.engine.messages import CannotStart, LogLine, Proving
from tokometer.errors import StartupError
from tokometer.serving.lifecycle import State
from tokometer.serving.watchdog import STILL_SECONDS


def rig_with(faults, names="a", **options):
    """`faults` has what happens to a model as it proves "gpu" or "graphs", or loads on the "cpu".

    A list has what happens at each attempt.
    """

    class GpuEngine(FakeEngine):
        def load(self, config):
            settings = config.settings
            self.say(LogLine("tokometer.engine", logging.INFO, "a remark on the model"))
            on_gpu = ["gpu", "graphs"] if settings.cuda_graphs else ["gpu"]
            for stage in ["cpu"] if settings.device == "cpu" else on_gpu:
                self.say(Proving(None if stage == "cpu" else stage))
                fault = faults.get((self.name, stage))
                match fault.pop(0) if isinstance(fault, list) else fault:
                    case None:
                        continue
                    case "hangs":
                        self.computing = False
                    case "compiles":
                        asyncio.get_running_loop().call_later(2 * STILL_SECONDS, super().load, config, "gpu")
                    case reason:
                        self.say(CannotStart(reason))
                return
            super().load(config, "host" if settings.device == "cpu" else "gpu")

    rig = Rig(names, **options)
    rig.engines.kind = GpuEngine
    return rig


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@instantly
async def test_a_hang_on_the_gpu_ends_on_the_cpu(reader, caplog):
    rig = rig_with({("a", "gpu"): "hangs"})
    async with rig.running(reader):
        await rig.service.started.wait()
        await rig.use("a")
    [warning] = warnings_in(caplog)
    assert "a runs on the CPU" in warning
    assert "got no further with its load" in warning
    assert [done.finish for done in rig.finished] == ["length"]
    assert rig.engines.most_at_once == 1


@instantly
async def test_a_long_compilation_is_no_hang_although_another_model_waits(reader):
    rig = rig_with({("b", "gpu"): "compiles"}, "abc")
    async with rig.running(reader):
        await rig.service.started.wait()
        await rig.ask("b")
        await rig.use("c")
        assert (rig.supervisors["b"].state, rig.supervisors["b"].facts.fallback) == (State.SERVING, None)


@instantly
async def test_two_steps_down_are_one_warning_and_the_next_load_tries_the_gpu_again(reader, caplog):
    rig = rig_with({("a", "graphs"): ["no capture", None], ("a", "gpu"): [None, "no memory", None]})
    caplog.set_level(logging.INFO)
    async with rig.running(reader):
        await rig.service.started.wait()
        assert (len(rig.engines), rig.ledger.books["a"].facts.fallback) == (3, "cpu")
        await rig.crash("a")
        await rig.until("a", State.SERVING)
        assert (len(rig.engines), rig.ledger.books["a"].facts.fallback) == (4, None)
    assert warnings_in(caplog) == ["a runs on the CPU, which is many times slower than the GPU: no memory"]
    assert caplog.messages.count("a remark on the model") == 2  # once for each load


@pytest.mark.parametrize(
    ("device", "faults", "error"),
    [
        ("auto", {"gpu": "a tensor is missing", "cpu": "a tensor is missing"}, "a tensor is missing"),
        ("auto", {"gpu": "no libcuda", "cpu": "too large"}, "too large; on the GPU: no libcuda"),
        ("cuda", {"gpu": "no libcuda"}, "no libcuda (--device is cuda)"),
        ("cuda", {"graphs": "no capture"}, "no capture (--no-cuda-graphs does without graphs)"),
    ],
)
@instantly
async def test_a_load_that_fails_gives_each_cause_once_and_no_warning(
    tiny_folder, caplog, device, faults, error
):
    rig = rig_with({("a", stage): fault for stage, fault in faults.items()})
    with pytest.raises(StartupError) as failure:
        await rig.service.pool.run(Reader(tiny_folder, device), rig.service.started.set)
    assert str(failure.value) == error
    assert len(rig.engines) == len(faults)
    assert not warnings_in(caplog)


@instantly
async def test_a_model_makes_room_only_in_the_memory_that_it_takes(reader, caplog):
    rig = rig_with({(name, "gpu"): "too large" for name in "bd"}, "abcd", memory=1)

    def loaded():
        return "".join(name for name, each in rig.supervisors.items() if each.state.loaded)

    async with rig.running(reader):
        await rig.service.started.wait()
        for name, expected in [("b", "ab"), ("d", "ad"), ("c", "cd"), ("b", "bc"), ("a", "ab")]:
            await rig.use(name)
            assert loaded() == expected
    assert [warning[0] for warning in warnings_in(caplog)] == ["b", "d", "b"]


@instantly
async def test_a_replica_keeps_to_its_share_of_the_hosts_memory_when_it_falls_back(reader):
    rig = rig_with({(name, "gpu"): "too large" for name in "bd"}, "abcd", memory=None, host_share=1)
    async with rig.running(reader):
        await rig.service.started.wait()
        for name in "bcd":
            await rig.use(name)
        assert [name for name, each in rig.supervisors.items() if each.state.loaded] == ["a", "c", "d"]


@instantly
async def test_a_model_that_has_failed_on_the_gpu_drives_no_other_from_it(reader):
    rig = rig_with({("b", "gpu"): ["a wrong kernel", None, None]}, "ab", memory=1)
    async with rig.running(reader):
        await rig.service.started.wait()
        await rig.use("b", keep_alive=0)
        await rig.until("b", State.UNLOADED)
        await rig.use("b")
        assert rig.states() == [State.SERVING, State.SERVING]
        assert rig.supervisors["b"].facts.fallback == "cpu"
