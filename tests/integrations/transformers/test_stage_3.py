"""Stage 3 under the Trainer, TRL and Accelerate, and one optimizer over several models."""

import dataclasses
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from tests import pretend_gpu, ranks
from tests.integrations.transformers import common as hf
from tests.integrations.transformers.common import assert_close, shard
from tests.parallel.fsdp.harness import Net, batch, snapshot

STAGE_3 = {"stage": 3, "codec": "fp32"}


def _model(**settings):
    """It has two layers, which become blocks, and an output layer tied to the embedding."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    config = GPT2Config(**sizes | dropouts | settings, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model


def _trained(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    return snapshot(trainer.model)


def _is_sharded(model):
    return all(p.to_local().numel() < p.numel() for p in model.parameters() if p.dim())


def _trainer(folder, is_lora=False, **arguments):
    """A step takes 12 samples on any number of ranks, in two passes."""
    arguments |= {"per_device_train_batch_size": 6 // dist.get_world_size()}
    model = hf.with_lora(_model()) if is_lora else _model()
    return hf.trainer_for(folder, model, gradient_accumulation_steps=2, **arguments)


def _trains_and_saves(folder):
    from peft import PeftModel

    found = {}
    for is_lora in (False, True):
        out = folder / str(is_lora)
        found[is_lora] = _trained(plain := _trainer(out, is_lora))
        ours = shard(_trainer(out, is_lora, save_strategy="steps", save_steps=2), **STAGE_3)
        assert_close(weights := _trained(ours), found[is_lora])
        assert _is_sharded(ours.model)
        loss, expected = (each.evaluate()["eval_loss"] for each in (ours, plain))
        assert loss == pytest.approx(expected, abs=1e-5)
        with pytest.raises(NotADirectoryError):  # on every rank, so that the next save pairs up
            ours.save_model(out / "checkpoint-2/trainer_state.json/final")
        ours.save_model(out / "final")
        dist.barrier()
        if is_lora:
            loaded = PeftModel.from_pretrained(_model(), out / "final")
        else:
            loaded = type(ours.model).from_pretrained(out / "final")
        hf.assert_equal(snapshot(loaded), weights)
    return found


def _resumes(folder, expected):
    for is_lora, weights in expected.items():
        out = folder / str(is_lora)
        trainer = shard(_trainer(out, is_lora), **STAGE_3)
        assert_close(_trained(trainer, out / "checkpoint-2"), weights)


def test_the_trainer_trains_saves_and_resumes_on_other_ranks(tmp_path):
    expected = hf.run(_trains_and_saves, 2, tmp_path)[0]
    hf.run(_resumes, 3, tmp_path, expected)


def _resumes_experts(folder):
    """Their names in a file differ from the model's, so the plain Trainer resumes without them."""
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 96}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
    MixtralForCausalLM(MixtralConfig(**sizes, **counts)).save_pretrained(folder / "start")
    dist.barrier()

    def trainer(stage, **arguments):
        model = MixtralForCausalLM.from_pretrained(folder / "start")
        return shard(hf.trainer_for(folder, model, **arguments), stage=stage, codec="fp32")

    expected = _trained(trainer(3, save_strategy="steps", save_steps=2))
    for stage in (1, 3):
        assert_close(_trained(trainer(stage), folder / "checkpoint-2"), expected)


def test_a_mixture_of_experts_resumes_with_its_experts(tmp_path):
    hf.run(_resumes_experts, 2, tmp_path)


def _resumes_with_a_scalar(folder):
    """It stays whole, as CLIP's logit scale does, and the Trainer groups such ones apart."""

    def trainer(stage, **options):
        model = _model()
        model.scale = nn.Parameter(torch.ones(()))
        model.lm_head.register_forward_hook(lambda _, __, logits: logits * model.scale)
        plain = hf.trainer_for(folder, model, save_strategy="steps", save_steps=2)
        return shard(plain, stage=stage, codec="fp32", **options) if stage else plain

    expected = _trained(trainer(0))
    assert expected["scale"] != 1
    for stage, options in ((3, {}), (3, {"offload": "all"}), (2, {})):
        (saving := trainer(3)).evaluate()  # which shards it before there is an optimizer
        saving.train()
        assert_close(_trained(trainer(stage, **options), folder / "checkpoint-2"), expected)


def test_a_model_with_a_scalar_parameter_resumes_at_any_stage(tmp_path):
    hf.run(_resumes_with_a_scalar, 2, tmp_path)


def _tunes_adapts_and_merges(folder, options):
    from peft import LoraConfig, get_peft_model

    def run(adapt, saves_head):
        def tuned(model):
            adapt(hf.trainer_for(folder, model, max_steps=2)).train()
            return model

        model = tuned(_model())
        torch.manual_seed(0)
        lora = LoraConfig(r=4, fan_in_fan_out=True, modules_to_save=["lm_head"] * saves_head)
        model = tuned(get_peft_model(model, lora)).merge_and_unload()
        assert model.config.tie_word_embeddings != saves_head
        return snapshot(tuned(model.requires_grad_()))

    for saves_head in (False, True):
        expected = run(lambda trainer: trainer, saves_head)
        assert_close(run(functools.partial(shard, **STAGE_3, **options), saves_head), expected)


@pytest.mark.parametrize(
    ("transport", "options"),
    [("gloo", {}), pytest.param("nccl", {"offload": "all"}, marks=pytest.mark.nccl)],
)
def test_a_tuned_model_takes_an_adapter_merges_it_and_trains_on(transport, options, tmp_path):
    hf.run(_tunes_adapts_and_merges, 2, tmp_path, options, transport=transport)


def _under_trl(folder):
    from datasets import Dataset, disable_progress_bars
    from peft import LoraConfig
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, PrinterCallback
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    disable_progress_bars()
    words = Tokenizer(models.WordLevel({str(number): number for number in range(96)}, "1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="1")
    rows = [[f" {max(int(n), 2)}" for n in each["input_ids"]] for each in hf.samples(12)]
    columns = {"prompt": slice(2), "chosen": slice(2, 5), "rejected": slice(5, 7)}
    pairs = Dataset.from_dict({k: ["".join(row[at]) for row in rows] for k, at in columns.items()})
    texts = Dataset.from_dict({"text": ["".join(row[:6]) for row in rows]})
    arguments = {"output_dir": str(folder), "max_steps": 3, "learning_rate": hf.LR}
    arguments |= {"use_cpu": True, "bf16": False, "adam_epsilon": 1e-4, "disable_tqdm": True}
    arguments |= {"per_device_train_batch_size": 2, "save_strategy": "no"}

    def sft(cls=SFTTrainer):
        lora = LoraConfig(r=4, fan_in_fan_out=True, task_type="CAUSAL_LM")
        given = {"train_dataset": texts, "processing_class": tokenizer, "peft_config": lora}
        return cls(_model(), SFTConfig(**arguments), **given)

    def dpo(cls=DPOTrainer):
        config = DPOConfig(**arguments, sync_ref_model=True, ref_model_sync_steps=1)
        given = {"train_dataset": pairs, "processing_class": tokenizer}
        return cls(_model(), _model(), config, **given)

    pairs_of_trainers = [
        (sft(), shard(sft(), **STAGE_3)),
        (dpo(), shard(dpo(), **STAGE_3)),
        (dpo(), dpo(shard(DPOTrainer, **STAGE_3))),
    ]
    for trainers in pairs_of_trainers:
        for each in trainers:
            each.remove_callback(PrinterCallback)
        start = snapshot(trainers[0].model)
        expected, weights = map(_trained, trainers)
        assert hf.distance(weights, expected, start) < 1e-3
        if isinstance(trainers[1], DPOTrainer):
            assert _is_sharded(trainers[1].ref_model)
            assert_close(*(snapshot(each.ref_model) for each in trainers))


def test_sft_with_lora_and_dpo_with_its_reference_model(tmp_path):
    hf.run(_under_trl, 2, tmp_path, timeout=300)


def _recomputes_with_a_cache():
    """The second half of each text attends to the cache of the first."""
    results = []
    for stage in (0, 1, 3):
        net = _model(resid_pdrop=0.2)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        if stage:
            model, _ = shardq8.shard(net, optimizer, stage, activation_checkpointing=True)
        else:
            model = nn.parallel.DistributedDataParallel(net)
        for sample in hf.samples(4)[dist.get_rank() :: 2]:
            first, second = sample["input_ids"][None].chunk(2, dim=1)
            cache = model(first, use_cache=True).past_key_values
            model(second, past_key_values=cache, labels=second).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            assert cache.get_seq_length() == 8
        results.append(snapshot(net))
    for weights in results[1:]:
        assert_close(weights, results[0])


def test_activation_checkpointing_keeps_a_models_cache_right():
    hf.run(_recomputes_with_a_cache, 2)


class _TwoModels:
    """As in diffusers' scripts: a text encoder and a denoiser share an optimizer."""

    def __init__(self, **options):
        from accelerate import Accelerator

        is_cpu = ranks.device().type == "cpu"
        self.accelerator = Accelerator(cpu=is_cpu, gradient_accumulation_steps=2)
        if options:
            shard(self.accelerator, codec="fp32", **options)
        torch.manual_seed(0)
        self.modules = nn.ModuleList([Net(), Net(depth=3), Net().requires_grad_(False)])
        self.modules[0].last.weight = self.modules[0].first.weight
        self.params = list(itertools.chain(*(each.parameters() for each in self.modules[:2])))
        optimizer = torch.optim.AdamW(self.params, lr=0.05, eps=0.01)
        *self.models, self.optimizer = self.accelerator.prepare(*self.modules[:2], optimizer)
        self.models.append(self.accelerator.prepare_model(self.modules[2], evaluation_mode=True))

    def train(self, *steps):
        accelerator, (encoder, denoiser, teacher) = self.accelerator, self.models
        for number in (2 * step + half for step in steps for half in (0, 1)):
            x = batch(number, 6, rank=0)[accelerator.process_index :: accelerator.num_processes]
            with accelerator.accumulate(encoder, denoiser):
                accelerator.backward((denoiser(encoder(x)) - teacher(x)).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(self.params, 0.5)
                self.optimizer.step()
                self.optimizer.zero_grad()
        return snapshot(self.modules)


def _trains_two_models(folder):
    from safetensors.torch import load_model

    expected = _TwoModels().train(0, 1, 2)
    for stage in (1, 2, 3):
        job = _TwoModels(stage=stage, fp32_state="layers.2.*")
        job.train(0, 1)
        job.accelerator.save_state(folder / str(stage))
        assert_close(job.train(2), expected)
        assert isinstance(job.optimizer.optimizer, shardq8.AdamW8bit)
    assert _is_sharded(job.modules)
    job.accelerator.save_model(job.models[1], folder / "denoiser")
    job.accelerator.wait_for_everyone()
    load_model(loaded := Net(depth=3), folder / "denoiser/model.safetensors")
    hf.assert_equal(snapshot(loaded), snapshot(job.modules[1]))
    with pytest.raises(ValueError, match="2 models.* Give each model an optimizer"):
        _TwoModels(stage=2, step_in_backward=True)
    return expected


def _resumes_two_models(folder, expected):
    for saved_at, stage in ((1, 3), (3, 2), (3, 3)):
        job = _TwoModels(stage=stage)
        job.accelerator.load_state(folder / str(saved_at))
        assert_close(job.train(2), expected)


def test_one_optimizer_steps_several_models_and_resumes_at_any_stage(tmp_path):
    expected = hf.run(_trains_two_models, 2, tmp_path)[0]
    hf.run(_resumes_two_models, 3, tmp_path, expected)


def _on_gpus(folder):
    """The model stays on the host until it is sharded. The first loss scale overflows."""
    from accelerate.state import AcceleratorState
    from transformers import Trainer

    expected = _TwoModels().train(0, 1)
    for stage in (2, 3):
        assert_close(_TwoModels(stage=stage, activation_checkpointing=True).train(0, 1), expected)

    def trainer(**arguments):
        model = _model(n_embd=64, n_layer=4)
        model.scale = nn.Parameter(torch.ones(()))  # which stays whole, as CLIP's does
        model.lm_head.register_forward_hook(lambda _, __, logits: logits * model.scale)
        return hf.trainer_for(folder, model, max_steps=5, fp16=True, **arguments)

    AcceleratorState._reset_state()
    start, expected = snapshot(trainer().model), _trained(trainer())
    before = torch.cuda.memory_allocated()
    with pretend_gpu.watch() as seen:
        ours = trainer(cls=shard(Trainer, **STAGE_3))
    assert _is_sharded(ours.model)
    assert seen.peak_bytes[ranks.device().index] - before < 0.8 * 4 * ours.model.num_parameters()
    assert hf.distance(_trained(ours), expected, start) < 0.03


@pytest.mark.nccl
def test_on_gpus(tmp_path):
    hf.run(_on_gpus, 2, tmp_path, transport="nccl", timeout=300)


def _offloads_all(folder):
    """The model comes from the meta device and a folder, and never is on the card whole."""
    from transformers import Trainer

    _model().save_pretrained(folder / "start")
    expected = _trained(plain := hf.trainer_for(folder, _model(), gradient_accumulation_steps=2))

    def trainer():
        with torch.device("meta"):
            model = _model()
        shardq8.load(folder / "start", model)
        arguments = dataclasses.replace(plain.args, save_strategy="steps", save_steps=2)
        return shard(Trainer, **STAGE_3, offload="all")(model, arguments, None, plain.train_dataset)

    assert_close(_trained(trainer()), expected)
    assert_close(weights := _trained(ours := trainer(), folder / "checkpoint-2"), expected)
    assert all(param._local_tensor.is_pinned() for param in ours.model.parameters())
    ours.save_model(folder / "final")
    hf.assert_equal(snapshot(type(ours.model).from_pretrained(folder / "final")), weights)
    prompt = torch.tensor([[5, 6]], device=ours.model.device)
    assert ours.model.generate(prompt, max_new_tokens=3).equal(
        plain.model.generate(prompt, max_new_tokens=3)
    )


@pytest.mark.nccl
def test_the_trainer_offloads_everything_on_one_gpu(tmp_path):
    hf.run(_offloads_all, 1, tmp_path, transport="nccl")
