"""Gives each of the manual's shell commands to its real argument parser, and stops it there."""

import argparse
import contextlib
import importlib.util
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch.distributed.run

from tests import programs, ranks
from tests.docs.pages import PAGES, blocks, prose, text_of

NOT_PARSED = {"srun python train.py": "It needs SLURM, and the script is the reader's."}
_IN_PROSE = re.compile(r"`((?:python|shardq8|torchrun|make) [^`]+)`")


class _Parsed(BaseException):
    pass


def _commands(text):
    found = [" ".join(command.split()) for command in _IN_PROSE.findall(prose(text))]
    # In a sentence, "shardq8 convert" names the command and does not call it.
    found = [each + " --help" * bool(re.fullmatch(r".*shardq8( \w+)?", each)) for each in found]
    for block in blocks(text, "bash"):
        found += block.code.replace("\\\n", " ").splitlines()
    for block in blocks(text, "console"):
        found += re.findall(r"^\$ (.*)", block.code, re.MULTILINE)
    return found


def _parse_and_stop(parser, *args, parse=argparse.ArgumentParser.parse_args):
    parse(parser, *args)
    raise _Parsed


def _start(path, arguments, run):
    source = Path(path).read_text()
    if "parse_args" not in source and "import main" not in source:
        assert "__main__" in source, "it is no program"
        assert not arguments, "it takes no arguments"
        return
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", _parse_and_stop),
        mock.patch.object(sys, "argv", [str(path), *arguments]),
        contextlib.suppress(_Parsed),
    ):
        run()


def _parse(words):
    match words:
        case ["make", *arguments]:
            subprocess.run(["make", "--dry-run", *arguments], check=True, capture_output=True)
        case ["shardq8", *arguments]:
            _parse(["python", "-m", "shardq8", *arguments])
        case ["torchrun", *arguments]:
            given = torch.distributed.run.get_args_parser().parse_args(arguments)
            if given.training_script != "train.py":  # the reader's
                _parse(["python", given.training_script, *given.training_script_args])
        case ["python", "-m", module, *arguments]:
            if importlib.util.find_spec(module).submodule_search_locations:
                module += ".__main__"
            path = importlib.util.find_spec(module).origin
            _start(path, arguments, lambda: runpy.run_module(module, run_name="__main__"))
        case ["python", script, *arguments]:
            with mock.patch.object(sys, "path", [str(Path(script).parent), *sys.path]):
                _start(script, arguments, lambda: runpy.run_path(script, run_name="__main__"))
        case [program, *_]:
            raise LookupError(f"no parser is known for {program}")


def _refused(commands):
    os.chdir(programs.ROOT)
    refused = {}
    for command in commands:
        with contextlib.redirect_stderr(io.StringIO()) as errors, contextlib.redirect_stdout(None):
            try:
                _parse(shlex.split(command, comments=True))
            except SystemExit as stop:
                if stop.code:
                    refused[command] = errors.getvalue()
            except Exception as error:
                refused[command] = repr(error)
    return refused


def test_every_command_parses_and_wrong_ones_do_not():
    right = {command for name in PAGES for command in _commands(text_of(name))}
    assert {"make gpu-check", "python -m benchmarks.memory", *NOT_PARSED} <= right
    wrong = _commands(
        "Run `shardq8 convert A B --to nothing`, `shardq8 mend` or `make nothing`.\n"
        "`python -m benchmarks.nothing`, `python -m tests.checkpoint.costs --fast`\n"
        "```bash\npython -m benchmarks.speed \\\n  --colour red\nnothing at all\n"
        "torchrun --standalone examples/train_muon.py --colour red\n```\n"
    )
    assert len(wrong) == 8
    (refused,) = ranks.run(_refused, 1, [*sorted(right - NOT_PARSED.keys()), *wrong])
    assert {command: why for command, why in refused.items() if command not in wrong} == {}
    assert list(refused) == wrong
