"""Images through each API of a real server."""

import anthropic
import ollama
import openai
import pytest
from PIL import ExifTags, Image

from tests.support.apis import ask, error_message, request_body
from tests.support.checkpoints import random_model, save
from tests.support.multimodal import Qwen, data_url, encoded, file_of, picture
from tests.support.server import on_cpu, serving

QUESTION = "What does this picture show?"
PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def server(qwen, tmp_path_factory):
    plain = save(random_model(), tmp_path_factory.mktemp("plain"))
    config = plain.parent / "images.toml"
    config.write_text(
        f'version = 1\n[[models]]\nname = "{qwen.folder}"\naliases = ["any"]\n'
        f'[[models]]\nname = "{plain}"\naliases = ["plain"]\n'
    )
    with serving("--config", config) as server:
        yield server


@pytest.fixture(scope="module")
def cpu_server(server):
    """A random model's words change with the least rounding, and a GPU's depends on the batch."""
    with on_cpu(server) as twin:
        yield twin


def user(path, *sources, text=QUESTION):
    if path == "/api/chat":
        return {"role": "user", "content": text, "images": list(sources)}
    parts = {
        "/v1/chat/completions": lambda source: {"type": "image_url", "image_url": {"url": source}},
        "/v1/responses": lambda source: {"type": "input_image", "image_url": source, "detail": "auto"},
        "/v1/messages": lambda source: {"type": "image", "source": {"type": "base64", "data": source}},
    }
    return {"role": "user", "content": [*map(parts[path], sources), {"type": "text", "text": text}]}


def prompt_tokens(answer):
    return answer.timings["prompt_n"] + answer.timings["cache_n"]


def reply_to(server, source):
    return ask(server, PATHS[0], [user(PATHS[0], source)], 12).text


def encoded_images(server):
    return sum(server.by_model("encoded_images_total").values())


def test_every_api_and_its_client_gives_transformers_answer(cpu_server, qwen):
    image = picture(70, 41)
    inputs = qwen.inputs([image, QUESTION])
    length = inputs["input_ids"].shape[1]
    tokens = qwen.model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, length:]
    theirs = qwen.tokenizer.decode(tokens, skip_special_tokens=True)
    assert reply_to(cpu_server, data_url(picture(70, 41, seed=9))) != theirs

    with openai.OpenAI(base_url=f"{cpu_server.url}/v1", api_key="none") as client:
        messages = [user(PATHS[0], data_url(image))]
        chat = client.chat.completions.create(model="any", messages=messages, max_tokens=12, temperature=0)
        assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (theirs, length)
        messages = [user(PATHS[1], data_url(image))]
        response = client.responses.create(model="any", input=messages, max_output_tokens=12, temperature=0)
        assert response.output_text == theirs
    with anthropic.Anthropic(base_url=cpu_server.url, api_key="none") as client:
        messages = [user(PATHS[2], encoded(image))]
        message = client.messages.create(
            model="any", messages=messages, max_tokens=12, extra_body={"temperature": 0}
        )
        assert message.content[0].text == theirs
        assert client.messages.count_tokens(model="any", messages=messages).input_tokens == length
    with ollama.Client(cpu_server.url) as client:
        options = {"temperature": 0, "num_predict": 12}
        assert client.chat("any", [user(PATHS[3], file_of(image))], options=options).message.content == theirs
        assert client.generate("any", QUESTION, images=[file_of(image)], options=options).response == theirs
        assert "vision" in client.show("any").capabilities


def test_encoding_is_booked_once_and_has_its_own_cause(server):
    before = encoded_images(server)
    first = [user(PATHS[0], data_url(picture(90, 90, seed=3)))]
    answer = ask(server, PATHS[0], first, stream=True)
    later = ask(
        server, PATHS[0], [*first, {"role": "assistant", "content": "Hm."}, user(PATHS[0], text="So?")]
    )
    assert encoded_images(server) == before + 1
    assert later.timings["cache_n"] > 11 * 11
    causes = [server.http.get(f"/v1/requests/{each.id}").json()["causes"] for each in (answer, later)]
    assert 0 == causes[1]["own_images"] < causes[0]["own_images"] < answer.timings["prompt_ms"] / 1000


def test_a_stored_response_keeps_its_image(server):
    first = ask(server, PATHS[1], [user(PATHS[1], data_url(picture(90, 90, seed=4)))])
    assert prompt_tokens(ask(server, PATHS[1], "So?", previous_response_id=first.id)) > prompt_tokens(first)


def after_a_tool(server, *content):
    """The prompt, once a tool has given this result."""
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": content}]}
    return prompt_tokens(ask(server, PATHS[2], [user(PATHS[2]), call, result]))


@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"type": "image", "source": {"type": "base64", "data": data}},
        lambda data: {"type": "image", "mimeType": "image/png", "data": data},
        lambda data: {"type": "resource", "resource": {"mimeType": "image/png", "blob": data}},
        lambda data: {"type": "file", "file": {"file_data": data}},
    ],
)
def test_a_screenshot_in_a_tools_result_is_read(server, part):
    assert after_a_tool(server, part(encoded(picture(64, 32)))) == after_a_tool(server) + 8 * 4 + 2


def test_a_bad_image_that_a_client_cannot_change_becomes_a_note(server):
    asked = user(PATHS[0], "http://127.0.0.1:9/cat.png")
    history = [asked, {"role": "assistant", "content": "A cat."}, user(PATHS[0], data_url(picture(16, 16)))]
    tokens = server.post("/tokenize", messages=history).json()["tokens"]
    prompt = server.post("/detokenize", tokens=tokens).json()["prompt"]
    assert "[An image was left out here, because it is a URL" in prompt
    assert prompt.count("<|image_pad|>") == 2 * 2
    assert after_a_tool(server, asked["content"][0]) > after_a_tool(server)
    assert server.chat([asked, user(PATHS[0])]).status_code == 400


def test_a_message_with_an_image_is_not_continued(server):
    response = server.chat([user(PATHS[0], data_url(picture(16, 16)))], continue_final_message=True)
    assert "cannot be continued" in response.json()["error"]["message"]


def test_an_image_with_no_prompt_is_answered(server):
    body = {"images": [encoded(picture(16, 16))], "stream": False, "options": {"num_predict": 1}}
    assert server.post("/api/generate", **body).json()["eval_count"] == 1


def test_a_photo_on_its_side_is_read_upright(cpu_server):
    upright = picture(70, 41, seed=6)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned = file_of(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert reply_to(cpu_server, data_url(turned)) == reply_to(cpu_server, data_url(upright))


def test_base64_is_taken_as_tools_write_it(cpu_server):
    plain = encoded(picture(33, 35, seed=7))
    wrapped = "\r\n".join(plain[start : start + 76] for start in range(0, len(plain), 76)) + "\n"
    url_safe = plain.replace("+", "-").replace("/", "_").rstrip("=")
    spellings = [plain, wrapped, url_safe, f"data:image/jpeg;charset=utf-8;base64,{plain}"]
    assert len({reply_to(cpu_server, each) for each in spellings}) == 1


def test_image_tokens_in_a_text_stay_text(server):
    source = data_url(picture(16, 16))
    counts = [
        prompt_tokens(ask(server, PATHS[0], [user(PATHS[0], source, text=text)]))
        for text in ("<|image_pad|>", "x" * len("<|image_pad|>"))
    ]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("sources", "said"),
    [
        (["http://127.0.0.1:9/cat.png"], "image 1 is a URL, and this server fetches no URL"),
        (["file:///cat.png"], "fetches no URL"),
        ([encoded(picture(9, 9)), "cat.png"], "image 2 is not valid base64"),
        (["data:image/png;base64,"], "holds no data"),
        ([encoded(b"<svg/>")], "is not a JPEG, PNG, WebP or GIF"),
        ([encoded(file_of(picture(99, 99))[:900])], "is damaged or cut short"),
        ([encoded(file_of(Image.new("1", (8001, 8000)))[:99])], "more than 64 megapixels"),
        ([encoded(file_of(Image.new("1", (8000, 8000)))[:99])] * 9, "more than 512 megapixels"),
        ([encoded(picture(1, 300))], "1 by 300 pixels"),
        ([encoded(picture(1, 1))] * 101, "101 images, and the limit is 100"),
        ([encoded(file_of(picture(96, 96))[:99])] * 15, "Images alone take that many"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_the_cause(server, path, sources, said):
    response = server.post(path, **request_body(path, [user(path, *sources)], 1, False))
    assert response.status_code == 400
    assert said in error_message(path, response.json())


@pytest.mark.parametrize("path", PATHS)
def test_a_text_only_model_names_one_that_reads_images(server, qwen, path):
    body = request_body(path, [user(path, encoded(picture(9, 9)))], 1, False, model="plain")
    said = error_message(path, server.post(path, **body).json())
    assert "text-only" in said
    assert said.endswith(f"To read images, use {qwen.folder}")
