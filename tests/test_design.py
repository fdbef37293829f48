"""Holds the source to the two rules of its design that no import contract can state."""

import ast
import dataclasses
import inspect
import pydoc

import pytest

import shardq8
import shardq8.fabric
from shardq8.config import Config, shows_options
from shardq8.optim import options
from tests import programs


def _asks_for_the_stage(source):
    def is_stage(node):
        return "stage" in (getattr(node, "id", None), getattr(node, "attr", None))

    def has_a_number(node):
        constants = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
        return any(type(value) is int for value in constants)

    comparisons = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare))
    return any(any(map(is_stage, ast.walk(each))) and has_a_number(each) for each in comparisons)


@pytest.mark.parametrize("source", ["self.stage == 3", "1 < plain(stage)", "a.stage in (1, 2)"])
def test_a_condition_on_the_stage_is_recognised(source):
    assert _asks_for_the_stage(source)


def test_no_module_compares_the_stage_with_a_number():
    folders = (programs.ROOT / name for name in ("shardq8", "callbacks"))
    paths = [path for folder in folders for path in folder.rglob("*.py")]
    assert len(paths) > 100
    assert [path for path in paths if _asks_for_the_stage(path.read_text())] == []


@pytest.mark.parametrize(
    "entry_point", [shardq8.shard, shardq8.ShardQ8Strategy, shardq8.fabric.ShardQ8Strategy]
)
def test_help_shows_and_describes_every_option(entry_point):
    page = " ".join(
        pydoc.render_doc(entry_point, renderer=pydoc.plaintext).replace("|", "").split()
    )
    fields = *options.options_of(options.OptimizerOptions), *options.options_of(Config)
    for field in {field.name: field for field in fields}.values():
        assert field.name in inspect.signature(entry_point).parameters
        assert f"{field.name}: {field.metadata['text']}" in page


def test_one_declaration_is_enough_for_a_new_option(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class WithOneMore(Config):
        novelty: bool = options.option(False, "Does something new.")

    monkeypatch.setattr("shardq8.config.Config", WithOneMore)

    @shows_options
    def entry_point(**keywords):
        """Args:
        keywords: For others.
        """
        return WithOneMore.taken_from(keywords), keywords

    assert inspect.signature(entry_point).parameters["novelty"].default is False
    assert "novelty: Does something new." in entry_point.__doc__
    config, rest = entry_point(novelty=True, theirs=1)
    assert (config.novelty, rest) == (True, {"theirs": 1})
    with pytest.raises(ValueError, match="novelty must be True or False"):
        entry_point(novelty="yes")
