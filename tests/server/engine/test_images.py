"""Chats with images, from the front's tokens through an engine, against transformers."""

import shutil
import threading
from dataclasses import replace
from functools import partial

import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.support.checkpoints import byte_tokenizer
from tests.support.engines import order
from tests.support.multimodal import (
    SMOL_VLM,
    Gemma,
    Qwen,
    ServedVision,
    Smol,
    as_parts,
    assert_matches,
    picture,
)
from tests.support.server import wait_for
from tokometer.engine.slices import Sliced
from tokometer.generation import Message
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.hub import locate
from tokometer.models.vision.pieces import InPieces
from tokometer_kernels.select import select_kernels

FAMILIES = {
    "qwen3.5": Qwen,
    "qwen3.5-moe": partial(Qwen, model_type="qwen3_5_moe"),
    "gemma3": Gemma,
    "idefics3": Smol,
    "smolvlm": partial(Smol, model_type="smolvlm"),
}
WIDE = picture(70, 41, seed=1)
TALL = picture(30, 66, seed=2)
QUESTION = "What does this picture show, and in which colours?"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {name: family(tmp_path_factory.mktemp(name)) for name, family in FAMILIES.items()}


def encodings(bench):
    return sum(report.step.encoded_images for report in bench.reports if report.step)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("prefill_chunk", [23, 512])
def test_logits_match_in_chunks_and_batches(saved, family, prefill_chunk):
    served = ServedVision(saved[family].folder)
    bench = served.bench(prefill_chunk=prefill_chunk)
    contents = [WIDE, QUESTION], ["Compare", TALL, "with", WIDE, TALL], [picture(1, 1)], [picture(3, 50), "?"]
    assert_matches(saved[family], served, bench, *contents)
    assert encodings(bench) == 4


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_logits_match_on_the_reference_kernels(saved, family):
    served = ServedVision(saved[family].folder, kernels=select_kernels(2, "reference"))
    assert_matches(saved[family], served, served.bench(prefill_chunk=23), ["See", WIDE, QUESTION])


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3", "idefics3"])
def test_logits_match_after_a_hit_that_ends_within_an_image(saved, family):
    served = ServedVision(saved[family].folder)
    bench = served.bench()
    for text in ("a", "b", "c"):
        assert_matches(saved[family], served, bench, [WIDE, text])
    assert bench.cached_tokens >= 32
    assert encodings(bench) == 0


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_logits_match_after_a_preemption(saved, family):
    served = ServedVision(saved[family].folder)
    orders = [served.order(number, [picture(48, 48, number), "?"], 60) for number in range(2)]
    scarce = served.bench(pages=12, speculate=True)
    assert scarce.tokens(*orders) == served.bench().tokens(*orders)
    assert scarce.preemptions


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3", "idefics3"])
def test_the_next_turn_finds_the_image_in_the_prefix_cache(saved, family, monkeypatch):
    monkeypatch.setattr("tokometer.engine.image_encoder.KEPT_EMBEDDING_BYTES", 0)
    served = ServedVision(saved[family].folder)
    bench = served.bench()
    bench.run(served.order(0, [WIDE, QUESTION]))
    bench.run(served.order(1, [TALL]))  # which takes the place of the first one's embeddings
    second = served.order(2, [WIDE, QUESTION], later=[Message("assistant", "Red."), Message("user", "Sure?")])
    bench.run(second)
    assert encodings(bench) == 0
    assert bench.cached_tokens >= second.images[0].end


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3", "idefics3"])
def test_two_images_of_one_size_share_no_page(saved, family):
    served = ServedVision(saved[family].folder)
    bench = served.bench()
    other = WIDE.copy()
    other.putpixel((69, 40), (0, 0, 0))
    first, second = (served.order(0, [QUESTION, each, QUESTION]) for each in (WIDE, other))
    assert first.prompt == second.prompt
    bench.run(first)
    bench.run(second)
    assert bench.cached_tokens <= second.images[0].start
    assert encodings(bench) == 1


def test_another_cache_scope_encodes_the_image_again(saved):
    served = ServedVision(saved["gemma3"].folder)
    bench = served.bench()
    bench.run(served.order(0, [WIDE]))
    bench.run(replace(served.order(0, [WIDE]), cache_scope="other"))
    assert (encodings(bench), bench.cached_tokens) == (1, 0)


def test_a_stream_gets_a_token_between_the_slices_of_an_image(saved):
    served = ServedVision(saved["idefics3"].folder)
    bench = served.bench(slice_seconds=1e-3)
    bench.run(order(0, [1, 2, 3], 1500), served.order(1, [WIDE]))
    steps = [report.step for report in bench.reports if report.step]
    slices = [place for place, step in enumerate(steps) if step.encoding]
    assert len(slices) > 2
    assert all(steps[place + 1].decode_tokens for place in slices)
    assert encodings(bench) == 1


def test_a_cancelled_encoding_leaves_the_engine_to_the_next(saved):
    served = ServedVision(saved["idefics3"].folder)
    bench = served.bench(slice_seconds=1e-4)
    bench.engine.submit(served.order(7, [TALL]))
    threads_before = set(threading.enumerate())
    while not any(report.step and report.step.encoding for report in bench.reports):
        bench.engine.step()
    [encoding] = set(threading.enumerate()) - threads_before
    bench.engine.cancel(7)
    wait_for(lambda: not encoding.is_alive())
    assert (bench.engine.busy, encodings(bench)) == (False, 0)
    assert_matches(saved["idefics3"], served, bench, [WIDE, QUESTION])


def test_work_that_was_abandoned_ends_before_the_next_begins():
    events = []
    began, may_pause = threading.Event(), threading.Event()

    def slow_to_pause(pause):
        began.set()
        may_pause.wait()
        events.append("first pauses")
        pause()
        events.append("first goes on")

    first = Sliced(slow_to_pause)
    while not began.is_set():
        first.advance(0.01)
    first.abandon()
    second = Sliced(lambda _: events.append("second"), after=first.thread)
    second.advance(0.01)
    may_pause.set()
    while not second.result.done():
        second.advance(1)
    assert events == ["first pauses", "second"]


def test_a_request_of_many_images_takes_turns_with_another(saved, monkeypatch):
    monkeypatch.setattr("tokometer.engine.image_encoder.KEPT_EMBEDDING_BYTES", 0)
    served = ServedVision(saved["gemma3"].folder)
    bench = served.bench(prefill_chunk=8)
    bench.run(served.order(0, [picture(9, 9, seed) for seed in range(3)]), served.order(1, [WIDE]))
    done = [
        report.progress[0].sequence for report in bench.reports if report.step and report.step.encoded_images
    ]
    assert sorted(done) == [0, 0, 0, 1]
    assert done[-1] == 0


def test_gemma_as_it_is_published_has_16_bits_and_longer_names(saved, tmp_path):
    folder = shutil.copytree(saved["gemma3"].folder, tmp_path / "gemma")
    tensors = load_file(folder / "model.safetensors")
    assert not any("vision_model" in name for name in tensors)
    renamed = {
        name.replace("vision_tower.", "vision_tower.vision_model."): each.bfloat16()
        for name, each in tensors.items()
    }
    save_file(renamed, folder / "model.safetensors")
    served = ServedVision(folder)
    assert_matches(saved["gemma3"], served, served.bench(), [WIDE, QUESTION], tolerance=0.2)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), "not valid JSON"),
        (
            lambda folder: (folder / "preprocessor_config.json").write_text('{"size": "big"}'),
            "no image processor",
        ),
        (lambda folder: byte_tokenizer().save_pretrained(folder), "lacks the model's image tokens"),
        (
            lambda folder: save_file({"model.norm.weight": torch.ones(1)}, folder / "model.safetensors"),
            "no tensor visual.",
        ),
    ],
)
def test_a_checkpoint_whose_image_side_is_unusable_is_text_alone(saved, tmp_path, caplog, spoil, said):
    folder = shutil.copytree(saved["qwen3.5"].folder, tmp_path / "qwen")
    spoil(folder)
    assert read_checkpoint(folder, max_image_tokens=99).capabilities == ("completion",)
    assert said in caplog.text


def test_an_image_that_fails_ends_its_sequence_alone(saved):
    served = ServedVision(saved["gemma3"].folder)
    good = served.order(0, [WIDE])
    bad = replace(good, sequence=1, images=(replace(good.images[0], file=b"?", digest=b"?"),))
    assert [steps[-1].finish for steps in served.bench().run(bad, good)] == ["failed", "length"]


@pytest.mark.parametrize(
    ("family", "limit", "tokens"), [("qwen3.5", 12, 2 * 4), ("idefics3", 20, 20), ("idefics3", 1, 4)]
)
def test_an_image_is_scaled_to_the_most_tokens(saved, family, limit, tokens):
    served = ServedVision(saved[family].folder, max_image_tokens=limit)
    given = served.order(0, [picture(200, 110)])
    [steps] = served.bench().run(given)
    assert (given.images[0].tokens, steps[-1].finish) == (tokens, "length")


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_a_tower_in_pieces_gives_the_same_embeddings(saved, family):
    served = ServedVision(saved[family].folder)
    vision, modules = served.tower.vision, served.tower.modules
    pauses = []
    for operations in (1e12, 1):
        pauses.append([])
        with InPieces(partial(pauses[-1].append, None), operations):
            embeddings = vision.encode(modules, picture(96, 96))
        torch.testing.assert_close(embeddings, vision.encode(modules, picture(96, 96)), atol=1e-4, rtol=1e-4)
    assert len(pauses[1]) > len(pauses[0]) > 0


def test_smolvlm_gives_transformers_greedy_answer():
    folder = locate(SMOL_VLM)
    image = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).ellipse((100, 50, 300, 250), fill="red")
    content = [image, "What colour is the circle?"]
    served = ServedVision(folder, max_image_tokens=64)  # one tile, since each takes seconds
    [ours] = served.bench().tokens(served.order(0, content, 6))

    tiles = Idefics3ImageProcessorPil.from_pretrained(folder, size={"longest_edge": 512})
    tokenizer = AutoTokenizer.from_pretrained(folder)
    processor = Idefics3Processor(tiles, tokenizer, image_seq_len=64)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": as_parts(content)}], add_generation_prompt=True, tokenize=False
    )
    inputs = processor(text=[text], images=[[image]], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    theirs = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert ours[: len(theirs)] == theirs.tolist()
    assert "red" in tokenizer.decode(ours).lower()
