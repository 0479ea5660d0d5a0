"""Whole runs, written as their users would and left at their defaults."""

import copy

import peft
import pytest
import torch
import transformers
from helpers import assert_same, randn

import samebits.torch as te
from samebits.recipe import DelayedScaling, Float8CurrentScaling

TEXT = (
    "The river rose in the night, and by morning the lower fields were under water. The farmers "
    "moved their animals to the hill, and waited for the rain to stop. It had happened before."
)


@pytest.mark.parametrize("recipe", [None, DelayedScaling(amax_history_len=16)])
@pytest.mark.parametrize(
    "make", [lambda: te.Linear(32, 32), lambda: te.TransformerLayer(32, 64, 4)]
)
def test_transformer_engines_quickstart_tracks_f32_and_resumes(make, recipe):
    x, target = randn(0, 8, 4, 32) * 1e-3, randn(1, 8, 4, 32) * 1e-3

    def run(steps, enabled=True, saved=None):
        torch.manual_seed(0)
        model = make()
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4), []
        if saved:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
            torch.set_rng_state(saved[2])
        for _ in range(steps):
            with te.autocast(enabled=enabled, recipe=recipe):
                loss = (model(x) - target).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses, (model.state_dict(), optimizer.state_dict(), torch.get_rng_state())

    (losses, state), (plain, _) = run(8), run(8, enabled=False)
    assert losses == pytest.approx(plain, rel=0.03) and losses != plain and losses[-1] < losses[0]
    assert_same(run(5, saved=run(3)[1])[1][0], state[0])


def trainer_run(folder, recipe, lora=True, resume=None, **arguments):
    transformers.set_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=128, initializer_range=0.1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if recipe:
        te.convert(model, skip="lm_head", recipe=recipe)
    if lora:
        adapters = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1
        )
        model = peft.get_peft_model(model, adapters)
    rows = torch.tensor(list(TEXT.encode()[:160])).view(10, 16)
    data = [{"input_ids": row, "labels": row} for row in rows]
    settings = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        eval_strategy="steps",
        eval_steps=2,
        logging_steps=1,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        use_cpu=True,
        disable_tqdm=True,
        **arguments,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data[:2])
    trainer.train(resume)
    return [
        line["loss"] for line in trainer.state.log_history if "loss" in line
    ], model.state_dict()


@pytest.mark.parametrize(
    ("recipe", "lora"), [(Float8CurrentScaling(), True), (DelayedScaling(), False)]
)
def test_the_hugging_face_trainer_tracks_f32_and_resumes(recipe, lora, tmp_path):
    (losses, state), (plain, _) = (
        trainer_run(tmp_path / name, each, lora) for name, each in [("fp8", recipe), ("f32", None)]
    )
    assert losses == pytest.approx(plain, rel=0.02) and losses != plain and losses[-1] < losses[0]
    resumed = trainer_run(tmp_path / "resumed", recipe, lora, tmp_path / "fp8/checkpoint-3")
    assert_same(resumed[1], state)
    checkpointed = trainer_run(tmp_path / "again", recipe, lora, gradient_checkpointing=True)
    assert_same(checkpointed[1], state)


def test_a_real_models_loss_stays_without_gradients(real_model):
    plain = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(real_model)(
        TEXT, return_tensors="pt"
    ).input_ids
    model = te.convert(copy.deepcopy(plain), skip="lm_head")
    with torch.no_grad():
        expected = plain(tokens, labels=tokens).loss.item()
        for recipe in (None, DelayedScaling()):
            with te.autocast(recipe=recipe):
                assert model(tokens, labels=tokens).loss.item() == pytest.approx(expected, rel=0.03)
