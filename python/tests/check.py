"""Runs `samebits check`, with the Python tests on CUDA tensors as one of its steps.

scripts/gpu-check.sh puts this file beside the binary and the wheels. It takes the options of
`samebits check`, and installs nothing: the wheels are unpacked into a temporary folder.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
TESTS = [
    "cuda_tensors.py",
    "test_modules.py",
    "test_loss.py",
    "test_autocast.py",
    "test_debug.py",
    "test_scaling.py",
]
"""Those that need only PyTorch and NumPy."""


def check(scratch: Path) -> int:
    packages, tests = scratch / "packages", scratch / "tests"
    for wheel in (HERE / "wheels.txt").read_text().split():
        zipfile.ZipFile(HERE / wheel).extractall(packages)
    zipfile.ZipFile(HERE / "tests.zip").extractall(tests)

    # The home folder may be read-only, and each step is a process that needs the same kernels.
    caches = dict.fromkeys(["SAMEBITS_CUDA_CACHE", "SAMEBITS_WGSL_CACHE"], str(scratch / "kernels"))
    environment = caches | dict(os.environ)
    # The binary looks for NVRTC and cuBLASLt among the wheels of the first Python on the path.
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    import_path = filter(None, [str(packages), os.environ.get("PYTHONPATH")])
    pytest = [
        "env",
        f"PYTHONPATH={os.pathsep.join(import_path)}",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1",
        "SAMEBITS_TEST_GPU=cuda",
        f"SAMEBITS_TEST_TENSORS={os.environ.get('SAMEBITS_TEST_TENSORS', 'cuda')}",
        *[sys.executable, "-m", "pytest", "-q", "--tb=short", f"--basetemp={scratch / 'tmp'}"],
        *[str(tests / name) for name in TESTS],
    ]
    options = sys.argv[1:]
    # Named, so that the lack of either shows in the exit status.
    if not any(option.partition("=")[0] == "--backend" for option in options):
        options = ["--backend", "cuda", "--backend", "wgpu", *options]
    command = [str(HERE / "samebits"), "check", *options, "--", *pytest]
    return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory(prefix="samebits-check-") as folder:
            sys.exit(check(Path(folder)))
    except (OSError, zipfile.BadZipFile) as error:
        print(f"error: the check cannot start: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
