import sys

import pytest


@pytest.fixture(autouse=True)
def one_thread():
    """Sums depend on how they are split between threads, and several cases sit at the edge of overflow."""
    if (torch := sys.modules.get("torch")) is None:  # the tests on hand-built facts run without it
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
