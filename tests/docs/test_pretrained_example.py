"""From a Hugging Face folder to a Hugging Face folder, with distilgpt2 at stage 3."""

import contextlib
import io
import os
import re
import shutil
import signal
import sys

import torch
import torch.distributed as dist

from tests.integrations.transformers import common as hf

MODEL = "distilbert/distilgpt2"
TOKENS = torch.tensor([[32, 17301, 318, 257, 2163]])


def _job(folder, stop_after=None):
    """Runs the example, and returns what it printed and its sharded model's last logits."""
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    from examples import finetune_pretrained as example

    modules = []

    class Watched(example.FineTuner):
        def on_train_start(self):
            modules.append(self)
            self.first_logits = _logits(self.model)

        def on_before_optimizer_step(self, optimizer):
            if self.global_rank == 1 and self.global_step + 1 == stop_after:
                signal.raise_signal(signal.SIGTERM)

    example.FineTuner = Watched
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")  # as under torchrun
    sys.argv[1:] = [f"--dir={folder}", f"--devices={dist.get_world_size()}", "--steps=2"]
    sys.argv += [f"--model={MODEL}", "--length=8", "--sample-every=1", "--sample-length=2"]
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SIGTERMException):
        example.main()
    (module,) = modules
    rows = module.model.transformer.h[0].mlp.c_fc.weight.to_local().shape[0]
    assert rows == 768 // dist.get_world_size()
    samples = re.findall(r"Step (\d): 'A generator is.+'", output.getvalue())
    return samples, module.first_logits, _logits(module.model)


def _logits(model):
    was_training = model.training
    with torch.no_grad():
        logits = model.eval()(TOKENS).logits
    model.train(was_training)
    return logits


def _from_pretrained(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    assert AutoTokenizer.from_pretrained(name).decode(TOKENS[0]) == "A generator is a function"
    return _logits(AutoModelForCausalLM.from_pretrained(name))


def test_it_generates_is_stopped_resumes_on_three_ranks_and_exports(tmp_path):
    (pretrained,) = hf.run(_from_pretrained, 1, MODEL, timeout=400)
    samples, start, stopped = hf.run(_job, 2, tmp_path, 1, timeout=400)[0]
    assert not (tmp_path / "model").exists()
    more_samples, resumed, end = hf.run(_job, 3, tmp_path, timeout=400)[0]
    (exported,) = hf.run(_from_pretrained, 1, tmp_path / "model")
    shutil.rmtree(tmp_path)

    assert (samples, more_samples) == (["1"], ["2"])
    assert torch.equal(start, pretrained)
    assert torch.equal(resumed, stopped)
    assert torch.equal(exported, end)
    assert (stopped - start).abs().max() > 0.1
    assert (end - stopped).abs().max() > 0.1
