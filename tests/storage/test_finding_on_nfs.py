"""Labels and memory on real NFS."""

import pytest

from tests.storage.test_rigs import on_nfs, pytestmark  # noqa: F401


@pytest.mark.parametrize("version", ["4.2", "3"])
def test_two_clients_agree(version):
    assert "agree on both" in on_nfs(version, "-m", "tools.torture.finding").stdout
