"""The project's Markdown pages, for the tests that hold them to the product."""

from collections.abc import Iterator
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def tokens_of(page: Path) -> list[Token]:
    return MarkdownIt().enable("table").parse(page.read_text())


def spans_of(page: Path) -> Iterator[Token]:
    """The pieces of its paragraphs, headings and cells: text, code and links."""
    for token in tokens_of(page):
        yield from token.children or ()


def links_of(page: Path) -> Iterator[str]:
    for span in spans_of(page):
        if target := span.attrGet("href") or span.attrGet("src"):
            yield str(target)


def shell_blocks(page: Path) -> list[str]:
    return [token.content for token in tokens_of(page) if token.info == "sh"]


def operators_pages() -> list[Path]:
    """The README, and the pages of `docs` that it does not list for contributors."""
    readme = ROOT / "README.md"
    _, for_contributors = readme.read_text().split("## For contributors")
    pages = sorted(ROOT.glob("docs/*.md"))
    return [readme, *(page for page in pages if f"(docs/{page.name})" not in for_contributors)]
