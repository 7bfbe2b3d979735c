"""The tags of Harmony, gpt-oss's format. A reply is a row of messages, each with a header.

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary<|message|>a word before a call<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
    <|start|>assistant<|channel|>final<|message|>the answer<|return|>

The prompt holds the first `<|start|>assistant`. The recipient may also stand before the channel.
"""

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"  # of a message, and not of the reply
CALL = "<|call|>"
RETURN = "<|return|>"
MARKERS = frozenset({START, CHANNEL, CONSTRAIN, MESSAGE, END})

ROLE = "assistant"
OTHER_ROLES = ("user", "system", "developer", "tool")
ANALYSIS = "analysis"
COMMENTARY = "commentary"
FINAL = "final"
CHANNELS = (ANALYSIS, COMMENTARY, FINAL)
RECIPIENT = "to="
NAMESPACE = "functions."
JSON = "json"
NEXT_MESSAGE = END + START + ROLE
EFFORTS = ("low", "medium", "high")  # its template shows any word, but the model knows only these


def header(channel: str) -> str:
    return CHANNEL + channel + MESSAGE


def write_call(name: str, arguments: str) -> str:
    return header(f"{COMMENTARY} {RECIPIENT}{NAMESPACE}{name} {CONSTRAIN}{JSON}") + arguments


def write_preamble(text: str) -> str:
    """The whole message that says something to the user before a call."""
    return START + ROLE + header(COMMENTARY) + text + END
