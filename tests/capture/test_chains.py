"""A chain too long for torch to free by recursion does not crash, however gradviz came to see it."""

import subprocess
import sys

import pytest

# A small stack overflows at a few thousand nodes, which keeps the chains short and the tests quick.
HARNESS = """
import sys, threading, torch, gradviz

def grow(state, calls):
    for _ in range(calls):
        state = state.neg()
    return state

def main():
    state = torch.ones(1, requires_grad=True)
    with gradviz.trace() as trace:
{program}
    assert trace.to_dict()["fault"] is None
    del state
    print("freed")

# Python 3.13 frees 10,000 containers by recursion before it unrolls, which takes nearly 2 MB here.
threading.stack_size(9 * 2**18 if sys.version_info[:2] == (3, 13) else 2**20)
thread = threading.Thread(target=main)
thread.start()
thread.join()
"""
PROGRAMS = {
    "whole": "state = grow(state, 30_000); state.backward()",
    "over several passes": "for _ in range(6): state = grow(state, 5_000); state.backward(retain_graph=True)",
    "in pieces": "for _ in range(20):\n"
    "    old, state = state, grow(state, 1_500); torch.autograd.grad(state, old)\n"
    "del old",
    "through unseen code": "for _ in range(20_000):\n"
    "    with torch._C.DisableTorchFunction(): state = state.neg()\n"
    "    state.sum()",
    "from one wide node": "states = [state := state.neg() for _ in range(30_000)]\n"
    "torch.stack(states).sum().backward(); del states",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_chain_is_freed(name):
    program = "\n".join(" " * 8 + line for line in PROGRAMS[name].splitlines())
    done = subprocess.run(
        [sys.executable, "-c", HARNESS.format(program=program)], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "freed\n"), done.stderr
