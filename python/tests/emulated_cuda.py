"""CUDA arrays of another library, on the emulated driver. PyTorch itself cannot run on that."""

import functools
import subprocess
import warnings
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, five_modules, gradients, randn, run_python
from posing import Header, Stream, call

import samebits
import samebits.torch as te


class Library:
    """It works on the second card, in a stream of its own."""

    def __init__(self):
        context, stream = c_void_p(), c_void_p()
        call("cuInit", 0)
        call("cuDevicePrimaryCtxRetain", byref(context), 1)
        call("cuCtxPushCurrent_v2", context)
        call("cuStreamCreate", byref(stream), 1)
        self.stream, self.told = stream.value, []

    def from_dlpack(self, exported):
        capsule = exported.__dlpack__(stream=self.stream)
        header = Header.of(capsule)
        assert (header.kind, header.card) == exported.__dlpack_device__() == (2, 1)
        result = np.empty(
            header.shape[: header.ndim], f"{'iuf'[header.dtype[0]]}{header.dtype[1] // 8}"
        )
        call(
            "cuMemcpyDtoHAsync_v2",
            c_void_p(result.ctypes.data),
            c_uint64(header.data),
            c_size_t(result.nbytes),
            c_void_p(self.stream),
        )
        call("cuStreamSynchronize", c_void_p(self.stream))
        return result


class Array:
    """A copy of `base` on the card, seen as `view` sees it."""

    def __init__(self, library, base, view):
        self.library, self.view, address = library, view, c_uint64()
        call("cuMemAlloc_v2", byref(address), c_size_t(base.nbytes))
        call(
            "cuMemcpyHtoDAsync_v2",
            address,
            c_void_p(base.ctypes.data),
            c_size_t(base.nbytes),
            c_void_p(library.stream),
        )
        self.address = address.value + view.ctypes.data - base.ctypes.data

    def __array_namespace__(self):
        return self.library

    def __dlpack_device__(self):
        return 2, 1

    def __dlpack__(self, stream, producer=None):
        self.library.told.append(stream)
        Stream(stream).wait_stream(Stream(self.library.stream if producer is None else producer))
        capsule = self.view.__dlpack__()
        header = Header.of(capsule)
        header.data, header.kind, header.card = self.address, 2, 1
        return capsule


BASE = randn(0, 40, 70).numpy()


@pytest.mark.parametrize("view", [BASE, BASE[1:], BASE.T, BASE[::3, 5:]])
@pytest.mark.parametrize("backend", [None, "cpu", "cuda:0"])
def test_arrays_stay_on_their_card_and_streams_are_ordered(view, backend, monkeypatch):
    monkeypatch.delenv("SAMEBITS_BACKEND")
    library = Library()
    x = Array(library, BASE, view)
    found = samebits.gemm(x, x, backend=backend)
    assert found.tobytes() == samebits.gemm(view, view, backend="reference").tobytes()
    assert library.told == [samebits._native.Device("cuda:1").stream] * 2
    assert samebits._arrays.Call(x).device.name == "cuda:1"


def test_a_result_waits_in_the_consumers_own_stream():
    library = Library()
    x = Array(library, BASE, BASE)
    x.__dlpack__(samebits._native.Device("cuda:1").stream)
    call("cuStreamDestroy_v2", c_void_p(library.stream))
    # The legacy stream stands in as the producer's.
    x.__dlpack__ = functools.partial(x.__dlpack__, producer=0)
    with pytest.raises(samebits.Error, match="order two streams"):
        samebits.cast(x, backend="cuda")


def test_a_module_gives_the_bits_of_the_cpu():
    def run(backend):
        samebits.set_backend(backend)
        layer = five_modules()[4]
        with te.autocast(recipe=samebits.recipe.DelayedScaling(accumulate="hopper")):
            y = layer(randn(0, 5, 2, 32))
        y.square().sum().backward()
        return [y, *gradients(layer), layer.state_dict()]

    assert_same(run("cuda"), run("cpu"))


def test_each_rank_opens_its_own_card_alone(monkeypatch):
    program = """
import ctypes, samebits, samebits.torch as te, torch

def show_open_cards():
    driver, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    driver.cuInit(0)
    for card in range(2):
        assert not driver.cuDevicePrimaryCtxGetState(card, *map(ctypes.byref, (flags, active)))
        print(active.value, end=" ")

for backend in (None, "cuda:1", "cuda"):
    samebits.set_backend(backend)
    assert te.is_fp8_available() and te.is_mxfp8_available()
show_open_cards()
# As torch.cuda.set_device(1) leaves it.
torch.cuda.is_initialized, torch.cuda.current_device = lambda: True, lambda: 1
for backend in (None, "cuda"):
    samebits.set_backend(backend)
    samebits.cast(torch.ones(1))
show_open_cards()
"""
    monkeypatch.delenv("SAMEBITS_BACKEND")
    assert run_python(program) == "0 0 0 1"
    monkeypatch.setenv("SAMEBITS_BACKEND", "cuda:2")
    assert "the last CUDA card is cuda:1" in te.is_fp8_available(return_reason=True)[1]


@pytest.mark.parametrize(
    "fault", [("SAMEBITS_EMULATED_DEFECT", "idle:cast"), ("SAMEBITS_CUDA_LIBRARIES", "nowhere")]
)
def test_auto_passes_over_the_card_of_a_rank_as_over_any(fault, monkeypatch, tmp_path):
    monkeypatch.delenv("SAMEBITS_BACKEND")
    monkeypatch.setenv("SAMEBITS_CUDA_CACHE", str(tmp_path))
    monkeypatch.setenv("WGPU_BACKEND", "noop")
    monkeypatch.setenv(*fault)
    program = """
import samebits, warnings
samebits._backend._card_of_this_rank = lambda: 1
warnings.showwarning = lambda message, *_: print(str(message).split(": ")[0])
print(samebits.cast([1.0]), samebits.cast([2.0]))
"""
    assert run_python(program).splitlines() == ["skipping cuda:1", "skipping cuda", "[56] [64]"]


def test_advice_on_speed_fails_no_test_on_another_chip(monkeypatch):
    monkeypatch.setenv("SAMEBITS_EMULATED_SM", "89")
    program = """
import numpy as np, samebits, warnings
warnings.showwarning = lambda message, *_: print(message)
small, large = (samebits.quantize(np.ones((n, n), "f4"), backend="cpu") for n in (16, 512))
samebits.gemm(small, small, accumulate="hopper", backend="cuda")
samebits.gemm(large, large, accumulate="f32", backend="cuda")
"""
    emulated, reminder = run_python(program).splitlines()
    assert "hopper is emulated" in emulated and "the f32 profile" in reminder
    for notice in (emulated, reminder):
        warnings.warn(notice, samebits.Warning, stacklevel=1)
    with pytest.raises(samebits.Warning):
        warnings.warn("cuda: using the slower emulating kernel", samebits.Warning, stacklevel=1)


def test_the_oldest_nvrtc_leaves_pythons_encoding_alone(monkeypatch, tmp_path):
    script = Path(__file__).parents[2] / "scripts/cuda-sdk.sh"
    sdk = subprocess.check_output([script, "oldest"], text=True).strip()
    monkeypatch.setenv("SAMEBITS_CUDA_LIBRARIES", f"{sdk}/nvidia/cuda_nvrtc/lib")
    monkeypatch.setenv("SAMEBITS_CUDA_CACHE", str(tmp_path))
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    program = """
import locale, samebits
print(samebits.cast([1.0], backend="cuda"), locale.getpreferredencoding(False))
"""
    assert run_python(program) == "[56] UTF-8"


def test_a_whole_model_has_its_digest_under_exact():
    from test_exact_models import FULL, GOLDEN, RUNS, train

    for run in RUNS if FULL else ["gpt2"]:
        with te.exact("cuda"):
            assert train(run) == GOLDEN[run]


def test_traffic_counts_what_a_call_moves():
    x = np.ones(1000, np.float32)
    samebits.cast(x, backend="cuda")
    before = samebits.traffic("cuda")
    samebits.cast(x, backend="cuda")
    moved = {name: count - before[name] for name, count in samebits.traffic("cuda").items()}
    assert moved == dict(uploaded=4000, downloaded=1000, launches=1, waits=1)


def test_without_pytorchs_cuda_a_placed_model_stays_on_the_card():
    program = """
import torch, samebits, samebits.torch as te
def gradient(backend):
    torch.manual_seed(0)
    model = te.place(torch.nn.Embedding(8, 64), backend)
    model(torch.arange(8).flip(0).to(model.weight.device)).tril().sin().sum().backward()
    return model.weight.grad
with te.exact():
    found = gradient("cuda:1")
    launches = samebits.traffic("cuda:1")["launches"]
    print(found.device, launches > 0, found.cpu().equal(gradient("cpu")))
"""
    assert run_python(program) == "samebits:0 True True"
