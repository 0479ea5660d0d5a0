"""Runs PyTorch's own samples of its ops under `exact()`, on the host and placed, for equal bits.

python python/tests/placed_survey.py BACKEND DTYPE SAMPLES [NAME...]
"""

import sys
import warnings

import torch
from op_survey import UNWRITTEN, entries, outcome
from torch.testing._internal.common_methods_invocations import SampleInput
from torch.utils._pytree import tree_leaves, tree_map

import samebits
import samebits.torch as te
from samebits import _backend
from samebits.torch._placed import device, memory


def placed(value):
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        # With its strides and its offset.
        storage = value.untyped_storage().to(device=memory.device())
        empty = torch.empty(0, dtype=value.dtype, device=memory.device())
        view = empty.set_(storage, value.storage_offset(), value.shape, value.stride())
        return view.requires_grad_(value.requires_grad)
    is_host = isinstance(value, str | torch.device) and str(value) == "cpu"
    return memory.device() if is_host else value


def comparable(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    raw = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return value.dtype, value.shape, raw.view(torch.uint8).tolist()


def results(entry, sample):
    torch.manual_seed(0)
    with te.exact("cpu"):
        return tree_leaves(outcome(entry, sample)[:2])


def agrees(entry, dtype, limit):
    """False if the device refuses a sample that the host computes. Other bits raise."""
    has_gradients = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = list(entry.sample_inputs("cpu", dtype, requires_grad=has_gradients))
    samples = [it for it in samples if getattr(it.input, "numel", int)() < 5000]
    for sample in samples[:: -(-len(samples) // limit) or 1]:
        try:
            expected = results(entry, sample)
        except Exception:
            continue
        try:
            first, rest, named = tree_map(placed, (sample.input, sample.args, sample.kwargs))
            # Its indices must be on the host.
            rest = sample.args if entry.name == "tensor_split" else rest
            found = results(entry, SampleInput(first, args=rest, kwargs=named))
        except samebits.Error as error:
            if "placed" not in str(error):
                raise
            return False
        if entry.name not in UNWRITTEN:
            is_same = list(map(comparable, found)) == list(map(comparable, expected))
            assert is_same, f"{entry.full_name} differs for {sample.summary()}"
    return True


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    backend, dtype, limit, *names = sys.argv[1:]
    # `place` would leave tensors for `cpu` on the host, and that backend is the quickest to survey.
    device.register(_backend.choose(backend))
    verdicts = {True: [], False: [], None: []}
    for name, entry in entries(getattr(torch, dtype)).items():
        if name in names or not names:
            try:
                verdicts[agrees(entry, getattr(torch, dtype), int(limit))].append(name)
            except Exception as error:
                verdicts[None].append(name)
                text = " ".join(str(error).split())[:220]
                print(f"{name}: {type(error).__name__}: {text}", flush=True)
    print(f"{len(verdicts[True])} agree, {len(verdicts[None])} differ; refused:", *verdicts[False])
    sys.exit(bool(verdicts[None]))
