import os
import subprocess
import sys

import pytest
import torch

import samebits.torch as te
from samebits import recipe

GPU = os.environ.get("SAMEBITS_TEST_GPU", "wgpu")
"""The backend that is compared with `cpu`."""
TENSORS = os.environ.get("SAMEBITS_TEST_TENSORS", "cpu")
"""PyTorch's device for inputs and parameters."""
if TENSORS != "cpu":
    assert torch.cuda.is_available(), f"PyTorch {torch.__version__} finds no CUDA card"
    torch.set_default_device(TENSORS)

RECIPES = {
    "delayed": recipe.DelayedScaling(amax_history_len=4),
    "current": recipe.Float8CurrentScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "block": recipe.Float8BlockScaling(),
}
every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def randn(seed, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, device="cpu").to(TENSORS, dtype)


def assert_same(found, expected):
    """The same types, shapes and bits, in tensors or in lists and dicts of them."""
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
        return
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    as_bytes = [
        each.detach().cpu().contiguous().reshape(-1).view(torch.uint8) for each in (found, expected)
    ]
    assert torch.equal(*as_bytes), f"{(found != expected).sum()} of {found.shape} differ"


def error(found, expected):
    """Relative, in the 2-norm."""
    found, expected = found.detach().double(), expected.detach().double()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-3))


def run_python(program):
    ran = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.strip()


def gradients(module):
    return [parameter.grad for parameter in module.parameters()]


def five_modules(**options):
    torch.manual_seed(0)
    return [
        te.Linear(32, 32, **options),
        te.LayerNormLinear(32, 32, **options),
        te.LayerNormMLP(32, 48, **options),
        te.MultiheadAttention(32, 4, **options),
        te.TransformerLayer(32, 48, 4, **options),
    ]


every_module = pytest.mark.parametrize(
    "index", range(5), ids=["linear", "norm_linear", "mlp", "attention", "transformer"]
)
