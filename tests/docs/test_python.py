"""Runs every Python block of the manual, on two ranks where the page is about several."""

import os
import re

import pytest

from tests import ranks
from tests.docs.pages import PAGES, blocks, text_of
from tests.docs.preludes import PRELUDES
from tests.integrations.transformers import common as hf

LANGUAGES = {
    "python": "runs here",
    "diff": "runs in test_porting.py, before and after",
    "bash": "is parsed in test_commands.py",
    "console": "is parsed there too, and tests/cli/test_plan.py compares its output",
    "json": "is data",
    "mermaid": "is a picture",
    "text": "is a formula or a program's output",
}


def _execute(name, text, folder):
    os.chdir(folder)
    # As under torchrun, so that Lightning starts no ranks of its own.
    os.environ.update(
        TORCHELASTIC_RUN_ID="test",
        GROUP_RANK="0",
        LOCAL_WORLD_SIZE=os.environ.get("WORLD_SIZE", "1"),
    )
    prelude, names = PRELUDES[name], {}
    for block in blocks(text, "python"):
        names |= prelude.names()
        # With these newlines, a traceback gives the page's line number.
        exec(compile("\n" * block.line + block.code, name, "exec"), names)
    if prelude.then:
        prelude.then(names)


def _run(name, text, folder):
    prelude = PRELUDES[name]
    run = hf.run if prelude.needs_transformers else ranks.run
    run(_execute, prelude.ranks, name, text, folder)


def _unchecked(text):
    return [
        block.code
        for block in blocks(text)
        if block.language not in LANGUAGES
        or (block.language == "text" and re.search(r"\bimport |\bshardq8\.", block.code))
    ]


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(text_of(name), "python")])
def test_a_page_runs(name, tmp_path):
    _run(name, text_of(name), tmp_path)


def test_no_code_hides_under_another_label():
    assert {name: found for name in PAGES if (found := _unchecked(text_of(name)))} == {}
    assert [name for name in PAGES if blocks(text_of(name), "diff")] == ["torchrun.md"]


@pytest.mark.parametrize("label", ["py", "", "text"])
def test_hidden_code_is_found(label):
    assert _unchecked(f"Prose\n\n```{label}\nshardq8.save()\n```\n") == ["shardq8.save()\n"]


@pytest.mark.parametrize(
    ("name", "right", "wrong", "report"),
    [
        ("optimizers.md", "dequantize(packed)", "unquantize(packed)", r'"optimizers.md", line \d'),
        ("torchrun.md", "if count.item():", "if not count.item():", "_has_stopped_at_step_10"),
    ],
)
def test_a_mistake_in_a_page_fails(name, right, wrong, report, tmp_path):
    with pytest.raises(AssertionError, match=report):
        _run(name, text_of(name).replace(right, wrong), tmp_path)
