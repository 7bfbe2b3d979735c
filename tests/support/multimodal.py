"""Tiny checkpoints that read images, pictures for them, and transformers' own reading of both."""

import asyncio
import base64
import io
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, Gemma3Processor, Idefics3Processor
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.checkpoints import HYBRID, HYBRID_EXPERTS, byte_tokenizer, random_model, randomised, save
from tests.support.engines import Bench, order
from tokometer.engine.image_encoder import ImageEncoder
from tokometer.generation import Chat, Generation, ImageSource, Message
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.formats import open_weights
from tokometer.models.loader import Loader
from tokometer.models.vision.tower import load_tower
from tokometer.serving.image_reader import ImageReader
from tokometer.serving.prepare import Preparer, TokenizerThread
from tokometer_kernels.select import select_kernels

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FIRST_IMAGE_TOKEN = 258  # the byte tokenizer's first special token beyond its own two
TINY_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def template(placeholder, takes_strings=True):
    strings = "{% if m.content is string %}{{ m.content }}{% endif %}" if takes_strings else ""
    return (
        "{% for m in messages %}<|start|>{{ m.role }}\n" + strings + "{% for part in m.content %}"
        "{% if part.type == 'image' %}"
        + placeholder
        + "{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
        "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )


def picture(width, height, seed=0):
    """Coloured patches, so that every part differs from every other."""
    patches = np.random.default_rng(seed).integers(0, 256, (6, 7, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.BILINEAR)


def file_of(image, format="PNG", **options):
    with io.BytesIO() as file:
        image.save(file, format, **options)
        return file.getvalue()


def encoded(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{encoded(image)}"


def as_parts(content):
    """Texts and pictures, as transformers' templates take them."""
    return [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in content
    ]


class Multimodal:
    """A tiny model saved in `folder`, and transformers' inputs for a user's message to it."""

    def __init__(self, folder, config, tokenizer, image_processor):
        torch.manual_seed(0)
        self.model = randomised(AutoModelForImageTextToText.from_config(config))
        self.tokenizer = tokenizer
        self.image_processor = image_processor
        self.folder = save(self.model, folder, tokenizer)
        image_processor.save_pretrained(folder)

    def inputs(self, content):
        messages = [{"role": "user", "content": as_parts(content)}]
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.process(text, [each for each in content if not isinstance(each, str)])

    def logprobs(self, content, reply):
        """Those of every token, in each place of the reply."""
        inputs = dict(self.inputs(content))
        inputs.pop("attention_mask", None)
        given = torch.tensor([reply[:-1]], dtype=torch.long)
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(given)], dim=1)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], given], dim=1)
        return self.model(**inputs).logits[0, -len(reply) :].log_softmax(-1)


class Qwen(Multimodal):
    def __init__(self, folder, model_type="qwen3_5"):
        rope = {
            "rope_type": "default",
            "rope_theta": 50.0,
            "partial_rotary_factor": 0.75,
            "mrope_section": [4, 3, 2],
        }
        shape = HYBRID if model_type == "qwen3_5" else HYBRID_EXPERTS
        text = random_model(f"{model_type}_text", **shape, rope_parameters=rope, max_position_embeddings=2048)
        tower = {
            "depth": 2,
            "hidden_size": 16,
            "intermediate_size": 24,
            "num_heads": 2,
            "out_hidden_size": 72,
        }
        config = AutoConfig.for_model(
            model_type,
            text_config=text.config.to_dict(),
            vision_config=tower | {"patch_size": 4, "num_position_embeddings": 64},
            image_token_id=FIRST_IMAGE_TOKEN,
        )
        special = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
        tokenizer = byte_tokenizer(template("<|vision_start|><|image_pad|><|vision_end|>"), special=special)
        size = {"shortest_edge": 16 * 16, "longest_edge": 96 * 96}
        super().__init__(folder, config, tokenizer, Qwen2VLImageProcessorPil(patch_size=4, size=size))

    def process(self, text, pictures):
        """Qwen's own processor cannot be built without torchvision."""
        images = self.image_processor(pictures, return_tensors="pt")
        first, *after = text.split("<|image_pad|>")
        counts = images["image_grid_thw"].prod(-1) // 4
        text = first + "".join(
            "<|image_pad|>" * count + rest for count, rest in zip(counts, after, strict=True)
        )
        tokens = torch.tensor([self.tokenizer.encode(text)])
        return {"input_ids": tokens, "mm_token_type_ids": (tokens == FIRST_IMAGE_TOKEN).long(), **images}


class Gemma(Multimodal):
    def __init__(self, folder):
        layers = ["sliding_attention", "full_attention"]
        text = random_model("gemma3_text", head_dim=20, sliding_window=19, layer_types=layers)
        config = AutoConfig.for_model(
            "gemma3",
            text_config=text.config.to_dict(),
            vision_config=TINY_TOWER | {"image_size": 48, "patch_size": 4, "vision_use_head": False},
            mm_tokens_per_image=36,
            image_token_index=FIRST_IMAGE_TOKEN,
        )
        tokens = {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        }
        tokenizer = byte_tokenizer(template("<start_of_image>"), special=tokens.values())
        tokenizer._set_model_specific_special_tokens(tokens)
        super().__init__(folder, config, tokenizer, Gemma3ImageProcessorPil(size={"height": 48, "width": 48}))

    def process(self, text, pictures):
        processor = Gemma3Processor(self.image_processor, self.tokenizer, image_seq_length=36)
        return processor(text=[text], images=[pictures], return_tensors="pt")


class Smol(Multimodal):
    """Its template shows only lists of parts, as SmolVLM2's does."""

    def __init__(self, folder, model_type="idefics3"):
        config = AutoConfig.for_model(
            model_type,
            text_config=random_model(max_position_embeddings=2048).config.to_dict(),
            vision_config=TINY_TOWER | {"image_size": 16, "patch_size": 4},
            scale_factor=2,
            image_token_id=FIRST_IMAGE_TOKEN,
            pad_token_id=0,
        )
        special = ["<image>", "<fake_token_around_image>", "<end_of_utterance>"]
        tokenizer = byte_tokenizer(template("<image>", takes_strings=False), special=special)
        processor = Idefics3ImageProcessorPil(size={"longest_edge": 48}, max_image_size={"longest_edge": 16})
        super().__init__(folder, config, tokenizer, processor)

    def process(self, text, pictures):
        processor = Idefics3Processor(self.image_processor, self.tokenizer, image_seq_len=4)
        return processor(text=[text], images=[pictures], return_tensors="pt")


class ServedVision:
    """The front's reading of a chat, and a model for engines, in the test's own process."""

    def __init__(self, folder, max_image_tokens=4096, kernels=None):
        self.checkpoint = checkpoint = read_checkpoint(folder, max_image_tokens=max_image_tokens)
        kernels = kernels or select_kernels(2)
        self.model = Loader(
            checkpoint.config, open_weights(folder, checkpoint.config), kernels, None
        ).decoder()
        self.tower = load_tower(checkpoint.vision, folder, kernels)
        self._preparer = Preparer("m", checkpoint)
        self._thread = TokenizerThread(checkpoint.tokenizer)

    def bench(self, slice_seconds=0.3, **options):
        return Bench(
            self.model, images=ImageEncoder(self.tower, self.model.kernels, slice_seconds), **options
        )

    def order(self, number, content, max_tokens=4, later=(), **sampling):
        parts = tuple(each if isinstance(each, str) else ImageSource(encoded(each)) for each in content)
        chat = Chat([Message("user", "?", parts=parts), *later])
        ctx = self.model.config.positions
        chat = asyncio.run(ImageReader(self.checkpoint.vision).read(chat, "messages", ctx, scope=""))
        prepared = self._preparer.prepare(self._thread, Generation(chat), ctx)
        return replace(order(number, prepared.prompts[0], max_tokens, **sampling), images=prepared.images)


def assert_matches(reference, served, bench, *contents, tolerance=5e-3, reply_tokens=4):
    orders = [
        served.order(number, content, reply_tokens, logprobs=300) for number, content in enumerate(contents)
    ]
    for content, given, steps in zip(contents, orders, bench.run(*orders), strict=True):
        assert given.prompt == reference.inputs(content)["input_ids"][0].tolist()
        scores = [score for step in steps for score in step.scores]
        ours = torch.tensor([[logprob for _, logprob in sorted(score.alternatives)] for score in scores])
        theirs = reference.logprobs(content, [score.token for score in scores])
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
