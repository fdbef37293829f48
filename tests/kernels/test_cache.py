import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from shardq8 import kernels
from shardq8.kernels import cache, compiler
from tests.kernels.cases import ADAMW
from tests.kernels.harness import CPU


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDQ8_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Builder:
    builds = 0

    def __call__(self, workspace):
        assert not any(workspace.iterdir())
        self.builds += 1
        return b"a whole kernel"


def test_a_result_is_built_once_for_each_recipe_and_source(folder, monkeypatch):
    build = Builder()
    path = cache.cached(["-O2"], ".so", build)
    assert (path.parent, path.read_bytes()) == (folder, b"a whole kernel")
    assert cache.cached(["-O2"], ".so", build) == path
    assert cache.cached(["-O3"], ".so", build) != path
    edited = {**cache.sources(), "types.h": b""}
    monkeypatch.setattr(cache, "sources", lambda: edited)
    assert cache.cached(["-O2"], ".so", build) != path
    assert build.builds == 3


def test_the_key_covers_defines_compiler_and_processor(folder, monkeypatch):
    monkeypatch.setattr(compiler, "_run_ninja", lambda command, source, workspace: b"")
    paths = [compiler.build_library([]), compiler.build_library(["-DOTHER"])]
    upgraded = compiler.find_compiler()._replace(version="newer")
    monkeypatch.setattr(compiler, "find_compiler", lambda: upgraded)
    paths.append(compiler.build_library([]))
    other = "AVX2" if compiler.instruction_set() != "AVX2" else "AVX512"
    monkeypatch.setattr(compiler, "instruction_set", lambda: other)
    paths.append(compiler.build_library([]))
    assert len(set(paths)) == 4


# Each builder says that it has arrived, and the one that builds waits for them all.
RACER = """
import os, sys, time, types
from pathlib import Path
import importlib.util

sys.modules["shardq8._log"] = types.SimpleNamespace(log=None)  # its package would import torch
spec = importlib.util.spec_from_file_location("cache", sys.argv[1])
cache = importlib.util.module_from_spec(spec)
spec.loader.exec_module(cache)

def build(workspace):
    Path(f"built-{os.getpid()}").touch()
    while len(list(Path().glob("arrived-*"))) < 4:
        time.sleep(0.01)
    time.sleep(0.2)
    return bytes(1 << 20)

Path(f"arrived-{os.getpid()}").touch()
print(len(cache.cached(["race"], ".so", build).read_bytes()))
"""


def test_of_processes_that_start_together_one_builds(folder, tmp_path):
    command = [sys.executable, "-c", RACER, cache.__file__]
    racers = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(4)]
    try:
        assert [int(racer.communicate(timeout=120)[0]) for racer in racers] == [1 << 20] * 4
    finally:
        for racer in racers:
            racer.kill()
    assert len(list(tmp_path.glob("built-*"))) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b"a whole"),
        lambda path: path.write_bytes(b"a whale kernel"),
        lambda path: path.unlink(),
        lambda path: path.with_suffix(".sha256").unlink(),
    ],
    ids=["truncated", "altered", "deleted", "never finished"],
)
def test_a_damaged_file_is_built_again(folder, damage):
    build = Builder()
    damage(cache.cached([], ".so", build))
    assert cache.cached([], ".so", build).read_bytes() == b"a whole kernel"
    assert build.builds == 2


def test_a_failed_build_leaves_no_result_and_no_lock_held(folder):
    def interrupted(workspace):
        (workspace / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached([], ".so", interrupted)
    assert {path.suffix for path in folder.iterdir()} <= {".lock"}
    assert cache.cached([], ".so", Builder()).exists()


@pytest.mark.parametrize("obstacle", ["a file in the way", "read-only"])
def test_an_unwritable_folder_gives_way_to_a_private_one(folder, obstacle):
    if obstacle == "read-only":
        folder.mkdir(mode=0o500)
        if os.access(folder, os.W_OK):
            pytest.skip("this user can write anywhere")
    else:
        folder.touch()
    build = Builder()
    path = cache.cached([obstacle], ".so", build)
    assert path.read_bytes() == b"a whole kernel"
    assert path.parent.stat().st_mode & 0o077 == 0
    assert cache.cached([obstacle], ".so", build) == path
    assert build.builds == 1


def test_odd_characters_in_the_paths_of_cache_and_compiler(tmp_path, monkeypatch):
    odd = tmp_path / "a b$c:d'e\"f#g;h|é 火"
    odd.mkdir()
    wrapper = odd / "my c++"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(compiler.find_compiler().command)} "$@"\n')
    wrapper.chmod(0o700)
    monkeypatch.setenv("CXX", str(wrapper))
    monkeypatch.setenv("SHARDQ8_CACHE_DIR", str(odd / "line\nbreak"))
    kernels.fused_kernel(ADAMW.variant, CPU)
    assert len(list((odd / "line\nbreak").glob("*.so"))) == 1


def test_where_the_cache_is(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SHARDQ8_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache.directory() == tmp_path / ".cache" / "shardq8"
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert cache.directory() == Path("/xdg/shardq8")
    monkeypatch.setenv("SHARDQ8_CACHE_DIR", "~/kernels")
    assert cache.directory() == tmp_path / "kernels"
