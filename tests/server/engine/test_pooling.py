"""Embedders and rerankers, from the front's tokens through an engine, against transformers."""

import itertools
import random

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.support.checkpoints import HYBRID, save
from tests.support.embedders import (
    E5,
    MINILM,
    MS_MARCO,
    ServedPooler,
    final_states,
    framing_tokenizer,
    logits,
    random_network,
    save_embedder,
    write_json,
)
from tokometer.errors import StartupError
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.hub import locate
from tokometer_kernels.select import select_kernels

SHORT_TEXTS = ["a", "", "The quick brown fox jumps over the lazy dog. " * 2, "naïve 東京", "x" * 31]
STORY = "the river bank lent money to a fisherman whose boat sank near Paris in 1889 during heavy rain"
TEXTS = [" ".join(random.Random(words).choices(STORY.split(), k=words)) for words in (1, 4, 9, 30, 75, 180)]
MEAN = {"pooling_mode_mean_tokens": True}
LAST = {"pooling_mode_lasttoken": True}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("name", [MINILM, E5])
def test_real_embedders_match_alone_and_packed(name):
    folder = locate(name)
    states = final_states(AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder), TEXTS)
    theirs = torch.stack([each.mean(0) for each in states])
    steady_clock = itertools.count(0, 1e-3).__next__  # after a slow step, the next would take fewer tokens
    served = ServedPooler(folder, clock=steady_clock)
    alone = torch.cat([served.vectors([text]) for text in TEXTS])
    packed = served.vectors(TEXTS)
    [step] = served.steps
    assert (step.sequences, step.prefill_tokens) == (len(TEXTS), sum(map(len, states)))
    for ours in (alone, packed):
        assert torch.cosine_similarity(ours, theirs).min() > 0.99999
        assert_close(ours.norm(dim=1), torch.ones(len(TEXTS)))
    assert torch.cosine_similarity(ServedPooler(folder, "int8").vectors(TEXTS), theirs).min() > 0.99


def test_a_real_reranker_matches_alone_and_packed():
    folder = locate(MS_MARCO)
    query = "Whose boat sank?"
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    theirs = logits(model, AutoTokenizer.from_pretrained(folder), query, TEXTS)
    served = ServedPooler(folder)
    assert_close(served.vectors(TEXTS, query), theirs)
    assert_close(torch.cat([served.vectors([text], query) for text in TEXTS]), theirs)


@pytest.mark.parametrize("instruction_set", [None, "reference"])
@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("bert", {"hidden_act": "gelu_new"}), ("xlm-roberta", {"type_vocab_size": 1}), ("camembert", {})],
)
def test_encoder_families(tmp_path, model_type, overrides, instruction_set):
    model = random_network(model_type, **overrides)
    served = ServedPooler(
        save_embedder(model, tmp_path, MEAN), kernels=select_kernels(2, instruction_set), prefill_chunk=8
    )
    states = final_states(model, framing_tokenizer(), SHORT_TEXTS)
    assert_close(served.vectors(SHORT_TEXTS), torch.stack([each.mean(0) for each in states]))
    assert served.model.config.positions == (130 if model_type == "bert" else 128)


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
def test_a_cross_encoders_score_is_a_sigmoid_unless_it_says_otherwise(tmp_path, model_type):
    model = random_network(model_type, AutoModelForSequenceClassification, num_labels=1)
    save(model, tmp_path, framing_tokenizer())
    texts = [text for text in SHORT_TEXTS if text]
    theirs = logits(model, framing_tokenizer(), "why?", texts)
    assert_close(ServedPooler(tmp_path).vectors(texts, "why?"), theirs.sigmoid())
    write_json(tmp_path / "config_sentence_transformers.json", {"activation_fn": "torch.nn.Identity"})
    assert_close(ServedPooler(tmp_path).vectors(texts, "why?"), theirs)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True}, lambda states: states[0]),
        ({"pooling_mode": "max"}, lambda states: states.max(0).values),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda states: states.mean(0) * len(states) ** 0.5),
        (
            {"pooling_mode_weightedmean_tokens": True},
            lambda states: torch.cat([states[first:] for first in range(len(states))]).mean(0),
        ),
        (MEAN | {"pooling_mode_cls_token": True}, lambda states: torch.cat([states[0], states.mean(0)])),
        ({"pooling_mode": ["mean", "cls"]}, lambda states: torch.cat([states.mean(0), states[0]])),
    ],
)
def test_pooling_follows_the_checkpoints_files(tmp_path, pooling, pool):
    model = random_network("bert")
    states = final_states(model, framing_tokenizer(), SHORT_TEXTS)
    ours = ServedPooler(save_embedder(model, tmp_path, pooling)).vectors(SHORT_TEXTS)
    assert_close(ours, torch.stack([*map(pool, states)]))


def test_the_default_prompt_and_lower_case_are_applied(tmp_path):
    model = random_network("bert")
    save_embedder(model, tmp_path, MEAN)
    write_json(tmp_path / "sentence_bert_config.json", {"do_lower_case": True, "max_seq_length": 20})
    prompts = {"prompts": {"a": "Find: ", "b": "no"}, "default_prompt_name": "a"}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    served = ServedPooler(tmp_path)
    [states] = final_states(model, framing_tokenizer(), ["find: paris"])
    assert_close(served.vectors(["PARIS"])[0], states.mean(0))
    assert served.model.config.positions == 20


@pytest.mark.parametrize(("model_type", "shape"), [("qwen3", {"head_dim": 20}), ("qwen3_5_text", HYBRID)])
def test_a_decoder_embeds_in_chunks_and_from_the_prefix_cache(tmp_path, model_type, shape):
    model = random_network(model_type, num_key_value_heads=2, **shape)
    tokenizer = framing_tokenizer(opening="")
    folder = save_embedder(model, tmp_path, LAST, ("Transformer", "Pooling", "Normalize"), tokenizer)
    served = ServedPooler(folder, prefill_chunk=23)
    theirs = torch.stack([each[-1] / each[-1].norm() for each in final_states(model, tokenizer, SHORT_TEXTS)])
    assert_close(served.vectors(SHORT_TEXTS), theirs)
    assert max(step.prefill_tokens for step in served.steps) <= 23
    assert_close(served.vectors(SHORT_TEXTS), theirs)
    assert sum(cached for report in served.reports for _, cached in report.admitted) >= 80


def test_inputs_wait_their_turn_when_slots_and_pages_are_scarce(tmp_path):
    folder = save_embedder(random_network("bert"), tmp_path, MEAN)
    texts = ["z" * length for length in random.Random(0).choices(range(128), k=60)]
    assert_close(
        ServedPooler(folder, pages=9, max_batch=3).vectors(texts), ServedPooler(folder).vectors(texts)
    )


def test_an_input_whose_states_are_not_finite_fails_alone(tmp_path):
    model = random_network("bert")
    model.embeddings.word_embeddings.weight[framing_tokenizer().encode("!")[1]] = torch.nan
    served = ServedPooler(save_embedder(model, tmp_path, MEAN))
    for texts, finishes in (
        (["a", "b" * 14 + "!", "c"], ["stop", "failed", "stop"]),
        (["d"] * 3, ["stop"] * 3),
    ):
        ends = served.run(texts)
        assert [ends[number].finish for number in range(3)] == finishes


def test_an_encoders_step_pays_for_every_pair_of_tokens(tmp_path):
    model = random_network("bert", hidden_size=64, intermediate_size=128)
    served = ServedPooler(save_embedder(model, tmp_path, MEAN))
    served.run(["abc", "abcdefgh"])
    weights = 2 * (4 * 64 * 64 + 2 * 64 * 128)
    assert served.steps[0].operations == 2 * weights * 15 + 2 * 4 * 64 * (5 * 5 + 10 * 10)


@pytest.mark.parametrize(
    ("model_type", "overrides", "pooling", "modules", "said"),
    [
        (
            "bert",
            {},
            MEAN,
            ("Transformer", "Pooling", "Dense"),
            "has the modules Transformer, Pooling, Dense",
        ),
        ("bert", {}, MEAN, ("Transformer",), "save it with sentence-transformers"),
        ("bert", {}, {"pooling_mode": "median"}, None, "pooling_mode is 'median'"),
        ("bert", {}, {}, None, "pooling_mode is None"),
        ("bert", {"position_embedding_type": "relative_key"}, MEAN, None, "relative_key positions"),
        ("bert", {"hidden_act": "relu"}, MEAN, None, "hidden_act is 'relu'"),
        ("mpnet", {}, MEAN, None, "mpnet embedders are not supported"),
        ("qwen3", {"num_key_value_heads": 2}, MEAN, None, "must use its last token"),
        ("qwen3", {"num_key_value_heads": 2, "is_causal": False}, LAST, None, "is not causal"),
    ],
)
def test_an_embedder_that_would_give_other_vectors_is_refused(
    tmp_path, model_type, overrides, pooling, modules, said
):
    save_embedder(
        random_network(model_type, **overrides), tmp_path, pooling, modules or ("Transformer", "Pooling")
    )
    with pytest.raises(StartupError, match=said):
        read_checkpoint(tmp_path)


def test_a_classifier_of_several_labels_is_no_reranker(tmp_path):
    save(random_network("bert", AutoModelForSequenceClassification, num_labels=3), tmp_path)
    with pytest.raises(StartupError, match="3 labels"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"modality_config": {"text": {}, "message": {}}}, "through the chat template"),
        ({"processing_kwargs": {"text": {"max_length": 32}}}, "processing_kwargs is"),
        ({"transformer_task": "fill-mask"}, "transformer_task is"),
    ],
)
def test_an_embedder_that_does_more_to_its_inputs_is_refused(tmp_path, values, said):
    write_json(save_embedder(random_network("bert"), tmp_path, MEAN) / "sentence_bert_config.json", values)
    with pytest.raises(StartupError, match=said):
        read_checkpoint(tmp_path)


def test_truncate_dim_cuts_the_normalised_vector(tmp_path):
    save_embedder(random_network("bert"), tmp_path, MEAN, ("Transformer", "Pooling", "Normalize"))
    whole = ServedPooler(tmp_path).vectors(SHORT_TEXTS)
    write_json(tmp_path / "config_sentence_transformers.json", {"truncate_dim": 5})
    assert_close(ServedPooler(tmp_path).vectors(SHORT_TEXTS), whole[:, :5])
