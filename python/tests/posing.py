"""Makes PyTorch's host tensors pose as CUDA tensors, for the emulated driver.

PyTorch's own CUDA code cannot run on that driver. With SAMEBITS_EMULATED_HOST_MEMORY=1 our kernels
can reach host memory, and this supplies the rest: the driver's real streams and graphs behind
PyTorch's names, and PyTorch's ops as nodes of those graphs. A tensor is on the card unless it was
made with `device="cpu"`. Whatever would wait for a real card is counted, and fails in a capture.
"""

import contextlib
import ctypes
import functools
import warnings
from ctypes import byref, c_void_p
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from samebits import _cards
from samebits.torch import _captures
from samebits.torch._exact import keys, routing

driver = ctypes.CDLL("libcuda.so.1")
state = SimpleNamespace(stream=0, graph=None, waits=0, sync_mode=0, allocated=[])
aten, BELOW = torch.ops.aten, keys.key(keys.BELOW)


def call(name, *arguments):
    status = getattr(driver, name)(*arguments)
    if status:
        raise RuntimeError(f"{name} has failed with {status}")


def made(name, *rest):
    handle = c_void_p()
    call(name, byref(handle), *rest)
    return handle.value


class Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("kind", ctypes.c_int32),
        ("card", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )

    @classmethod
    def of(cls, capsule):
        pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        return cls.from_address(pointer(capsule, b"dltensor"))


def is_cuda(tensor):
    return not (tensor.is_meta or hasattr(tensor.untyped_storage(), "is_on_host"))


def on_host(tensor):
    tensor.untyped_storage().is_on_host = True
    return tensor


def wait():
    state.waits += 1
    if state.sync_mode:
        raise RuntimeError("called a synchronizing CUDA operation")
    call("cuStreamSynchronize", c_void_p(state.stream))


class Stream:
    def __init__(self, handle=None):
        self.cuda_stream = made("cuStreamCreate", 1) if handle is None else handle

    def wait_stream(self, other):
        event = c_void_p(made("cuEventCreate", 2))
        call("cuEventRecord", event, c_void_p(other.cuda_stream))
        call("cuStreamWaitEvent", c_void_p(self.cuda_stream), event, 0)


@contextlib.contextmanager
def in_stream(stream):
    before, state.stream = state.stream, stream.cuda_stream
    try:
        yield
    finally:
        state.stream = before


class Graph:
    def __init__(self):
        self.kept, self.errors = [], []

    def capture_begin(self, pool=None):
        call("cuStreamBeginCapture_v2", c_void_p(state.stream), 0)
        state.graph = self

    def capture_end(self):
        state.graph, graph = None, c_void_p()
        call("cuStreamEndCapture", c_void_p(state.stream), byref(graph))
        self.executable = c_void_p(made("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0)))

    def replay(self):
        call("cuGraphLaunch", self.executable, c_void_p(state.stream))
        assert not self.errors

    def pool(self):
        return None

    def add(self, work):
        def node(_):
            try:
                with _disable_current_modes(), torch.no_grad():
                    work()
            except Exception as error:
                self.errors.append(error)

        self.kept.append(ctypes.CFUNCTYPE(None, c_void_p)(node))
        call("cuLaunchHostFunc", c_void_p(state.stream), self.kept[-1], None)


@contextlib.contextmanager
def capturing(graph, pool=None, stream=None):
    call("cuCtxSynchronize")
    with in_stream(stream or Stream()):
        graph.capture_begin(pool=pool)
        try:
            yield
        finally:
            graph.capture_end()


def storage(card, size):
    # Kept, since the emulator would take an address that the host has reused for a race.
    state.allocated.append(torch.UntypedStorage(size).fill_(0xFF))
    return state.allocated[-1]


def lend(tensor):
    state.allocated.append(tensor.untyped_storage())
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    Header.of(capsule).kind = 2
    return capsule


def tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def frozen(value):
    """With a count of writes of its own, which a replay leaves alone."""
    if isinstance(value, list | tuple):
        return [frozen(each) for each in value]
    return value.data if isinstance(value, torch.Tensor) else value


def is_for_exact(op):
    """Whether a kernel of `exact()` comes next, and not one of PyTorch's."""
    is_on = keys.is_inside() and not torch._C._dispatch_tls_is_dispatch_key_excluded(BELOW)
    return is_on and keys.has_kernel(op, keys.BELOW) and routing.kind_of(op) != "move"


class Ops(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if (is_ours := op.namespace == "samebits") or is_for_exact(op):
            with self:
                key = torch._C.DispatchKey.CompositeExplicitAutograd if is_ours else BELOW
                return op._op_dk(key, *arguments, **keywords)
        given = tensors_in(arguments, keywords)
        if given and not any(map(is_cuda, given)) and op.overloadpacket is not aten.set_:
            results = op(*arguments, **keywords)
            if op is not aten.lift_fresh.default:
                list(map(on_host, tensors_in(results)))
            return results
        if op.overloadpacket in (aten._local_scalar_dense, aten.equal, aten.nonzero):
            wait()
        is_layout = op.is_view or op.overloadpacket is aten.set_ or "empty" in op.__name__
        if state.graph is None or state.is_making or is_layout or op is aten._unsafe_view.default:
            return op(*arguments, **keywords)
        own = frozen(arguments), {name: frozen(it) for name, it in keywords.items()}
        if op._schema.is_mutable or op is aten._assert_async.msg:
            state.graph.add(lambda: op(*own[0], **own[1]))
            return arguments[0] if op._schema.returns else None
        results = op(*arguments, **keywords)
        outputs = frozen(tensors_in(results))

        def again():
            for out, new in zip(outputs, tensors_in(op(*own[0], **own[1])), strict=True):
                out.copy_(new)

        state.graph.add(again)
        return results


def factory(make, *arguments, device=None, **keywords):
    state.is_making = is_host = isinstance(device, str) and device == "cpu"
    try:
        tensor = make(*arguments, **keywords, device="cpu" if device == "cuda" else device)
    finally:
        state.is_making = False
    return on_host(tensor) if is_host else tensor


def read(method, tensor, *rest):
    if not is_cuda(tensor):
        return method(tensor, *rest)
    wait()
    return method(on_host(tensor.clone()), *rest)


def to(method, tensor, *arguments, **keywords):
    is_moved = any(isinstance(each, torch.device) for each in arguments) and not is_cuda(tensor)
    result = method(tensor, *arguments, **keywords)
    if is_moved:
        wait()
        del (result := result.clone()).untyped_storage().is_on_host
    return result


@contextlib.contextmanager
def as_a_card(patch):
    """`patch` is pytest's `monkeypatch`."""
    call("cuInit", 0)
    call("cuCtxPushCurrent_v2", c_void_p(made("cuDevicePrimaryCtxRetain", 0)))
    state.is_making = False
    # PyTorch finds the emulated driver, and warns that it cannot use it.
    warnings.filterwarnings("ignore", "CUDA initialization")
    modes = {0: 0, "error": 2}
    fork_rng = torch.random.fork_rng
    for owner, names in {
        torch.Tensor: {
            "is_cuda": property(is_cuda),
            "is_cpu": property(lambda tensor: not is_cuda(tensor)),
            "pin_memory": on_host,
            "record_stream": lambda tensor, stream: None,
            "to": functools.partialmethod(functools.partial(to, torch.Tensor.to)),
            "cpu": functools.partialmethod(functools.partial(read, torch.Tensor.cpu)),
            "tolist": functools.partialmethod(functools.partial(read, torch.Tensor.tolist)),
        },
        torch: {
            name: functools.partial(factory, getattr(torch, name))
            for name in ("empty", "zeros", "ones", "tensor", "arange", "randint")
        },
        torch.cuda: {
            "CUDAGraph": type("CUDAGraph", (Graph,), {}),
            "graph": capturing,
            "Stream": Stream,
            "stream": in_stream,
            "current_stream": lambda _=None: Stream(state.stream),
            "device": lambda _: contextlib.nullcontext(),
            "synchronize": lambda: call("cuCtxSynchronize"),
            "is_initialized": lambda: True,
            "current_device": lambda: 0,
            "is_current_stream_capturing": lambda: state.graph is not None,
            "get_sync_debug_mode": lambda: state.sync_mode,
            "set_sync_debug_mode": lambda mode: setattr(state, "sync_mode", modes.get(mode, mode)),
        },
        torch.random: {"fork_rng": lambda devices, **rest: fork_rng([], **rest)},
        _cards: {"of": lambda tensor: _cards._follow(0) if is_cuda(tensor) else None, "lend": lend},
    }.items():
        for name, value in names.items():
            patch.setattr(owner, name, value, raising=False)
    # The engine keeps these two for good.
    _cards.stream, _cards._storage = lambda card: state.stream, storage
    _captures.follow.__wrapped__()
    patch.setattr(_captures, "follow", lambda: None)
    try:
        with Ops():
            yield
    finally:
        call("cuCtxSynchronize")
        call("cuCtxPopCurrent_v2", byref(c_void_p()))
