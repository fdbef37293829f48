import re

import pytest

from tests import programs
from tests.docs.pages import PAGES, prose, text_of


def _leads_somewhere(target, anchor):
    if not (anchor and target.exists()):
        return target.exists()
    titles = re.findall(r"^#+ (.*)", prose(target.read_text()).lower(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def _dead_links(page, text):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(text))
    return [
        (path, anchor)
        for path, anchor in links
        if not _leads_somewhere(page.parent / path if path else page, anchor)
    ]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    assert _dead_links(PAGES[name], text_of(name)) == []


def test_a_dead_link_is_found():
    text = "[a](gone.md), [b](api.md#gone), [c](api.md#options) and [d](#gone)"
    assert _dead_links(PAGES["api.md"], text) == [("gone.md", ""), ("api.md", "gone"), ("", "gone")]


def test_the_readme_lists_every_page():
    table = text_of("README.md").partition("## Documentation")[2]
    assert [name for name in PAGES if f"{name})" not in table] == ["README.md"]


def test_the_pages_and_sections_that_the_code_names_exist():
    named = {
        (page, anchor or title.lower().replace(" ", "-"))
        for folder in ("shardq8", "callbacks", "benchmarks", "examples", "tests")
        for path in (programs.ROOT / folder).rglob("*.py")
        for title, page, anchor in re.findall(
            r"(?:'([\w ]+)' in )?(docs/[\w-]+\.md)(?:#([\w-]+))?", path.read_text()
        )
    }
    assert ("docs/migrating.md", "what-converts") in named
    assert [each for each in named if not _leads_somewhere(programs.ROOT / each[0], each[1])] == []


def _missing_from_the_code(text):
    """The paths and identifiers in the text that the repository lacks."""
    folders = (programs.ROOT, programs.ROOT / "shardq8")
    code = " ".join(
        path.read_text()
        for folder in ("shardq8", "tests")
        for path in (programs.ROOT / folder).rglob("*.py")
        if path.parent.name != "docs"
    )
    known = {*re.findall(r"\w+", code), *(path.name for f in folders for path in f.iterdir())}
    missing = []
    for name in re.findall(r"`([\w./]+)(?:\(\))?`", prose(text)):
        if "/" in name or name.endswith((".py", ".toml")):
            exists = any((folder / name).exists() for folder in folders)
        else:
            exists = known.issuperset(name.split("."))
        if not exists:
            missing.append(name)
    return missing


def test_the_pages_on_the_internals_name_only_what_exists():
    text = text_of("how-it-works.md") + text_of("contributing.md")
    planted = ["optim/gone.py", "Engine.gone_method"]
    assert _missing_from_the_code(text + " ".join(f"`{name}`" for name in planted)) == planted
