"""PyTorch's CUDA tensors give the bits of its CPU tensors, and results stay on their card.

With SAMEBITS_TEST_TENSORS=cpu this is a rehearsal, in which host tensors go through the backend.
"""

import pytest
import torch
from helpers import TENSORS, assert_same, every_recipe, five_modules, gradients, randn

import samebits
import samebits.torch as te

needs_cuda_tensors = pytest.mark.skipif(TENSORS == "cpu", reason="the tensors are on the host")

VIEWS = {
    "whole": lambda x: x,
    "offset": lambda x: x.reshape(-1)[1:-69].view(-1, 70),
    "transposed": lambda x: x.T,
    "strided": lambda x: x[::3, 5:],
    "broadcast": lambda x: x[:1].expand(9, -1),
}


def assert_as_on_the_host(work):
    """`work` is given a device, and returns tensors that must be on it."""
    samebits.set_backend("cuda")
    found = work(TENSORS)
    assert {each.device.type for each in found} == {TENSORS}
    samebits.set_backend("cpu")
    with torch.device("cpu"):
        assert_same(found, work("cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_functions_of_any_view(view, dtype):
    def work(device):
        x = view(randn(0, 40, 70, dtype=dtype).to(device))
        q = samebits.quantize(x, block="1x32", scale_rule="e8m0-ceil")
        product = samebits.gemm(q, q, accumulate="hopper")
        loss = samebits.cross_entropy(x, torch.arange(len(x), device=device) % 7)
        return [samebits.cast(x), q.codes, q.scale, samebits.dequantize(q), product, *loss]

    assert_as_on_the_host(work)


def test_scaled_mm_of_fp8_tensors():
    def work(device):
        a, b = (randn(seed, 48, 160).to(device, torch.float8_e4m3fn) for seed in (0, 1))
        scale = torch.tensor(0.3, device=device)
        return [
            te.scaled_mm(a, b.T, scale, scale, out_dtype=dtype, accumulate="hopper")
            for dtype in (torch.bfloat16, torch.float8_e4m3fn)
        ]

    assert_as_on_the_host(work)


@every_recipe
def test_training_steps(recipe):
    def work(device):
        layer = five_modules(params_dtype=torch.bfloat16, device=device)[4]
        optimizer, losses = te.AdamW(layer.parameters()), []
        for step in range(2):
            with te.autocast(recipe=recipe):
                y = layer(randn(step, 5, 2, 32, dtype=torch.bfloat16).to(device))
            target = torch.arange(10, device=device).view(5, 2)
            losses.append(te.parallel_cross_entropy(y, target, reduce_loss=True))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        return [*losses, *gradients(layer), *layer.parameters()]

    assert_as_on_the_host(work)


@needs_cuda_tensors
def test_parameters_start_on_the_card():
    with torch.device("cpu"):
        assert te.Linear(4, 4).weight.is_cuda and not te.Linear(4, 4, device="cpu").weight.is_cuda


@needs_cuda_tensors
def test_work_in_another_stream_is_waited_for():
    values = randn(0, 512, 512)
    # Compiled now, so that the call below is quick enough to overtake.
    expected = samebits.cast(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros_like(values)
        torch.cuda._sleep(200_000_000)
        found = samebits.cast(x.copy_(values)).cpu()
    assert_same(found, expected)
