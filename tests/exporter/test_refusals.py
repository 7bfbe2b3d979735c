import ast
from collections import Counter
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import tokometer
from tokometer_exporter.ledger import NO_MODEL, Ledger
from tokometer_exporter.metrics import Sources
from tokometer_exporter.prometheus import LedgerCollector
from tokometer_exporter.records import Refusal
from tokometer_exporter.refusals import REASONS, SERVER_REASONS

# These end a request that was queued, or belong to a route that generates nothing.
NEVER_A_REFUSAL = {
    *("engine_failed", "generation_failed", "load_failed", "replica_failed", "replies_full"),
    *("invalid_token", "not_found", "not_implemented"),
}


def samples(ledger, name, label):
    page = LedgerCollector(Sources(ledger, "1")).render()[0].decode()
    return {
        (sample.labels["model"], sample.labels[label]): sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name == name
    }


@pytest.mark.parametrize(("models", "labels"), [(["a"], ["a"]), (["a", "b"], ["a", "b", NO_MODEL])])
def test_reasons_are_a_closed_set_and_sum_to_the_refused_outcome(models, labels):
    ledger = Ledger(models, sinks=[])
    series = {(model, reason): 0 for model in labels for reason in REASONS}
    assert samples(ledger, "tokometer_refusals_total", "reason") == series

    booked = [("a", "queue_full"), ("a", "queue_full"), ("a", "unheard_of")]
    for model, code in [*booked, (ledger.default_model, "bodies_full")]:
        ledger.refuse(Refusal("id", model, None, 429, code))
    series |= {("a", "queue_full"): 2, ("a", "other"): 1, (ledger.default_model, "bodies_full"): 1}
    assert samples(ledger, "tokometer_refusals_total", "reason") == series

    outcomes = samples(ledger, "tokometer_requests_total", "outcome")
    sums = Counter()
    for (model, _), count in series.items():
        sums[model] += count
    assert dict(sums) == {model: outcomes[model, "refused"] for model in labels}


def error_codes():
    """The code of each error in the server's source, and its status if that is a number there."""
    for path in Path(tokometer.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("RequestError", "BodyError"):
                given = dict(zip(("message", "param", "code", "status"), node.args, strict=False))
                given |= {keyword.arg: keyword.value for keyword in node.keywords}
                if isinstance(code := given.get("code"), ast.Constant):
                    yield code.value, getattr(given.get("status"), "value", 400)


def test_each_of_the_servers_codes_has_a_reason_on_the_right_side():
    """A code without one would count as `other`, which spends no budget."""
    codes = {(code, status) for code, status in error_codes() if code not in NEVER_A_REFUSAL}
    assert ("queue_full", 429) in codes
    assert {code for code, _ in codes} <= set(REASONS)
    for code, status in codes:
        assert (code in SERVER_REASONS) == (status == 429 or status >= 500), code
