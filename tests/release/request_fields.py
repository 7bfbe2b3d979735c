"""The request fields that a server reads.

It ignores a field that it does not know. So it reads a field if it accepts an example that has it, and
refuses the same example, naming the field, once the field has a value of the wrong type.
"""

import json
import sys
from pathlib import Path

from tests.release.items import JSON_TYPES
from tests.support.apis import error_message

EXAMPLES = json.loads(Path(__file__).with_name("requests.json").read_text())
WRONG = [[[]]]  # no field takes this


def spoiled(value, path=""):
    """For each field at any depth: its path, its own value, and all of `value` with that field wrong."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield f"{path}.{key}", child, value | {key: WRONG}
            for inner_path, original, changed in spoiled(child, f"{path}.{key}"):
                yield inner_path, original, value | {key: changed}
    elif isinstance(value, list):
        for index, child in enumerate(value):
            for inner_path, original, changed in spoiled(child, f"{path}[]"):
                yield inner_path, original, [*value[:index], changed, *value[index + 1 :]]


def read_by(server, examples=EXAMPLES):
    for example in examples:
        for route in example["routes"]:
            response = server.http.post(route, json=example["body"])
            if response.status_code != 200:
                print(f"{route} refused an example: {response.text}", file=sys.stderr)
                continue
            for path, original, body in spoiled(example["body"]):
                response = server.http.post(route, json=body)
                outermost = path.split(".")[1].removesuffix("[]")
                if response.status_code == 400 and outermost in error_message(route, response.json()):
                    yield f"POST {route} {path} {JSON_TYPES[type(original)]}"
