import pytest
import torch
from helpers import assert_same, error, randn

import samebits
import samebits.torch as te


@pytest.mark.parametrize("vocabulary", [64_000, 128_000])
@pytest.mark.parametrize(("dtype", "room"), [(torch.float32, 1e-6), (torch.bfloat16, 3e-3)])
@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("reduce_loss", [False, True])
def test_loss_and_gradient_equal_pytorchs_in_f64(vocabulary, dtype, room, smoothing, reduce_loss):
    logits = (randn(0, 2, 5, vocabulary, dtype=dtype) * 3).requires_grad_()
    generator = torch.Generator().manual_seed(1)
    target = torch.randint(vocabulary, (2, 5), generator=generator, device="cpu").to(logits.device)
    target[1, 2], before, exact = (
        -100,
        logits.detach().clone(),
        logits.detach().double().requires_grad_(),
    )
    criterion = torch.nn.CrossEntropyLoss(
        reduction="mean" if reduce_loss else "none", label_smoothing=smoothing
    )
    loss, expected = (
        te.parallel_cross_entropy(logits, target, smoothing, reduce_loss),
        criterion(exact.transpose(1, 2), target),
    )
    incoming = randn(2, *loss.shape)
    loss.backward(incoming)
    expected.backward(incoming.double())
    torch.testing.assert_close(loss, expected.float(), rtol=1e-6, atol=0)
    assert (
        logits.grad.dtype == dtype
        and error(logits.grad, exact.grad) < room
        and not logits.grad[1, 2].any()
    )
    # The target's element would hide all the others.
    others = torch.arange(vocabulary) != target[..., None]
    assert error(logits.grad * others, exact.grad * others) < room
    assert_same(logits, before)


def test_sequence_first_flat_targets_and_mistakes():
    logits, target = randn(0, 2, 3, 50), torch.arange(6).view(2, 3)
    loss = te.parallel_cross_entropy(logits, target, ignore_idx=4)
    assert loss[1, 1] == 0
    assert_same(te.parallel_cross_entropy(logits.transpose(0, 1), target.T, ignore_idx=4), loss.T)
    assert_same(te.parallel_cross_entropy(logits, target.flatten(), ignore_idx=4), loss)
    for bad, message in [
        (target.T, r"target is \[3, 2\]"),
        (target + 45, "row 5 is 50"),
        (target.float(), "target is f32"),
    ]:
        with pytest.raises(samebits.Error, match=message):
            te.parallel_cross_entropy(logits, bad)
