//! Each mistake gets an error that names it, and changes nothing.

use samebits::nn::*;
use samebits::recipe::*;
use samebits::{DType, Result};

use super::{digests, linear, with};
use crate::common::cpu;

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let error = result.err().expect("it was accepted").to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn impossible_layers_are_refused() {
    let device = cpu();
    let build = |heads, change: fn(&mut LayerOptions)| {
        TransformerLayer::new(&device, 12, 8, heads, &with(change), &mut Generator::new(0))
    };
    assert_refused(build(0, |_| ()), "at least one head");
    assert_refused(build(5, |_| ()), "12 does not divide into 5 heads");
    assert_refused(build(4, |options| options.num_gqa_groups = Some(3)), "4 heads cannot share 3");
    assert_refused(build(4, |options| options.kv_channels = Some(0)), "size of a head is 0");
    assert_refused(build(4, |options| options.kv_channels = Some(usize::MAX)), "out of memory");
    assert_refused(build(4, |options| options.hidden_dropout = 1.5), "hidden_dropout is 1.5");
    assert_refused(build(4, |options| options.eps = f64::NAN), "eps is NaN");
    assert_refused(build(4, |options| options.params_dtype = DType::I32), "params_dtype is i32");
    assert_refused(Rotary::new(&device, 3, 8, 1e4), "even head size");
    assert_refused(
        Linear::split(
            &device,
            2,
            &[("a", 1), ("a", 1)],
            &LayerOptions::default(),
            &mut Generator::new(0),
        ),
        "two parameters are named",
    );
}

#[test]
fn inputs_that_do_not_fit_are_refused() {
    let device = cpu();
    let zeros = |dtype, shape: &[usize]| device.zeros(dtype, shape).unwrap();
    let mut layer =
        TransformerLayer::new(&device, 12, 8, 2, &LayerOptions::default(), &mut Generator::new(0))
            .unwrap();
    let (x, plain) = (zeros(DType::F32, &[5, 3, 12]), AttentionOptions::default());
    let mut run = |x, options: &AttentionOptions, mut pass| layer.forward(x, options, &mut pass);
    let (flat, bytes, elsewhere) =
        (zeros(DType::F32, &[15, 12]), zeros(DType::U8, &[5, 3, 12]), x.to_device(&cpu()).unwrap());
    assert_refused(run(&flat, &plain, Pass::default()), "[15, 12]; expected [sequence, batch, 12]");
    assert_refused(run(&bytes, &plain, Pass::default()), "the input is u8");
    assert_refused(run(&elsewhere, &plain, Pass::default()), "wrong device");
    let padded =
        with(|options: &mut AttentionOptions| options.padding = Some(zeros(DType::U8, &[5, 3])));
    assert_refused(run(&x, &padded, Pass::default()), "[5, 3]; expected [batch, sequence]");
    let short = with(|options: &mut AttentionOptions| {
        options.rotary = Rotary::new(&device, 6, 4, 1e4).ok()
    });
    assert_refused(
        run(&x, &short, Pass::default()),
        "4 positions for heads of 6, and a token is at position 4",
    );
    assert_refused(
        run(&x, &plain, Pass::fp8(with(|recipe: &mut DelayedScaling| recipe.amax_history_len = 0))),
        "amax_history_len is 0",
    );
    let squares =
        with(|recipe: &mut Float8BlockScaling| recipe.block_scaling_dim.input = BlockDim::Two);
    assert_refused(run(&x, &plain, Pass::fp8(squares)), "at most one");

    let [(_, saved), (_, inferred)] =
        [Pass::default(), Pass::default().inference()].map(|pass| run(&x, &plain, pass).unwrap());
    assert_refused(layer.backward(&saved, &flat), "the gradient is [15, 12]; expected [5, 3, 12]");
    assert_refused(layer.backward(&inferred, &x), "not inference");
    assert!(layer.state().parameters().iter().all(|(_, parameter)| parameter.gradient().is_none()));
    assert_refused(layer.state().clip_gradients(1.0), "no gradients");
    let (_, saved) = linear(&device, 12, 4).forward(&x, &mut Pass::default()).unwrap();
    assert_refused(linear(&device, 12, 5).backward(&saved, &x), "saved by a layer of [4, 12]");
    let table =
        Embedding::new(&device, 9, 4, &LayerOptions::default(), &mut Generator::new(0)).unwrap();
    assert_refused(table.forward(&[1, 9], &[2]), "token 1 is 9, outside the vocabulary of 9");
    assert_refused(table.forward(&[1, 2], &[3]), "2 tokens do not fill [3]");
}

#[test]
fn a_state_loads_whole_or_not_at_all() {
    let device = cpu();
    let (mut trained, mut fresh) = (linear(&device, 4, 3), linear(&device, 4, 3));
    let (y, saved) = trained
        .forward(
            &device.tensor(&[2f32; 4], &[4]).unwrap(),
            &mut Pass::fp8(DelayedScaling::default()),
        )
        .unwrap();
    trained.backward(&saved, &y).unwrap();
    AdamW::default().step(trained.state()).unwrap();
    let (tensors, before) = (trained.state().tensors().unwrap(), digests(fresh.state()));
    for (name, replacement, cause) in [
        ("bias", None, "no tensor \"bias\""),
        ("scale_bwd", None, "no tensor \"scale_bwd\""),
        ("gain", Some(&[3][..]), "\"gain\" belongs to no layer"),
        ("bias", Some(&[4]), "bias is [4]; expected [3]"),
        ("amax_history_fwd", Some(&[0, 3]), "amax_history_fwd is [0, 3]"),
    ] {
        let mut changed = tensors.clone();
        changed.remove(name);
        changed.extend(
            replacement.map(|shape| (name.into(), device.zeros(DType::F32, shape).unwrap())),
        );
        assert_refused(fresh.state().load(changed), cause);
        assert_eq!(digests(fresh.state()), before);
    }
    fresh.state().load(tensors).unwrap();
    assert_eq!(digests(fresh.state()), digests(trained.state()));
}

#[test]
fn a_parameter_keeps_its_type() {
    let (device, options) =
        (cpu(), with(|options: &mut LayerOptions| options.params_dtype = DType::Bf16));
    let mut layer = Linear::new(&device, 4, 3, &options, &mut Generator::new(0)).unwrap();
    layer.state().load(linear(&device, 4, 3).state().tensors().unwrap()).unwrap();
    layer.state().parameters()[1].1.set_value(device.zeros(DType::F16, &[3]).unwrap()).unwrap();
    assert!(layer.state().tensors().unwrap().values().all(|tensor| tensor.dtype() == DType::Bf16));
}
