"""Writes the layout of a reply in the Harmony format as a grammar."""

from .. import harmony
from ..shape import ReplyShape
from .lark import ANY_TEXT, AddedToken, Rules, containing, either, json_rule, literal, tag_of
from .reply_grammar import Call, names_by_arguments
from .schema_subset import Schema

TO_FUNCTION = f" {harmony.RECIPIENT}{harmony.NAMESPACE}"


class ChannelGrammar:
    """Writes the grammar of one reply. It ends with its answer or its call, where any end token may come.

    All the text between two tags is one terminal, since the lexer would not step back to a shorter one.
    """

    def __init__(self, shape: ReplyShape, added_token: AddedToken, rules: Rules, calls: list[Call]) -> None:
        self._shape = shape
        self._added_token = added_token
        self._rules = rules
        self._calls = calls

    def without_text(self, schema: Schema | None) -> str:
        """After any reasoning, the reply is the schema's JSON or a call."""
        answer = None if schema is None else self._rules.rule(json_rule(schema))
        return self._reply([harmony.ANALYSIS], answer)

    def with_text(self) -> str:
        """The model may also answer in words, or say something before its call."""
        return self._reply([harmony.ANALYSIS, harmony.COMMENTARY], self._rules.terminal(ANY_TEXT))

    def _tag(self, text: str) -> str:
        return tag_of(text, self._added_token)

    def _reply(self, channels: list[str], answer: str | None) -> str:
        """Any messages on these channels, and then the last."""
        if self._shape.starts_answer and answer:
            return self._rules.grammar(answer)
        endings = [
            self._call(names, arguments) for arguments, names in names_by_arguments(self._calls).items()
        ]
        if answer:
            endings.append(
                f"{self._tag(harmony.CHANNEL)} {self._header_end(literal(harmony.FINAL))} {answer}"
            )
        rest = self._rest_of_message()
        begun = rest if self._shape.starts_reasoning or self._shape.starts_answer else ""
        header = f"{self._tag(harmony.CHANNEL)} {either(map(literal, channels))} {self._tag(harmony.MESSAGE)}"
        return self._rules.grammar(f"{begun} ({header} {rest})* {either(endings)}")

    def _rest_of_message(self) -> str:
        """Up to the next header. Spelling a tag out would start one that no rule holds."""
        tags = containing(either(map(literal, (harmony.END, harmony.START, harmony.CHANNEL))))
        body = f"{self._rules.terminal(f'/(?s:.+)/ & ~{tags}')}? {self._tag(harmony.END)}"
        if self._added_token(harmony.END) is None:
            body = self._rules.terminal(body)
        return self._rules.rule(f"{body} {self._tag(harmony.START)} {literal(harmony.ROLE)}")

    def _call(self, names: list[str], arguments: str) -> str:
        recipient = self._rules.terminal(f"{literal(TO_FUNCTION)} {either(map(literal, names))}")
        channel = either(map(literal, (harmony.COMMENTARY, harmony.ANALYSIS)))  # the model uses both
        headers = [
            f"{recipient} {self._tag(harmony.CHANNEL)} {self._header_end(channel)}",
            f"{self._tag(harmony.CHANNEL)} {self._header_end(f'{channel} {recipient}')}",
        ]
        return self._rules.rule(f"{either(headers)} {arguments}")

    def _header_end(self, words: str) -> str:
        """These words, any type of content, and the tag that ends the header."""
        plain = self._rules.terminal(f"{words} {literal(' ' + harmony.JSON)}?")
        before_tag = self._rules.terminal(f'{words} " "?')
        content_type = self._rules.terminal(f"/ ?/ {literal(harmony.JSON)}")
        constrained = f"{before_tag} {self._tag(harmony.CONSTRAIN)} {content_type}"
        return f"{either([plain, constrained])} {self._tag(harmony.MESSAGE)}"
