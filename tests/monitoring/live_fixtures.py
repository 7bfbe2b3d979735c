"""The fixtures that the live page's tests share. Each of their modules names this one in `pytest_plugins`."""

from contextlib import closing

import pytest

from tests.monitoring.browser import chromium
from tests.monitoring.history_rows import HistoryRows
from tests.monitoring.stage import staged
from tokometer_exporter.history.recorder import History


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as page:
        yield page


@pytest.fixture
def page(browser):
    yield browser
    browser.driver.get("about:blank")
    assert [line for line in browser.complaints() if "Failed to load resource" not in line] == []


@pytest.fixture
def stage():
    with staged() as running:
        yield running


@pytest.fixture
def past(stage, tmp_path):
    """Gives the stage a history, and writes to it."""
    path = tmp_path / "history.db"
    with closing(HistoryRows(path)) as writer, closing(History(path)) as stage.history:
        stage.start("alpha")
        yield writer
        with stage.lock:
            stage.stop()
