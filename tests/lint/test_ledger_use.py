"""The ledger's attributes are open, since released programs use them. The server must leave them alone."""

import ast
import re
from pathlib import Path

import pytest

import tokometer
from tokometer_exporter.ledger import Ledger

SERVER = Path(tokometer.__file__).parent
LEDGER = Ledger([])
CONSTANTS = {"default_model"}  # a label, and no figure
FIGURES = {name for name in dir(LEDGER) if not callable(getattr(LEDGER, name))} - CONSTANTS
# A replica copies its ledger for the entry point, which sums the copies for /v1/stats. Both are views.
VIEWS = {("cluster/replica.py", "snapshot"), ("cluster/totals.py", "stats")}


def reads_a_figure(node):
    if not isinstance(node, ast.Attribute):
        return False
    of_a_ledger = ast.unparse(node.value).endswith("ledger") and node.attr in FIGURES
    return of_a_ledger or node.attr in ("books", "waiting_since")


def writes_a_figure(node):
    assigned = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
    return assigned and bool(re.search(r"\b_?(ledger|account|books|work)\b", ast.unparse(node.value)))


def functions_that(offends):
    return {
        (str(path.relative_to(SERVER)), function.name)
        for path in SERVER.rglob("*.py")
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
        and any(map(offends, ast.walk(function)))
    }


def test_only_the_replicas_views_read_the_ledger():
    assert functions_that(reads_a_figure) == VIEWS


def test_nothing_assigns_to_a_figure():
    assert functions_that(writes_a_figure) == set()


@pytest.mark.parametrize(
    "line",
    ["job.account.work.prompt_tokens += 1", "account.key = None", "self._ledger.http_requests[key] += 1"],
)
def test_an_assignment_would_be_found(line):
    assert any(map(writes_a_figure, ast.walk(ast.parse(line))))
