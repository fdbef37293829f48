"""What happens when another library renames something private that we use."""

import re
import sys
import types

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp

import shardq8
from shardq8._compat import torch_private
from shardq8._compat.library import Library, UnsupportedVersionError
from shardq8.optim.state import casts
from tests import programs


def stepped(cls, **options):
    model = nn.Linear(64, 64, bias=False)
    optimizer = cls(model.parameters(), **options)
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    return model, optimizer


def test_importing_needs_none_of_torchs_private_names():
    programs.run(
        sys.executable,
        "-c",
        """
import sys, torch, torch.distributed.utils
muon = sys.modules["torch.optim._muon"]
del muon._zeropower_via_newtonschulz, muon._adjust_lr
del torch._foreach_add_, torch._foreach_copy_, torch._foreach_mul_, torch._foreach_norm
del torch._C._AutoDispatchBelowADInplaceOrView, torch._C._disabled_torch_function_impl
del torch.distributed.utils._recursive_to, torch.utils._foreach_utils._foreach_supported_types
import shardq8
""",
    )


@pytest.mark.parametrize("name", ["_zeropower_via_newtonschulz", "_adjust_lr"])
def test_a_rename_stops_one_feature_and_names_the_version(name, monkeypatch):
    monkeypatch.delattr(sys.modules["torch.optim._muon"], name)
    stepped(shardq8.AdamW8bit)
    version = re.escape(torch.__version__)
    with pytest.raises(UnsupportedVersionError, match=f"For Muon.*'{name}', which torch {version}"):
        stepped(shardq8.Muon8bit)


def test_errors_of_other_code_are_not_taken_for_renames():
    @Library("torch").needed_for("a feature")
    def use(module, callback):
        return callback(), module._known, module.public

    with pytest.raises(UnsupportedVersionError, match="'_known'"):
        use(nn.Module(), int)
    with pytest.raises(AttributeError, match="_typo"):
        use(nn.Module(), lambda: nn.Module()._typo)
    with pytest.raises(AttributeError, match="public"):
        use(types.SimpleNamespace(_known=1), int)


def test_a_name_that_we_only_override_is_required():
    lightning = Library("lightning", "a_package_that_is_not_imported")
    lightning.require(pl.Trainer, "_run_stage", feature="signals")
    with pytest.raises(UnsupportedVersionError, match=r"'_gone', which lightning [\d.]+ does"):
        lightning.require(pl.Trainer, "_run_stage", "_gone", feature="signals")


# No error would show the changes below, so each has a test.


@pytest.mark.parametrize("setting", [False, True])
def test_torchs_step_that_only_makes_state_is_recognised(setting):
    model, seen = nn.Linear(2, 2), []
    saved = dcp.get_optimizer_state_dict(model, torch.optim.Adam(model.parameters()))
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: seen.append(torch_private.called_by_dcp()))
    if setting:
        dcp.set_optimizer_state_dict(model, optimizer, saved)
    else:
        dcp.get_optimizer_state_dict(model, optimizer)
    optimizer.step()
    assert seen == [True, False]


def test_an_entry_that_torchs_loader_has_copied_is_recognised():
    model, ours = stepped(shardq8.AdamW8bit)
    theirs, saved = torch.optim.AdamW(model.parameters()), ours.state_dict()
    theirs.load_state_dict(saved)
    assert not casts.went_through_torch(saved["state"][0])
    assert casts.went_through_torch(theirs.state[model.weight])


def test_torch_still_sets_and_reads_the_attributes_that_may_be_absent():
    model = nn.BatchNorm1d(2)
    assert torch_private.uncompiled(torch.compile(model, backend="eager")) is model
    assert torch_private.module_versions(model.state_dict())[""]["version"] >= 2
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    assert torch_private.names_ignored_by_ddp(model) == {"bias"}
    assert hasattr(torch.ops.aten, torch_private.UNSCALE_OP)

    optimizer = torch.optim.SGD(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert torch_private.is_scheduler_wrapper(optimizer.step)
    noted = torch.optim.SGD(model.parameters())
    torch_private.note_step(noted)
    torch_private.unscale_in_step(noted)
    optimizer.step()
    fused = torch.optim.SGD(model.parameters(), fused=True)
    assert vars(noted).keys() <= vars(optimizer).keys() | vars(fused).keys()
