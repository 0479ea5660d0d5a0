import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_a_real_model_is_measured_tuned_and_the_same_on_cpu_and_wgpu(real_model):
    command = [
        sys.executable,
        ROOT / "demos/language_model.py",
        ROOT / "LICENSE-APACHE",
        "--model",
        real_model,
    ]
    tokens = "192" if os.environ.get("SAMEBITS_FULL") == "1" else "64"
    ran = subprocess.run(
        [*command, "--tokens", tokens, "--steps", "2"], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    plain, *fp8 = map(float, re.findall(r"^  .* (\S+)$", ran.stdout, re.MULTILINE))
    # Without a history, delayed scaling is current scaling.
    assert fp8[0] == fp8[1] and len(set(fp8)) == 4
    assert all(0 < abs(each / plain - 1) < 0.25 for each in fp8) and plain < 50
    first, second = map(float, re.findall(r"loss (\S+)", ran.stdout))
    assert second < first
    (cpu, digest), (wgpu, other) = re.findall(r"on (\w+) +([0-9a-f]{16})", ran.stdout)
    assert (cpu, wgpu, digest) == ("cpu", "wgpu", other)


@pytest.mark.skipif(os.environ.get("SAMEBITS_FULL") != "1", reason="a long run, for --full")
def test_a_real_model_is_tuned_to_one_digest_as_on_two_processors(real_model):
    from exact_runs import SECOND_CPU

    def output(settings, *flags):
        command = [sys.executable, ROOT / "demos/same_bits.py", "--model", real_model, *flags]
        return subprocess.check_output(command, env=os.environ | settings, text=True)

    assert output({}) == output(SECOND_CPU)
    assert output({}, "--plain") != output(SECOND_CPU, "--plain")
