"""A short form of the soak."""

import pytest

from support.soak import soak

pytestmark = pytest.mark.heavy


def test_no_wrong_answer_no_hang_and_nothing_grows(probe_model):
    soak(probe_model, seconds=20, rounds=2, pause=0)
