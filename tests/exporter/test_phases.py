"""A request with several choices: where its prefill ends, and what each choice's decode is."""

import random

import pytest

from tokometer_exporter.ledger import Ledger


def test_a_list_of_prompts_books_no_decode_as_prefill():
    ledger = Ledger(["m"], sinks=[])
    account = ledger.open("a", "m", 0.0)
    account.admit(1.0)
    account.prefill(2.0, 100)
    account.output(2.0, 1, choice=0)
    account.prefill(2.0, 30)  # the next prompt began in the same step
    account.output(9.0, 7, choice=0)
    account.admit(9.0, cached_tokens=16)
    account.prefill(10.0, 70)
    account.output(10.0, 1, choice=1)
    account.output(13.0, 3, choice=1)
    done = ledger.close(account, 13.0, "length")

    work = done.work
    assert (work.queue_seconds, work.prefill_seconds, done.time_to_first_token) == (1, 1, 2)
    assert (work.prompt_tokens, work.cached_prompt_tokens, work.late_prompt_tokens) == (216, 16, 70)
    decode = ledger.books["m"].histograms.decode
    assert [example.value for example in decode.examples if example] == [3, 7]
    assert (sum(decode.counts), decode.sum, work.decode_seconds) == (2, 10, 10)


@pytest.mark.parametrize("seed", range(5))
def test_queue_and_prefill_add_up_to_the_first_token_in_any_order_of_calls(seed):
    draw = random.Random(seed)
    for _ in range(200):
        ledger = Ledger(["m"], sinks=[])
        arrival = at = draw.uniform(0, 1e6)
        account = ledger.open("a", "m", arrival)
        outputs, prefills = {}, []
        for call in [
            *draw.choices(["admit", "prefill", "output", "wait_again"], k=draw.randrange(30)),
            "output",
        ]:
            at += draw.choice([0, draw.expovariate(1)])
            if call == "admit":
                account.admit(at)
            elif call == "prefill":
                prefills.append((at, draw.randint(1, 512)))
                account.prefill(*prefills[-1])
            elif call == "output":
                choice = draw.randrange(4)
                outputs.setdefault(choice, []).append(at)
                account.output(at, draw.randint(1, 3), choice)
            else:
                account.wait_again(at)
        done = ledger.close(account, at, "stop")

        work, histograms = done.work, ledger.books["m"].histograms
        first_output = min(times[0] for times in outputs.values())
        assert work.queue_seconds + work.prefill_seconds == done.time_to_first_token
        assert histograms.queue.sum + histograms.prefill.sum == histograms.time_to_first_token.sum
        assert done.time_to_first_token == pytest.approx(first_output - arrival, abs=1e-9)
        assert work.prompt_tokens == sum(tokens for _, tokens in prefills)
        assert work.late_prompt_tokens == sum(tokens for when, tokens in prefills if when > first_output)
        decodes = [times[-1] - times[0] for times in outputs.values() if len(times) > 1]
        assert sum(histograms.decode.counts) == len(decodes)
        assert histograms.decode.sum == pytest.approx(sum(decodes))
