"""Whole models under `exact()`."""

import copy
import json
import os
import subprocess
import sys

import exact_runs
import peft
import pytest
import torch
import transformers
from exact_runs import MODELS, SECOND_CPU, batch_for, train
from helpers import GPU, assert_same, error, randn

import samebits.torch as te
from samebits.recipe import DelayedScaling, MXFP8BlockScaling

RUNS = [*MODELS, "llama:bf16", "t5:f16", "mixtral:mxfp8"]
GOLDEN = {
    "llama": "0899f16bde14c15f",
    "gpt2": "b9f273718ac2a7d4",
    "mixtral": "b9e9bfdd16afb7bd",
    "t5": "4dc6f8065998a134",
    "vit": "7d2f712852663459",
    "mamba": "f193ceb470656931",
    "resnet": "2bd0f570e9ed2e15",
    "llama:bf16": "b1ecbe6e6bca2483",
    "t5:f16": "6af8c7bfa84c3abf",
    "mixtral:mxfp8": "5737c8d2073aa284",
}
"""With the pinned libraries. They guard against change, and other tests check the values."""
FULL = os.environ.get("SAMEBITS_FULL") == "1"


@pytest.mark.parametrize("name", MODELS)
def test_gradients_lie_near_pytorchs(name):
    torch.manual_seed(0)
    model = MODELS[name]().train(name == "resnet")
    batch = batch_for(model)

    def gradients():
        loss = model(**batch).loss
        return torch.cat(
            [it.flatten() for it in torch.autograd.grad(loss, list(model.parameters()))]
        )

    expected = gradients()
    with te.exact():
        found = gradients()
    assert 0 < error(found, expected) < 1e-4


@pytest.mark.parametrize("run", RUNS)
def test_a_run_has_its_recorded_digest(run):
    with te.exact("cpu"):
        assert train(run) == GOLDEN[run]


def test_runs_have_those_digests_as_on_another_cpu():
    command = [sys.executable, exact_runs.__file__, "cpu", *RUNS]
    settings = SECOND_CPU | dict(
        SAMEBITS_SIMD="portable", RAYON_NUM_THREADS="3", OMP_NUM_THREADS="1"
    )
    ran = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == GOLDEN


@pytest.mark.parametrize("run", RUNS if FULL else ["mixtral:mxfp8", "vit"])
def test_a_run_has_that_digest_on_a_gpu_backend(run):
    with te.exact(GPU):
        assert train(run) == GOLDEN[run]


def logits(model, rows, **options):
    """Of rows that are padded on the left."""
    width = max(map(len, rows))
    is_real = torch.arange(width) >= width - torch.tensor([[len(row)] for row in rows])
    tokens = torch.zeros(is_real.shape, dtype=torch.int64).masked_scatter(is_real, torch.cat(rows))
    positions = (is_real.cumsum(1) - 1).clamp_min(0)
    found = model(tokens, attention_mask=is_real.long(), position_ids=positions, **options).logits
    return [each[-len(row) :] for each, row in zip(found, rows, strict=True)], tokens, is_real


def assert_the_sampler_equals_the_trainer(model, lengths):
    rows = [torch.randint(3, 96, (length,)) for length in lengths]
    together, tokens, is_real = logits(model.eval(), rows)
    assert_same(together, [model(row[None]).logits[0] for row in rows])
    options = dict(
        max_new_tokens=4,
        min_new_tokens=4,
        do_sample=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    with torch.inference_mode():
        sampled = model.generate(tokens, attention_mask=is_real.long(), **options)
    for index, row in enumerate(rows):
        whole = model(sampled.sequences[index, -len(row) - 4 : -1][None].clone()).logits[0, -4:]
        assert_same(torch.stack(sampled.logits)[:, index], whole.float())


@pytest.mark.parametrize("recipe", [None, MXFP8BlockScaling()], ids=["f32", "mxfp8"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_logits_depend_on_neither_batch_nor_padding_nor_cache(name, recipe):
    with te.exact():
        torch.manual_seed(0)
        model = MODELS[name]()
        assert_the_sampler_equals_the_trainer(
            te.convert(model, recipe=recipe) if recipe else model, [126, 150, 5]
        )


def test_a_real_model_learns_in_mxfp8_and_samples_as_it_trains(real_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    tokens = tokenizer(
        "The capital of France is Paris, and that of Italy is Rome.", return_tensors="pt"
    ).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    model.model.layers = model.model.layers[: None if FULL else 3]
    expected = model(tokens, labels=tokens, use_cache=False).loss.item()
    with te.exact():
        torch.manual_seed(0)
        assert model(tokens, labels=tokens).loss.item() == pytest.approx(expected, rel=1e-5)
        te.convert(model, skip="lm_head", recipe=MXFP8BlockScaling())
        optimizer = torch.optim.AdamW(model.model.layers.parameters(), 1e-4)
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        assert model(tokens, labels=tokens).loss < loss.item() == pytest.approx(expected, rel=0.1)
        assert_the_sampler_equals_the_trainer(model, [9, 4])


def trainer_run(folder, resume=None, place="cpu", **arguments):
    transformers.set_seed(0)
    model = te.convert(MODELS["llama"](), skip="lm_head", recipe=MXFP8BlockScaling())
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1)
    model = te.place(peft.get_peft_model(model, adapters), place)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(3, 96, (10, 16))]
    settings = dict(
        max_steps=6,
        save_steps=3,
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        lr_scheduler_type="cosine",
    )
    settings = transformers.TrainingArguments(
        folder,
        gradient_accumulation_steps=2,
        use_cpu=place == "cpu",
        report_to=[],
        **settings,
        **arguments,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=data)
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.evaluate(data)["eval_loss"] < 4.56
    return [each for each in model.parameters() if each.requires_grad]


def test_the_trainer_with_lora_checkpoints_and_resumes_to_the_same_bits(tmp_path):
    with te.exact():
        expected = trainer_run(tmp_path / "whole")
        assert_same(trainer_run(tmp_path / "resumed", tmp_path / "whole/checkpoint-3"), expected)
        assert_same(
            trainer_run(tmp_path / "repeated", activation_checkpointing=True, optim="adamw_torch"),
            expected,
        )


class Packing(torch.nn.GRU):
    def forward(self, x):
        y, last = super().forward(torch.nn.utils.rnn.pack_padded_sequence(x, [3, 3, 2, 1, 1]))
        return torch.cat([y.data.flatten(), last.flatten()])


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.LSTM(8, 8, 2, bidirectional=True),
        lambda: torch.nn.LSTM(8, 8, bias=False, batch_first=True, proj_size=3),
        lambda: torch.nn.GRU(8, 8),
        lambda: torch.nn.RNN(8, 8, nonlinearity="relu"),
        lambda: Packing(8, 4, 2, bidirectional=True),
        lambda: torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.ConvTranspose1d(5, 4, 3, 2)),
        lambda: te.TransformerLayer(8, 16, 2),
    ],
)
def test_pytorchs_modules_and_ours_keep_their_values(make):
    module, x = make().eval(), randn(0, 3, 5, 8)

    def results():
        y = torch.utils._pytree.tree_leaves(module(x))[0]
        with torch.no_grad():
            unfollowed = torch.utils._pytree.tree_leaves(module(x))[0]
        return [y, unfollowed, *torch.autograd.grad(y.sin().sum(), list(module.parameters()))]

    expected = results()
    with te.exact():
        found = results()
    assert_same(found[0], found[1])
    assert max(map(error, found, expected)) < 1e-4


def test_delayed_scaling_keeps_its_bits():
    def trained(layer):
        for step in range(3):
            with te.autocast(recipe=DelayedScaling(amax_history_len=2)):
                y = layer(x[step])
            y.backward(x[step])
        return [y, layer.weight.grad]

    layer, x = te.Linear(16, 16), randn(0, 3, 4, 16)
    expected = trained(copy.deepcopy(layer))
    with te.exact():
        assert_same(trained(layer), expected)
