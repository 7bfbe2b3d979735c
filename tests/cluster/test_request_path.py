"""The entry point reads a request as a single server does, so it can end one whose replica has died."""

from tests.cluster.support import engines
from tests.support.devices import ON_CPU
from tests.support.server import Server, stream_payloads


def test_a_lost_stream_ends_in_sequence_and_under_the_model_that_its_name_means(tiny_folder, tmp_path):
    for name in ("ant", "bee"):
        (tmp_path / name).symlink_to(tiny_folder)
    ant, bee = str(tmp_path / "ant"), str(tmp_path / "bee")
    with Server(ant, bee, "--replicas", 1, "--heartbeat", 0.05, env=ON_CPU) as server:
        early = server.listening().complete(model=bee)  # a replica takes seconds to start
        entry = server.http.get(f"/v1/requests/{early.headers['x-request-id']}").json()
        assert (entry["status"], entry["model"]) == (503, bee)

        unknown = server.ready().complete(model="dog")
        assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "model_not_found")

        [first_engine] = engines(server.process.pid)
        body = {"model": f"{bee}:latest", "input": "Hi", "stream": True}
        with server.http.stream("POST", "/v1/responses", json=body) as response:
            pieces = response.iter_text()
            text = next(pieces)  # the stream opens while its model loads
            first_engine.parent().kill()
            text += "".join(pieces)

        events = stream_payloads(text)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert [events[0]["type"], events[-1]["type"]] == ["response.created", "response.failed"]
        assert {events[0]["response"]["model"], events[-1]["response"]["model"]} == {bee}
        line = server.done(response.headers["x-request-id"])
        assert (line["finish"], line["model"]) == ("failed", bee)
        assert server.stats()["models"][bee]["requests"]["failed"] == 1
