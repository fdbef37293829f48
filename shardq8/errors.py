"""The exceptions of our own."""


class CheckpointError(ValueError):
    """A checkpoint or state dict is damaged, or does not fit what it is loaded into."""


class NoCounterpartError(TypeError, ValueError):
    """No optimizer of ours would do what this one does."""


class LoneCallError(RuntimeError):
    """A call that needs every rank was made on only some of them."""

    def __init__(self, call: str, rank: int, others: str, way_out: str = "") -> None:
        super().__init__(call, rank, others, way_out)
        self.call, self.rank, self.way_out = call, rank, way_out
        self.others = others
        """What another rank was seen doing, such as "rank 1 has exited"."""

    def __str__(self) -> str:
        way_out = self.way_out or "Move it out of any block such as `if rank == 0:`."
        return (
            f"{self.call} must be called on every rank. Rank {self.rank} called it, but "
            f"{self.others}. {way_out}"
        )
