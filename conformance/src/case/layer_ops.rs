//! The ops of training that a case can name. Those with a gradient give it too, if they get `dy`.

use samebits_core::op::{FLOATS, ensure_dtype};
use samebits_core::{DType, Error, Result, ensure};
use samebits_engine::nn::{
    Activation, AdamW, Generator, LayerOptions, Parameter, Rotary, State, hosted,
};
use samebits_engine::ops::layers::dropout::ensure_probability;
use samebits_engine::ops::layers::lookup::{lookup, lookup_gradient, upload_tokens};
use samebits_engine::ops::layers::norm::{NormRule, bias_gradient};
use samebits_engine::ops::layers::rotary::Turns;
use samebits_engine::ops::layers::{ensure_floats, softmax as attention};
use samebits_engine::ops::statistics::{block_range, error, extent, spread};
use samebits_engine::recipe::history::History;
use samebits_engine::recipe::{
    AmaxAlgorithm, DelayedScaling, Direction, Float8CurrentScaling, Recipe,
};
use samebits_engine::{Block, Tensor, convert, quantize_with, recipe};

use super::arguments::Arguments;
use super::ops::Outputs;

fn real(arguments: &Arguments<'_>, name: &str, default: f64) -> Result<f64> {
    Ok(arguments.number(name, "a number")?.unwrap_or(default))
}

fn four_dimensions(op: &str, x: &Tensor, names: &str) -> Result<[usize; 4]> {
    ensure_dtype(op, "x", x.dtype(), FLOATS)?;
    x.shape()
        .try_into()
        .map_err(|_| Error::Shape(format!("{op}: x is {:?}; expected [{names}]", x.shape())))
}

pub(super) fn norm(arguments: &Arguments<'_>) -> Result<Outputs> {
    let rule = NormRule {
        normalization: arguments.choice_or_default("normalization")?,
        eps: real(arguments, "eps", LayerOptions::default().eps)?,
        zero_centered_gamma: arguments.flag("zero_centered_gamma")? == Some(true),
    };
    rule.validate()?;
    let beta = arguments.optional_tensor("beta")?;
    let (y, saved) =
        rule.apply(&arguments.tensor("x")?, &arguments.tensor("gamma")?, beta.as_ref())?;
    let Some(dy) = arguments.optional_tensor("dy")? else { return Ok(vec![("y", y)]) };
    let [dx, dgamma] = saved.gradients(&dy)?;
    Ok(vec![("y", y), ("dx", dx), ("dgamma", dgamma), ("dbeta", bias_gradient(&dy)?)])
}

/// `y`, and the gradient `name` if there is a `dy`.
fn with_gradient(
    arguments: &Arguments<'_>,
    y: Tensor,
    name: &'static str,
    gradient: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<Outputs> {
    let Some(dy) = arguments.optional_tensor("dy")? else { return Ok(vec![("y", y)]) };
    ensure_floats("the case", "dy", &dy, y.shape())?;
    Ok(vec![("y", y), (name, gradient(&dy)?)])
}

pub(super) fn activation(arguments: &Arguments<'_>) -> Result<Outputs> {
    let (activation, x): (Activation, _) =
        (arguments.choice_or_default("activation")?, arguments.tensor("x")?);
    with_gradient(arguments, activation.apply(&x)?, "dx", |dy| activation.gradient(&x, dy))
}

pub(super) fn softmax(arguments: &Arguments<'_>) -> Result<Outputs> {
    let (x, padding) = (arguments.tensor("x")?, arguments.optional_tensor("padding")?);
    let shape @ [batch, _, queries, keys] =
        four_dimensions("softmax", &x, "batch, heads, queries, keys")?;
    let (causal, scale) =
        (arguments.flag("causal")? == Some(true), real(arguments, "scale", 1.0)? as f32);
    ensure!(
        queries == keys || !(causal || padding.is_some()),
        Shape,
        "softmax: a mask needs as many queries as keys, and x is {shape:?}"
    );
    let mask = attention::mask(x.device(), [batch, keys], causal, padding.as_ref())?;
    let y = attention::softmax(&x, shape, mask.as_ref(), scale, arguments.out()?)?;
    with_gradient(arguments, y.clone(), "dx", |dy| attention::softmax_gradient(&y, dy, scale))
}

pub(super) fn dropout(arguments: &Arguments<'_>) -> Result<Outputs> {
    let (x, residual) = (arguments.tensor("x")?, arguments.optional_tensor("residual")?);
    ensure_floats("dropout", "x", &x, x.shape())?;
    residual
        .iter()
        .try_for_each(|residual| ensure_floats("dropout", "residual", residual, x.shape()))?;
    let probability = real(arguments, "probability", 0.1)?;
    ensure_probability("probability", probability)?;
    let seed = arguments.number("seed", "a 64-bit number that is not negative")?.unwrap_or(0);
    let mask = hosted::draw_mask(&mut Generator::new(seed), probability);
    Ok(vec![("y", hosted::dropout(&x, Some(&mask), residual.as_ref())?)])
}

pub(super) fn rotary(arguments: &Arguments<'_>) -> Result<Outputs> {
    let x = arguments.tensor("x")?;
    let [positions, batch, _, head_size] =
        four_dimensions("rotary", &x, "sequence, batch, heads, head size")?;
    let table = Rotary::new(
        x.device(),
        head_size,
        positions.min(x.len()),
        real(arguments, "base", 10_000.0)?,
    )?;
    let tokens = if x.is_empty() { 0 } else { positions * batch };
    let turns =
        Turns::new(&table, &Vec::from_iter((0..tokens).map(|token| (token / batch) as i64)))?;
    with_gradient(arguments, turns.turn(&x, 1.0)?, "dx", |dy| {
        convert(&turns.turn(&convert(dy, DType::F32)?, -1.0)?, x.dtype())
    })
}

pub(super) fn embedding(arguments: &Arguments<'_>) -> Result<Outputs> {
    let (table, stored) = (arguments.tensor("table")?, arguments.on_host("tokens")?);
    ensure_dtype("embedding", "tokens", stored.dtype, &[DType::I64])?;
    let narrow = |token: i64| {
        u32::try_from(token).map_err(|_| Error::Shape(format!("embedding: {token} is no token")))
    };
    let tokens = stored.values().into_iter().map(narrow).collect::<Result<Vec<_>>>()?;
    let vocabulary = table.shape().first().copied().unwrap_or(0);
    let tokens = upload_tokens(table.device(), &tokens, &stored.shape, vocabulary)?;
    let y = lookup(&table, &tokens)?;
    with_gradient(arguments, y, "dtable", |dy| lookup_gradient(&tokens, vocabulary, dy))
}

pub(super) fn clip(arguments: &Arguments<'_>) -> Result<Outputs> {
    let gradient = arguments.tensor("gradient")?;
    let mut parameter = Parameter::new(gradient.clone())?;
    parameter.set_gradient(Some(gradient))?;
    let norm = State::default()
        .with("", &mut parameter)
        .clip_gradients(real(arguments, "max_norm", 1.0)? as f32)?;
    Ok([("norm", norm)]
        .into_iter()
        .chain(parameter.gradient().map(|clipped| ("gradient", clipped.clone())))
        .collect())
}

pub(super) fn adamw(arguments: &Arguments<'_>) -> Result<Outputs> {
    let mut optimizer = AdamW::default();
    let [beta1, beta2] = &mut optimizer.betas;
    for (name, setting) in [
        ("learning_rate", &mut optimizer.learning_rate),
        ("beta1", beta1),
        ("beta2", beta2),
        ("eps", &mut optimizer.eps),
        ("weight_decay", &mut optimizer.weight_decay),
    ] {
        *setting = real(arguments, name, *setting)?;
    }
    let (weight, gradient) = (arguments.tensor("weight")?, arguments.tensor("gradient")?);
    let moments = [arguments.tensor("exp_avg")?, arguments.tensor("exp_avg_sq")?];
    let steps = arguments.count("steps")?.unwrap_or(0) as u64;
    let stepped = hosted::adam_step(&optimizer, &weight, &gradient, moments, steps)?;
    Ok(["weight", "exp_avg", "exp_avg_sq"].into_iter().zip(stepped).collect())
}

pub(super) fn update_scales(arguments: &Arguments<'_>) -> Result<Outputs> {
    let history =
        History { scale: arguments.tensor("scale")?, amax: arguments.tensor("amax_history")? };
    let (length, slots) =
        (history.amax.shape().first().map_or(1, |&rows| rows.max(1)), history.scale.len());
    for (name, tensor, shape) in
        [("scale", &history.scale, &[slots][..]), ("amax_history", &history.amax, &[length, slots])]
    {
        ensure_dtype("update_scales", name, tensor.dtype(), &[DType::F32])?;
        ensure_floats("update_scales", name, tensor, shape)?;
    }
    let mut recipe = DelayedScaling::default().margin(real(arguments, "margin", 0.0)?);
    if arguments.flag("most_recent")? == Some(true) {
        recipe.amax_compute_algo = AmaxAlgorithm::MostRecent;
    }
    Recipe::from(recipe.clone()).validate()?;
    let next = history.updated(
        &recipe,
        arguments.choice("direction")?.unwrap_or(Direction::Forward),
        None,
    )?;
    Ok(vec![("scale", next.scale), ("amax_history", next.amax)])
}

pub(super) fn multipliers(arguments: &Arguments<'_>) -> Result<Outputs> {
    let mut current = Float8CurrentScaling::default()
        .use_power_2_scales(arguments.flag("power_of_two")? == Some(true));
    current.amax_epsilon.input = real(arguments, "amax_epsilon", 0.0)? as f32;
    let (recipe, amax) = (Recipe::from(current), arguments.tensor("amax")?);
    recipe.validate()?;
    ensure_dtype("multipliers", "amax", amax.dtype(), FLOATS)?;
    Ok(vec![("multiplier", hosted::input_factors(&recipe, &amax)?)])
}

pub(super) fn combine_amax(arguments: &Arguments<'_>) -> Result<Outputs> {
    Ok(vec![("amax", recipe::combine_amax(&[arguments.tensor("a")?, arguments.tensor("b")?])?)])
}

pub(super) fn statistics(arguments: &Arguments<'_>) -> Result<Outputs> {
    let x = arguments.tensor("x")?;
    let mut outputs = vec![("extent", extent(&x)?)];
    if x.dtype() == DType::U8 {
        return Ok(outputs);
    }
    let extent = outputs[0].1.clone();
    outputs.push(("spread", spread(&x, &extent)?));
    if let Some(block) = arguments.choice("block")? {
        outputs.push(("block_range", block_range(&x, block)?));
    }
    if let Some(format) = arguments.choice("format")? {
        let multiplier =
            x.device().tensor(&[real(arguments, "multiplier", 1.0)? as f32], &[1, 1])?;
        outputs.push((
            "error",
            error(&x, &extent, &quantize_with(&x, format, Block::Tensor, &multiplier, None)?)?,
        ));
    }
    Ok(outputs)
}
