"""What a server with replicas offers to those who watch it."""

from tests.release import items
from tests.release.servers import NO_KEY, OPTIONS, SCRIPT, Visit
from tests.support.checkpoints import save_scripted
from tests.support.devices import ON_CPU
from tests.support.server import Server


def monitoring_routes(visit):
    server = visit.server
    done = server.complete("\n")
    refused = server.complete(n=0)
    for response in (done, refused):
        server.line(f"id {response.headers['x-request-id']}")  # the replica has then reported it
    for path in ("/health", "/v1/stats", "/v1/requests", "/metrics"):
        visit.call(f"GET {path}")
    visit.call("GET /v1/targets without a key", headers=NO_KEY)
    targets = visit.call("GET /v1/targets")
    for group in targets.json() if targets.is_success else []:
        for address in group.get("targets", []):
            visit.call("GET /metrics of a target", f"http://{address}/metrics")


def survey(folder):
    found = {"routes": set(), "fields": set()}
    model = str(save_scripted(folder, SCRIPT))
    with Server(model, "--replicas", 1, *OPTIONS, env=ON_CPU) as server:
        try:
            monitoring_routes(Visit(server.ready(), found))
            log = [line.replace(model, "scripted") for line in server.log]
        finally:
            server.process.terminate()  # it then stops its Ray
            server.wait()
    return [*found["routes"], *found["fields"], *items.log_formats(log)]
