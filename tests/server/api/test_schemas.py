"""Skipped parts of a schema, as each API reports them."""

from urllib.parse import unquote

import pytest

from tests.support.apis import PATHS, error_message, request_body

TAGS = {"type": "array", "uniqueItems": True}
HEADER = "x-schema-skipped"


def asking_for(path, schema, stream=False, **options):
    format = {"type": "json_schema", "schema": schema, **options}
    fields = {
        "/v1/responses": {"text": {"format": format}},
        "/v1/messages": {"output_config": {"format": format}},
        "/api/chat": {"format": schema},
        "/api/generate": {"format": schema},
    }
    openai = {"response_format": {"type": "json_schema", "json_schema": format}}
    return request_body(path, "Hi", 2, stream, **fields.get(path, openai))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_header_names_what_was_skipped(scripted, path, stream):
    response = scripted.post(path, **asking_for(path, {"properties": {"tags": TAGS}}, stream))
    assert (response.status_code, response.headers[HEADER]) == (200, "#/properties/tags/uniqueItems")
    assert HEADER not in scripted.post(path, **asking_for(path, {"type": "array"}, stream)).headers


def test_the_header_is_safe_and_bounded(scripted):
    path = "/v1/chat/completions"
    names = ["a\r\nSet-Cookie: b, é", "🦙" * 1000, *map(str, range(300))]
    response = scripted.post(path, **asking_for(path, {"properties": dict.fromkeys(names, TAGS)}))
    *named, rest = response.headers[HEADER].split(", ")
    assert unquote(named[0]) == f"#/properties/{names[0]}/uniqueItems"
    assert all(each.endswith("/uniqueItems") for each in named)
    assert rest == f"and {len(names) - len(named)} more"
    assert len(response.headers[HEADER]) < 2100


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses"])
def test_a_strict_schema_is_refused_with_the_property_and_the_cause(scripted, path):
    schema = {"properties": {"to": {"type": "string", "pattern": r"^(?!\.).+@"}}}
    response = scripted.post(path, **asking_for(path, schema, strict=True))
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_schema")
    for said in ("#/properties/to/pattern", "look-ahead", "set strict to false"):
        assert said in error_message(path, response.json())


@pytest.mark.parametrize("path", PATHS)
def test_a_schema_that_is_only_itself_is_refused(scripted, path):
    response = scripted.post(path, **asking_for(path, {"$ref": "#"}))
    assert response.status_code == 400
    assert "no value fits" in error_message(path, response.json())
