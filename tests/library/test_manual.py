"""The manual's links and names. `tests/deploy/manual_commands.py` runs its commands."""

import argparse
import re
from dataclasses import fields
from itertools import pairwise
from urllib.parse import urlsplit

import pytest
import yaml

from kvtide.cli import _parser
from kvtide.vllm._options import Options
from support.manual import PAGES, ROOT, links_of, operators_pages, shell_blocks, spans_of, tokens_of

REFERENCE = (ROOT / "docs" / "reference.md").read_text()
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors_of(page):
    """GitHub's names for the page's headings."""
    return {
        re.sub(r"[^\w -]", "", title.content.lower()).replace(" ", "-")
        for opening, title in pairwise(tokens_of(page))
        if opening.type == "heading_open"
    }


def first_column(heading):
    """The names in the first table under one of the reference's headings."""
    section = REFERENCE.split(f"\n## {heading}\n")[1]
    table = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0]
    cells = (row.split("|")[1] for row in table.splitlines())
    return {name for cell in cells for name in re.findall(r"`(\w+)`", cell)}


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in map(urlsplit, links_of(page)):
        if not link.scheme:
            target = page.parent / link.path if link.path else page
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors_of(target), link.geturl()


@each_page
def test_every_make_target_exists(page):
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    code = [span.content for span in spans_of(page) if span.type == "code_inline"]
    named = re.findall(r"\bmake ([a-z-]+)", "\n".join(code + shell_blocks(page)))
    assert set(named) <= set(targets)


def test_the_readme_leads_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links_of(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) <= linked


def test_the_pages_that_the_source_names_exist():
    sources = [*ROOT.glob("python/**/*.py"), *ROOT.glob("rust/**/*.rs"), *ROOT.glob("benches/*.py")]
    text = "".join(source.read_text() for source in sources)
    named = {ROOT / page for page in re.findall(r"docs/[\w-]+\.md", text)}
    assert named
    assert named <= set(PAGES)


def test_the_manual_can_be_read_in_an_hour():
    assert sum(len(page.read_text().split()) for page in operators_pages()) <= 18_000


def test_the_reference_has_exactly_the_options():
    assert first_column("Options") == {option.name for option in fields(Options)}


def test_the_reference_has_every_command_and_flag():
    def names(parser):
        for action in parser._actions:
            yield from action.option_strings[:1]
            if isinstance(action, argparse._SubParsersAction):
                for command in action.choices.values():
                    yield command.prog
                    yield from names(command)

    for name in set(names(_parser())) - {"-h", "--version"}:
        assert re.search(f"`{name}[` ]", REFERENCE), name


def test_the_reference_has_exactly_the_metrics_of_the_dashboard():
    """`tests/e2e/test_serving.py` shows that those are all that a real server exports."""
    dashboard = (ROOT / "docs" / "grafana.json").read_text()
    queried = re.findall(r"vllm:kvtide_(\w+?)(?:_bucket|_sum|_count)?\b", dashboard)
    assert first_column("Metrics") == set(queried)


def test_the_manual_has_exactly_the_alerts():
    (group,) = yaml.safe_load((ROOT / "deploy" / "alerts.yml").read_text())["groups"]
    named = re.findall(r"`(Kvtide\w+)`", (ROOT / "docs" / "watching.md").read_text())
    assert set(named) == {rule["alert"] for rule in group["rules"]}
