"""A model that always thinks, then answers in HTML."""

THOUGHT = "<b>Hmm.</b>"
ANSWER = "<img src=x onerror=\"document.title='run'\"> & more"
SCRIPT = ["\n", "<think>", THOUGHT, "</think>", ANSWER, "<|end|>"]
