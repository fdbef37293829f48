"""Finds the manual's pages, and the code in them."""

import re
from typing import NamedTuple

from tests import programs

PAGES = {
    path.name: path
    for path in (
        *(programs.ROOT / name for name in ("README.md", "CHANGELOG.md")),
        *sorted((programs.ROOT / "docs").glob("*.md")),
    )
}
_FENCED = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```", re.MULTILINE)


class Block(NamedTuple):
    language: str
    code: str
    line: int
    """How many lines of the page come before the code."""


def text_of(name):
    return PAGES[name].read_text()


def blocks(text, *languages):
    """The fenced blocks in those languages, or all of them."""
    return [
        Block(found[2], found[3], text.count("\n", 0, found.start(3)))
        for found in _FENCED.finditer(text)
        if found[2] in languages or not languages
    ]


def prose(text):
    return _FENCED.sub("", text)
