"""The live page's chat box, with replies that the test writes."""

import pytest

pytest_plugins = ["tests.monitoring.live_fixtures"]


def visit(page, stage):
    page.open(stage.url)
    page.shows("#status", "Serving")


def ask(page, stage):
    page.enter("#message", "Hello")
    return stage.chats.get(timeout=60)


def test_a_double_click_sends_once_and_stops_once(page, stage):
    visit(page, stage)
    page.press("#message", "Hello")
    page.double_click("#send")
    reply = stage.chats.get(timeout=60)
    reply.say("Hi")
    reply.end()
    page.reads("#stop")
    assert page.texts(".user, .content, .ending") == ["Hello", "Hi", ""]

    ask(page, stage)
    page.double_click("#stop")
    page.reads(".user", "Hello")
    assert page.find("#message").get_property("value") == "Hello"
    assert stage.chats.empty()


def test_the_message_box_has_the_focus_after_send_and_stop(page, stage):
    visit(page, stage)
    page.press("#message", "Hello")
    page.enter("#send")
    assert page.has_focus("#message")
    page.enter("#stop")
    page.reads("#stop")
    assert page.has_focus("#message")

    stage.chats.get(timeout=60)
    reply = ask(page, stage)
    page.evaluate("document.getElementById('stop').focus()")
    reply.end()
    page.reads("#stop")
    assert page.has_focus("#message")


@pytest.mark.parametrize(
    ("end", "ending"),
    [
        (lambda page, reply: reply.end(), ""),
        (lambda page, reply: page.click("#stop"), "Stopped."),
        (lambda page, reply: reply.end("length"), "Cut off at the token limit."),
        (lambda page, reply: reply.hang_up(), "Cut off. The connection ended before the answer did."),
        (lambda page, reply: reply.fail("The engine died"), "Cut off. The engine died"),
    ],
    ids=["finished", "stopped", "length", "hang-up", "error"],
)
def test_a_reply_that_did_not_finish_says_so(page, stage, end, ending):
    visit(page, stage)
    reply = ask(page, stage)
    reply.say("Once upon")
    page.shows(".content", "Once upon")
    end(page, reply)
    page.reads("#stop")
    assert page.texts(".assistant .ending") == [ending]
    assert page.find("#spoken").get_property("textContent") == f"Once upon {ending}"


def test_an_error_goes_once_the_server_is_back(page, stage):
    visit(page, stage)
    stage.stop()
    page.shows("#status", "Unreachable")
    page.enter("#message", "Hello")
    page.shows("#chat-error", "Cannot reach")
    stage.start("alpha")
    page.shows("#status", "Serving")
    assert page.texts("#chat-error") == []
    assert page.find("#message").get_property("value") == "Hello"


def test_an_error_goes_too_if_the_server_never_stopped_serving(page, stage):
    visit(page, stage)
    ask(page, stage).fail("The engine died")
    page.shows("#chat-error", "The engine died")
    page.reads("#chat-error")


def test_a_stopped_message_stays_in_the_transcript_if_the_box_has_the_next(page, stage):
    visit(page, stage)
    ask(page, stage)
    page.press("#message", "Next")
    page.click("#stop")
    page.reads(".user, .waiting, .ending", "Hello", "Not answered.")
    assert page.find("#message").get_property("value") == "Next"


def test_a_new_chat_does_not_get_the_old_ones_unanswered_message(page, stage):
    visit(page, stage)
    ask(page, stage)
    page.click("#clear")
    page.reads("#stop, .user")
    assert page.find("#message").get_property("value") == ""


def test_without_the_monitoring_token_a_reply_still_names_its_model(page, stage):
    stage.token = "secret"
    page.open(stage.url)
    page.shows("#status", "Token needed")
    ask(page, stage).end()
    page.reads(".assistant .author", "alpha")


def test_each_reply_names_the_model_that_wrote_it(page, stage):
    stage.start("alpha", "beta")
    visit(page, stage)
    for option in ("first", "last"):
        page.click(f"#chat-model option:{option}-child")
        ask(page, stage).end()
        page.reads("#stop")
    assert page.texts(".assistant .author") == ["alpha", "beta"]


def test_a_load_shows_in_the_reply_the_status_and_the_table(page, stage):
    stage.start("alpha", "beta")
    visit(page, stage)
    page.click("#chat-model option:last-child")
    reply = ask(page, stage)
    page.shows(".assistant", "Waiting for the first token")

    stage.script["/health"] = lambda _: (200, {"status": "ok", "loading": {"beta": 0.4}})
    page.shows(".assistant", "Loading the model, 40%")
    page.reads("#status", "Loading beta 40%")
    page.reads("#models [data-label='KV cache']", "0%", "loading 40%")

    reply.say("Hi")
    page.shows(".content", "Hi")
    assert page.texts(".waiting") == []
