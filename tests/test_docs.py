import re
from pathlib import Path

import click
import pytest

from tokometer.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("command", main.commands)
def test_every_option_is_documented(command):
    page = {
        "stats": "monitoring.md",
        "watch": "watching.md",
        "report": "history.md",
        "explain": "history.md",
    }.get(command, "options.md")
    text = (ROOT / "docs" / page).read_text()
    options = [each for each in main.commands[command].params if isinstance(each, click.Option)]
    flags = [(option.secondary_opts or option.opts)[0] for option in options]
    assert [flag for flag in flags if f"`{flag}`" not in text] == []
