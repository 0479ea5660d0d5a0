"""What the release stored still loads whole, and the native module is what its stub says."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import pytest
import torch
from helpers import assert_same, error
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import samebits
import samebits.jax as sj
import samebits.torch as te
from samebits.recipe import DelayedScaling

FILES = Path(__file__).parents[2] / "tests/fixtures/release/files"
RECIPE = DelayedScaling(amax_history_len=4)
RUNS = torch.load(FILES / "pytorch.pt", weights_only=True)


def loaded(name, state):
    if name == "convert":
        plain = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4))
        module = te.convert(plain.bfloat16())
    else:
        module = getattr(te, name)(*RUNS[name]["sizes"], params_dtype=torch.bfloat16)
    module.load_state_dict(state)
    weights = {key: each for key, each in state.items() if not key.endswith("_extra_state")}
    assert_same(dict(sorted(module.named_parameters())), dict(sorted(weights.items())))
    assert bool(RUNS[name]["scaling"]) != name.endswith("Norm")
    for place, expected in RUNS[name]["scaling"].items():
        owner, key = place.split(" ")
        assert_same(vars(module.get_submodule(owner).fp8_meta[key]), expected)
    return module


@pytest.mark.parametrize("name", RUNS)
def test_a_module_and_its_optimizer_go_on(name):
    run = RUNS[name]
    module = loaded(name, run["state"])
    optimizer = te.AdamW(module.parameters())
    optimizer.load_state_dict(run["optimizer"])
    # Not its bits, since the arithmetic has changed. That of AdamW has not.
    with te.autocast(recipe=RECIPE):
        assert error(module.eval()(run["x"]), run["y"]) < 0.02
    for key, parameter in module.named_parameters():
        parameter.grad = run["gradients"][key]
    optimizer.step()
    assert_same(dict(sorted(module.named_parameters())), dict(sorted(run["next"].items())))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_as_the_changelog_says(tmp_path):
    dcp_to_torch_save(FILES / "pytorch-distributed", tmp_path / "state.pt")
    loaded("Linear", torch.load(tmp_path / "state.pt"))


def test_flax_variables_give_the_same_gradients_and_next_state():
    saved = flax.serialization.msgpack_restore((FILES / "flax.msgpack").read_bytes())
    model, x = sj.Dense(4), saved["x"]
    with sj.fp8_autocast(enabled=True, fp8_recipe=RECIPE):
        fresh = model.init(jax.random.key(2), x)
        variables = flax.serialization.from_state_dict(fresh, saved["variables"])
        gradients = jax.grad(lambda variables: (model.apply(variables, x) ** 2).sum())(variables)
    jax.tree.map(np.testing.assert_array_equal, gradients, saved["gradients"])


def test_the_native_module_is_what_its_stub_says(tmp_path):
    # The stub alone, or mypy would read all of PyTorch.
    (stubs := tmp_path / "stubs/samebits").mkdir(parents=True)
    (stubs / "__init__.pyi").touch()
    shutil.copy(Path(samebits.__file__).with_name("_native.pyi"), stubs)
    # PyO3 adds that.
    (tmp_path / "allowed").write_text("samebits._native.__all__")
    ran = subprocess.run(
        [sys.executable, "-m", "mypy.stubtest", "--allowlist=allowed", "samebits._native"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(stubs.parent)},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
