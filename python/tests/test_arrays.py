"""How arrays pass in and out."""

import gc
import sys
import threading
import tracemalloc
import weakref

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import run_python
from torchao.prototype.mx_formats.mx_tensor import MXTensor

import samebits
from samebits._arrays import Call

VALUES = np.random.default_rng(0).standard_normal((2, 3, 2, 4, 6)).astype(np.float32)


def codes_by_ml_dtypes(x):
    return np.asarray(x).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def misaligned():
    return np.frombuffer(b"\0" + VALUES.tobytes(), np.float32, offset=1)


VIEWS = {
    "row-major": VALUES,
    "transposed": VALUES.T,
    "every other": VALUES[:, ::2, :, 1::2, ::3],
    "offset": VALUES.reshape(-1)[3:],
    "reversed": VALUES[..., ::-1],
    "broadcast": np.broadcast_to(VALUES[0, 0, 0, 0], (5, 6)),
    "f64 transposed": VALUES.astype(np.float64).T,
    "bf16 strided": VALUES.astype(ml_dtypes.bfloat16)[..., 1:],
    "f16 offset": VALUES.astype(np.float16).reshape(-1)[1:],
    "big-endian": VALUES.astype(">f4"),
    "big-endian f16": VALUES.astype(">f2"),
    "misaligned": misaligned(),
    "field": np.rec.fromarrays([VALUES[0, 0, 0, 0], np.zeros(6, np.uint8)])["f0"],
    "scalar": np.float32(0.3),
    "list": [0.1, 0.2],
    "empty": np.zeros((0, 32), np.float32),
    "no columns": VALUES[..., :0],
}


@pytest.mark.parametrize("backend", ["reference", "cpu", "wgpu"])
@pytest.mark.parametrize("x", VIEWS.values(), ids=VIEWS)
def test_any_numpy_view(x, backend):
    codes = samebits.cast(x, "e4m3", backend=backend)
    assert type(codes) is np.ndarray and codes.flags.writeable
    np.testing.assert_array_equal(codes, codes_by_ml_dtypes(x), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float16])
def test_every_kernel_takes_memory_at_an_odd_element(dtype):
    flat = np.random.default_rng(1).standard_normal(1 + 70 * 96).astype(dtype)
    odd = flat[1:].reshape(70, 96)

    def results(x):
        blocks = [
            samebits.quantize(x, block=block, scale_rule="pow2")
            for block in ("tensor", "1x32", "32x1")
        ]
        loss = samebits.cross_entropy(x, np.arange(70))
        return [
            *(q.codes for q in blocks),
            samebits.gemm(x, x),
            samebits.gemm(x, x, transpose_a=True, transpose_b=True),
            *loss,
        ]

    for found, expected in zip(results(odd), results(odd.copy()), strict=True):
        assert found.tobytes() == expected.tobytes()


def test_results_are_of_the_inputs_kind():
    expected = codes_by_ml_dtypes(VALUES.T)
    tensor = torch.from_numpy(VALUES).requires_grad_().permute(4, 3, 2, 1, 0)
    for x in (tensor, jnp.asarray(VALUES.T)):
        codes = samebits.cast(x, "e4m3")
        assert type(codes) is type(x)
        np.testing.assert_array_equal(np.asarray(codes), expected)
    as_fp8 = torch.from_numpy(expected).view(torch.float8_e4m3fn)
    assert torch.equal(samebits.decode(as_fp8, out=torch.bfloat16), as_fp8.bfloat16())
    assert samebits.decode(expected, "e4m3", out="bf16").dtype == ml_dtypes.bfloat16
    assert samebits.decode(jnp.asarray(expected), "e4m3", out="bf16").dtype == jnp.bfloat16


def test_an_object_with_only_dlpack():
    class Bare:
        __dlpack__ = staticmethod(VALUES.T.__dlpack__)
        __dlpack_device__ = staticmethod(VALUES.__dlpack_device__)

    np.testing.assert_array_equal(samebits.cast(Bare(), "e4m3"), codes_by_ml_dtypes(VALUES.T))


@pytest.mark.parametrize("order", "<>")
def test_ml_dtypes_in_either_byte_order(order):
    native = np.array([1, 2, -3.5], ml_dtypes.bfloat16)
    x = native.view(np.uint16).astype(f"{order}u2").view(native.dtype.newbyteorder(order))
    codes = samebits.cast(x)
    np.testing.assert_array_equal(codes, codes_by_ml_dtypes(native))
    as_fp8 = codes.view(np.dtype(ml_dtypes.float8_e4m3fn).newbyteorder(order))
    np.testing.assert_array_equal(samebits.decode(as_fp8), [1, 2, -3.5])


def test_a_jax_array_on_a_device_that_dlpack_lacks(monkeypatch):
    def refuse(*_, **__):
        raise BufferError("__dlpack__ device only supported for CPU and GPU, got platform: tpu")

    x = jnp.asarray(VALUES)
    for method in ("__dlpack_device__", "__dlpack__"):
        monkeypatch.setattr(type(x), method, refuse)
    codes = samebits.cast(x)
    assert type(codes) is type(x)
    np.testing.assert_array_equal(codes, codes_by_ml_dtypes(VALUES))


def test_a_tensor_subclass_is_read_only_if_its_memory_holds_its_values():
    class Tagged(torch.Tensor):
        pass

    x = torch.from_numpy(VALUES)
    negated = torch.complex(x, -x).conj().imag
    for each in (x.as_subclass(Tagged), torch.nn.Parameter(x), negated):
        np.testing.assert_array_equal(samebits.cast(each), codes_by_ml_dtypes(VALUES))
    with pytest.raises(samebits.Error, match="MXTensor cannot be read"):
        samebits.cast(MXTensor.to_mx(torch.ones(32, 32, device="cpu"), torch.float8_e4m3fn))


@pytest.mark.parametrize("wrap", [lambda x: x, torch.from_numpy], ids=["numpy", "torch"])
def test_host_arrays_are_lent_and_then_let_go(wrap):
    array = np.zeros(4, np.float32)
    call, alive = Call(None), weakref.ref(array)
    lent = call.take(wrap(array))
    array[1] = 7
    del array
    assert alive() is not None
    np.testing.assert_array_equal(call.give(lent), [0, 7, 0, 0])
    del lent
    gc.collect()
    assert alive() is None


def test_numpy_copies_neither_input_nor_result():
    x = np.ones(1 << 22, np.float32)
    x.flags.writeable = False
    tracemalloc.start()
    codes = samebits.cast(x, "e4m3")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20 and not codes.flags.owndata and (codes == 0x38).all()


def test_other_threads_run_during_a_call():
    x, events = np.ones((300, 300), np.float32), []

    def multiply():
        events.append("started")
        samebits.gemm(x, x, backend="reference")
        events.append("finished")

    # With this interval, only a call that lets go of the GIL lets this thread on.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker = threading.Thread(target=multiply)
        worker.start()
        seen = list(events)
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen == ["started"] and events == ["started", "finished"]


def test_numpy_is_the_only_dependency_and_a_forked_child_computes():
    program = """
import os, sys
sys.modules.update(torch=None, jax=None, ml_dtypes=None)
import numpy as np, samebits
x = np.ones((512, 512), np.float32)
samebits.gemm(x, x)
if os.fork() == 0:
    os._exit(int(samebits.gemm(x, x).sum() == 512**3) + 6)
print(os.waitstatus_to_exitcode(os.wait()[1]))
try:
    samebits.gemm(x, x, out="bf16")
except samebits.Error as error:
    print(error)
"""
    assert run_python(program) == "7\nNumPy has no bf16 of its own; pip install ml_dtypes"


def test_flush_to_zero_elsewhere_changes_no_bit():
    program = """
import numpy as np, samebits, torch
tiny, halves = np.full((700, 700), 1e-40, np.float32), np.eye(700, dtype=np.float32) / 2
expected = (tiny / 2).tobytes()
assert torch.set_flush_denormal(True)
print(samebits.gemm(tiny, halves).tobytes() == expected, (tiny / 2).any())
"""
    assert run_python(program) == "True False"


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: samebits.cast(VALUES, "e4m4"), ValueError, 'format is "e4m4"; expected one of'),
        (lambda: samebits.cast(VALUES, "e4m3", backend="gpu"), ValueError, 'backend is "gpu"'),
        (lambda: samebits.set_backend("wgpu:99"), RuntimeError, "no such device"),
        (lambda: samebits.cast(np.arange(3), "e4m3"), TypeError, "x is i64"),
        (lambda: samebits.cast(np.zeros(3, np.int16), "e4m3"), TypeError, "i16"),
        (lambda: samebits.cast("text", "e4m3"), TypeError, "cannot be read"),
        (lambda: samebits.cast(torch.eye(2).to_sparse(), "e4m3"), TypeError, "sparse"),
        (lambda: samebits.cast(np.ma.masked_less(VALUES, 0)), TypeError, "masked"),
        (lambda: samebits.decode(np.zeros(3, np.uint8)), TypeError, "expected FP8"),
        (lambda: samebits.gemm(VALUES, VALUES.T), ValueError, "K is 6 for one and 2"),
        (lambda: samebits.gemm(VALUES, VALUES, split_k=-1), ValueError, "split_k is -1"),
        (lambda: samebits.dequantize(VALUES), TypeError, "expected a Quantized"),
        (lambda: samebits.cross_entropy(VALUES[0, 0, 0], [0, 1, 6, 2]), ValueError, "row 2 is 6"),
        (
            lambda: samebits.cast(np.broadcast_to(VALUES[0, 0, 0, 0, 0], (1 << 24, 1 << 24))),
            MemoryError,
            "out of memory",
        ),
    ],
)
def test_errors_name_the_cause_and_leave_the_device_working(call, kind, message):
    with pytest.raises(samebits.Error, match=message) as raised:
        call()
    assert isinstance(raised.value, kind)
    assert samebits.cast(np.float32(1), "e4m3") == 0x38


def test_devices():
    assert samebits.devices()[:3] == ["reference", "cpu", "wgpu"]
