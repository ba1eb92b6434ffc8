"""The whole fault matrix, on four nodes."""

import pytest

from support.faults import FAULTS, PHASES, survive


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize(("rank", "group_size"), [(0, 1), (2, 1), (3, 2)])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_launcher_recovers(probe_model, fault, rank, group_size, phase):
    seconds = survive(probe_model, fault, rank, phase, group_size)
    print(f"{fault} of rank {rank} in {phase}: the job ended after {seconds:.1f} s")
