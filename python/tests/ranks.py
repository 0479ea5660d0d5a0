"""Checks that every rank runs. Run as: ranks.py SUITE STORE RANK RANKS FOLDER."""

import contextlib
import copy
import datetime
import gc
import json
import os
import socket
import sys
import threading
import time
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import RECIPES, assert_same, gradients, randn
from torch.nn.parallel import DistributedDataParallel

import samebits
import samebits.torch as te
from samebits.recipe import DelayedScaling
from samebits.torch import _meeting


def delayed(group=None, **options):
    return te.autocast(recipe=DelayedScaling(**options), amax_reduction_group=group)


def linear(seed=0):
    torch.manual_seed(seed)
    return te.Linear(2, 2)


def run(layer, scale):
    """On an input whose own amax gives that scale."""
    return layer(torch.full((2,), 448.0 / scale))


def scales(*layers):
    return [layer.fp8_meta["scaling_fwd"].scale[0].item() for layer in layers]


def assert_in_step(rank, ranks):
    layer = linear(99)
    with delayed():
        run(layer, 64 >> rank)
    assert scales(layer) == [64 >> ranks - 1]


def assert_same_on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    assert_same(value, values[0])


def cuts(total, rank, ranks):
    """This rank's part of uneven ones, and then of parts of which one is empty."""
    for edges in {2: [[0, 37], [0, 0]], 3: [[0, 37, 50], [0, 45, 45]]}[ranks]:
        yield slice(*[*edges, total][rank : rank + 2])


def check_vocabulary_parallel_loss(rank, ranks, folder):
    target = torch.tensor([[0, 36, 37], [-100, 999, 45]])
    for dtype, reduce_loss in [(torch.float32, False), (torch.bfloat16, True)]:
        whole = (randn(0, 2, 3, 1000, dtype=dtype) * 4).requires_grad_()
        expected = te.parallel_cross_entropy(whole, target, 0.1, reduce_loss)
        incoming = randn(1, *expected.shape)
        expected.backward(incoming)
        for cut in cuts(1000, rank, ranks):
            own = whole.detach()[..., cut].requires_grad_()
            loss = te.parallel_cross_entropy(own, target, 0.1, reduce_loss, dist.group.WORLD)
            loss.backward(incoming)
            assert_same([loss, own.grad], [expected, whole.grad[..., cut]])


def check_amax_reduction(rank, ranks, folder):
    pair = dist.new_group([0, ranks - 1])
    for group in (None, pair) if rank in (0, ranks - 1) else (None,):
        place, size = dist.get_rank(group), dist.get_world_size(group)
        for cut in cuts(60, place, size):
            torch.manual_seed(0)
            alone, shared = te.LayerNormMLP(16, 24), te.LayerNormMLP(16, 24)
            shared.load_state_dict(alone.state_dict())
            for step in range(3):
                x, dy = randn(step, 60, 16), randn(9 + step, 60, 16)
                # Without history a shard is scaled by its own amax, so all start on the whole.
                rows = cut if step else slice(None)
                with delayed(reduce_amax=False):
                    expected = alone(x)
                with delayed(group):
                    found = shared(x[rows])
                expected.backward(dy)
                found.backward(dy[rows])
                assert_same([found, shared.state_dict()], [expected[rows], alone.state_dict()])


def check_ranks_that_run_different_experts(rank, ranks, folder):
    for seeds in [range(ranks), [0] * ranks, range(10 * rank, 10 * rank + ranks)]:
        first = linear(50 + seeds[0])
        spare = copy.deepcopy(first) if rank == 0 else None
        experts = [linear(seed) for seed in seeds]
        with delayed():
            run(experts[rank], 64 >> rank)
        assert scales(*experts) == [64, 32, 16][:ranks]
        assert rank or not spare.fp8_meta


def check_experts_that_differ_by_rank(rank, ranks, folder):
    shared, expert = linear(), linear(1 + rank)
    with delayed():
        run(shared, 64 >> rank), run(expert, 64 >> rank)
    assert scales(shared, expert) == [64 >> ranks - 1, 64 >> rank]


def check_a_copy_that_one_rank_runs(rank, ranks, folder):
    layer = linear()
    teacher = copy.deepcopy(layer) if rank == 0 else None
    with delayed():
        run(layer, 64 >> rank)
        if rank == 0:
            run(teacher, 2)
    assert scales(layer) == [64 >> ranks - 1]
    assert rank or scales(teacher) == [2]


def check_a_model_that_one_rank_builds(rank, ranks, folder):
    extra = linear(20) if rank == 0 else None
    experts = [linear(21 + place) for place in range(ranks)]
    with delayed():
        run(experts[rank], 64 >> rank)
        if rank == 0:
            run(extra, 2)
    assert scales(*experts) == [64, 32, 16][:ranks]
    assert rank or scales(extra) == [2]


def check_master_weights(rank, ranks, folder):
    for recipe in RECIPES.values():
        for cut in cuts(40 * 70, rank, ranks):
            torch.manual_seed(0)
            masters, whole = (
                [randn(0, 70, 40), randn(1, 40, 70)],
                te.LayerNormMLP(40, 70, params_dtype=torch.bfloat16),
            )
            sharded, x = copy.deepcopy(whole), randn(2, 9, 40, dtype=torch.bfloat16)
            whole.load_state_dict(
                {"fc1_weight": masters[0], "fc2_weight": masters[1]}, strict=False
            )
            shards = [master.flatten()[cut] if cut.stop > cut.start else None for master in masters]
            results = []
            for layer in (whole, sharded):
                with te.autocast(recipe=recipe):
                    if layer is sharded:
                        copies = te.cast_master_weights_to_fp8(
                            [layer.fc1_weight, layer.fc2_weight],
                            shards,
                            [cut.start] * 2,
                            dist.group.WORLD,
                        )
                    y = layer(x)
                y.square().sum().backward()
                results.append([y, *gradients(layer), layer.get_extra_state()])
            assert_same(*results)
            assert_same(sharded.fc2_weight, samebits.dequantize(copies[1][0], "bf16"))
            if recipe.mxfp8():
                expected = [
                    samebits.quantize(whole.fc1_weight, block=block, scale_rule="e8m0-ceil")
                    for block in ("1x32", "32x1")
                ]
                assert_same(
                    [[q.codes, q.scale] for q in copies[0]], [[q.codes, q.scale] for q in expected]
                )
    # A weight that has changed is quantized again.
    sharded.fc1_weight.data.mul_(2)
    with te.autocast(recipe=recipe):
        assert not torch.equal(sharded(x), y)


def check_distributed_data_parallel(rank, ranks, folder):
    torch.manual_seed(rank)
    layer = te.TransformerLayer(16, 24, 2, hidden_dropout=0, attention_dropout=0)
    model, optimizer = DistributedDataParallel(layer), te.AdamW(layer.parameters(), 1e-2)
    losses = []
    x = randn(rank, 5, 2, 16)
    for _ in range(4):
        twin = copy.deepcopy(layer)
        twin.zero_grad()
        optimizer.zero_grad()
        for module in (twin, model):
            with delayed():
                loss = module(x).square().mean()
            loss.backward()
        for own, averaged in zip(gradients(twin), gradients(layer), strict=True):
            dist.all_reduce(own)
            torch.testing.assert_close(averaged, own / ranks)
        optimizer.step()
        losses.append(loss.item())
    assert_same_on_all_ranks(layer.state_dict())
    assert losses[-1] < 0.95 * losses[0]


def check_a_checkpoint_that_only_rank_0_loads(rank, ranks, folder):
    trained, layer = linear(), linear(1 + rank)
    with delayed(reduce_amax=False):
        run(trained, 4)
    if rank == 0:
        layer.load_state_dict(trained.state_dict())
    model = DistributedDataParallel(layer)
    assert scales(layer) == [4]
    for _ in range(2):
        with delayed():
            y = run(model, 64 >> rank)
        y.sum().backward()
        assert_same_on_all_ranks(layer.state_dict())
    if rank == 0:
        with torch.no_grad(), delayed():
            assert run(model, 8).isfinite().all()
    assert_in_step(rank, ranks)


def check_the_default_recipe_is_local(rank, ranks, folder):
    world = dist.group.WORLD
    before = world._get_sequence_number_for_group()
    with mock.patch.object(_meeting, "_Meeting") as meeting:
        with te.autocast():
            y = run(linear(), 8)
        y.sum().backward()
    assert (meeting.call_count, world._get_sequence_number_for_group()) == (0, before)


class Unsound(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise RuntimeError("no gradient here")


def check_an_error_on_one_rank_raises_on_all(rank, ranks, folder):
    is_bad, world, layer = rank == 1, dist.group.WORLD, te.Linear(4, 4)
    logits, target, flat = torch.ones(2, 4), torch.tensor([0, 1]), torch.ones(16)

    @delayed()
    def forward(width=4, loss_of=None):
        y = layer(torch.ones(2, width))
        return (
            y
            if loss_of is None
            else te.parallel_cross_entropy(loss_of, target, dist_process_group=world)
        )

    def backward():
        y = forward()
        (Unsound.apply(y) if is_bad else y).sum().backward()

    for call, message in [
        (
            lambda: te.parallel_cross_entropy(
                logits.double() if is_bad else logits, target, dist_process_group=world
            ),
            "f64",
        ),
        (
            lambda: te.parallel_cross_entropy(logits, target + is_bad, dist_process_group=world),
            "differ in rows, targets",
        ),
        (
            lambda: te.cast_master_weights_to_fp8([layer.weight], [flat], [int(is_bad)], world),
            "17|16",
        ),
        (
            lambda: te.cast_master_weights_to_fp8([layer.weight], [flat[:3]], [4 * rank], world),
            "no rank has element 3",
        ),
        (lambda: forward(4 + is_bad), r"\[2, 5\]"),
        (lambda: forward(4 + is_bad, logits), r"\[2, 5\]"),
        (lambda: forward(4, logits.double() if is_bad else logits), "f64"),
        (backward, "no gradient here"),
        (lambda: forward(4, logits if is_bad else None), "the ranks are in different calls"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
        # The ranks are still in step.
        assert forward(4, logits).isfinite().all()


def check_merged_statistics(rank, ranks, folder):
    config, x = folder / f"debug-{rank}.yaml", randn(0, 60, 4)
    config.write_text(
        "a: {enabled: True, layers: {layer_types: [all]}, "
        "LogTensorStats: {stats: [std], tensors: [activation]}}"
    )
    samebits.debug.initialize(config, log_dir=folder)
    te.Linear(4, 4)(x[next(cuts(60, rank, ranks))])
    samebits.debug.step()
    samebits.debug.end_debug()
    line = json.loads((folder / f"samebits_logs/rank-{rank}.jsonl").read_text())
    assert line["value"] == pytest.approx(x.double().std().item(), rel=1e-6)


def check_a_config_may_name_the_layers_of_another_stage(rank, ranks, folder):
    config, stages = (
        folder / f"stage-{rank}.yaml",
        [dist.new_group([each]) for each in range(ranks)],
    )
    config.write_text(
        "a: {enabled: True, layers: {layer_types: [stage0]}, "
        "LogTensorStats: {stats: [max], tensors: [weight]}}"
    )
    samebits.debug.initialize(config, log_dir=folder / "stages")
    samebits.debug.set_tensor_reduction_group(stages[rank])
    te.Linear(4, 4, name=f"stage{rank}")(torch.ones(4))
    samebits.debug.step()
    samebits.debug.end_debug()
    log = (folder / f"stages/samebits_logs/rank-{rank}.jsonl").read_text()
    assert ("stage0" in log) == (rank == 0)


def check_old_meetings_are_deleted(rank, ranks, folder):
    store, counts = dist.distributed_c10d._get_default_store(), []
    for _ in range(2):
        for _ in range(10):
            assert_in_step(rank, ranks)
        counts.append(store.num_keys())
    assert counts[1] <= counts[0] + 4


def check_a_rank_that_has_shown_no_sign(rank, ranks, folder):
    if rank == 0:
        with mock.patch.object(_meeting, "_SILENT_SECONDS", 1), delayed_fails("built no module"):
            run(linear(), 8)
    dist.barrier()
    assert_in_step(rank, ranks)


@contextlib.contextmanager
def delayed_fails(cause):
    remedy = ".*reduce_amax=False or pass amax_reduction_group"
    with pytest.raises(samebits.Error, match=f"({cause}){remedy}"), delayed():
        yield


def check_a_scope_that_only_rank_0_enters(rank, ranks, folder):
    layer = linear()
    if rank == 0:
        with delayed_fails("rank 1 waits in another collective"):
            run(layer, 8)
    dist.barrier()
    assert_in_step(rank, ranks)


def check_a_pipeline_that_reduces_over_its_stages(rank, ranks, folder):
    layer, x = linear(), torch.ones(2, device="cpu")
    if rank == 0:
        with delayed_fails("rank 1 waits in another collective"):
            run(layer, 8)
    else:
        dist.recv(x, rank - 1)
    if rank < ranks - 1:
        dist.send(x, rank + 1)
    assert_in_step(rank, ranks)


def check_a_slow_rank_is_waited_for(rank, ranks, folder):
    """Rank 2 is slow, and has begun more calls than rank 0. Rank 1 waits for it in a `recv`."""
    x = torch.ones(2, device="cpu")
    if rank == 2:
        sent = [dist.isend(x, peer) for peer in (0, 1, 1)]
        time.sleep(_meeting._STUCK_SECONDS + 3)
        for work in [*sent, dist.isend(x, 1)]:
            work.wait()
    for _ in range([1, 3, 0][rank]):
        dist.recv(x.clone(), 2)
    assert_in_step(rank, ranks)


def check_the_timeout_of_the_group(rank, ranks, folder):
    group, layer = dist.new_group(), linear()
    group._get_backend(torch.device("cpu")).options._timeout = datetime.timedelta(seconds=1)
    if rank == 0:
        with pytest.raises(samebits.Error, match="timeout of 1 s"), delayed(group):
            run(layer, 8)
        (folder / "timed-out").touch()
    wait_for(folder / "timed-out")


def check_an_error_while_the_others_are_in_a_collective(rank, ranks, folder):
    layer = linear()
    if rank == 1:
        with pytest.raises(ZeroDivisionError), delayed():
            run(layer, 0)
        dist.barrier()
    else:
        with pytest.raises(samebits.Error, match=r"rank 1 .* ZeroDivisionError"), delayed():
            run(layer, 8)
            dist.barrier()
    assert_in_step(rank, ranks)


def check_uneven_batches_under_join(rank, ranks, folder):
    def train(**options):
        model = DistributedDataParallel(linear())
        with model.join():
            for _ in range(4 if rank == 0 else 3):
                with delayed(**options):
                    y = run(model, 8)
                y.sum().backward()
        return model

    assert_same_on_all_ranks(list(train(reduce_amax=False).parameters()))
    # The ranks that have joined are let go when rank 0 leaves.
    with pytest.raises(RuntimeError, match=r"another collective.*DDP.join" if rank == 0 else None):
        train()


def check_a_peer_that_exits(rank, ranks, folder):
    """Rank 0 goes first, without a word. With it goes a store that it holds."""
    dist.barrier()
    if rank == 0:
        print(check_a_peer_that_exits.__name__, flush=True)
        wait_for(folder / "past-the-barrier")
        os._exit(0)
    (folder / "past-the-barrier").touch()
    with delayed_fails("rank 0 has exited|the rank that holds it has probably exited"):
        run(linear(), 8)


def check_a_destroyed_group_is_freed(rank, ranks, folder):
    world = weakref.ref(dist.group.WORLD)
    (pulse,) = [thread for thread in threading.enumerate() if thread.name == "samebits pulse"]
    dist.barrier()
    dist.destroy_process_group()
    pulse.join(60)
    assert not pulse.is_alive() and world() is None


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def open_store(kind, rank, ranks, folder):
    if kind == "file":
        return dist.FileStore(str(folder / "store"), ranks)
    if rank > 0:
        wait_for(folder / "port")
        return dist.TCPStore("127.0.0.1", int((folder / "port").read_text()), ranks)
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    (folder / "draft").write_text(str(port))
    (folder / "draft").rename(folder / "port")
    return dist.TCPStore("127.0.0.1", port, ranks, True, master_listen_fd=listener.detach())


SUITES = {
    "results": [
        check_the_default_recipe_is_local,
        check_ranks_that_run_different_experts,
        check_experts_that_differ_by_rank,
        check_a_copy_that_one_rank_runs,
        check_vocabulary_parallel_loss,
        check_master_weights,
        check_distributed_data_parallel,
        check_a_checkpoint_that_only_rank_0_loads,
        check_an_error_on_one_rank_raises_on_all,
        check_an_error_while_the_others_are_in_a_collective,
        check_merged_statistics,
        check_a_config_may_name_the_layers_of_another_stage,
        check_old_meetings_are_deleted,
        # From here on, the ranks have built different modules.
        check_amax_reduction,
        check_a_model_that_one_rank_builds,
    ],
    "waits": [
        check_a_rank_that_has_shown_no_sign,
        check_a_scope_that_only_rank_0_enters,
        check_a_pipeline_that_reduces_over_its_stages,
        check_a_slow_rank_is_waited_for,
        check_the_timeout_of_the_group,
        check_a_destroyed_group_is_freed,
    ],
    "join": [check_uneven_batches_under_join],
    "exit": [check_a_peer_that_exits],
}


def main(suite, store, rank, ranks, folder):
    torch.set_num_threads(1)
    # Each collection would otherwise walk all that the imports have made.
    gc.freeze()
    dist.init_process_group(
        "gloo",
        timeout=datetime.timedelta(seconds=120),
        world_size=ranks,
        rank=rank,
        store=open_store(store, rank, ranks, folder),
    )
    for check in SUITES[suite]:
        check(rank, ranks, folder)
        print(check.__name__, flush=True)
        gc.collect()
    gc.unfreeze()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:3], int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
