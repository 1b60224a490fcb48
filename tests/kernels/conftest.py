import pytest

from support.guards import guard_pages


@pytest.fixture(autouse=True)
def guarded_models():
    """Also those that a test builds without `check`."""
    with guard_pages():
        yield
