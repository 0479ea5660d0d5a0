"""`convert` on experts whose weights are stacked. The oracle has a `te.Linear` for each."""

import copy
import pickle
import statistics

import accelerate
import peft
import pytest
import torch
import transformers
from helpers import RECIPES, assert_same, error, gradients, randn
from tiny_models import tiny_model
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import samebits
import samebits.torch as te

SIZES = dict(hidden_size=32, intermediate_size=64, num_local_experts=4)
KINDS = {
    "mixtral": (MixtralExperts, transformers.MixtralConfig),
    "gpt_oss": (GptOssExperts, transformers.GptOssConfig),
    "llama4": (Llama4TextExperts, transformers.Llama4TextConfig),
}
STACKS = "gate_up_proj", "down_proj"
MXFP8, DELAYED = RECIPES["mxfp8"], RECIPES["delayed"]
TOKENS = torch.arange(2, 16).view(2, 7)


def experts(kind="mixtral", dtype=torch.float32):
    module, config = KINDS[kind]
    module = module(config(**SIZES, experts_implementation="grouped_mm"))
    for seed, parameter in enumerate(module.parameters()):
        # Each expert has a magnitude of its own, so that a shared scale would show.
        sizes = torch.tensor([0.1, 0.03, 0.2, 0.3]).view(4, *[1] * (parameter.ndim - 1))
        parameter.data = (randn(seed, *parameter.shape) * sizes).to(dtype)
    return module


def routed(step=0, dtype=torch.float32):
    """12 tokens, with two experts each. One expert gets none, and it changes with the step."""
    chosen = (randn(step, 12, 3).argsort()[:, :2] + step) % 4
    x, weights = randn(10 + step, 12, 32) * (1 + step), randn(20 + step, 12, 2).sigmoid()
    return x.to(dtype).requires_grad_(), chosen, weights.to(dtype).requires_grad_()


class Oracle(nn.Module):
    def __init__(self, kind, plain):
        super().__init__()
        self.kind, self.plain, self.layers = kind, copy.deepcopy(plain), nn.ModuleList()
        for name in STACKS:
            for weight in self.as_rows(getattr(plain, name).detach()):
                layer = te.Linear(*weight.shape[::-1], bias=False, params_dtype=weight.dtype)
                layer.weight.data.copy_(weight)
                self.layers.append(layer)

    def as_rows(self, stack):
        return stack if self.kind == "mixtral" else stack.mT

    def expert(self, index, x):
        up, down = self.layers[index], self.layers[4 + index]
        if self.kind == "gpt_oss":
            hidden = self.plain._apply_gate(up(x) + self.plain.gate_up_proj_bias[index])
            return down(hidden) + self.plain.down_proj_bias[index]
        gate, value = up(x).chunk(2, -1)
        return down(functional.silu(gate) * value)

    def forward(self, x, chosen=None, weights=None):
        if self.kind == "llama4":
            return torch.cat([self.expert(*each) for each in enumerate(x.chunk(4))])
        y = torch.zeros_like(x)
        for index in chosen.unique().tolist():
            slots, rows = torch.where(index == chosen.T)
            term = self.expert(index, x[rows]) * weights[rows, slots, None]
            y = y.index_add(0, rows, term.to(y.dtype))
        return y

    def stacked_gradients(self):
        weights = [layer.weight for layer in self.layers]
        found = [torch.zeros_like(each) if each.grad is None else each.grad for each in weights]
        return [self.as_rows(torch.stack(found[start : start + 4])) for start in (0, 4)]


def step(module, inputs, scope=None, run=None):
    """The output, and the gradients of the inputs."""
    module.zero_grad()
    with scope or te.autocast():
        y = (run or module)(*inputs)
    y.backward(randn(30, *y.shape, dtype=y.dtype))
    return [y, *[each.grad for each in inputs if each.requires_grad]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "precision"),
    [*[(name, "f32") for name in RECIPES], ("mxfp8", "bf16"), ("current", "autocast")],
)
def test_each_expert_has_the_bits_of_a_linear_layer(kind, name, precision):
    recipe = RECIPES[name]
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    module = experts(kind, dtype)
    oracle = Oracle(kind, module)
    te.convert(module, recipe=recipe)
    for number in range(3 if recipe is DELAYED else 1):
        results = []
        for each, scope in (module, te.autocast()), (oracle, te.autocast(recipe=recipe)):
            inputs = routed(number, dtype)[: 1 if kind == "llama4" else 3]
            run = torch.autocast(inputs[0].device.type, torch.bfloat16, precision == "autocast")
            results.append(step(each, inputs, scope, run(each.forward)))
        assert_same(*results)
        assert_same([getattr(module, name).grad for name in STACKS], oracle.stacked_gradients())
    if recipe is DELAYED:
        for key, found in module.fp8_meta.items():
            metas = [layer.fp8_meta[key] for layer in oracle.layers]
            assert_same(found.scale, torch.cat([each.scale for each in metas]))
            assert_same(found.amax_history, torch.cat([each.amax_history for each in metas], 1))


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "llama4_text", "jetmoe"])
def test_a_model_keeps_its_function_and_its_files(model_type, tmp_path):
    plain = tiny_model(model_type).eval()
    # Without FP8 in the linear layers, any change comes from the experts.
    model = te.convert(copy.deepcopy(plain), skip=lambda _, layer: isinstance(layer, nn.Linear))
    with te.autocast(enabled=False):
        found, expected = (each(TOKENS, labels=TOKENS) for each in (model, plain))
    (found.loss + expected.loss).backward()
    assert error(found.logits, expected.logits) < 1e-5
    pairs = zip(gradients(model), gradients(plain), strict=True)
    assert max(error(a, b) for a, b in pairs if b is not None) < 1e-4
    with te.autocast(recipe=DELAYED):
        rows = [each.logits.flatten(0, 1) for each in (model(TOKENS), expected)]
    # Rounding may send a few tokens to other experts.
    assert 1e-5 < statistics.median(map(error, *rows)) < 0.2
    model.save_pretrained(tmp_path)
    assert_same(type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict())


def test_the_output_depends_neither_on_the_implementation_nor_on_other_tokens():
    module, inputs = te.convert(experts(), recipe=MXFP8), routed()
    expected = module(*inputs)
    for name in ("eager", "batched_mm", "grouped_mm"):
        module.config._experts_implementation = name
        assert_same(module(*inputs), expected)
    alone = [module(*[each[row : row + 1] for each in inputs]) for row in range(12)]
    assert_same(torch.cat(alone), expected)


def test_the_backward_pass_joins_each_stacks_gradient_once():
    module = te.convert(experts(), recipe=MXFP8)
    nodes, users = {module(*routed()).grad_fn}, []
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        for source, _ in node.next_functions:
            if getattr(source, "variable", torch.empty(0)).ndim == 3:
                users.append(node.name())
            if source is not None and source not in seen:
                nodes.add(source), seen.add(source)
    assert users == ["UnbindBackward0"] * 2


def test_delayed_state_is_saved_copied_and_cleared_with_the_weights():
    module, loaded = (te.convert(experts(), recipe=DELAYED) for _ in range(2))
    fresh = step(loaded, routed(2))
    step(module, routed(1))
    loaded.load_state_dict(module.state_dict())
    copies = [loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    expected = step(module, routed(2))
    assert not expected[0].equal(fresh[0])
    for each in copies:
        assert_same([step(each, routed(2)), each.state_dict()], [expected, module.state_dict()])
    module.load_state_dict(experts().state_dict())
    assert_same(step(module, routed(2)), fresh)
    # Other weights would saturate under the old scales.
    loaded.down_proj = nn.Parameter(loaded.down_proj.detach() * 10)
    assert not loaded.state_dict()["_extra_state"].any()
    assert list(te.convert(experts(), recipe=MXFP8).state_dict()) == list(STACKS)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_changes_no_bit(is_reentrant):
    module, other = te.convert(experts()), te.convert(experts())

    def run(*inputs):
        return checkpoint(other, *inputs, use_reentrant=is_reentrant)

    for number in range(3):
        expected = step(module, routed(number), te.autocast(recipe=DELAYED))
        assert_same(step(other, routed(number), te.autocast(recipe=DELAYED), run), expected)
        assert_same(
            [gradients(other), other.state_dict()], [gradients(module), module.state_dict()]
        )


def test_skip_and_scopes_reach_the_experts():
    def converted(skip):
        model = nn.ModuleDict({"a": experts(), "b": experts(), "head": nn.Linear(32, 32)})
        return [name for name, it in te.convert(model, skip).items() if hasattr(it, "fp8_meta")]

    assert converted("a") == converted(lambda path, _: path == "a") == ["b", "head"]
    with pytest.warns(samebits.Warning, match="the experts [ab] stay.*in_features"):
        assert converted(lambda _, layer: layer.in_features % 16) == ["head"]
    with pytest.raises(samebits.Error, match="give convert a recipe"):
        te.convert(experts())(*routed()).sum().backward()


def test_lora_on_a_stack_and_offloading_keep_the_products_in_fp8():
    module = te.convert(experts(), recipe=MXFP8)
    expected = module(*routed())
    offloaded = te.convert(accelerate.cpu_offload(experts(), expected.device), recipe=MXFP8)
    assert_same(offloaded(*routed()), expected)
    config = peft.LoraConfig(target_modules=[], target_parameters=[f"0.{it}" for it in STACKS])
    adapted = peft.get_peft_model(nn.Sequential(module), config).base_model.model[0]
    assert_same(step(adapted, routed())[0], expected)
    assert [it.grad.any() for name, it in adapted.named_parameters() if "lora_B" in name] == [1, 1]


def test_a_compiler_runs_them_outside_its_graph_or_is_refused():
    module = te.convert(experts(), recipe=MXFP8)
    with pytest.raises(Exception, match="converted experts do not work with fullgraph"):
        torch.compile(module, backend="eager", fullgraph=True)(*routed())
    torch.compiler.reset()
    assert_same(torch.compile(module, backend="eager")(*routed()), module(*routed()))


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts, self.w = 2, nn.Parameter(randn(0, 2, 32, 32))


def test_a_users_own_experts_are_converted_or_named():
    class Looping(Own):
        def forward(self, x):
            return torch.stack([x @ each.t() for each in self.w])

    class Batched(Own):
        def forward(self, x):
            return torch.matmul(x, self.w.transpose(1, 2))

    class Summing(Own):
        def forward(self, x):
            return torch.einsum("ti,eoi->eto", x, self.w)

    class Gathering(Own):
        def forward(self, x):
            return x @ self.w[[1, 0]]

    x, layer = randn(1, 3, 32), te.Linear(32, 32, bias=False)
    layer.weight.data.copy_(Own().w[1])
    with te.autocast(recipe=MXFP8):
        for kind in (Looping, Batched):
            assert_same(te.convert(kind())(x)[1], layer(x))
    model = nn.Sequential(Looping(), Summing(), experts().double(), nn.Conv1d(2, 2, 2))
    with pytest.warns(samebits.Warning, match="stay: 1, 2$"):
        te.convert(model)
    with pytest.warns(samebits.Warning, match="Gathering gives its experts' weights to `__getitem"):
        assert_same(te.convert(Gathering(), recipe=MXFP8)(x), Gathering()(x))
    with pytest.warns(samebits.Warning, match=r"stay: .*ffn\.experts\.mlp"):
        te.convert(tiny_model("dbrx"))
