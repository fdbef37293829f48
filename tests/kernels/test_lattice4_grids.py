"""Every back end steps lattice4's state on each of its grids."""

from tests.codecs.test_lattice4 import moments
from tests.kernels.cases import LATTICE4
from tests.kernels.harness import random_segment
from tests.kernels.oracle import checked_step


def test_every_back_end_takes_every_grid(backend):
    """The kernels find the grid by another way than the reference."""
    case, (m, v) = LATTICE4[0], moments()
    segment = random_segment(case, m.shape, backend.device)
    for step in range(3):
        grad = v.sqrt().copysign(m.roll(step)).where(v > 1e-30, 0.0)
        checked_step(backend.kernel(case), case, [segment], [grad.to(backend.device)])
