"""The Responses API on a real server, with a scripted model."""

import json

import openai
import pytest

from tests.support.apis import ask
from tests.support.checkpoints import save_scripted
from tests.support.server import serving

PATH = "/v1/responses"
CALL = '{"name": "port__tide", "arguments": {}}'
TOOLS = [{"type": "namespace", "name": "port", "tools": [{"type": "function", "name": "tide"}]}]
ORIGIN = "http://app.localhost"
MAX_BODY_BYTES = 3000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("responses")
    model = save_scripted(folder / "model", ["\n", "Sure.", "<tool_call>", CALL, "</tool_call>", "<|end|>"])
    sampling = {"do_sample": True, "temperature": 0.25, "top_p": 0.5}
    config = model / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | sampling))
    (folder / "keys").write_text("ann = key-a\nbob = key-b\n")
    options = (
        "--api-key-file",
        folder / "keys",
        "--allow-origin",
        ORIGIN,
        "--max-body-bytes",
        MAX_BODY_BYTES,
    )
    with serving(model, *options) as server:
        server.http.headers["Authorization"] = "Bearer key-a"
        yield server


def test_a_tool_loop_through_the_sdk_hits_the_prefix_cache(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="key-a") as client:
        with client.responses.stream(model="any", input="Tide?", tools=TOOLS) as stream:
            first = stream.get_final_response()
        _, call = first.output
        assert (call.namespace, call.name) == ("port", "tide")
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "High"}
        second = client.responses.create(
            model="any", input=[result], tools=TOOLS, previous_response_id=first.id
        )
        history = [{"role": "user", "content": "Tide?"}, *(item.to_dict() for item in first.output), result]
        resent = client.responses.create(model="any", input=history, tools=TOOLS)
        assert second.usage.input_tokens == resent.usage.input_tokens
        assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens // 16 * 16

        assert client.responses.retrieve(second.id) == second
        client.responses.delete(second.id)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(second.id)


def test_another_key_finds_nothing(server):
    response = server.post(PATH, input="Hi").json()
    bob = {"Authorization": "Bearer key-b"}
    url = f"{PATH}/{response['id']}"
    assert server.post(PATH, bob, previous_response_id=response["id"]).status_code == 400
    assert server.post(PATH, bob, input=[{"id": response["output"][0]["id"]}]).status_code == 404
    assert [server.http.request(method, url, headers=bob).status_code for method in ("GET", "DELETE")] == [
        404
    ] * 2
    assert server.http.get(url, headers={"Authorization": ""}).status_code == 401
    assert server.http.get(url).json() == response


def test_the_body_limit_covers_the_stored_turns(server):
    half = {"role": "user", "content": "Hi", "unread": "a" * (MAX_BODY_BYTES // 2)}
    first = server.post(PATH, input=[half]).json()
    error = server.post(PATH, input=[half], previous_response_id=first["id"]).json()["error"]
    assert (error["code"], error["param"]) == ("limit_exceeded", "previous_response_id")


def test_the_sampling_that_was_used_is_reported(server):
    default = server.post(PATH, input="Hi").json()
    chosen = server.post(PATH, input="Hi", temperature=0).json()
    assert [(each["temperature"], each["top_p"]) for each in (default, chosen)] == [(0.25, 0.5), (0, 0.5)]


def test_the_last_event_has_the_timings_at_its_top(server):
    last = ask(server, PATH, "Hi", stream=True).payloads[-1]
    assert last["timings"] == last["response"]["timings"]
    assert last["timings"]["predicted_n"] == last["response"]["usage"]["output_tokens"]


def test_log_probabilities(server):
    options = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "tools": TOOLS}
    [entry] = server.post(PATH, input="Hi", **options).json()["output"][0]["content"][0]["logprobs"]
    assert (entry["token"], len(entry["top_logprobs"])) == ("Sure.", 2)


def test_the_routes_answer_without_v1(server):
    response_id = server.post(PATH, input="Hi").json()["id"]
    for path in ("/models", "/models/any", f"/responses/{response_id}"):
        assert server.http.get(path).raise_for_status().json() == server.http.get(f"/v1{path}").json()
        assert server.http.get(path, headers={"Authorization": ""}).status_code == 401


def test_a_page_can_read_which_parts_of_a_schema_were_skipped(server):
    headers = server.http.get("/v1/models", headers={"Origin": ORIGIN}).headers
    assert "X-Schema-Skipped" in headers["access-control-expose-headers"]
