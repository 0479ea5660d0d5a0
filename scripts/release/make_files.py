"""`make_files.py COMMAND FOLDER` has a release write a small file of each format that it stores.

COMMAND is the release's `samebits`, and its Python package must be the one that is imported.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import flax.serialization
import jax
import safetensors
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict_saver import save

import samebits.debug
import samebits.jax as sj
import samebits.torch as te
from samebits.recipe import DelayedScaling

COMMAND, FOLDER = (Path(each).resolve() for each in sys.argv[1:])
RECIPE = DelayedScaling(amax_history_len=4)
RUN = (
    "--recipe mxfp8 --accumulate hopper --seed 7 --learning-rate 0.5 --hidden 4 --ffn 8 --layers 1 "
    "--heads 2 --kv-heads 1 --sequence 4 --batch 2 --activation swiglu --normalization rmsnorm"
)
DEBUG = """\
all:
  enabled: True
  layers: {layer_name_regex_pattern: "fc1|Layer"}
  transformer_engine:
    LogTensorStats: {enabled: True, stats: [min, max, std], tensors: [weight, activation]}
    LogFp8TensorStats: {enabled: True, stats: [mse], tensors: [weight]}
    LogTensorDigest: {enabled: True, tensors: [weight]}
"""


def run(arguments: str, output: str = "") -> None:
    ran = subprocess.run([COMMAND, *arguments.split()], stdout=subprocess.PIPE, check=True)
    if output:
        Path(output).write_bytes(ran.stdout)


def contents(case: Path) -> set[str]:
    """Its op with each option and tensor that it has, unless the case shows too little."""
    with safetensors.safe_open(case, "pt") as file:
        options = file.metadata()
        tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        is_tiny = max(torch.Size(each.get_shape()).numel() for each in tensors.values()) < 4
        is_empty = any(0 in each.get_shape() for each in tensors.values())
    # Products of wider types have other bits since.
    is_wide = options["op"] == "gemm" and not {"format_a", "format_b"} <= set(options)
    if is_tiny or is_empty or is_wide:
        return set()
    return {f"{options['op']} {name}" for name in [*options, *tensors]}


def cases(scratch: Path) -> None:
    """The smallest of the suite that together have every op, option and tensor."""
    run(f"conform --backend cpu --json --export {scratch}", "conform.json")
    Path("cases").mkdir()
    seen = set[str]()
    for case in sorted(scratch.glob("cases/*"), key=lambda each: (each.stat().st_size, each)):
        if not (new := contents(case) - seen):
            continue
        seen |= new
        shutil.copy(case, "cases")
        # Some ops have only large cases, of which a corner will do.
        if case.stat().st_size > 8000:
            corners = {
                name: each[(slice(16),) * each.ndim].contiguous()
                for name, each in load_file(case).items()
            }
            with safetensors.safe_open(case, "pt") as file:
                save_file(corners, f"cases/{case.name}", file.metadata())
    run(f"eval --out-dir results {' '.join(map(str, Path('cases').iterdir()))}")


def exact(rows: int, columns: int) -> torch.Tensor:
    """Every scheme keeps these values, with scales that differ between its blocks."""
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    codes = torch.where(column % 32 == 0, 448, (row * 5 + column) % 31 - 15)
    return (codes * 0.5 ** (8 + row % 3 + row // 128 + column // 32)).bfloat16()


def checkpoints() -> None:
    save_file({"fc.weight": exact(130, 64), "fc.bias": exact(1, 8)[0]}, "weights.safetensors")
    layer = "model.layers.0"
    shards = {
        "model-00001-of-00002.safetensors": {
            "model.embed_tokens.weight": exact(4, 32),
            f"{layer}.mlp.up_proj.weight": exact(64, 32),
        },
        "model-00002-of-00002.safetensors": {
            f"{layer}.mlp.down_proj.weight": exact(32, 64),
            "model.norm.weight": exact(1, 32)[0],
            "lm_head.weight": exact(4, 32),
        },
    }
    index = {"weight_map": {name: file for file, names in shards.items() for name in names}}
    config = dict(architectures=["LlamaForCausalLM"], model_type="llama", dtype="bfloat16")
    Path("model").mkdir()
    Path("quantized").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))
    for file, tensors in shards.items():
        save_file(tensors, f"model/{file}", {"format": "pt"})
    for layout in ("compressed-tensors", "fp8"):
        for scheme in ("tensor", "row", "block128", "mxfp8"):
            choice, name = f"--scheme {scheme} --layout {layout}", f"quantized/{scheme}.{layout}"
            run(f"quantize weights.safetensors {choice} -o {name}.safetensors")
            if (scheme, layout) in [("block128", "compressed-tensors"), ("mxfp8", "fp8")]:
                run(f"quantize model {choice} -o {name}")

    wide, broken = (
        torch.randn(3, 64) * 8.0 ** -torch.arange(64 * 3).view(3, 64).remainder(9),
        exact(2, 4),
    )
    broken[0, :2] = torch.tensor([torch.nan, torch.inf])
    noisy = {"fc.weight": wide, "broken.weight": broken, "embed.weight": torch.randn(2, 8).half()}
    save_file(noisy, "noisy.safetensors")
    run("inspect noisy.safetensors --json", "inspect.json")


def training() -> None:
    """The logs have step 2 twice, since the run goes on twice from its state."""
    Path("text.txt").write_text("the same bits on every machine, " * 8 + "\n")
    Path("debug.yaml").write_text(DEBUG)
    train = "train --text text.txt --debug-config debug.yaml --log-dir logs --sample 4 --json"
    run(f"{train} {RUN} --steps 2 --save state.safetensors")
    run(f"{train} --resume state.safetensors --steps 4")
    run(f"{train} --resume state.safetensors --steps 3", "train.json")
    run("report logs -o report.html")

    os.environ["RANK"] = "1"
    samebits.debug.initialize("debug.yaml", log_dir="logs-not-finite")
    with te.autocast(recipe=RECIPE):
        te.Linear(2, 2)(torch.tensor([[torch.inf, -torch.inf]]))
    samebits.debug.step()
    samebits.debug.end_debug()
    del os.environ["RANK"]


def reports() -> None:
    run("check --backend cpu --size 32 --report check.json")
    run("bench --backend cpu --size 32 --only cast --json", "bench.json")
    run("demo --backend cpu --weights weights.safetensors --json", "demo.json")
    run("devices --json", "devices.json")


def trained(module: torch.nn.Module) -> dict[str, Any]:
    """What a user saves after two steps, and what comes of it in the third."""
    optimizer, x = te.AdamW(module.parameters(), 0.01), torch.randn(3, 1, 4).bfloat16()
    for step in range(3):
        saved = io.BytesIO()
        owners = [
            (name, each) for name, each in module.named_modules() if hasattr(each, "fp8_meta")
        ]
        scaling = {
            f"{name} {key}": vars(each)
            for name, owner in owners
            if owner is module or isinstance(module, torch.nn.Sequential)
            for key, each in owner.fp8_meta.items()
        }
        torch.save((module.state_dict(), optimizer.state_dict()), saved)
        optimizer.zero_grad()
        with te.autocast(recipe=RECIPE):
            y = module.eval()(x := x * (3 - step))
        y.square().sum().backward()
        optimizer.step()
    state, optimizer_state = torch.load(io.BytesIO(saved.getvalue()))
    return dict(
        state=state,
        optimizer=optimizer_state,
        scaling=scaling,
        x=x,
        y=y.detach(),
        gradients={name: each.grad for name, each in module.named_parameters()},
        next={name: each.detach() for name, each in module.named_parameters()},
    )


def pytorch() -> None:
    sizes = dict(Linear=(4, 4), LayerNormLinear=(4, 4), LayerNormMLP=(4, 8), LayerNorm=(4,))
    sizes |= dict(RMSNorm=(4,), MultiheadAttention=(4, 2), TransformerLayer=(4, 8, 2))
    runs = {
        name: trained(getattr(te, name)(*each, params_dtype=torch.bfloat16)) | {"sizes": each}
        for name, each in sizes.items()
    }
    plain = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4)).bfloat16()
    torch.save(runs | {"convert": trained(te.convert(plain))}, "pytorch.pt")
    save(runs["Linear"]["state"], checkpoint_id="pytorch-distributed")


def flax_variables() -> None:
    """Those after one step, and the gradients of the next, which hold its next state."""
    model: Any = sj.Dense(4)
    x = jax.random.normal(jax.random.key(0), (3, 4))
    gradient = jax.grad(lambda variables, x: (model.apply(variables, x) ** 2).sum())
    with sj.fp8_autocast(enabled=True, fp8_recipe=RECIPE):
        variables = model.init(jax.random.key(1), x)
        variables["fp8_metas"] = gradient(variables, 2 * x)["fp8_metas"]
        saved = dict(variables=variables, x=x, gradients=gradient(variables, x))
    Path("flax.msgpack").write_bytes(flax.serialization.to_bytes(saved))


FOLDER.mkdir()
os.chdir(FOLDER)
# No GPU, so that nothing tells of this machine's.
os.environ |= dict(SAMEBITS_BACKEND="cpu", WGPU_BACKEND="noop", CUDA_VISIBLE_DEVICES="")
torch.manual_seed(0)
with tempfile.TemporaryDirectory() as folder:
    cases(Path(folder))
for make in (checkpoints, training, reports, pytorch, flax_variables):
    make()
