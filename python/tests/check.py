"""Runs `samebits check`, with the Python tests on CUDA tensors as one of its steps.

scripts/gpu-check.sh puts this file beside the binary and the wheels. It takes the options of
`samebits check`, and installs nothing: the wheels are unpacked into a temporary folder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
TESTS = [
    "cuda_tensors.py",
    "cuda_graphs.py",
    "test_modules.py",
    "test_loss.py",
    "test_autocast.py",
    "test_debug.py",
    "test_scaling.py",
]
"""Those that need only PyTorch and NumPy."""
SECONDS_FOR_SPEED = 60


def add_pytorchs_targets(options: list[str], script: Path, environment: dict[str, str]) -> None:
    """Those that compare with PyTorch's speed join the others of the first card."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--report", type=Path, default="samebits-check.json")
    parser.add_argument("--size")
    given, _ = parser.parse_known_args(options)
    report = json.loads(given.report.read_bytes()) if given.report.is_file() else {"backends": []}
    cards = [it for it in report["backends"] if it["name"] == "cuda"]
    if not (cards and isinstance(cards[0].get("targets"), list)):
        return
    size = given.size or ("32" if cards[0]["software_adapter"] else "4096")
    command = ["timeout", str(SECONDS_FOR_SPEED), sys.executable, str(script), "--size", size]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True)
    rows = [json.loads(line) for line in ran.stdout.splitlines()]
    for row in rows:
        print(f"  {row['what']}: {row['value']:.2f}, and the aim is at least {row['at_least']}")
    if ran.returncode:
        why = f"a run of {script.name} that ends well: {ran.stderr[-2000:] or 'it ran out of time'}"
        rows.append({"what": "the speed beside PyTorch", "value": None, "needs": why})
        print(f"  the speed beside PyTorch: not measured; it needs {why}")
    cards[0]["targets"] += rows
    partial = given.report.with_name(given.report.name + ".partial")
    partial.write_text(json.dumps(report, indent=2) + "\n")
    partial.replace(given.report)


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
    import_path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    pytest = [
        "env",
        f"PYTHONPATH={import_path}",
        # For a rehearsal, in which host tensors pose as CUDA tensors.
        "SAMEBITS_EMULATED_HOST_MEMORY=1",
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
    status = subprocess.run(command, env=environment).returncode
    if status < 2:
        add_pytorchs_targets(options, tests / "card.py", environment | {"PYTHONPATH": import_path})
    return status


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory(prefix="samebits-check-") as folder:
            sys.exit(check(Path(folder)))
    except (OSError, zipfile.BadZipFile) as error:
        print(f"error: the check cannot start: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
