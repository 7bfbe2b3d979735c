"""Pictures in the live page's chat, and the models that it offers."""

import base64

import pytest
from PIL import Image

from tests.monitoring.stage import error
from tests.support.server import wait_for

pytest_plugins = ["tests.monitoring.live_fixtures"]

VISION = ["completion", "vision"]
PASTE = """
const [url, texts] = arguments;
const bytes = Uint8Array.from(atob(url.split(",")[1]), (letter) => letter.charCodeAt(0));
const clipboardData = new DataTransfer();
clipboardData.items.add(new File([bytes], "pasted.png", { type: "image/png" }));
for (const type of texts) clipboardData.setData(type, "Words");
const event = new ClipboardEvent("paste", { clipboardData, bubbles: true, cancelable: true });
return !document.getElementById("message").dispatchEvent(event);
"""


@pytest.fixture
def picture(tmp_path):
    def make(name, size=(40, 30)):
        Image.new("RGB", size, "teal").save(tmp_path / name)
        return tmp_path / name

    return make


def url_of(path):
    return f"data:image/{path.suffix[1:]};base64,{base64.b64encode(path.read_bytes()).decode()}"


def part_of(path):
    return {"type": "image_url", "image_url": {"url": url_of(path)}}


def serve(stage, **abilities):
    """A model with None has no such field, as on other engines."""
    stage.start(*abilities)
    data = [{"id": name} | ({"abilities": own} if own else {}) for name, own in abilities.items()]
    stage.script["/v1/models"] = lambda _: (200, {"data": data})


def visit(page, stage, width=1280):
    page.open(stage.url, width)
    page.shows("#status", "Serving")


def choose(page, *paths):
    page.press("#picture-files", "\n".join(map(str, paths)))


def drop(page, path):
    page.evaluate("arguments[0].scrollIntoView({block: 'center'})", page.find("#chat"))
    box = page.evaluate("arguments[0].getBoundingClientRect()", page.find("#chat"))
    place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
    data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        page.driver.execute_cdp_cmd("Input.dispatchDragEvent", {"type": kind, "data": data, **place})


def sees(page, place, *names):
    """Waits until exactly these pictures are drawn there."""
    drawn = "[...document.querySelectorAll(arguments[0])].map((each) => each.naturalWidth && each.alt)"
    wait_for(lambda: page.evaluate(drawn, f"{place} img") == list(names))


def converse(page, stage, text):
    """Returns the request that the browser sent."""
    page.enter("#message", text)
    reply = stage.chats.get(timeout=60)
    reply.say("Teal")
    reply.end()
    page.reads("#stop")
    return reply.request


def test_pictures_come_by_button_drop_and_paste_and_stay_for_later_turns(page, stage, picture):
    chosen, unwanted, dropped, pasted = map(picture, ("<b>a.jpeg", "b.png", "c.webp", "pasted.png"))
    serve(stage, alpha=VISION)
    visit(page, stage)
    page.evaluate(
        "arguments[0].onclick = (event) => { window.opened = true; event.preventDefault(); }",
        page.find("#picture-files"),
    )
    page.click("#attach")
    assert page.evaluate("window.opened")
    choose(page, chosen, unwanted)
    sees(page, "#pictures", chosen.name, unwanted.name)
    page.click("#pictures li:last-child .remove")
    drop(page, dropped)
    sees(page, "#pictures", chosen.name, dropped.name)
    assert not page.driver.execute_script(PASTE, url_of(pasted), ["text/plain", "text/html"])
    assert page.driver.execute_script(PASTE, url_of(pasted), ["text/html"])
    sees(page, "#pictures", chosen.name, dropped.name, pasted.name)

    parts = [*map(part_of, (chosen, dropped, pasted)), {"type": "text", "text": "What colour?"}]
    first = {"role": "user", "content": parts}
    assert converse(page, stage, "What colour?")["messages"] == [first]
    sees(page, ".user", chosen.name, dropped.name, pasted.name)
    sees(page, "#pictures")
    later = [{"role": "assistant", "content": "Teal"}, {"role": "user", "content": "Sure?"}]
    assert converse(page, stage, "Sure?")["messages"] == [first, *later]
    page.click("#clear")
    assert converse(page, stage, "Hello")["messages"] == [{"role": "user", "content": "Hello"}]


def test_a_file_that_is_no_picture_is_named_and_the_others_are_kept(page, stage, picture, tmp_path):
    (tmp_path / "broken.png").write_text("Words")
    visit(page, stage)
    choose(page, picture("<i>moving.gif"), picture("good.png"), tmp_path / "broken.png")
    page.reads(
        "#chat-error",
        "<i>moving.gif is not a JPEG, PNG or WebP picture. broken.png cannot be read as a picture.",
    )
    sees(page, "#pictures", "good.png")


def test_a_refused_picture_comes_back_with_the_servers_reason_and_fits_a_phone(page, stage, picture):
    wide = picture("wide.png", (2000, 100))
    serve(stage, alpha=None)
    visit(page, stage, width=340)
    stage.refusal = error(400, "invalid_value", "The image is too large")
    choose(page, wide)
    sees(page, "#pictures", wide.name)
    page.enter("#message")
    page.reads("#chat-error", "The image is too large")
    sees(page, "#pictures", wide.name)
    assert page.texts(".user") == []

    stage.refusal = None
    assert converse(page, stage, "")["messages"] == [{"role": "user", "content": [part_of(wide)]}]
    assert page.fits("html")
    assert page.fits("#transcript")


def test_only_models_that_chat_are_offered_and_one_for_text_gets_no_picture(page, stage, picture):
    path = picture("a.png")
    serve(stage, embedder=["embedding"], seeing=VISION, ranker=["rerank"], reading=["completion"])
    visit(page, stage)
    page.reads("#chat-model", "seeing\nreading")
    choose(page, path)
    sees(page, "#pictures", path.name)
    assert converse(page, stage, "What colour?")["model"] == "seeing"

    choose(page, path)
    sees(page, "#pictures", path.name)
    page.click("#chat-model option:last-child")
    page.reads("#chat-note", "This model reads no pictures. Remove them to send the message.")
    page.enter("#message", "Sure?")
    assert page.find("#message").get_property("value") == "Sure?"
    page.click(".remove")
    page.reads("#chat-note", "This model reads no pictures. It gets only this chat's text.")
    drop(page, path)
    page.reads("#chat-error", "Nothing was attached. This model reads no pictures.")
    request = converse(page, stage, "")
    assert request["model"] == "reading"
    assert [message["content"] for message in request["messages"]] == ["What colour?", "Teal", "Sure?"]


def test_a_server_that_only_embeds_has_no_chat_and_its_requests_no_output(page, stage):
    serve(stage, embedder=["embedding"])
    with stage.lock:
        now = stage.ledger.clock()
        account = stage.ledger.open("embd-1", "embedder", now - 1)
        account.expect_no_output()
        account.admit(now - 1)
        account.prefill(now, 100)
        stage.ledger.close(account, now, "stop")
    visit(page, stage)
    page.reads("#chat-note", "None of this server's models can chat.")
    page.enter("#message", "Hello")
    assert page.texts(".user") == []
    page.reads("#requests .facts", "100 in")
    assert len(stage.queries("/v1/models")) == 1


def test_the_models_are_read_once_the_chat_has_the_api_key(page, stage):
    stage.script["/v1/models"] = lambda _: error(401, "invalid_api_key", "No key")
    stage.refusal = error(401, "invalid_api_key", "No key")
    visit(page, stage)
    wait_for(lambda: stage.queries("/v1/models"))
    assert page.texts(".secret") == []
    page.enter("#message", "Hello")
    page.shows("#api-key")
    stage.refusal = None
    stage.script["/v1/models"] = lambda _: (200, {"data": [{"id": "alpha", "abilities": ["completion"]}]})
    page.enter("#api-key input", "the-key")
    page.reads("#chat-note", "This model reads no pictures.")
