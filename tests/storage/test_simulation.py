import pytest

from tests.simulation import simulate


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))]
)
def test_safety_and_progress(seed):
    stats = simulate(seed)
    assert stats["steps"]
    assert stats["kills"]


def test_a_seed_replays():
    assert simulate(3) == simulate(3)
