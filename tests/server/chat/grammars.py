"""Makes a request's grammar, and tries replies against it."""

import json
from dataclasses import replace
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from tests.support.checkpoints import END, byte_tokenizer
from tests.support.replies import CHANNEL_TAGS
from tokometer.chat.constraints import ConstraintWriter, demand_of
from tokometer.chat.formats import TOOL_FORMATS
from tokometer.chat.shape import ReplyShape
from tokometer.generation import Chat, Generation

NAMES = ["hermes", "qwen-xml", "llama-3", "mistral", "mistral-named", "granite-3"]
FORMATS = {format.name: format for format in TOOL_FORMATS}
SPECIAL = [
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "<|tool_call|>",
    "<|python_tag|>",
    "<response>",
    "</response>",
    *CHANNEL_TAGS,
]


@cache
def tokenizers(end="<|end|>"):
    tokenizer = byte_tokenizer(special=SPECIAL, words=["[THINK]", "[/THINK]"])
    return tokenizer, LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=tokenizer.encode(end))


@cache
def tokenizer_without_tags():
    settings = json.loads(tokenizers()[0].backend_tokenizer.to_str())
    settings["added_tokens"] = [token for token in settings["added_tokens"] if token["id"] == END]
    return LLTokenizer(json.dumps(settings), eos_token=END)


def spelling(text):
    return [token for character in text for token in tokenizers()[0].encode(character)]


class Held:
    """A reply under the grammar of a request. `format` is a ToolFormat or its name."""

    def __init__(
        self,
        format=None,
        tools=(),
        choice="auto",
        schema=None,
        strict=False,
        allowed=None,
        spelled=False,
        **shape,
    ):
        chat = Chat([], list(tools), choice, allowed_tools=allowed)
        shape = ReplyShape(tool_format=FORMATS.get(format, format), tools=chat.callable_tools, **shape)
        generation = replace(Generation(chat), json_schema=schema, strict_schema=strict)
        self.grammar = None
        self.skipped = []
        if demand := demand_of(generation, shape):
            added_tokens = {} if spelled else tokenizers()[0].get_added_vocab()
            constraint = ConstraintWriter(demand, added_tokens.get).write()
            self.grammar = constraint.grammar
            self.skipped = list(constraint.skipped)
        end = "<|call|>" if shape.channels else "<|end|>"
        [self.end] = tokenizers()[0].encode(end)
        self._tokenizer = tokenizer_without_tags() if spelled else tokenizers(end)[1]
        self._encode = spelling if spelled else tokenizers()[0].encode

    def after(self, text):
        """The matcher after the text, or None if a mask rules out any of its tokens."""
        matcher = LLMatcher(self._tokenizer, self.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        for token in self._encode(text) if isinstance(text, str) else text:
            if not (matcher.compute_logit_bias()[token] and matcher.consume_token(token)):
                return None
        return matcher

    def allows(self, text):
        matcher = self.after(text)
        return bool(matcher and matcher.compute_logit_bias()[self.end])

    def allows_json(self, value):
        return self.allows(json.dumps(value, ensure_ascii=False))


def written(format, *calls):
    """Calls, each a name and its arguments, as the format's models write them."""
    dumps = json.JSONEncoder(ensure_ascii=False).encode
    key = FORMATS[format].arguments_key
    objects = [dumps({"name": name, key: arguments}) for name, arguments in calls]
    match format:
        case "hermes":
            return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects)
        case "llama-3":
            return "\n".join(objects)
        case "mistral":
            return f"[TOOL_CALLS] [{', '.join(objects)}]"
        case "granite-3":
            return f"<|tool_call|>[{', '.join(objects)}]"
        case "mistral-named":
            return "".join(f"[TOOL_CALLS]{name}[ARGS]{dumps(arguments)}" for name, arguments in calls)
    blocks = []
    for name, arguments in calls:
        values = {key: value if isinstance(value, str) else dumps(value) for key, value in arguments.items()}
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        blocks.append(f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>")
    return "\n".join(blocks)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}
