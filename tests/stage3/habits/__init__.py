"""What users' scripts do under DDP. Importing a module adds its habits to the table."""

from tests.stage3.habits import copies, differing_ranks, forward, parameters, passes, writes
from tests.stage3.habits.table import HABITS

__all__ = ["HABITS", "copies", "differing_ranks", "forward", "parameters", "passes", "writes"]
