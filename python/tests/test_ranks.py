import os
import subprocess
import sys

import pytest
import ranks
import torch
from helpers import run_python

from samebits.torch import _ranks


@pytest.mark.parametrize(
    ("suite", "store", "count"),
    [
        ("results", "file", 2),
        ("results", "tcp", 3),
        ("waits", "tcp", 3),
        ("join", "file", 2),
        ("exit", "file", 2),
        ("exit", "tcp", 2),
    ],
)
def test_real_ranks_on_loopback(suite, store, count, tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = (
        [sys.executable, ranks.__file__, suite, store, str(rank), str(count), tmp_path]
        for rank in range(count)
    )
    processes = [
        subprocess.Popen(
            command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        for command in commands
    ]
    try:
        outputs = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(process.returncode == 0 for process in processes), "\n".join(
        errors for _, errors in outputs
    )
    names = [check.__name__ for check in ranks.SUITES[suite]]
    assert [printed.split() for printed, _ in outputs] == [names] * count


@pytest.mark.parametrize(
    ("backends", "device", "wire"),
    [
        ({"cuda": "nccl"}, "cpu", "cuda"),
        ({"cuda": "nccl"}, "cuda:1", "cuda:1"),
        ({"cpu": "gloo", "cuda": "nccl"}, "cpu", "cpu"),
        ({"cpu": "gloo", "cuda": "nccl"}, "cuda:1", "cuda:1"),
        ({"cpu": "gloo", "cuda": "gloo"}, "cuda:1", "cpu"),
    ],
)
def test_tensors_go_where_the_group_can_move_them(backends, device, wire):
    assert _ranks._wire(torch.device(device), backends) == torch.device(wire)


def test_a_pytorch_without_distributed():
    program = """
import torch
# Such a build has no `_c10d_init`, and its package then defines next to nothing.
del torch._C._c10d_init
for name in list(vars(torch.distributed)):
    if not name.startswith("__") and name not in ("is_available", "torch"):
        delattr(torch.distributed, name)
import samebits.torch as te
from samebits.recipe import DelayedScaling
layer = te.Linear(4, 4)
with te.autocast(recipe=DelayedScaling()):
    loss = te.parallel_cross_entropy(layer(torch.ones(2, 4)), torch.tensor([0, 1]))
loss.sum().backward()
print(torch.distributed.is_available(), layer.weight.grad.isfinite().all().item())
"""
    assert run_python(program) == "False True"
