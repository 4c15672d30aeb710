import pytest

from beam_llm.core.stores import lease


@pytest.fixture(autouse=True)
def _take_over_at_once(monkeypatch):
    """Any lock that a command finds here was left by a job that has ended."""
    monkeypatch.setattr(lease, "EXPIRY_SECS", 0)
