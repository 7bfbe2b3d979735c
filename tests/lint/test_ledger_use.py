"""The ledger's attributes are open, since released programs use them. The server must leave them alone."""

import ast
from pathlib import Path

import tokometer
from tokometer_exporter.ledger import Ledger

SERVER = Path(tokometer.__file__).parent
# A replica copies its ledger for the entry point, which sums the copies for /v1/stats. Both are views.
VIEWS = {("cluster/replica.py", "snapshot"), ("cluster/totals.py", "stats")}


def uses_of_figures(source):
    """Each function that reaches a ledger's figures or an account's books."""
    figures = {*vars(Ledger([])), "accounts"} - {"clock"}
    for function in ast.walk(ast.parse(source)):
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        for node in ast.walk(function):
            if isinstance(node, ast.Attribute):
                of_a_ledger = ast.unparse(node.value).endswith("ledger") and node.attr in figures
                if of_a_ledger or node.attr in ("books", "waiting_since"):
                    yield function.name


def test_only_the_replicas_views_reach_into_the_ledger():
    found = {
        (str(path.relative_to(SERVER)), function)
        for path in SERVER.rglob("*.py")
        for function in uses_of_figures(path.read_text())
    }
    assert found == VIEWS
