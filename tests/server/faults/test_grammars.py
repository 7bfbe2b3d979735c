"""No schema makes another client wait, even one who sends a schema too."""

import json
import select
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.schemas import (
    closed,
    endless_forced_text,
    many_properties,
    ordinary,
    response_format,
    slow_to_compile,
)
from tests.support.server import Server, gone, wait_for


@pytest.fixture(scope="module")
def server(tiny_folder):
    with Server(tiny_folder) as server:
        engine = server.ready().engine
        assert_ordinary_schema_is_served(server)
        yield server
        assert server.engine == engine


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


def ask(server, schema, **body):
    return server.complete(**{"response_format": response_format(schema), "max_tokens": 16} | body)


def assert_ordinary_schema_is_served(server):
    schema = ordinary()
    assert json.loads(ask(server, schema).json()["choices"][0]["text"]) == schema["const"]


def compiler(server):
    """The front's child that forks for each compile."""
    [process] = set(psutil.Process(server.process.pid).children()) - {server.engine}
    return process


def compiles(server):
    """The niceness of each, and how many cores it may use."""
    for process in compiler(server).children():
        with suppress(psutil.NoSuchProcess):
            yield process.nice(), len(process.cpu_affinity())


def grammar_processes(server):
    [process] = server.engine.children()
    return set(process.children())


def test_a_short_pattern_that_is_slow_to_compile_is_refused(server, pool):
    heavy = pool.submit(ask, server, slow_to_compile(classes=600), n=128)
    wait_for(compiler(server).children)
    assert server.complete(max_tokens=1).status_code == 200
    assert_ordinary_schema_is_served(server)
    assert not heavy.done()
    assert server.line("invalid_schema")
    error = heavy.result().json()["error"]
    assert (error["code"], "over 2 s to compile" in error["message"]) == ("invalid_schema", True)


@pytest.mark.parametrize(
    ("schema", "choices"),
    # The pattern must stay within the time limit for a compile on a slow, busy core too.
    [(slow_to_compile(classes=20), 128), (many_properties(3500), 32)],
    ids=["pattern", "properties"],
)
def test_a_heavy_schema_is_built_once_for_all_choices_and_holds_up_no_step(server, pool, schema, choices):
    before = grammar_processes(server)
    heavy = pool.submit(ask, server, schema, n=choices, max_tokens=2)
    [building] = wait_for(lambda: grammar_processes(server) - before)
    building.suspend()
    try:
        assert server.complete(max_tokens=1).status_code == 200
        assert_ordinary_schema_is_served(server)
        assert not heavy.done()
    finally:
        building.resume()
    assert len(heavy.result().json()["choices"]) == choices
    assert len(grammar_processes(server) - before) == 2


def test_a_mask_that_has_no_end_fails_its_request_alone(server):
    response = ask(server, closed(a={"type": "boolean"}, b=endless_forced_text()), max_tokens=300)
    assert response.json()["error"]["code"] == "generation_failed"
    assert "the grammar failed" in response.json()["error"]["message"]
    assert_ordinary_schema_is_served(server)


def test_an_ordinary_schema_passes_a_flood_of_slow_ones_which_ends_when_its_clients_leave(server):
    bodies = [{"prompt": "a", "response_format": response_format(slow_to_compile())} for _ in range(100)]
    with ExitStack() as stack:
        clients = [stack.enter_context(server.connection("/v1/completions", body)) for body in bodies]
        wait_for(lambda: len(compiler(server).children()) >= 3)  # one for each lane
        usual = compiler(server).nice()
        wait_for(lambda: sum(nice > usual and cores == 1 for nice, cores in compiles(server)) == 2)
        assert_ordinary_schema_is_served(server)
        answered, _, _ = select.select(clients, [], [], 0)
        assert len(answered) <= 3
    wait_for(lambda: not server.requests("preparing") and not compiler(server).children())
    assert len(server.lines("invalid_schema")) < 10  # the others were dropped, and not compiled


def test_the_compiler_is_light_ignores_signals_and_is_replaced(server):
    process = compiler(server)
    if hasattr(process, "memory_maps"):
        assert not [each.path for each in process.memory_maps() if "libtorch" in each.path]
    for number in (signal.SIGINT, signal.SIGTERM):
        process.send_signal(number)
    assert_ordinary_schema_is_served(server)
    assert compiler(server) == process
    process.kill()
    wait_for(lambda: gone(process))
    assert_ordinary_schema_is_served(server)


def test_a_second_turn_compiles_nothing_and_no_process_outlives_the_server(tiny_folder):
    functions = [{"name": f"tool{n}", "parameters": many_properties(20), "strict": True} for n in range(10)]
    tools = [{"type": "function", "function": function} for function in functions]
    with Server(tiny_folder) as server:
        server.ready()
        assert psutil.Process(server.process.pid).children(recursive=True) == [server.engine]
        assert server.chat("One", tools=tools).status_code == 200
        front_compiler = compiler(server)
        built = grammar_processes(server)
        front_compiler.suspend()
        try:
            assert server.chat("Two", tools=tools).status_code == 200
        finally:
            front_compiler.resume()
        assert (compiler(server), grammar_processes(server)) == (front_compiler, built)
        processes = psutil.Process(server.process.pid).children(recursive=True)
    wait_for(lambda: all(map(gone, processes)))
