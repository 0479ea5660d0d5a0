"""The functions, the modules and `AdamW` on distributed tensors, with two ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, randn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import samebits
import samebits.torch as te


def functions_read_the_whole_tensor(mesh):
    x = randn(0, 5, 32)
    expected = samebits.gemm(samebits.quantize(x), x)
    placed = [distribute_tensor(x, mesh, [each]) for each in (Replicate(), Shard(0), Shard(1))]
    for each in (*placed, DTensor.from_local(x / 2, mesh, [Partial()])):
        assert_same(samebits.gemm(samebits.quantize(each), each).to_local(), expected)
        with pytest.raises(samebits.Error, match="has no gradient"):
            samebits.decode(samebits.cast(each.requires_grad_()), "e4m3").sum().backward()
    pending = collectives.all_reduce(x / 2, "sum", mesh)
    assert_same(samebits.gemm(samebits.quantize(pending), pending), expected)
    with pytest.raises(samebits.Error, match="DTensor placed as"):
        te.mxfp8_scaling_compute_partial_amax(placed[1], x, x, 32, 32, 0)


def adamw_steps_each_shard(mesh, dtype):
    # The shards are uneven, and one rank has nothing of the last layer.
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 1)).to(dtype)

    whole, sharded = model(), fully_shard(model(), mesh=mesh)
    plain, optimizer = te.AdamW(whole.parameters()), te.AdamW(sharded.parameters())
    pairs = list(zip(whole.parameters(), sharded.parameters(), strict=True))
    for step in range(4):
        sharded(randn(step, 3, 4, dtype=dtype)).sum().backward()
        for parameter, shard in pairs:
            parameter.grad = shard.grad.full_tensor()
            if step == 3:
                shard.grad = DTensor.from_local(parameter.grad / 2, mesh, [Partial()])
        plain.step()
        optimizer.step()
        optimizer.zero_grad()
        weights, state = get_state_dict(sharded, optimizer)
        optimizer = te.AdamW(sharded.parameters())
        set_state_dict(sharded, optimizer, model_state_dict=weights, optim_state_dict=state)
    for parameter, shard in pairs:
        assert_same(shard.full_tensor(), parameter)
        assert optimizer.state[shard]["exp_avg"].placements == shard.placements


def modules_take_dtensors_and_fsdp_frees_their_weights(mesh):
    def model():
        torch.manual_seed(0)
        return te.TransformerLayer(16, 24, 2).eval()

    def step(layer, x):
        with te.autocast(recipe=samebits.recipe.DelayedScaling()):
            loss = te.parallel_cross_entropy(layer(x), torch.ones(4, 2).long(), reduce_loss=True)
        loss.backward()
        return [loss, *(each.grad for each in layer.parameters())]

    whole, sharded, x = model(), model(), randn(0, 4, 2, 16)
    for part in (*sharded.children(), sharded):
        fully_shard(part, mesh=mesh)
    for _ in range(2):
        (loss, *shards), expected = step(sharded, x), step(whole, x)
        assert_same([loss, *(each.full_tensor() for each in shards)], expected)
    layer, rows = te.convert(torch.nn.Linear(16, 16)), distribute_tensor(x, mesh, [Shard(0)])
    expected, found = step(copy.deepcopy(layer), x), step(layer, rows)
    assert_same([found[0].to_local(), *found[1:]], expected)
    assert_same(whole(collectives.all_reduce(x / 2, "sum", mesh)), whole(x))


def run_rank(rank, store):
    torch.set_default_device("cpu")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    functions_read_the_whole_tensor(mesh)
    modules_take_dtensors_and_fsdp_frees_their_weights(mesh)
    for dtype in (torch.float32, torch.bfloat16):
        adamw_steps_each_shard(mesh, dtype)
    dist.destroy_process_group()


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_TEST_TENSORS", "cpu")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
