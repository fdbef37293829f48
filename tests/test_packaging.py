import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests import programs


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that what is tested is what is on disk."""
    copy = tmp_path_factory.mktemp("source") / "repository"
    litter = shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(programs.ROOT, copy, symlinks=True, ignore=litter)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "test")):
        subprocess.run([*git, *command], cwd=copy, check=True, capture_output=True)
    return copy


def _wheel_from_sdist(repository, folder):
    programs.run(
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "-o",
        folder,
        repository,
        cwd=folder,
        PYTHONPATH="",
    )
    with tarfile.open(next(folder.glob("*.tar.gz"))) as sdist:
        assert any(name.endswith("/LICENSE") for name in sdist.getnames())
    return next(folder.glob("*-py3-none-any.whl"))


def _install(source, site):
    pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation")
    programs.run(*pip, "--no-compile", "--target", site, source, cwd=site.parent, PYTHONPATH="")
    assert {name.partition("-")[0] for name in os.listdir(site)} == {"bin", "shardq8"}
    files = filter(Path.is_file, (site / "shardq8").rglob("*"))
    return {file.relative_to(site): file.read_bytes() for file in files}


def test_an_installed_copy_runs_the_main_job_outside_the_checkout(repository, tmp_path):
    site = tmp_path / "site"
    from_git = _install(f"git+{repository.as_uri()}", tmp_path / "other site")
    assert _install(_wheel_from_sdist(repository, tmp_path), site) == from_git
    modules = {file.relative_to(repository) for file in (repository / "shardq8").rglob("*.py")}
    assert modules - from_git.keys() == set(), "list their packages in pyproject.toml"

    shutil.copytree(programs.ROOT / "examples", tmp_path / "examples")
    # An editable install would otherwise fill in whatever the package lacks.
    (site / "sitecustomize.py").write_text(
        (programs.ROOT / "tests/site/sitecustomize.py").read_text()
        + "sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f)]"
    )
    outside = {"cwd": tmp_path, "PYTHONPATH": str(site), "SHARDQ8_CACHE_DIR": str(tmp_path / "c")}
    train = ("examples/train_lightning.py", "--epochs=1", "--steps-per-epoch=2")
    assert "times smaller" in programs.run(sys.executable, *train, **outside)
    assert "lattice" in programs.run(
        site / "bin/shardq8", "inspect", "runs/lightning/last.ckpt", **outside
    )


def test_installing_never_replaces_a_newer_library():
    project = tomllib.loads((programs.ROOT / "pyproject.toml").read_text())["project"]
    lists = project["dependencies"], *project["optional-dependencies"].values()
    bounds = [bound for lines in lists for line in lines for bound in Requirement(line).specifier]
    assert {bound.operator for bound in bounds} == {">="}


def test_importing_loads_no_framework_and_compiles_nothing(tmp_path):
    code = "import sys, shardq8; print(*{name.partition('.')[0] for name in sys.modules})"
    variables = {"SHARDQ8_CACHE_DIR": str(tmp_path), "PYTHONPATH": ""}  # which hides no package
    loaded = programs.run(sys.executable, "-c", code, **variables).split()
    assert "shardq8" in loaded
    assert not {"lightning", "pytorch_lightning", "deepspeed", "transformers"} & set(loaded)
    assert not os.listdir(tmp_path)
