import random
from dataclasses import replace

import pytest

from tests.support.causes import named
from tokometer_exporter.causes import CAUSES
from tokometer_exporter.clients import PROGRAMS, Client, program_of
from tokometer_exporter.depths import DEPTH_BANDS, band_of
from tokometer_exporter.explanation import WORDS, explain
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.records import Done, PlainSteps, Refusal, Step, Work


def new_ledger():
    return Ledger(["m"], clock=lambda: 0.0, sinks=[])


def test_each_second_of_a_request_that_meets_everything_goes_to_its_cause():
    ledger = new_ledger()
    account = ledger.open("a", "m", 0)
    account.end_preparing(1)
    account.await_model(1)
    account.await_engine(3)
    ledger.publish_turn("m", 4, waits=True)
    ledger.publish_turn("m", 4.5, waits=False)
    account.admit(6.5)

    shared = Step(10, prefill_tokens=90, decode_tokens=10, decoding_sequences=10)
    ledger.book_step("m", 16.5, shared)
    account.join_step(shared, 40, decoding=False)
    account.prefill(16.5, 40)
    account.output(16.5, 1)

    stalled = Step(4, prefill_tokens=6, decode_tokens=2, decoding_sequences=2)
    ledger.book_step("m", 20.5, stalled)
    account.join_step(stalled, 1, decoding=True)
    account.output(20.5, 1)

    account.wait_again(20.5)
    account.admit(25.5)
    again = Step(2, prefill_tokens=42)
    ledger.book_step("m", 27.5, again)
    account.join_step(again, 42, decoding=False)
    account.output(27.5, 1)

    plain = Step(0.25, decode_tokens=4, decoding_sequences=4, depth=77)
    ledger.book_step("m", 27.75, plain)
    account.join_step(plain, 1, decoding=True)
    account.output(27.75, 1)
    done = ledger.close(account, 27.75, "stop")

    assert named(done) == {
        "preparing": 1,
        "model_load": 2,
        "waiting": 3,
        "own_prefill": 4,
        "own_decode": 1.25,
        "others_prefill": 5 + 3,
        "others_decode": 1,
        "other_models": 0.5,
        "preempted": 7,
    }
    assert (done.mean_batch, done.longest_gap, done.depth) == (3, 7, 42)
    assert done.plain_steps["decode"] == PlainSteps(steps=1, rows=4, depth=4 * 77, seconds=0.25)
    assert ledger.books["m"].causes == done.causes


def test_a_program_that_books_no_steps_gets_the_three_phases():
    ledger = new_ledger()
    account = ledger.open("a", "m", 99.5)
    account.admit(100, cached_tokens=200)
    account.prefill(102, 800)
    account.output(102, 1)
    account.output(103, 5)
    done = ledger.close(account, 103, "stop")
    assert named(done) == {"waiting": 0.5, "own_prefill": 2, "own_decode": 1}
    assert done.mean_batch is None


def test_the_time_of_a_step_that_never_ends_is_nobodys_work():
    ledger = new_ledger()
    account = ledger.open("a", "m", 0)
    account.admit(0)
    ledger.book_step("m", 1, Step(1, prefill_tokens=5))
    account.join_step(Step(1, prefill_tokens=5), 5, decoding=False)
    account.output(1, 1)
    ledger.publish_turn("m", 1, waits=True)
    assert named(account.record(2, "aborted", 0)) == {"own_prefill": 1, "other_models": 1}
    ledger.publish_turn("m", 3, waits=False)
    assert named(ledger.close(account, 8, "failed")) == {
        "own_prefill": 1,
        "other_models": 2,
        "unfinished_step": 5,
    }


def test_a_list_of_prompts_is_as_deep_as_its_longest_and_they_are_its_own_work():
    ledger = new_ledger()
    account = ledger.open("a", "m", 0)
    account.count_choices(running=0, waiting=16)
    account.admit(0)
    for choice in range(16):
        step = Step(1, prefill_tokens=40 + choice)
        ledger.book_step("m", choice + 1, step)
        account.join_step(step, step.prefill_tokens, decoding=False)
        account.prefill(choice + 1, step.prefill_tokens, depth=0)
        account.output(choice + 1, 1, choice)
    done = ledger.close(account, 16, "length")
    assert (done.depth, done.sequences, named(done)) == (55, 16, {"own_prefill": 16})


def test_a_drafters_time_is_decode_time_also_beside_a_prompt():
    ledger = new_ledger()
    prompt, stream = (ledger.open(name, "m", 0) for name in "ab")
    stream.admit(0)
    stream.output(0, 1)
    prompt.admit(0)
    step = Step(13, prefill_tokens=8, decode_tokens=2, decoding_sequences=1, draft_seconds=3)
    ledger.book_step("m", 13, step)
    prompt.join_step(step, 8, decoding=False)
    prompt.prefill(13, 8)
    stream.join_step(step, 2, decoding=True)
    for account in (prompt, stream):
        account.output(13, 1)
    engine = ledger.books["m"].engine
    assert (engine.prefill_seconds, engine.decode_seconds, engine.draft_seconds) == (8, 5, 3)
    assert named(ledger.close(prompt, 13, "length")) == {"own_prefill": 8, "others_decode": 5}
    assert named(ledger.close(stream, 13, "length")) == {"own_decode": 5, "others_prefill": 8}


@pytest.mark.parametrize("drafting", [{"drafted_tokens": 2}, {"draft_seconds": 0.1}])
def test_a_step_with_drafts_is_no_plain_step(drafting):
    ledger = new_ledger()
    account = ledger.open("a", "m", 0)
    account.join_step(Step(1, decode_tokens=3, decoding_sequences=1, **drafting), 3, decoding=True)
    assert ledger.close(account, 1, "stop").plain_steps["decode"] == PlainSteps()


@pytest.mark.parametrize("seed", range(40))
def test_causes_sum_to_the_whole_and_depths_to_the_counters(seed):
    draw = random.Random(seed)
    ledger = new_ledger()
    accounts = []
    ended = []
    now = 0.0
    for number in range(300):
        step = Step(draw.random(), draw.randrange(1, 500), draw.randrange(8), decoding_sequences=3)
        if draw.random() < 0.2:
            step = Step(step.seconds, encoding=True)
        now += step.seconds + draw.choice([0, 0, draw.random()])
        ledger.book_step("m", now, step)
        ledger.publish_turn(
            "m", now + draw.uniform(-0.1, 0.1), waits=draw.random() < 0.2
        )  # another process's
        if not accounts or draw.random() < 0.15:
            accounts.append(ledger.open(str(number), "m", now - draw.random()))
            if draw.random() < 0.2:
                accounts[-1].expect_no_output()
            accounts[-1].end_preparing(now)
        account = draw.choice(accounts)
        match draw.choice(["model", "engine", "admit", "prefill", "output", "output", "wait", "close"]):
            case "model":
                account.await_model(now)
            case "engine":
                account.await_engine(now)
            case "admit":
                account.admit(now, draw.randrange(3000))
            case "prefill" if step.encoding:
                account.encode_image(now, step)
            case "prefill":
                account.join_step(step, step.prefill_tokens, decoding=False)
                account.prefill(now, step.prefill_tokens)
            case "output" if account.expects_output:
                account.output(now, draw.randint(1, 3), choice=draw.randrange(2))
            case "wait":
                account.wait_again(now, preempted=draw.random() < 0.5)
            case "close":
                accounts.remove(account)
                ended.append(ledger.close(account, now, "stop"))

    assert len(ended) > 10
    for done in ended:
        assert min(done.causes.values()) >= 0
        assert sum(done.causes.values()) == pytest.approx(done.seconds)
    books = ledger.books["m"]
    work = books.work
    assert sum(books.causes.values()) == pytest.approx(sum(done.seconds for done in ended))
    assert sum(books.prefill_depths.tokens) == work.computed_prompt_tokens - work.late_prompt_tokens
    assert sum(books.prefill_depths.seconds) == pytest.approx(work.prefill_seconds)
    assert sum(books.decode_depths.tokens) == work.decode_tokens
    assert sum(books.decode_depths.seconds) == pytest.approx(work.decode_seconds)


@pytest.mark.parametrize(
    ("depth", "band"), [(0, 0), (255, 0), (256, 256), (1023, 512), (1024, 1024), (10**7, 131072)]
)
def test_a_band_holds_its_lower_bound(depth, band):
    assert DEPTH_BANDS[band_of(depth)] == band


def test_an_explanation_names_the_causes_that_matter():
    work = Work(1200, 200, completion_tokens=101, decode_tokens=100, decode_seconds=8)
    causes = {"preparing": 0.01, "own_prefill": 1.99, "own_decode": 2.5, "others_prefill": 5.5}
    done = Done("a", "m", None, "stop", work, 0, 10, 2, causes=causes, mean_batch=2.5, longest_gap=1.5)
    assert explain(done) == (
        "It took 10.0 s: 5.5 s (55%) held up by other requests' prompts, 2.5 s (25%) generating its reply, "
        "and 2.0 s (20%) computing its own prompt. It read 1,200 tokens (200 cached) and generated 101 at "
        "12.5 tok/s, in a batch of 2.5 on average, with a pause of 1.5 s."
    )
    left = replace(done, finish="aborted", work=Work(), seconds=0.25, causes={"waiting": 0.25})
    assert explain(left) == "Its client left after 250 ms: 250 ms (100%) waiting in the queue."
    refusal = Refusal("a", "m", None, 400, "invalid_value", seconds=0.002, param="n")
    assert explain(refusal) == "It was refused after 2.0 ms: 400 invalid_value in n."
    assert tuple(WORDS) == CAUSES


@pytest.mark.parametrize(
    ("agent", "program"),
    [
        ("claude-cli/2.1.0 (external, cli)", "claude-code"),
        ("codex_cli_rs/0.177.3 (Debian 12; x86_64) xterm", "codex"),
        ("codex_exec/0.177.3", "codex"),
        ("opencode/1.19.5 ai-sdk/provider-utils/4.0 runtime/bun/1.3", "opencode"),
        ("ai/6.0.1 ai-sdk/provider-utils/4.0 runtime/node.js/22", "vercel-ai"),
        ("AsyncOpenAI/Python 3.76.0", "openai-python"),
        ("Anthropic/JS 0.70.0", "anthropic-js"),
        ("ollama-python/0.6.0 (x86_64 linux) Python/3.11.2", "ollama"),
        ("python-requests/2.32", "python"),
        ("curl/8.5.0", "curl"),
        ("Mozilla/5.0 (X11; Linux x86_64)", "browser"),
        ('secret"\n' * 9999, "other"),
        (" ", "unknown"),
    ],
    ids=lambda value: value[:12],
)
def test_a_user_agent_becomes_one_of_a_closed_set(agent, program):
    assert program_of(agent) == program
    assert program in PROGRAMS


def test_only_a_digest_is_kept_of_a_clients_own_id():
    assert (
        Client.from_headers({"x-client-request-id": "abc", "x-request-id": "a proxy's"}).id_digest
        == "ba7816bf8f01cfea414140de"
    )
    assert Client.from_headers({"x-request-id": ""}).id_digest is None
