import math
import random
import time
from collections import Counter
from dataclasses import replace

import pytest

from tests.support.history import past, report_of
from tokometer.engine import pacer
from tokometer_exporter.clients import Client
from tokometer_exporter.history import capacity
from tokometer_exporter.history.retention import DAY
from tokometer_exporter.ledger import Objectives


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.db"


def run(path, draw, prompts, batches=(1,), slowness=1.0, scatter=0.03, rounds=40, **facts):
    """A machine whose steps take longer with depth and with the batch, as a real one's do."""
    started = (
        max((setup["started_at"] for setup in report_of(path)["setups"]), default=0) if path.exists() else 0
    )
    with past(path, now=started + DAY if started else time.time() - 9 * DAY, **facts) as server:
        for _ in range(rounds):
            prompt = draw.randint(*prompts)
            streams = draw.choice(batches)
            factor = slowness * math.exp(draw.gauss(0, scatter))
            rows = prompt * streams
            server.serve(
                prompt,
                streams=streams,
                token_seconds=factor * (0.02 / rows + 0.001 * (1 + prompt / 4000)),
                step_seconds=factor * (0.02 + streams * (0.001 + 1e-5 * prompt)),
            )


def verdicts(path):
    return {each["phase"]: each["verdict"] for each in report_of(path)["comparisons"]}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("slowness", "verdict"), [(1.8, "slower"), (0.7, "faster"), (1.02, "within_noise")])
def test_a_change_in_speed_is_found_through_a_change_in_traffic(path, seed, slowness, verdict):
    draw = random.Random(seed)
    run(path, draw, prompts=(100, 4000), batches=(1, 2), threads=2)
    run(path, draw, prompts=(100, 2000), batches=(1, 2), slowness=slowness, threads=1)
    assert verdicts(path) == {"prefill": verdict, "decode": verdict}
    for comparison in report_of(path)["comparisons"]:
        assert comparison["changed"] == {"threads": [2, 1]}
        assert comparison["change"] == pytest.approx(1 / slowness - 1, abs=0.05)


@pytest.mark.parametrize("prompt", [300, 520, 700, 3000])
def test_a_slower_prefill_is_found_though_its_chunks_shrink(path, prompt):
    for days_ago, threads, chunk in ((2, 2, 512), (1, 1, 240)):
        with past(path, now=time.time() - days_ago * DAY, threads=threads) as server:
            for _ in range(5):
                server.serve(prompt, token_seconds=0.002 / threads, chunk=chunk)
    prefill, _ = report_of(path)["comparisons"]
    assert (prefill["verdict"], prefill["change"]) == ("slower", pytest.approx(-0.5))


def test_a_mere_change_in_traffic_is_never_a_change_in_speed(tmp_path):
    found = Counter()
    for seed in range(30):
        draw = random.Random(seed)
        path = tmp_path / f"{seed}.db"
        for version in ("1.0", "1.1"):
            shortest = round(2 ** draw.uniform(7, 10))
            prompts = (shortest, round(shortest * draw.choice([1, 1.1, 4, 30])))
            batches = draw.choice([(1,), (1, 8), (1, 9)])
            run(path, draw, prompts, batches, scatter=draw.choice([0, 0.03, 0.2]), rounds=30, version=version)
        found.update(verdicts(path).values())
    assert set(found) == {"within_noise", "too_few_requests"}
    assert found["within_noise"] >= 10


def test_many_requests_show_a_slowdown_that_is_smaller_than_their_scatter(path):
    draw = random.Random(0)
    run(path, draw, prompts=(100, 100), scatter=0.25, rounds=1000, version="1.0")
    run(path, draw, prompts=(100, 100), scatter=0.25, rounds=1000, slowness=1.2, version="1.1")
    assert verdicts(path) == {"prefill": "slower", "decode": "slower"}


def test_a_setup_that_ran_for_a_moment_hides_no_slowdown_and_lends_no_estimate(path):
    draw = random.Random(0)
    for version, rounds, slowness in (("1.0", 20, 1), ("1.1", 1, 2), ("1.2", 20, 2), ("1.3", 0, 2)):
        run(path, draw, prompts=(100, 100), rounds=rounds, slowness=slowness, version=version)
    found = report_of(path)
    decode = [(each["changed"]["version"], each["verdict"]) for each in found["comparisons"][1::2]]
    assert decode == [(["1.0", "1.1"], "too_few_requests"), (["1.0", "1.2"], "slower")]
    assert [(each["setup"], each["users"]) for each in found["capacity"]] == [
        (found["setups"][-1]["id"], None)
    ]


def test_longer_prompts_lower_the_plain_speed_and_not_the_comparison(path):
    draw = random.Random(0)
    run(path, draw, prompts=(100, 1500), version="1.0")
    run(path, draw, prompts=(1000, 6000), rounds=80, version="1.1")
    before, after = report_of(path, by="setup")["rows"]
    assert (before["version"], after["version"]) == ("1.0", "1.1")
    assert after["decode_tps"] < 0.6 * before["decode_tps"]
    assert verdicts(path) == {"prefill": "within_noise", "decode": "within_noise"}


def test_prompts_at_the_two_ends_of_a_cell_are_no_slowdown(path):
    draw = random.Random(0)
    run(path, draw, prompts=(7050, 7050), scatter=0, version="1.0")
    run(path, draw, prompts=(8900, 8900), scatter=0, version="1.1")
    decode = report_of(path)["comparisons"][1]
    assert decode["change"] < -0.15
    assert decode["verdict"] == "within_noise"


def test_a_restart_is_no_new_setup_and_a_rollback_is_compared_with_what_it_undid(path):
    draw = random.Random(0)
    for version, slowness in (("1.0", 1), ("1.0", 1), ("1.1", 2), ("1.0", 1)):
        run(path, draw, prompts=(100, 120), slowness=slowness, version=version)
    assert [row["requests"] for row in report_of(path, by="setup")["rows"]] == [40, 120]
    assert verdicts(path) == {"prefill": "faster", "decode": "faster"}


def test_the_rows_of_each_grouping(path):
    with past(path, now=time.time() - DAY, objectives=Objectives(1, 0.2), models=("m", "n")) as server:
        server.serve(prompt=100, output=11, step_seconds=0.02, client=Client("curl"))
        server.now += DAY
        server.serve(prompt=1100, output=11, streams=4, step_seconds=0.05, client=Client("codex"))
        server.serve(prompt=100, output=11, step_seconds=0.02, finish="failed", client=Client("curl"))
        server.refuse(client=Client("curl"))
        server.serve(model="n")

    def column(by, *names, **query):
        rows = report_of(path, by=by, model="m", **query)["rows"]
        return [tuple(round(r[n], 2) if isinstance(r[n], float) else r[n] for n in names) for r in rows]

    assert column("day", "requests", "failed", "refused") == [(1, 0, 0), (6, 1, 1)]
    assert column("day", "requests", days=1) == [(6,)]
    assert column("depth", "depth", "decode_tps", "decode_tps_alone") == [(0, 50, 50), (1024, 20, None)]
    assert column("batch", "batch", "mean_batch", "prefill_tps") == [(1, 1, 1000), (3, 4, 250)]
    assert column("client", "client", "objectives_met", "mean_ttft_seconds", "main_cause") == [
        ("codex", 0, 4.4, "others_prefill"),
        ("curl", 0.5, 0.1, "own_decode"),
    ]


def simulate(users, prompt, output, slots):
    """A closed loop's mean latencies. A prompt token takes 1 ms, and a step 20 ms and 3 for each stream."""
    now = 0.0
    draw = random.Random(0)
    requests = [[0.0, prompt, draw.randint(1, output), None, 0] for _ in range(users)]
    first_tokens, gaps = [], []
    while len(gaps) < 12 * users:
        running = requests[:slots]
        decoding = [each for each in running if not each[1]]
        prefilling = next((each for each in running if each[1]), None)
        chunk = min(prefilling[1], 256) if prefilling else 0
        now += 0.001 * chunk + (0.02 + 0.003 * len(decoding) if decoding else 0)
        if prefilling:
            prefilling[1] -= chunk
            prefilling[3] = now
        for request in decoding:
            request[4] += 1
            if request[4] == request[2]:
                first_tokens.append(request[3] - request[0])
                gaps.append((now - request[3]) / request[4])
                requests = [each for each in requests if each is not request]
                requests.append([now, prompt, draw.randint(output // 2, 3 * output // 2), None, 0])
    settled = slice(2 * users, None)
    return (sum(each[settled]) / len(each[settled]) for each in (first_tokens, gaps))


@pytest.mark.parametrize(
    ("prompt", "output", "slots", "objectives", "limit"),
    [
        (200, 100, 64, Objectives(5, 0.1), "token_gap"),
        (2000, 50, 64, Objectives(5, 0.5), "time_to_first_token"),
        (2000, 200, 64, Objectives(20, 0.2), "token_gap"),
        (200, 100, 8, Objectives(5, 0.2), "time_to_first_token"),
    ],
)
def test_the_estimate_of_users_is_near_that_of_a_simulated_load(
    path, prompt, output, slots, objectives, limit
):
    with past(path, objectives=objectives, max_batch=slots) as server:
        for streams in (1, 2, 4) * 3:
            server.serve(
                prompt, output + 1, streams, token_seconds=0.001, step_seconds=0.02 + 0.003 * streams
            )

    def meets(users):
        first_token, gap = simulate(users, prompt, output, slots)
        return first_token <= objectives.time_to_first_token and gap <= objectives.token_gap

    measured = next(users for users in range(1, 100) if not meets(users + 1))
    [estimate] = report_of(path)["capacity"]
    assert estimate["users"] == pytest.approx(measured, rel=0.25)
    assert (estimate["limit"], estimate["largest_batch"]) == (limit, 4)


def test_the_estimate_paces_prompts_as_the_engine_does():
    assert capacity.STREAMING_STEP_SECONDS == pacer.STREAMING_STEP_SECONDS
    assert capacity.STREAMING_STEP_FACTOR == pacer.STREAMING_STEP_FACTOR


def test_there_is_no_estimate_from_a_few_requests_and_none_fit_a_machine_that_is_too_slow(path):
    with past(path) as server:
        server.serve(step_seconds=0.3)
        server.save()
        assert report_of(path)["capacity"][0]["users"] is None
        for _ in range(5):
            server.serve(step_seconds=0.3)
    assert report_of(path)["capacity"][0]["users"] == 0


def test_a_request_of_four_sequences_counts_as_four_users(tmp_path):
    users = []
    for sequences in (1, 4):
        path = tmp_path / f"{sequences}.db"
        with past(path) as server:
            for _ in range(8):
                [done] = server.serve(prompt=100 * sequences, output=1 + 50 * sequences)
                server.backlog.done[-1] = replace(done, sequences=sequences)
        users.append(report_of(path)["capacity"][0]["users"])
    assert users[1] == pytest.approx(users[0] / 4, abs=1)
