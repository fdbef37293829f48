"""`shardq8.transformers.shard` on a Trainer, against the plain Trainer under DDP."""

import copy
import warnings

import numpy as np
import pytest
import torch

import shardq8
from tests import ranks
from tests.integrations.transformers import common as hf
from tests.integrations.transformers.common import (
    assert_close,
    shard,
    tiny_model,
    trained,
    trainer_for,
    weights_of,
)


def _logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def _follows_ddp(folder, arguments, option_sets, model=tiny_model):
    plain = trainer_for(folder, model(), **arguments)
    expected = trained(plain)
    for options in option_sets:
        ours = shard(trainer_for(folder, model(), **arguments), codec="fp32", **options)
        assert_close(trained(ours), expected)
        ranks.assert_same_on_all_ranks(ours.model.parameters())
        for key in ("loss", "grad_norm", "learning_rate"):
            assert _logged(ours, key) == pytest.approx(_logged(plain, key), rel=1e-3), key
        size = shardq8.state_size(ours.optimizer)
        share = 1 / options.get("shard_size", 2)
        assert size.bytes / size.fp32_bytes == pytest.approx(share, rel=0.05)


STAGES = [{"stage": 1}, {"stage": 2}]
IN_BACKWARD = {"stage": 2, "step_in_backward": True}
EACH_BATCH = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
CASES = {
    "clipping and accumulation": (
        {"gradient_accumulation_steps": 3, "max_grad_norm": 0.5, "lr_scheduler_type": "cosine"},
        [*STAGES, {"stage": np.int64(2), "shard_size": np.int32(1)}],
    ),
    # An epoch has 12 batches, so its last step has two.
    "in backward": ({"gradient_accumulation_steps": 5, "max_grad_norm": 0}, [IN_BACKWARD]),
    "sync_each_batch": (
        {"gradient_accumulation_steps": 2, "max_grad_norm": 0, "accelerator_config": EACH_BATCH},
        [IN_BACKWARD],
    ),
    "checkpointed activations": (
        {"activation_checkpointing": True, "max_grad_norm": 0, "ddp_bucket_cap_mb": 1},
        [*STAGES, IN_BACKWARD],
    ),
    "reentrant checkpoints": (
        {
            "activation_checkpointing": True,
            "activation_checkpointing_kwargs": {"use_reentrant": True},
        },
        [{"stage": 2}],
    ),
    "compiled": ({"torch_compile": True, "torch_compile_backend": "eager"}, [{"stage": 2}]),
    "optim_args": ({"optim": "sgd", "optim_args": "momentum=0.7, nesterov=true"}, [{"stage": 2}]),
}


@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_the_plain_trainer_does(case, tmp_path):
    hf.run(_follows_ddp, 2, tmp_path, *CASES[case])


def _clips_by_value(folder):
    from transformers import TrainerCallback

    class Clipper(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            torch.nn.utils.clip_grad_value_(model.parameters(), 1e-3)

    expected = trained(trainer_for(folder, given={"callbacks": [Clipper()]}, max_grad_norm=0))
    ours = shard(trainer_for(folder, max_grad_norm=0), codec="fp32", clip_value=1e-3, **IN_BACKWARD)
    assert_close(trained(ours), expected)


def test_clip_value_matches_clipping_in_a_callback(tmp_path):
    hf.run(_clips_by_value, 2, tmp_path)


def _with_lora():
    return hf.with_lora(tiny_model())


def test_lora_trains_as_under_the_plain_trainer(tmp_path):
    hf.run(_follows_ddp, 2, tmp_path, {"activation_checkpointing": True}, STAGES, _with_lora)


def _lossy_options(folder):
    def model():
        return tiny_model().bfloat16()

    start, expected = weights_of(model()), trained(trainer_for(folder, model().float(), bf16=True))
    for options, bytes_per_weight, most in (
        ({"master_weights": True}, 4, 0.1),
        ({"stage": 2, "compress": True, "skip_nonfinite": True}, 2, 0.1),
        ({"stage": 2, "codec": "lattice4"}, 1.125, 0.3),
    ):
        module = model() if "master_weights" in options else model().float()
        ours = shard(trainer_for(folder, module, bf16=True), min_8bit_size=0, **options)
        seen = []
        module.lm_head.register_forward_hook(lambda *call, seen=seen: seen.append(call[2].dtype))
        assert hf.distance(trained(ours), expected, start) < most
        assert set(seen) == {torch.bfloat16}
        held = shardq8.state_size(ours.optimizer).bytes / module.num_parameters()
        assert held == pytest.approx(bytes_per_weight / 2, rel=0.06)


def test_quantized_state_and_compression_stay_close_in_bf16(tmp_path):
    hf.run(_lossy_options, 2, tmp_path)


def _micro_batches(folder):
    from transformers import TrainerCallback

    held, wrappers = [], []

    class Watcher(TrainerCallback):
        def on_substep_end(self, args, state, control, model, **_):
            shares = [param.grad.shard for param in model.parameters()]
            assert all(share.unreduced is None for share in shares)
            held.append(sum(share.values.numel() for share in shares) / model.num_parameters())

        def on_train_begin(self, *_, **__):
            wrappers.append(trainer.model_wrapped)

    trainer = shard(trainer_for(folder, gradient_accumulation_steps=2, max_steps=1), stage=2)
    trainer.add_callback(Watcher())
    trainer.train()
    assert held == pytest.approx([0.5], rel=0.05)

    ddp = {"ddp_bucket_cap_mb": 25, "ddp_find_unused_parameters": False, "ddp_static_graph": True}
    trainer = shard(trainer_for(folder, max_steps=1, **ddp))
    trainer.add_callback(Watcher())
    trainer.train()
    options = {"bucket_cap_mb": 25, "static_graph": True}
    assert wrappers[1]._options == options | {"gradient_as_bucket_view": True}


def test_micro_batches_are_reduced_and_ddp_gets_its_arguments(tmp_path):
    hf.run(_micro_batches, 2, tmp_path)


def _optimizers(folder):
    expected = trained(trainer_for(folder))
    for cls in (shardq8.AdamW8bit, torch.optim.AdamW):
        by_class = {"optimizer_cls_and_kwargs": (cls, {})}
        assert_close(trained(shard(trainer_for(folder, given=by_class), codec="fp32")), expected)

    by_class = {"optimizer_cls_and_kwargs": (shardq8.Lion8bit, {})}
    defaults = shard(trainer_for(folder, given=by_class)).create_optimizer().defaults
    assert (defaults["lr"], defaults["betas"]) == (hf.LR, (0.9, 0.99))
    by_class = {"optimizer_cls_and_kwargs": (shardq8.AdamW8bit, {"lr": 0.5})}
    assert shard(trainer_for(folder, given=by_class)).create_optimizer().defaults["lr"] == 0.5

    def with_own():
        optimizer = torch.optim.RMSprop((model := tiny_model()).parameters(), 1e-3, eps=1e-4)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return trainer_for(folder, model, given={"optimizers": (optimizer, schedule)})

    assert_close(trained(shard(with_own(), stage=2, codec="fp32")), trained(with_own()))

    # The Trainer asks bitsandbytes for fp32 state in embeddings.
    ours = shard(trainer_for(folder, optim="adamw_bnb_8bit"), stage=2)
    start = weights_of(ours.model)
    assert hf.distance(trained(ours), expected, start) < 0.02
    assert shardq8.state_size(ours.optimizer).codes == hf.in_large_layers(start)

    saving = {"optim": "adafactor", "save_strategy": "steps", "save_steps": 2}
    with warnings.catch_warnings(record=True) as caught:
        ours = trained(shard(trainer_for(folder, **saving), stage=2))
    told = any("leaves the optimizer Adafactor" in str(each.message) for each in caught)
    assert told == (torch.distributed.get_rank() == 0)
    assert_close(ours, trained(trainer_for(folder, optim="adafactor")), 1e-3)
    resumed = shard(trainer_for(folder, optim="adafactor"), stage=2)
    hf.assert_equal(trained(resumed, folder / "checkpoint-2"), ours)


def test_each_way_to_give_an_optimizer(tmp_path):
    hf.run(_optimizers, 2, tmp_path)


def _subclass(folder):
    from transformers import Trainer

    class Own(Trainer):
        def compute_loss(self, model, inputs, *args, **options):
            assert self.accelerator.unwrap_model(model) is self.model
            return super().compute_loss(model, inputs, *args, **options)

        def _save_optimizer_and_scheduler(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)
            self.has_saved = True

    plain = trainer_for(folder, max_steps=2, label_smoothing_factor=0.1)
    plain.train()
    expected = trained(plain)

    saving = {"save_strategy": "steps", "label_smoothing_factor": 0.1}
    ours = shard(trainer_for(folder, cls=Own, max_steps=2, **saving), stage=2, codec="fp32")
    ours.evaluate()
    ours.train()
    assert_close(trained(ours), expected)
    assert ours.has_saved
    assert type(ours).__name__ == "Own"
    assert ours.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-4)

    # Afterwards the model is an ordinary one.
    again = [trainer_for(folder, model) for model in (copy.deepcopy(ours.model), ours.model)]
    hf.assert_equal(*map(trained, again))
    ranks.assert_same_on_all_ranks(ours.model.parameters())


def test_a_subclass_evaluates_and_trains_twice(tmp_path):
    hf.run(_subclass, 2, tmp_path)


def _trials(folder):
    from transformers import Trainer

    def with_model_init(_, args, **given):
        return Trainer(None, args, model_init=lambda: tiny_model(), **given)

    ours = shard(trainer_for(folder, cls=with_model_init), stage=2, codec="fp32")
    for rate in (1e-3, 5e-3):
        plain = trainer_for(folder, cls=with_model_init, learning_rate=rate)
        ours.args.learning_rate = rate
        ours.create_accelerator_and_postprocess()  # as hyperparameter_search does for each trial
        assert_close(trained(ours), trained(plain))
        size = shardq8.state_size(ours.optimizer)
        assert size.bytes / size.fp32_bytes == pytest.approx(0.5, rel=0.05)


def test_each_trial_of_a_search_is_sharded(tmp_path):
    hf.run(_trials, 2, tmp_path)


def _in_one_process(folder):
    from transformers import Trainer

    class Own(Trainer):
        failures = 1

        def compute_loss(self, model, inputs, *args, **options):
            loss = super().compute_loss(model, inputs, *args, **options)
            if self.failures and self.args.auto_find_batch_size:
                self.failures -= 1
                raise RuntimeError("CUDA out of memory.")
            return loss

    arguments = {"cls": Own, "auto_find_batch_size": True, "per_device_train_batch_size": 4}
    expected = trained(trainer_for(folder, **arguments))
    for options in STAGES:
        ours = shard(trainer_for(folder, **arguments), codec="fp32", **options)
        assert_close(trained(ours), expected)

    def refused(error, text, arguments=None, **options):
        trainer = trainer_for(folder, **arguments or {})
        with pytest.raises(error, match=text):
            shard(trainer, **options)
        assert type(trainer) is Trainer

    refused(
        ValueError, "Stage 3 .* no 'bucket_cap_mb'", {"ddp_bucket_cap_mb": 9}, stage=np.int64(3)
    )
    refused(ValueError, "max_grad_norm=1.0.* set max_grad_norm=0", **IN_BACKWARD)
    refused(ValueError, "has no 'dim'", stage=2, dim=1)
    refused(ValueError, "codec", codec="lettuce")
    refused(TypeError, "the option 'stages'", stages=2)
    jit = {"enable_jit_checkpoint": True, "max_grad_norm": 0}
    refused(ValueError, "enable_jit_checkpoint .* save_steps", jit, **IN_BACKWARD)
    with pytest.raises(TypeError, match="not a GPT2LMHeadModel"):
        shard(tiny_model())
    with pytest.raises(RuntimeError, match="before the first"):
        shard(ours)
    several_gpus = trainer_for(folder)
    several_gpus.args._n_gpu = 2
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        shard(several_gpus)


def test_one_process_retries_a_batch_size_and_refuses_what_cannot_work(tmp_path):
    hf.run(_in_one_process, 1, tmp_path)


def _on_gpus(folder):
    """The first scale overflows, so some steps are skipped."""
    arguments = {
        "max_steps": 7,
        "fp16": True,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.5,
    }

    def trainer(**more):
        made = trainer_for(folder, **arguments | more)
        made.accelerator.scaler.load_state_dict(
            made.accelerator.scaler.state_dict() | {"scale": 2.0**20}
        )
        return made

    start, expected = weights_of(tiny_model()), trained(plain := trainer(optim="adamw_torch"))
    assert 2.0**16 < plain.accelerator.scaler.get_scale() < 2.0**20
    ours = shard(trainer(optim="adamw_torch"), codec="fp32")
    assert hf.distance(trained(ours), expected, start) < 0.01
    assert ours.model.device == ranks.device()

    # The default is fused. Accelerate cannot see it skip, so the schedule goes on regardless.
    expected = trained(plain := trainer())
    ours = shard(trainer(save_strategy="steps", save_steps=5), stage=2, offload=True)
    whole = trained(ours)
    assert ours.accelerator.scaler.get_scale() == plain.accelerator.scaler.get_scale()
    resumed = shard(trainer(), stage=2, offload=True)
    hf.assert_equal(trained(resumed, folder / "checkpoint-5"), whole)
    assert 0 < hf.distance(whole, expected, start) < 0.03
    with pytest.raises(ValueError, match="Loss scaling"):
        shard(trainer(max_grad_norm=0), **IN_BACKWARD)


@pytest.mark.nccl
def test_fp16_on_gpus(tmp_path):
    hf.run(_on_gpus, 2, tmp_path, transport="nccl")
