"""Threads and forks. Each program has its own process, so that a hang fails only its test."""

import sys

import pytest
from helpers import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they fork, and read /proc")

PRELUDE = """
import os, signal, tempfile, threading, traceback, warnings
from concurrent.futures import ThreadPoolExecutor
os.environ["SAMEBITS_BACKEND"] = "cpu"
import numpy as np, samebits
from samebits import debug

warnings.simplefilter("ignore", DeprecationWarning)
x = np.random.default_rng(0).standard_normal((256, 256), np.float32)

def product(_=None):
    return samebits.gemm(x, x).tobytes()

def passes_in_child(check):
    child = os.fork()
    if child == 0:
        signal.alarm(60)
        try:
            os._exit(0 if check() else 1)
        except BaseException:
            traceback.print_exc()
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0

def repeat_in_thread(work):
    def loop():
        while not stop.is_set():
            work()
    threads.append(threading.Thread(target=loop, daemon=True))
    threads[-1].start()

def start_debugging(feature):
    with open(f"{folder.name}/debug.yaml", "w") as config:
        config.write("a: {enabled: True, layers: {layer_types: [all]}, ")
        config.write("transformer_engine: {" + feature + "}}")
    debug.initialize(config.name, log_dir=folder.name)

def refusal(call):
    try:
        call()
    except samebits.Error as error:
        return str(error)
    return ""

stop, threads, folder = threading.Event(), [], tempfile.TemporaryDirectory()
"""
ENDING = """
stop.set()
for thread in threads:
    thread.join()
print("passed")
"""


def assert_passes(program):
    assert run_python(PRELUDE + program + ENDING) == "passed"


def test_a_warning_comes_from_the_call_that_caused_it():
    assert_passes("""
heard = []
warnings.simplefilter("always", samebits.Warning)
warnings.showwarning = lambda *_: heard.append(threading.current_thread())
for _ in range(3):
    repeat_in_thread(lambda: samebits.cast(x[0], "e4m3"))
for _ in range(100):
    debug.initialize(log_dir=folder.name)
    debug.end_debug()
assert heard == [threading.main_thread()] * 100
""")


def test_children_of_a_busy_parent_compute_from_six_threads():
    assert_passes("""
expected = product()
for _ in range(2):
    repeat_in_thread(product)

def six_threads():
    with ThreadPoolExecutor(6) as pool:
        return set(pool.map(product, range(12))) == {expected}

for _ in range(10):
    passes_in_child(six_threads)
passes_in_child(lambda: six_threads() and passes_in_child(six_threads) is None)
""")


def test_a_child_needs_no_lock_that_a_thread_of_its_parent_holds():
    assert_passes("""
import torch, samebits.torch as te
torch.set_num_threads(1)
layer, rows = te.Linear(256, 8), torch.from_numpy(x)

def output(_=None):
    with torch.no_grad(), te.autocast():
        return layer(rows).numpy().tobytes()

plain = output()
start_debugging("FakeQuant: {gemms: [fprop], quant_format: FP8E5M2}, LogTensorDigest: {}")
log = f"{folder.name}/samebits_logs/rank-0.jsonl"
expected = output()
assert expected != plain
debug.end_debug()

# A step holds the session's lock while it writes, and nobody reads this pipe yet.
os.remove(log)
os.mkfifo(log)
pipe = os.open(log, os.O_RDWR | os.O_NONBLOCK)
try:
    while True:
        os.write(pipe, bytes(4096))
except BlockingIOError:
    pass
start_debugging("FakeQuant: {gemms: [fprop], quant_format: FP8E5M2}, LogTensorDigest: {}")
with te.autocast():
    layer(rows)
stepping = threading.Thread(target=debug.step)
stepping.start()
stepping.join(0.5)
assert stepping.is_alive()

def six_threads():
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(output, range(12))) == {expected}
    assert "before the process was forked" in refusal(debug.step)
    debug.end_debug()
    return output() == plain

try:
    passes_in_child(six_threads)
finally:
    os.read(pipe, 1 << 20)
    stepping.join()
""")


def test_only_the_process_that_took_the_logs_frees_them():
    assert_passes("""
start_debugging("LogTensorDigest: {}")

def ends_its_copy():
    debug.end_debug()
    return "another debug session" in refusal(lambda: start_debugging("LogTensorDigest: {}"))

passes_in_child(ends_its_copy)

waiting, release = os.pipe()
worker = os.fork()
if worker == 0:
    os.close(release)
    os._exit(len(os.read(waiting, 1)))
debug.end_debug()
start_debugging("LogTensorDigest: {}")
os.close(release)
os.waitpid(worker, 0)
""")


def test_a_child_is_refused_the_wgpu_device_of_its_parent():
    assert_passes("""
on = lambda backend: samebits.cast(x, "e4m3", backend=backend).tobytes()
expected = on("wgpu")
passes_in_child(lambda: "spawn" in refusal(lambda: on("wgpu")) and on("cpu") == expected)
""")


def test_threads_that_fail_to_start_are_tried_again():
    assert_passes("""
import resource
os.environ["RUST_MIN_STACK"] = str(1 << 30)
os.environ["RAYON_NUM_THREADS"] = "2"
with open("/proc/self/statm") as sizes:
    used = int(sizes.read().split()[0]) * resource.getpagesize()
limits = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 29), limits[1]))
for _ in range(2):
    assert "cannot start its threads" in refusal(product)
resource.setrlimit(resource.RLIMIT_AS, limits)
assert product() == samebits.gemm(x, x, backend="reference").tobytes()
""")


ON_PYTORCHS_THREADS = """
os.environ.pop("RAYON_NUM_THREADS", None)
import torch
torch.set_num_threads(2)
tiny = np.tile(x, (2, 2)) * np.float32(1e-21)
others = set(os.listdir("/proc/self/task"))
expected = samebits.gemm(tiny, tiny).tobytes()
ours = set(os.listdir("/proc/self/task")) - others
torch.set_flush_denormal(True)
torch.ones(1 << 20).sum()
"""


def test_kernels_run_on_pytorchs_threads_whatever_their_float_mode():
    assert_passes(f"""{ON_PYTORCHS_THREADS}
def wakings():
    lines = lambda task: open(f"/proc/self/task/{{task}}/status").read().splitlines()
    return [line for task in ours for line in lines(task) if line.startswith("voluntary_ctxt")]

import contextlib, time, samebits.torch
time.sleep(0.5)
before = wakings()
for scope in contextlib.nullcontext(), samebits.torch.exact():
    with scope:
        assert all(samebits.gemm(tiny, tiny).tobytes() == expected for _ in range(10))
assert ours and wakings() == before
passes_in_child(lambda: samebits.gemm(tiny, tiny).tobytes() == expected)
""")


def test_a_child_never_waits_for_the_threads_that_pytorch_had_in_its_parent():
    assert_passes(f"""{ON_PYTORCHS_THREADS}
def imports_late():
    import samebits.torch
    return samebits.gemm(tiny, tiny).tobytes() == expected

passes_in_child(imports_late)
import samebits.torch as te
with te.exact():
    ones = torch.ones(1 << 20)
    assert (ones + ones).sum() == 1 << 21
    passes_in_child(lambda: (ones.clone() + ones).sum() == 1 << 21)
    assert (ones + ones).sum() == 1 << 21
passes_in_child(lambda: torch.get_num_threads() == 2 and (ones + ones).sum() == 1 << 21)
""")


def test_writes_that_overlap_do_not_race_under_exact():
    assert_passes("""
import torch, samebits.torch as te
torch.set_num_threads(4)
places, values = torch.arange(300_000) * 7 % 1000, torch.arange(300_000.0)
with te.exact():
    written = torch.zeros(1000).index_copy(0, places, values)
    assert torch.equal(written[places[-1000:]], values[-1000:])
    window = values.view(2, -1, 50).clone()
    window[:, :-1] = window[:, 1:]
    assert torch.equal(window[:, :-1], values.view(2, -1, 50)[:, 1:])
""")
