"""Runs PyTorch's own samples of its ops, with and without `exact()`.

python python/tests/op_survey.py [DTYPE] [NAME...]
"""

import itertools
import sys
import warnings
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as listing
from torch.utils._pytree import tree_leaves, tree_map_only

import samebits
import samebits.torch as te

ASIDE = {"linalg", "fft", "special", "sparse", "signal", "masked"}
UNWRITTEN = "empty empty_like empty_permuted empty_strided new_empty new_empty_strided".split()
# Where PyTorch leaves open which of equal elements it takes.
TIED = "sort topk kthvalue median nanmedian mode".split()
# Their variants are refused, or cannot be called in the common way.
NO_VARIANTS = (
    *UNWRITTEN,
    "as_strided",
    "nonzero",
    "resize_",
    "split_with_sizes_copy",
    "unbind_copy",
)
NO_VARIANTS += "nn.functional.linear_cross_entropy", "nn.functional.logsigmoid"


def entries(dtype=torch.float32):
    chosen = [it for it in listing.op_db if it.name.partition(".")[0] not in ASIDE]
    return {it.full_name: it for it in chosen if dtype in it.supported_dtypes("cpu")}


def outcome(entry, sample, dtype=None):
    """The results, the gradients, and whether it drew random numbers."""

    def own(tensor):
        copy = tensor.detach()
        if copy.layout == torch.strided and "as_strided" not in entry.name:
            copy = copy.clone()
        if dtype and copy.is_floating_point():
            copy = copy.to(dtype)
        return copy.requires_grad_(tensor.requires_grad)

    given = tree_map_only(torch.Tensor, own, (sample.input, sample.args, sample.kwargs))
    state = torch.get_rng_state()
    # PyTorch's own wrapper would hide the draws, by restoring the generator.
    with mock.patch.object(
        listing, "wrapper_set_seed", lambda op, *rest, **named: op(*rest, **named)
    ):
        results = tree_leaves(entry.op(given[0], *given[1], **given[2]))
    is_random = not torch.equal(state, torch.get_rng_state())
    inputs = [it for it in tree_leaves(given) if getattr(it, "requires_grad", False)]
    ends = [it for it in results if getattr(it, "requires_grad", False)]
    gradients = []
    if inputs and ends:
        weights = [(torch.arange(it.numel()) % 5 - 1.5).to(it).view(it.shape) / 4 for it in ends]
        gradients = torch.autograd.grad(
            ends, inputs, weights, allow_unused=True, materialize_grads=True
        )
    return results, gradients, is_random


def assert_near(found, expected, tolerance):
    """Sums may cancel, so the absolute tolerance goes by the largest result."""
    if isinstance(expected, torch.Tensor) and expected.is_floating_point() and expected.numel():
        size = float(expected.detach().nan_to_num(0, 0, 0).abs().max())
        atol = max(1e-5, tolerance * size)
        return torch.testing.assert_close(
            found, expected, rtol=tolerance, atol=atol, equal_nan=True
        )
    if isinstance(expected, torch.Tensor | float):
        return torch.testing.assert_close(found, expected, equal_nan=True)
    assert found == expected


def compare(entry, found, expected, is_random, tolerance):
    for index, (ours, theirs) in enumerate(zip(found[0], expected[0], strict=True)):
        if is_random or entry.name in UNWRITTEN or (index and entry.name in TIED):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        else:
            assert_near(ours, theirs, tolerance)
    for pair in [] if is_random else zip(found[1], expected[1], strict=True):
        assert_near(*pair, 10 * tolerance)


def assert_variants_agree(entry, sample):
    """With `out=`, and in place, the op has the bits of its plain form."""

    def call(op, **keywords):
        first = tree_map_only(torch.Tensor, torch.clone, sample.input)
        return tree_leaves(op(first, *sample.args, **sample.kwargs, **keywords))

    with te.exact(), torch.no_grad():
        expected, variants = call(entry.op), []
        if entry.supports_out and all(isinstance(each, torch.Tensor) for each in expected):
            outs = tuple(torch.empty_like(each) for each in expected)
            variants.append(call(entry.op, out=outs if outs[1:] else outs[0]))
        if (
            entry.inplace_variant
            and not sample.broadcasts_input
            and expected[0].dtype == sample.input.dtype
        ):
            variants.append(call(entry.inplace_variant))
    for found in variants:
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def agrees(entry, dtype=torch.float32, limit=None):
    """True if every sample agrees, and False if some are refused. Any other outcome raises."""
    is_whole, has_gradients = (
        None,
        dtype in entry.supported_backward_dtypes("cpu") and entry.supports_autograd,
    )
    torch.manual_seed(0)
    samples = list(entry.sample_inputs("cpu", dtype, requires_grad=has_gradients))
    if limit:
        small = [
            it
            for it in samples
            if sum(getattr(each, "numel", int)() for each in tree_leaves((it.input, it.args)))
            < 5000
        ]
        samples = small or samples[:1]
    tolerance = {torch.float32: 1.3e-6, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
    for sample in itertools.islice(
        samples, 0, None, -(-len(samples) // limit) or 1 if limit else 1
    ):
        try:
            expected, expected_gradients, is_random = outcome(entry, sample)
        except (RuntimeError, AssertionError):
            # PyTorch cannot run it on a CPU.
            continue
        try:
            with te.exact():
                found, gradients, _ = outcome(entry, sample)
        except samebits.Error as error:
            if "exact() has no " not in str(error):
                raise
            is_whole = False
            continue
        is_whole = is_whole is not False
        if dtype == torch.float32 and not (is_random or entry.name.startswith(NO_VARIANTS)):
            assert_variants_agree(entry, sample)
        try:
            compare(entry, (found, gradients), (expected, expected_gradients), is_random, tolerance)
        except AssertionError as error:
            # PyTorch's own error may be the larger one.
            precise = tree_map_only(
                torch.Tensor,
                lambda it: it.to(dtype) if it.is_floating_point() else it,
                outcome(entry, sample, torch.float64)[:2],
            )
            try:
                compare(entry, (found, gradients), precise, is_random, tolerance)
            except AssertionError:
                raise AssertionError(f"{entry.full_name}: {error}\n{sample.summary()}") from None
    return bool(is_whole)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dtype, names = getattr(torch, (sys.argv[1:] or ["float32"])[0]), sys.argv[2:]
    verdicts = {True: [], False: [], None: []}
    for name, entry in entries(dtype).items():
        if name in names or not names:
            try:
                verdicts[agrees(entry, dtype)].append(name)
            except Exception as error:
                verdicts[None].append(name)
                print(
                    f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:420]}",
                    flush=True,
                )
    print(f"{len(verdicts[True])} agree, {len(verdicts[None])} differ; refused:", *verdicts[False])
