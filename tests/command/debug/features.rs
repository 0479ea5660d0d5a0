//! What each feature changes in a `Linear`'s three products.

use samebits::recipe::{
    DelayedScaling, Direction, Float8CurrentScaling, MXFP8BlockScaling, Recipe,
};
use samebits::{
    Block, Format, GemmOptions, Operand, ScaleRule, Scheme, dequantize, gemm, quantize,
};

use super::*;

fn tensors(pass: Pass<'_>) -> [Tensor; 6] {
    six_tensors(&bell(&cpu(), 1, &[40, 70]), &bell(&cpu(), 2, &[40, 33]), pass)
}

/// The digests of the results of fprop, dgrad and wgrad.
fn results(pass: Pass<'_>) -> [String; 3] {
    let [_, _, y, _, dx, dw] = tensors(pass);
    [y, dx, dw].map(|result| result.digest().unwrap())
}

fn under(features: &str, pass: Pass<'_>) -> [String; 3] {
    results(pass.debug(&Logging::of(features).session))
}

fn delayed() -> Pass<'static> {
    Pass::fp8(DelayedScaling::default())
}

fn product<'a>(a: impl Into<Operand<'a>>, b: impl Into<Operand<'a>>) -> String {
    gemm(a.into(), b.into(), &GemmOptions::default()).unwrap().digest().unwrap()
}

#[test]
fn a_disabled_product_is_the_high_precision_one_and_the_others_stay() {
    let (fp8, high) = (results(delayed()), results(Pass::default()));
    for (index, gemm) in ["fprop", "dgrad", "wgrad"].into_iter().enumerate() {
        assert_ne!(fp8[index], high[index]);
        let mut expected = fp8.clone();
        expected[index] = high[index].clone();
        for feature in ["DisableFP8GEMM", "DisableQuantizationGEMM"] {
            assert_eq!(
                under(&format!("{feature}: {{enabled: True, gemms: [{gemm}]}}"), delayed()),
                expected
            );
        }
    }
    for feature in ["DisableFP8Layer", "DisableQuantizationLayer"] {
        assert_eq!(under(&format!("{feature}: {{enabled: True}}"), delayed()), high);
        assert_eq!(under(&format!("{feature}: {{enabled: True}}"), Pass::default()), high);
        assert_eq!(under(&format!("{feature}: {{enabled: False}}"), delayed()), fp8);
    }
}

#[test]
fn fake_quantization_rounds_the_listed_operands_with_fp8_on_or_off() {
    let [x, weight, _, dy, ..] = tensors(Pass::default());
    let per_tensor = |format| Scheme::new(format, Block::Tensor, ScaleRule::F32);
    let mx = |format| Scheme::new(format, Block::Tile(1, 32), ScaleRule::E8m0Ceil);
    for (name, scheme) in [
        ("FP8E4M3", per_tensor(Format::E4m3)),
        ("FP8E5M2", per_tensor(Format::E5m2)),
        ("MXFP8E4M3", mx(Format::E4m3)),
        ("MXFP8E5M2", mx(Format::E5m2)),
    ] {
        let fake = |x: &Tensor| dequantize(&quantize(x, scheme).unwrap(), DType::F32).unwrap();
        let feature = format!(
            "FakeQuant: {{gemms: [fprop, wgrad], tensors: [weight, gradient], quant_format: {name}}}"
        );
        for pass in [delayed, Pass::default] {
            let wgrad = product(Operand::from(&fake(&dy)).t(), Operand::from(&x).t());
            assert_eq!(
                under(&feature, pass()),
                [product(&x, &fake(&weight)), results(pass())[1].clone(), wgrad],
                "{name}"
            );
        }
    }
}

#[test]
fn the_struct_forms_override_the_feature_and_the_first_entry_wins() {
    let [x, weight, _, dy, ..] = tensors(Pass::default());
    let fake = |x: &Tensor, format| {
        dequantize(
            &quantize(x, Scheme::new(format, Block::Tensor, ScaleRule::F32)).unwrap(),
            DType::F32,
        )
        .unwrap()
    };
    let feature = "FakeQuant: {quant_format: FP8E4M3, gemms_struct: [\
        {gemm: fprop, tensors_struct: [{tensor: activation, quant_format: FP8E5M2}, {tensor: weight}, {tensor: weight, quant_format: FP8E5M2}]}, \
        {gemm: dgrad, tensors: [gradient, activation], quant_format: FP8E5M2}, {gemm: dgrad, tensors: [weight]}]}";
    let expected = [
        product(&fake(&x, Format::E5m2), &fake(&weight, Format::E4m3)),
        product(&fake(&dy, Format::E5m2), Operand::from(&weight).t()),
        results(delayed())[2].clone(),
    ];
    assert_eq!(under(feature, delayed()), expected);
}

/// The same after a step on far smaller values, so that delayed scaling clips inputs and gradients.
fn stale_results(mut pass: Pass<'_>) -> [String; 3] {
    let (mut layer, recipe) = (linear(&cpu(), "layer", 70, 33), DelayedScaling::default().into());
    let small = |len| cpu().tensor(&vec![0.4375f32; len], &[len]).unwrap();
    let (_, saved) = layer.forward(&small(70), &mut delayed()).unwrap();
    layer.backward(&saved, &small(33)).unwrap();
    Direction::ALL.iter().for_each(|&it| layer.state().update_scales(&recipe, it).unwrap());
    layer.state().parameters()[0].1.set_gradient(None).unwrap();
    let (y, saved) = layer.forward(&bell(&cpu(), 1, &[40, 70]), &mut pass).unwrap();
    let dx = layer.backward(&saved, &bell(&cpu(), 2, &[40, 33])).unwrap();
    let dw = layer.state().parameters()[0].1.gradient().unwrap().clone();
    [y, dx, dw].map(|result| result.digest().unwrap())
}

#[test]
fn a_changed_gradient_that_is_not_finite_stays_so() {
    let dy = cpu().tensor(&[f32::INFINITY, 1.0], &[1, 2]).unwrap();
    for feature in [
        "FakeQuant: {gemms: [dgrad, wgrad], quant_format: FP8E4M3}",
        "FakeQuant: {gemms: [dgrad, wgrad], tensors: [dgrad, wgrad], quant_format: FP8E5M2}",
        "PerTensorScaling: {gemms: [dgrad, wgrad]}",
    ] {
        let pass = delayed().debug(&Logging::of(feature).session);
        let [.., dx, dw] = six_tensors(&bell(&cpu(), 1, &[1, 3]), &dy, pass);
        assert!(!doubles(&dx)[0].is_finite() && !doubles(&dw)[0].is_finite(), "{feature}");
    }
}

#[test]
fn per_tensor_scaling_gives_the_bits_of_current_scaling() {
    let (stale, current) =
        (stale_results(delayed()), results(Pass::fp8(Float8CurrentScaling::default())));
    let fixed = |features| stale_results(delayed().debug(&Logging::of(features).session));
    let everywhere = "PerTensorScaling: {gemms: [fprop, dgrad, wgrad]}";
    assert_eq!(fixed(everywhere), current);
    assert_eq!(under(everywhere, Pass::fp8(Recipe::default())), current);
    let [fprop, dgrad, wgrad] =
        fixed("PerTensorScaling: {gemms: [fprop, wgrad], tensors: [activation, weight]}");
    assert_eq!([&fprop, &dgrad], [&current[0], &stale[1]]);
    assert!(wgrad != stale[2] && wgrad != current[2]);

    let logs = Logging::of("PerTensorScaling: {gemms: [fprop]}");
    assert_eq!(results(Pass::default().debug(&logs.session)), results(Pass::default()));
    let error = logs.session.step().unwrap_err().to_string();
    assert!(error.contains("no layer that has run in FP8, as PerTensorScaling needs"), "{error}");
    results(delayed().debug(&logs.session));
    logs.session.step().unwrap();
    let mut pass = Pass::fp8(MXFP8BlockScaling::default()).debug(&logs.session);
    let error =
        linear(&cpu(), "fc", 4, 4).forward(&bell(&cpu(), 1, &[4, 4]), &mut pass).unwrap_err();
    assert!(error.to_string().contains(
        "fc: PerTensorScaling needs delayed or current scaling, and the recipe is mxfp8"
    ));
}

#[test]
fn a_digest_is_that_of_the_tensor() {
    let logs = Logging::of("LogTensorDigest: {enabled: True}");
    let tensors = tensors(delayed().debug(&logs.session));
    logs.session.step().unwrap();
    let expected: Vec<_> = TENSORS
        .iter()
        .zip(tensors)
        .map(|(name, tensor)| format!("{name} digest {}", tensor.digest().unwrap()))
        .collect();
    assert_eq!(logs.listed(&["tensor", "stat", "value"]), expected);
}

#[test]
fn fake_quantization_rounds_a_named_result_and_takes_every_listed_product_out_of_fp8() {
    let ([_, _, y, ..], high) = (tensors(Pass::default()), results(Pass::default()));
    let rounded = dequantize(&quantize(&y, Scheme::MXFP8).unwrap(), DType::F32).unwrap();
    let feature = "FakeQuant: {gemms: [fprop, wgrad], tensors: [output], quant_format: MXFP8E4M3}";
    assert_eq!(
        under(feature, delayed()),
        [rounded.digest().unwrap(), results(delayed())[1].clone(), high[2].clone()]
    );
}

#[test]
fn fp8_statistics_show_the_effect_of_a_fix() {
    let scales = |fix: &str| {
        let logs = Logging::of(&format!("LogFp8TensorStats: {{stats: [scale_inv_max]}}, {fix}"));
        stale_results(delayed().debug(&logs.session));
        logs.session.step().unwrap();
        logs.listed(&["tensor", "value"])
    };
    let (stale, kept) =
        ("activation 0.0009765625", scales("DisableFP8GEMM: {gemms: [dgrad, wgrad]}"));
    assert!(kept.len() == 2 && kept[0] == stale, "{kept:?}");
    let fixed = scales("PerTensorScaling: {gemms: [fprop], tensors: [activation]}");
    let amax = doubles(&bell(&cpu(), 1, &[40, 70])).iter().fold(0.0, |amax, x| x.abs().max(amax));
    let scale: f64 = fixed[0].strip_prefix("activation ").unwrap().parse().unwrap();
    assert!((scale * 448.0 / amax - 1.0).abs() < 1e-6 && fixed[1] == kept[1], "{fixed:?}");
}
