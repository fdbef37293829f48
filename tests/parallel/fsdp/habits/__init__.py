"""What users' scripts do under DDP. Importing a module adds its habits to the table."""

from tests.parallel.fsdp.habits import copies, differing_ranks, forward, parameters, passes, writes
from tests.parallel.fsdp.habits.table import HABITS

__all__ = ["HABITS", "copies", "differing_ranks", "forward", "parameters", "passes", "writes"]
