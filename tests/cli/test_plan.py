"""`shardq8 plan`, and the experiment on clipping."""

import fractions
import json
import re
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import shardq8
from benchmarks import measure, spikes
from shardq8.cli import estimate, main
from shardq8.codecs import CODECS
from tests import programs
from tests.checkpoint.common import needs_trust

FROZEN = programs.ROOT / "tests/checkpoint/frozen/v1"


@pytest.fixture
def text(capsys):
    def run(model, *options, status=0):
        assert main(["plan", str(model), "--memory=24GB", *options]) == status
        return capsys.readouterr()[status]

    return run


@pytest.fixture
def plan(text):
    return lambda *arguments: json.loads(text(*arguments, "--json"))


@pytest.mark.parametrize("count", ["7B", "7b", "7e9", "0.007T", "7000M", "7_000_000_000"])
def test_a_count_can_be_written_in_many_ways(plan, count):
    assert plan(count)["parameters"] == 7 * 10**9


def test_the_figures_are_those_worked_out_by_hand(plan):
    report = plan("8B", "--dtype=bf16", "--ranks=4", "--memory=32GiB")
    assert (report["memory_bytes"], report["bucket_bytes"]) == (2**35, 2**28)
    found = {
        each["name"]: (each["device_bytes"], each["host_bytes"]) for each in report["settings"]
    }
    weights, gradients, state, bucket = 16e9, 16e9, 16.25e9, 2**28
    scales = 0.25e9
    assert found == {
        "DDP": (64e9, 0),
        "stage 1": (weights + gradients + state / 4 + 2 * bucket, 0),
        "stage 2": (weights + gradients / 4 + state / 4 + 4 * bucket, 0),
        "stage 2, in backward": (weights + state / 4 + 4 * bucket, 0),
        "stage 2, offload": (
            weights + gradients / 4 + 4 * bucket + scales / 4,
            (state - scales) / 4,
        ),
        "stage 2, in backward, offload": (weights + 4 * bucket + scales / 4, (state - scales) / 4),
        "stage 2, lattice4": (weights + gradients / 4 + 9e9 / 4 + 4 * bucket, 0),
        "stage 2, in backward, lattice4": (weights + 9e9 / 4 + 4 * bucket, 0),
        "stage 3": ((weights + gradients + state) / 4 + weights / 8, 0),
        "stage 3, offload": (
            (weights + gradients + scales) / 4 + weights / 8,
            (state - scales) / 4,
        ),
        "stage 3, offload all": (weights / 8, (weights + gradients + state) / 4),
        "stage 3, lattice4, offload all": (weights / 8, (weights + gradients + 9e9) / 4),
        "stage 3, lattice4": ((weights + gradients + 9e9) / 4 + weights / 8, 0),
    }
    assert all(each["left_bytes"] + each["device_bytes"] == 2**35 for each in report["settings"])


@pytest.mark.parametrize(
    ("memory", "ranks", "options"),
    [
        ("80GB", 1, ""),
        ("24GB", 8, "stage=2"),
        ("40GB", 1, "stage=2, step_in_backward=True"),
        ("22GB", 4, "stage=2, step_in_backward=True"),
        ("16GB", 4, "stage=3"),
        ("26GB", 1, "stage=2, step_in_backward=True, offload=True"),
    ],
)
def test_the_line_is_the_least_lossy_that_fits(plan, text, memory, ranks, options):
    arguments = "7B", "--dtype=bf16", f"--memory={memory}", f"--ranks={ranks}", "--no-clips"
    assert plan(*arguments)["strategy"] == f"ShardQ8Strategy({options})"
    eval(plan(*arguments)["strategy"], {"ShardQ8Strategy": shardq8.ShardQ8Strategy})
    printed = text(*arguments)
    assert f"fits:\n  ShardQ8Strategy({options})\n" in printed
    assert ('codec="lattice4")' in printed) == ("offload" in options)
    assert ("clipping" in printed) == ("step_in_backward" in options)


def test_if_nothing_fits_each_way_out_works_and_is_the_smallest(plan, text):
    plan, text = (
        lambda model, *options, run=run: run(model, "--host-memory=32GB", *options)
        for run in (plan, text)
    )
    assert plan("7B")["strategy"] is None
    printed = text("7B")
    host = int(re.search(r"(\d+) GiB of host memory or more, with .*all", printed)[1])
    assert f"bf16 weights, with {plan('7B', '--dtype=bf16', '--no-clips')['strategy']}" in text(
        "7B", "--no-clips"
    )
    ranks, card = map(int, re.search(r"(\d+) ranks or more.*of (\d+) GiB", printed, re.S).groups())
    for less, fits in ((0, True), (1, False)):
        settings = plan("7B", f"--ranks={ranks - less}")["settings"]
        assert next(each["fits"] for each in settings if each["name"] == "stage 3") == fits
        assert bool(plan("7B", f"--memory={card - less}GiB")["strategy"]) == fits
        line = plan("7B", f"--host-memory={host - less}GiB")["strategy"]
        assert (line == 'ShardQ8Strategy(stage=3, offload="all")') == fits


def test_a_job_that_clips_is_never_told_to_step_in_backward(plan, text):
    arguments = "13B", "--dtype=bf16", "--memory=32GB"
    assert plan(*arguments)["strategy"] == 'ShardQ8Strategy(stage=3, offload="all")'
    unclipped = plan(*arguments, "--no-clips")["strategy"]
    assert "step_in_backward" in unclipped
    assert f"(--no-clips):\n  {unclipped}" in text(*arguments)


def test_the_hosts_memory_is_for_all_of_its_ranks(plan):
    def line(*options):
        return plan("70B", "--dtype=bf16", "--ranks=4", "--host-memory=450GB", *options)["strategy"]

    assert line() == 'ShardQ8Strategy(stage=3, codec="lattice4", offload="all")'
    assert line("--ranks-per-host=2") == 'ShardQ8Strategy(stage=3, offload="all")'


def test_autocast_adds_a_16_bit_copy_except_to_the_blocks_of_stage_3(plan):
    plain, mixed = (plan("1B", "--ranks=4", "--dtype", d) for d in ("fp32", "bf16-mixed"))
    for without, setting in zip(plain["settings"], mixed["settings"], strict=True):
        added = 0 if setting["name"].startswith("stage 3") else 2 * 10**9
        assert setting["device_bytes"] == without["device_bytes"] + added


def test_fp16_never_steps_in_backward_and_a_huge_model_is_told_to_use_bf16(plan, text):
    assert "step_in_backward" in plan("7B", "--dtype=bf16", "--ranks=4", "--no-clips")["strategy"]
    assert (
        plan("7B", "--dtype=fp16", "--ranks=4", "--no-clips")["strategy"]
        == "ShardQ8Strategy(stage=3)"
    )
    ranks = re.search(
        r"bf16 weights, with .*stage=3.* on (\d+) ranks", text("70B", "--host-memory=8GB")
    )[1]
    assert plan("70B", "--dtype=bf16", f"--ranks={ranks}")["strategy"]


@pytest.mark.parametrize("codec", sorted(estimate.STATE_BYTES.keys() & CODECS.keys()))
def test_the_size_of_state_is_that_of_a_real_optimizer(codec):
    param = nn.Parameter(torch.ones(8192))
    param.grad = torch.ones(8192)
    optimizer = shardq8.AdamW8bit([param], codec=codec, backend="reference")
    optimizer.step()
    size = shardq8.state_size(optimizer)
    assert (size.bytes - size.steps) / 8192 == estimate.STATE_BYTES[codec]


def _tied_model():
    model = nn.ModuleDict(
        {"embed": nn.Embedding(4096, 256), "mlp": nn.Linear(8, 8), "lm_head": nn.Linear(256, 4096)}
    )
    model.lm_head.weight = model.embed.weight
    model.register_buffer("mask", torch.ones(8, 8, dtype=torch.int64))
    return model.bfloat16()


def _hugging_face(model, folder, save, stem, suffix):
    """With a file for each tensor, and so with the tied head twice."""
    folder.mkdir()
    files = {name: f"{stem}-{at}.{suffix}" for at, name in enumerate(model.state_dict())}
    for name, values in model.state_dict().items():
        save({name: values}, folder / files[name])
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text('{"tie_word_embeddings": true}')


def _with_torchs_optimizer(model, path, key):
    optimizer = torch.optim.AdamW(model.parameters())
    model.mlp.weight.grad = torch.ones_like(model.mlp.weight)
    optimizer.step()
    torch.save({key: model.state_dict(), "optimizer": optimizer.state_dict()}, path)


WRITERS = {
    "state dict": lambda model, path: torch.save(model.state_dict(), path),
    "old torch": lambda model, path: torch.save(
        model.state_dict(), path, _use_new_zipfile_serialization=False
    ),
    "plain loop": lambda model, path: _with_torchs_optimizer(model, path, "model"),
    "a key of one's own": lambda model, path: _with_torchs_optimizer(model, path, "generator"),
    "single": lambda model, path: shardq8.save(path, model, extra={"x": torch.ones(9)}),
    "sharded": lambda model, path: shardq8.save(path, model, layout="sharded"),
    "safetensors": safetensors.torch.save_model,
    "folder": lambda model, path: _hugging_face(
        model, path, safetensors.torch.save_file, "model", "safetensors"
    ),
    "folder of .bin": lambda model, path: _hugging_face(
        model, path, torch.save, "pytorch_model", "bin"
    ),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_gives_the_models_parameters_from_its_headers(plan, tmp_path, kind):
    model, path = _tied_model(), tmp_path / "model"
    WRITERS[kind](model, path)
    count, largest = sum(p.numel() for p in model.parameters()), model.embed.weight.nbytes
    trust = ["--trust"] * (kind == "old torch" and needs_trust(path))
    report = plan(path, *trust)
    assert (report["parameters"], report["dtypes"]) == (count, ["bf16"])
    assert report["settings"][0]["device_bytes"] == 8 * count + largest
    before = measure._counter("io", "rchar") if sys.platform == "linux" else None
    assert plan(path, "--dtype=fp32", *trust)["largest_bytes"] == 2 * largest
    assert before is None or measure._counter("io", "rchar") - before < largest / 4


def test_an_index_an_untied_head_and_a_url(plan, tmp_path):
    model, folder = _tied_model(), tmp_path / "model"
    WRITERS["folder"](model, folder)
    (folder / "config.json").write_text('{"tie_word_embeddings": false}')
    count = sum(p.numel() for _, p in model.named_parameters(remove_duplicate=False))
    assert plan(folder / "model.safetensors.index.json")["parameters"] == count
    shardq8.save("memory://plan/last.ckpt", model.mlp)
    assert plan("memory://plan/last.ckpt")["parameters"] == 72


def test_a_trainers_checkpoint(plan):
    weights = torch.load(FROZEN / "lightning")["state_dict"].values()
    sizes = {each.data_ptr(): each.nbytes for each in weights if each.is_floating_point()}
    assert plan(FROZEN / "lightning")["weight_bytes"] == sum(sizes.values())


def test_other_objects_need_trust(plan, text, tmp_path):
    torch.save({"model": nn.Linear(8, 8), "share": fractions.Fraction(1, 3)}, tmp_path / "a")
    assert "pass --trust" in text(tmp_path / "a", status=1)
    assert plan(tmp_path / "a", "--trust")["parameters"] == 72


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["0"], "cannot have 0"),
        (["1.5"], "cannot have 1.5"),
        (["1e99"], "cannot have 1e99"),
        (["7GB"], "7GB does not exist"),
        (["a\x1b[2J"], r"a\x1b[2J does not exist"),
        (["7B", "--memory=24"], "with its unit"),
        (["7B", "--memory=0GB"], "with its unit"),
        (["7B", "--ranks=0"], "--ranks must be"),
        ([FROZEN], "holds none of"),
        ([FROZEN / "sharded/manifest.json"], "Pass its folder"),
        ([programs.ROOT / "LICENSE"], "no safetensors or torch file"),
    ],
)
def test_bad_arguments_are_named(text, arguments, message):
    assert message in text(*arguments, status=1)


def _safetensors(dtype):
    return safetensors.torch.save({"a\n": torch.ones(9, 9).to(dtype), "scale": torch.ones(9)})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.safetensors", b"", "no safetensors or torch file"),
        ("a.safetensors", _safetensors(torch.float32)[:40], "truncated or damaged"),
        ("a.safetensors", _safetensors(torch.int32), "quantized"),
        ("a.safetensors", _safetensors(torch.float8_e4m3fn), "Pass the --dtype"),
        ("a.safetensors", safetensors.torch.save({}), "no model's weights"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.ckpt", (FROZEN / "single").read_bytes()[:5000], "it is truncated"),
        ("model-00001-of-00002.safetensors", _safetensors(torch.float32), "Pass its folder"),
        ("a.json", b"[]", "no index"),
        ("a.json", b'{"weight_map": {"a": "gone"}}', "gone is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(text, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    printed = text(tmp_path / name, status=1)
    assert message in printed
    assert name in printed
    assert printed.count("\n") == 1


def test_the_example_in_the_manual_is_what_it_prints(capsys):
    page = (programs.ROOT / "docs/memory.md").read_text()
    command, printed = re.search(r"\$ shardq8 (plan .*?)\n(.*?)```", page, re.DOTALL).groups()
    assert main(command.split()) == 0
    assert capsys.readouterr().out == printed


def test_the_experiment_on_spikes_runs(monkeypatch, capsys):
    options = ["--steps=17", "--seeds=1", "--bursts=single", "--clips=previous norm", "--length=4"]
    monkeypatch.setattr(sys, "argv", ["spikes", *options])
    monkeypatch.setattr(spikes, "PERIOD", 4)
    monkeypatch.setattr(spikes, "WINDOW", 2)
    monkeypatch.setattr(spikes.sweep, "run", lambda run, cases, _: list(map(run, cases)))
    spikes.main()
    printed = capsys.readouterr().out
    assert "previous norm" in printed
    assert "nan" not in printed
