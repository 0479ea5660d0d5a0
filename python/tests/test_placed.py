import subprocess
import sys
from pathlib import Path

from helpers import run_python


def test_placed_tensors_and_models():
    tests = Path(__file__).with_name("placed.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-6000:] + ran.stderr[-3000:]


def test_pytorch_has_no_new_device_until_something_is_placed_on_a_gpu():
    program = """
import torch, samebits.torch as te
with te.exact():
    print(te.place(torch.ones(1), "cpu").device, torch._C._get_privateuse1_backend_name())
"""
    assert run_python(program) == "cpu privateuseone"
