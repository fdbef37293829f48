"""A user's script: `launched.py HOW FOLDER` trains at both stages and leaves checkpoints."""

import sys
from pathlib import Path

import lightning

import shardq8
from tests.integrations.lightning.common import Scheduled, data, trainer


class Launched(Scheduled):
    def train_dataloader(self):
        return data()


def stages(how):
    """Each spawn starts Python twice."""
    return (2,) if how == "spawn" else (1, 2)


def main(how, folder):
    from shardq8.callbacks import QuantizedCheckpoint

    if how == "notebook":
        sys.ps1 = ">>> "
    options = {"start_method": "spawn"} if how == "spawn" else {}
    shape = {"devices": 1, "num_nodes": 2} if how == "two nodes" else {"devices": 2}
    for stage in stages(how):
        module = Launched()
        callback = QuantizedCheckpoint(folder, f"stage{stage}")
        strategy = shardq8.ShardQ8Strategy(stage, **options)
        run = trainer(strategy, callbacks=[callback], limit_val_batches=0, **shape)
        run.fit(module)
        run.save_checkpoint(folder / "after.ckpt")
        if lightning.pytorch.utilities.rank_zero_only.rank == 0:
            saved = Launched.load_from_checkpoint(folder / f"stage{stage}.ckpt")
            assert saved.net[0].weight.equal(module.net[0].weight)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
