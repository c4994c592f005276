import pytest

from castore.values import registry


@pytest.fixture(autouse=True)
def _own_families(monkeypatch):
    """A family such as every Pydantic model would otherwise stay registered for later tests."""
    monkeypatch.setattr(registry, "_families", {})
    monkeypatch.setattr(registry, "_members", {})
