"""Runs a reply's text through a transcriber, a token at a time."""

import json

from tests.support.checkpoints import END, byte_tokenizer
from tokometer.chat.formats import TOOL_FORMATS
from tokometer.chat.reply import ReplyParser
from tokometer.chat.shape import ReplyShape
from tokometer.chat.tables import ReplyTables
from tokometer.chat.transcriber import Transcriber
from tokometer.chat.vocabulary import Vocabulary
from tokometer.generation import Reply, Tool

FORMATS = {format.name: format for format in TOOL_FORMATS}
CHANNEL_TAGS = [
    *("<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
]
TOKENIZER = byte_tokenizer(
    special=[
        *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|tool_call|>", "<|python_tag|>", "[THINK]", "[/THINK]"),
        *CHANNEL_TAGS,
    ]
)
VOCABULARY = Vocabulary(TOKENIZER)


def shape_with(format, parameters, **options):
    """A reply may call one tool, named f."""
    return ReplyShape(tool_format=FORMATS[format], tools=[Tool("f", None, parameters)], **options)


def transcribe(shape, text, stops=(), finish="stop"):
    ends = frozenset(TOKENIZER.encode("<|call|>") if shape.channels else {END})
    transcriber = Transcriber(VOCABULARY, ends, ReplyTables(shape, list(stops)), shape, True)
    events = []
    for token in TOKENIZER.encode(text):
        events += transcriber.feed(token)
        if transcriber.stopped:
            finish = "stop"
            break
    rest, end = transcriber.finish(finish)
    reply = Reply()
    for event in (*events, *rest, end):
        reply.add(event)
    return reply


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def parsed(shape, text, size):
    """The reasoning, the text and the calls, if the parser gets pieces of this size."""
    parser = ReplyParser(shape)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    reply = Reply()
    for event in [event for piece in pieces for event in parser.feed(piece)] + parser.finish("stop"):
        reply.add(event)
    return reply.reasoning, reply.text, calls_of(reply)
