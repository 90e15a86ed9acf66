import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """Sums depend on how they are split between threads, and several cases sit at the edge of overflow."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
