"""The package's `samebits` command. The Rust tests cover what each subcommand does."""

import importlib.metadata
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import samebits

COMMAND = [sys.executable, "-m", "samebits"]
TRAIN = [*COMMAND, *"train --backend cpu --steps 100000 --hidden 32 --batch 1 --json".split()]
posix = pytest.mark.skipif(os.name != "posix", reason="it needs signals and a shell")


def run(*arguments, command=COMMAND, **options):
    return subprocess.run(
        [*command, *arguments], capture_output=True, errors="replace", timeout=120, **options
    )


def test_the_script_and_the_module_are_the_command_and_need_no_torch():
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="samebits")
    assert script.value == "samebits.__main__:main"
    assert run("--version").stdout == f"samebits {samebits.__version__}\n"
    ran = run("--help", command=[sys.executable, "-X", "importtime", "-m", "samebits"])
    assert ran.returncode == 0 and "Usage: samebits <COMMAND>" in ran.stdout
    assert "Run a Python script with the same bits on every machine" in ran.stdout
    assert "samebits._native" in ran.stderr and "torch" not in ran.stderr


def test_exit_statuses_and_names_that_are_not_utf8(tmp_path):
    one, other = tmp_path / "one", tmp_path / ("\udcff" if sys.platform == "linux" else "other")
    save_file({"x": np.zeros(2, np.float32)}, one)
    one.rename(other)
    save_file({"x": np.ones(2, np.float32)}, one)
    assert [run("diff", each, other).returncode for each in (other, one)] == [0, 1]
    for ran in (run("diff", one, tmp_path / "absent"), run("--no-such-option")):
        assert (ran.returncode, ran.stdout) == (2, "") and ran.stderr.startswith("error: ")


def test_check_starts_workers_of_the_same_package(tmp_path):
    # Workers must not import from the working folder.
    (tmp_path / "samebits.py").write_text("raise SystemExit(3)")
    script = "import sys; del sys.path[0]; from samebits.__main__ import main; main()"
    options = dict(command=[sys.executable, "-c", script], cwd=tmp_path)
    tests = [sys.executable, "-c", "print('fine')"]
    ran = run("check", "--backend", "cpu", "--only", "tests", "--", *tests, **options)
    assert ran.returncode == 0 and "tests: passed: fine" in ran.stdout, ran.stderr
    report = json.loads((tmp_path / "samebits-check.json").read_text())
    assert [each["name"] for each in report["backends"]] == ["cpu"]


@posix
def test_ctrl_c_ends_a_command_that_does_not_catch_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    # Opening one end waits for the other, so the command has started by then.
    command = [*TRAIN, "--text", pipe]
    with subprocess.Popen(command, preexec_fn=heed_ctrl_c) as child, pipe.open("w"):
        child.send_signal(signal.SIGINT)
        assert child.wait(60) == -signal.SIGINT


def heed_ctrl_c():
    """The tests may have been started with it ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@posix
def test_training_stops_in_good_order_on_ctrl_c_and_warns(tmp_path):
    command = [*TRAIN, "--save", tmp_path / "state"]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    with subprocess.Popen(command, preexec_fn=heed_ctrl_c, **pipes) as child:
        assert json.loads(child.stdout.readline())["step"] == 1
        child.send_signal(signal.SIGINT)
        _, warnings = child.communicate(timeout=60)
    assert child.returncode == 130 and (tmp_path / "state").exists()
    assert warnings.startswith(b"warning: interrupted at step")


@posix
def test_output_that_nobody_reads_is_no_error(tmp_path):
    save_file({"x": np.zeros(2, np.float32)}, file := tmp_path / "x")
    command, (reader, writer) = [*COMMAND, "diff", file, file], os.pipe()
    os.close(reader)
    for each in (command, ["sh", "-c", '"$@" >&- <&-', "sh", *command]):
        ran = subprocess.run(each, stdout=writer, stderr=subprocess.PIPE, timeout=60)
        assert (ran.returncode, ran.stderr) == (0, b"")
    os.close(writer)
