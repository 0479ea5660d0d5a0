"""PyTorch's own samples of its ops, as an outside check of `exact()`."""

import os

import pytest
import torch
from op_survey import agrees, entries

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = None if os.environ.get("SAMEBITS_FULL") == "1" else 4


def test_most_ops_agree_with_pytorch_in_f32_and_the_rest_are_refused():
    verdicts = [agrees(entry, limit=SAMPLES) for entry in entries().values()]
    assert len(verdicts) > 500 and sum(verdicts) >= 0.87 * len(verdicts)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_so_they_do_in_sixteen_bits(dtype):
    # These keep their statistics in f32, as on CUDA, or meet ties, whose order PyTorch leaves open.
    aside = "native_group_norm native_layer_norm native_batch_norm _native_batch_norm_legit "
    aside += "mode sort msort argsort topk"
    chosen = [entry for name, entry in entries(dtype).items() if name not in aside.split()]
    chosen = chosen[dtype == torch.float16 :: 4] if SAMPLES else chosen
    verdicts = [agrees(entry, dtype, SAMPLES and 2) for entry in chosen]
    assert sum(verdicts) >= 0.9 * len(verdicts) > 0


def test_triangular_systems_agree():
    from torch.testing._internal.common_methods_invocations import op_db

    assert agrees(next(it for it in op_db if it.name == "linalg.solve_triangular"), limit=40)
