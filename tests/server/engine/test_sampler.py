import torch
from hypothesis import given
from hypothesis import strategies as st

from tokometer.engine.sampler import Sampler
from tokometer.sampling import ChannelBudget, ReasoningBudget, SamplingParams

WORD, OPEN, CLOSE = range(3)


def test_reasoning_that_was_cut_short_leaves_no_tag_in_the_answer():
    sampler, picked = Sampler(SamplingParams(reasoning_budget=ReasoningBudget(1, OPEN, CLOSE)), [], None), []
    for wanted in (OPEN, WORD, WORD, CLOSE, OPEN):
        logits = torch.tensor([1.0, 0.0, 0.0])
        logits[wanted] = 2
        if sampler.adjusts_logits:
            sampler.adjust(logits)
        picked.append(int(logits.argmax()))
        sampler.accept(picked[-1])
    assert picked == [OPEN, WORD, CLOSE, WORD, WORD]


def test_the_budget_of_a_channel_covers_all_its_messages_and_spares_the_others():
    word, tag, analysis, final, text, end = range(6)
    budget = ChannelBudget(2, (tag, analysis, text), end, started=False)
    sampler = Sampler(SamplingParams(reasoning_budget=budget), [], None)

    def pick(*wishes):
        picked = []
        for wanted in wishes:
            logits = torch.zeros(6)
            logits[[final, wanted]] = torch.tensor([1.0, 2.0]) if wanted != final else 2.0
            if sampler.adjusts_logits:
                sampler.adjust(logits)
            picked.append(int(logits.argmax()))
            sampler.accept(picked[-1])
        return picked

    assert pick(tag, analysis, text, word, end) == [tag, analysis, text, word, end]
    assert pick(tag, analysis, text, word, word) == [tag, analysis, text, word, end]
    assert pick(tag, analysis, text, analysis, word, end) == [tag, final, text, analysis, word, end]


@given(st.lists(st.integers(0, 5), min_size=1), st.lists(st.integers(0, 5)), st.integers(-1, 9))
def test_all_three_penalties_look_at_the_window(prompt, reply, window):
    penalties = {"repetition_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    sampler = Sampler(SamplingParams(penalty_window=window, **penalties), prompt, None)
    for token in reply:
        sampler.accept(token)
    logits = torch.full((6,), 8.0)
    sampler.adjust(logits)
    newest_first = (prompt + reply)[::-1]
    seen = newest_first if window == -1 else newest_first[:window]
    assert logits.tolist() == [3.5 - 0.25 * seen.count(token) if token in seen else 8 for token in range(6)]


def test_min_tokens_is_drawn_a_token_at_a_time_and_skips_a_stop_token_that_the_model_lacks():
    sampler, rounds = Sampler(SamplingParams(min_tokens=2), [], None, frozenset({CLOSE, 99})), []
    for _ in range(3):
        logits = torch.tensor([1.0, 0.0, 2.0])
        draws = sampler.next_draws(ahead=4)
        sampler.adjust(logits)
        rounds.append((len(draws), int(logits.argmax())))
        sampler.accept(WORD)
    assert rounds == [(1, WORD), (1, WORD), (5, CLOSE)]
