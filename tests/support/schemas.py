"""Schemas that are costly in one way each."""

import itertools

NUMBERS = itertools.count(1)


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def ordinary():
    """One that no cache has seen."""
    return {"const": next(NUMBERS)}


def slow_to_compile(classes=5000):
    """Each class is case-folded over all of Unicode, which takes llguidance about 15 ms."""
    return {"type": "string", "pattern": "(?i)" + r"[\s\S]" * classes + str(next(NUMBERS))}


def many_properties(count):
    return closed(**{f"p{number}": {"type": "string"} for number in range(count)})


def endless_forced_text():
    """A mask reads ahead through text that has no alternative, here until llguidance's lexer is full."""
    return {"type": "string", "pattern": "^(ab ){100000000}$"}


def response_format(schema):
    return {"type": "json_schema", "schema": schema}
