//! Every layer's output, and the gradients of its input and of each parameter, against f64.

use samebits::nn::*;
use samebits::recipe::{Direction, Recipe};
use samebits::{Accumulate, DType, Device, Result, Tensor, convert};

use super::model::{DROPOUT_SEED, Masks, Model, ROTARY_BASE, Rows};
use super::tape::{Real, real, sum};
use super::{bell, doubles, error, every_recipe, gradient_of, with};
use crate::common;

type Backward<'a> = Box<dyn FnOnce(&Tensor) -> Result<Tensor> + 'a>;

/// Lets one check drive all five.
trait Layer: Clone {
    fn new(device: &Device, setup: &Setup) -> Result<Self>;
    fn parts(&mut self) -> State<'_>;
    fn run(
        &mut self,
        x: &Tensor,
        attention: &AttentionOptions,
        pass: &mut Pass<'_>,
    ) -> Result<(Tensor, Backward<'_>)>;
    fn oracle(model: &mut Model<'_>, x: &Rows) -> Rows;
}

macro_rules! layers {
    ($($type:ident($($size:ident),*) $(with $attention:ident)?: $oracle:expr;)+) => {$(
        impl Layer for $type {
            fn new(device: &Device, setup: &Setup) -> Result<Self> {
                $type::new(device, setup.shape[2], $(setup.$size,)* &setup.options, &mut Generator::new(1))
            }

            fn parts(&mut self) -> State<'_> {
                self.state()
            }

            fn run(&mut self, x: &Tensor, _options: &AttentionOptions, pass: &mut Pass<'_>) -> Result<(Tensor, Backward<'_>)> {
                let (y, saved) = self.forward(x, $({ let $attention = _options; $attention },)? pass)?;
                Ok((y, Box::new(move |dy| self.backward(&saved, dy))))
            }

            fn oracle(model: &mut Model<'_>, x: &Rows) -> Rows {
                let oracle: fn(&mut Model<'_>, &Rows) -> Rows = $oracle;
                oracle(model, x)
            }
        }
    )+};
}
layers! {
    Linear(ffn): |model, x| model.linear("", x);
    LayerNormLinear(ffn): |model, x| model.linear("", &model.norm("layer_norm_", x));
    LayerNormMLP(ffn): |model, x| model.mlp("", x);
    MultiheadAttention(heads) with attention: |model, x| model.attention("", x, model.options.input_layernorm);
    TransformerLayer(ffn, heads) with attention: |model, x| model.transformer(x);
}

#[derive(Debug, Clone)]
struct Setup {
    shape: [usize; 3],
    ffn: usize,
    heads: usize,
    options: LayerOptions,
    masks: Masks,
    input: DType,
    accumulate: Accumulate,
    recipe: Option<Recipe>,
}

impl Default for Setup {
    fn default() -> Self {
        let (options, masks) = Default::default();
        Self {
            shape: [5, 3, 24],
            ffn: 35,
            heads: 4,
            options,
            masks,
            input: DType::F32,
            accumulate: Accumulate::F32,
            recipe: None,
        }
    }
}

impl Setup {
    /// The least and the most that the worst tensor may be off. The least shows that FP8 was used.
    fn room(&self) -> std::ops::Range<f64> {
        match (&self.recipe, self.input) {
            (Some(_), _) => 0.01..0.25,
            (None, DType::F32) => 0.0..3e-6,
            (None, _) => 0.0..0.025,
        }
    }

    fn attention(&self, device: &Device) -> AttentionOptions {
        let [positions, batch, hidden] = self.shape;
        let head_size = self.options.kv_channels.unwrap_or(hidden / self.heads);
        with(|options: &mut AttentionOptions| {
            options.causal = !self.masks.bidirectional;
            options.padding = self
                .masks
                .padding
                .as_ref()
                .map(|bytes| device.tensor(bytes, &[batch, positions]).unwrap());
            options.rotary = self
                .masks
                .rotary
                .then(|| Rotary::new(device, head_size, positions + 2, ROTARY_BASE).unwrap());
        })
    }
}

/// Values of which none is special: no bias is 0, and no gain 1.
fn randomize(device: &Device, state: State<'_>) {
    for (seed, (_, parameter)) in (100..).zip(state.parameters()) {
        let (shape, dtype) = (parameter.value().shape().to_vec(), parameter.value().dtype());
        let size = if let [_, inputs] = shape[..] { (inputs as f64).sqrt().recip() } else { 0.5 };
        let values: Vec<_> =
            doubles(&bell(device, seed, DType::F32, &shape)).iter().map(|x| x * size).collect();
        parameter
            .set_value(convert(&device.tensor(&values, &shape).unwrap(), dtype).unwrap())
            .unwrap();
    }
}

fn check_on<L: Layer>(device: &Device, setup: &Setup) -> Result<()> {
    let (mut layer, x) = (L::new(device, setup)?, bell(device, 1, setup.input, &setup.shape));
    randomize(device, layer.parts());
    let run = |layer: &mut L| {
        let mut generator = Generator::new(DROPOUT_SEED.into());
        let pass = setup.recipe.clone().map_or(Pass::high_precision(setup.accumulate), Pass::fp8);
        let (y, backward) = layer.run(
            &x,
            &setup.attention(device),
            &mut if setup.masks.dropout { pass.dropout(&mut generator) } else { pass },
        )?;
        let dy = bell(device, 2, y.dtype(), y.shape());
        Result::<_>::Ok([backward(&dy)?, y, dy])
    };
    if let Some(recipe) = &setup.recipe {
        // A first step, from which delayed scaling learns its scales.
        run(&mut layer)?;
        Direction::ALL
            .iter()
            .try_for_each(|&direction| layer.parts().update_scales(recipe, direction))?;
        layer
            .parts()
            .parameters()
            .into_iter()
            .try_for_each(|(_, parameter)| parameter.set_gradient(None))?;
    }
    let [dx, y, dy] = run(&mut layer)?;
    assert_eq!((y.dtype(), dx.dtype(), dx.shape()), (x.dtype(), x.dtype(), x.shape()));

    let reals = |tensor: &Tensor| doubles(tensor).into_iter().map(real).collect::<Vec<Real>>();
    let parameters = layer
        .parts()
        .parameters()
        .into_iter()
        .map(|(name, parameter)| (name, reals(parameter.value())));
    let (options, masks, inputs) = (&setup.options, &setup.masks, reals(&x));
    let mut model = Model {
        parameters: parameters.collect(),
        options,
        masks,
        batch: setup.shape[1],
        heads: setup.heads,
        draws: 0,
    };
    let outputs =
        L::oracle(&mut model, &inputs.chunks(setup.shape[2]).map(Vec::from).collect()).concat();
    let by = sum(outputs.iter().zip(reals(&dy)).map(|(&y, dy)| y * dy)).derivatives();

    let values: Vec<_> = outputs.iter().map(|y| y.value).collect();
    let mut errors = vec![
        (error(&doubles(&y), &values, 0.0), "y"),
        (error(&doubles(&dx), &by(&inputs), 0.0), "dx"),
    ];
    for (name, reals) in &model.parameters {
        // A key's bias changes no softmax, so its gradient is only rounding.
        let least = if name.ends_with("key_bias") { 3.0 } else { 0.0 };
        errors.push((error(&doubles(&gradient_of(layer.parts(), name)), &by(reals), least), name));
    }
    let worst =
        errors.iter().map(|(error, _)| *error).max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap();
    assert!(
        setup.room().contains(&worst),
        "{} on {device:?}: {errors:?}\n{setup:?}",
        std::any::type_name::<L>()
    );
    Ok(())
}

fn check<L: Layer>(change: impl FnOnce(&mut Setup)) {
    check_on::<L>(&common::cpu(), &with(change)).unwrap();
}

fn check_all(change: impl Fn(&mut Setup)) {
    check::<Linear>(&change);
    check::<LayerNormLinear>(&change);
    check::<LayerNormMLP>(&change);
    check::<MultiheadAttention>(&change);
    check::<TransformerLayer>(&change);
}

/// The first item is padded on the left, the second not at all, and the third wholly.
fn padding() -> Option<Vec<u8>> {
    Some([[1, 128, 0, 0, 0], [0; 5], [1; 5]].concat())
}

#[test]
fn with_and_without_biases() {
    [true, false].into_iter().for_each(|bias| check_all(|setup| setup.options.bias = bias));
}

#[test]
fn each_norm() {
    for (&normalization, centred) in
        Normalization::ALL.iter().flat_map(|kind| [(kind, false), (kind, true)])
    {
        check_all(|Setup { options, .. }| {
            (options.normalization, options.zero_centered_gamma, options.eps) =
                (normalization, centred, 0.1);
            options.input_layernorm = true;
        });
    }
    check::<TransformerLayer>(|setup| setup.options.output_layernorm = true);
}

#[test]
fn each_activation() {
    Activation::ALL.iter().for_each(|&activation| {
        check::<LayerNormMLP>(|setup| setup.options.activation = activation)
    });
}

#[test]
fn each_mask_with_rotary_positions_and_dropout_on_and_off() {
    for bits in 0..16 {
        let is = |bit: u32| bits >> bit & 1 == 1;
        let masks = Masks {
            bidirectional: is(0),
            padding: padding().filter(|_| is(1)),
            rotary: is(2),
            dropout: is(3),
        };
        check::<MultiheadAttention>(|setup| setup.masks = masks.clone());
        check::<TransformerLayer>(|setup| {
            (setup.masks, setup.options.hidden_dropout) = (masks, 0.4)
        });
    }
}

#[test]
fn grouped_heads_in_each_layout_of_the_weight() {
    for groups in [1, 2, 4] {
        for (fused, interleaved) in [(false, true), (true, true), (true, false)] {
            check::<MultiheadAttention>(|Setup { options, masks, .. }| {
                (options.num_gqa_groups, options.kv_channels) = (Some(groups), Some(10));
                (options.fuse_qkv_params, options.qkv_weight_interleaved) = (fused, interleaved);
                (masks.rotary, masks.dropout) = (true, true);
            });
        }
    }
}

#[test]
fn odd_shapes() {
    check_all(|setup| (setup.shape, setup.heads) = ([3, 1, 64], 64));
    check_all(|setup| (setup.shape, setup.heads, setup.ffn) = ([37, 1, 7], 1, 3));
}

#[test]
fn sixteen_bit_parameters_and_inputs_under_each_profile() {
    for (params, input) in [
        (DType::Bf16, DType::Bf16),
        (DType::F16, DType::F16),
        (DType::F32, DType::Bf16),
        (DType::Bf16, DType::F32),
    ] {
        for &accumulate in Accumulate::ALL {
            check_all(|setup| {
                (setup.options.params_dtype, setup.input, setup.accumulate) =
                    (params, input, accumulate)
            });
        }
    }
}

#[test]
fn each_recipe_stays_near() {
    for (recipe, dtype, accumulate) in every_recipe().into_iter().flat_map(|recipe| {
        [(recipe.clone(), DType::F32, Accumulate::F32), (recipe, DType::Bf16, Accumulate::Hopper)]
    }) {
        check_all(|setup| {
            (setup.options.params_dtype, setup.input) = (dtype, dtype);
            setup.recipe = Some(recipe.clone().with_accumulate(accumulate));
        });
    }
}

#[test]
fn everything_at_once_on_every_backend() {
    let setup = with(|Setup { options, masks, .. }| {
        (options.activation, options.num_gqa_groups, options.fuse_qkv_params) =
            (Activation::Swiglu, Some(2), true);
        *masks = Masks { bidirectional: false, padding: padding(), rotary: true, dropout: true };
    });
    common::every_backend()
        .iter()
        .for_each(|device| check_on::<TransformerLayer>(device, &setup).unwrap());
}

#[test]
fn empty_inputs_give_empty_outputs_and_zero_gradients_on_every_backend() {
    for device in common::every_backend() {
        for (shape, recipe) in [[0, 3, 24], [5, 0, 24]]
            .into_iter()
            .flat_map(|shape| every_recipe().map(|recipe| (shape, recipe)))
        {
            let setup = with(|setup: &mut Setup| (setup.shape, setup.masks.rotary) = (shape, true));
            let (mut layer, x) = (
                <TransformerLayer as Layer>::new(&device, &setup).unwrap(),
                device.zeros(DType::F32, &shape).unwrap(),
            );
            let (y, backward) = layer
                .run(
                    &x,
                    &setup.attention(&device),
                    &mut Pass::fp8(recipe).dropout(&mut Generator::new(0)),
                )
                .unwrap();
            assert_eq!([y.shape(), backward(&x).unwrap().shape()], [shape; 2]);
            for (name, parameter) in layer.state().parameters() {
                assert!(doubles(parameter.gradient().unwrap()).iter().all(|&x| x == 0.0), "{name}");
            }
        }
    }
}

#[test]
fn a_sequence_has_the_same_bits_alone_and_padded_in_a_batch() {
    let (device, setup) = (
        common::cpu(),
        with(|setup: &mut Setup| (setup.masks.bidirectional, setup.masks.rotary) = (true, true)),
    );
    let mut layer = <TransformerLayer as Layer>::new(&device, &setup).unwrap();
    let x: Vec<f32> = bell(&device, 1, DType::F32, &setup.shape).to_vec().unwrap();
    let first_three_of_item_one = |all: &[f32]| {
        all.chunks(24).skip(1).step_by(3).take(3).flatten().copied().collect::<Vec<_>>()
    };
    let mut options = setup.attention(&device);
    let mut run = |x: &[f32], shape: &[usize], options: &AttentionOptions| {
        layer
            .forward(&device.tensor(x, shape).unwrap(), options, &mut Pass::default())
            .unwrap()
            .0
            .to_vec::<f32>()
            .unwrap()
    };
    let alone = run(&first_three_of_item_one(&x), &[3, 1, 24], &options);
    options.padding =
        Some(device.tensor(&[[0u8; 5], [0, 0, 0, 1, 1], [0; 5]].concat(), &[3, 5]).unwrap());
    assert_eq!(first_three_of_item_one(&run(&x, &setup.shape, &options)), alone);
}

#[test]
fn an_embedding_looks_rows_up_and_sums_their_gradients() {
    let device = common::cpu();
    let mut layer =
        Embedding::new(&device, 9, 4, &LayerOptions::default(), &mut Generator::new(3)).unwrap();
    let (tokens, table) =
        ([8, 0, 8, 3, 8, 0], doubles(&layer.state().tensors().unwrap()["weight"]));
    let (y, saved) = layer.forward(&tokens, &[2, 3]).unwrap();
    assert_eq!(y.shape(), [2, 3, 4]);
    assert_eq!(doubles(&y), tokens.map(|token| &table[4 * token as usize..][..4]).concat());
    let (dy, mut expected) = (bell(&device, 4, DType::F32, &[2, 3, 4]), vec![0.0; 36]);
    // Twice, since gradients add up.
    for _ in 0..2 {
        layer.backward(&saved, &dy).unwrap();
        doubles(&dy)
            .iter()
            .enumerate()
            .for_each(|(index, dy)| expected[4 * tokens[index / 4] as usize + index % 4] += dy);
    }
    assert!(error(&doubles(&gradient_of(layer.state(), "weight")), &expected, 0.0) < 1e-7);
}

#[test]
fn new_layers_have_normal_weights_zero_biases_and_a_gain_of_one() {
    let device = common::cpu();
    let mut layer =
        LayerNormLinear::new(&device, 500, 401, &LayerOptions::default(), &mut Generator::new(5))
            .unwrap();
    let tensors = layer.state().tensors().unwrap();
    let weights = doubles(&tensors["weight"]);
    let moment =
        |power| weights.iter().map(|x| (x / 0.023).powi(power)).sum::<f64>() / weights.len() as f64;
    for (power, expected, room) in [(1, 0.0, 0.01), (2, 1.0, 0.015), (3, 0.0, 0.04), (4, 3.0, 0.1)]
    {
        assert!((moment(power) - expected).abs() < room, "{power}: {}", moment(power));
    }
    for (name, value) in [("bias", 0.0), ("layer_norm_bias", 0.0), ("layer_norm_weight", 1.0)] {
        assert!(doubles(&tensors[name]).iter().all(|&x| x == value), "{name}");
    }
}
