//! The features in all five layers, with FP8 on and off.

use samebits::nn::{
    AttentionOptions, LayerNormLinear, LayerNormMLP, MultiheadAttention, TransformerLayer,
};
use samebits::recipe::{DelayedScaling, Float8CurrentScaling};

use super::*;

/// The products of each module that is named `m`.
const MODULES: [&[&str]; 5] = [
    &["m"],
    &["m"],
    &["m.fc1", "m.fc2"],
    &["m.linear_qkv", "m.proj"],
    &[
        "m.self_attention.layernorm_linear_qkv",
        "m.self_attention.proj",
        "m.layernorm_mlp.fc1",
        "m.layernorm_mlp.fc2",
    ],
];

/// The digests of the output, the gradients and the scaling state, after one pass of a new module.
fn run(module: usize, name: Option<&str>, mut pass: Pass<'_>) -> Vec<String> {
    let (device, mut options, generator) = (cpu(), LayerOptions::default(), &mut Generator::new(3));
    options.name = name.map(String::from);
    let (x, dy) = (bell(&device, 1, &[5, 2, 16]), bell(&device, 2, &[5, 2, 16]));
    macro_rules! pass_through {
        ($type:ident($($size:literal),+) $(, $attention:expr)?) => {{
            let mut layer = $type::new(&device, $($size,)+ &options, generator).unwrap();
            let (y, saved) = layer.forward(&x, $($attention,)? &mut pass).unwrap();
            let mut tensors = vec![y, layer.backward(&saved, &dy).unwrap()];
            tensors.extend(layer.state().parameters().iter().map(|(_, parameter)| parameter.gradient().unwrap().clone()));
            tensors.into_iter().chain(layer.state().tensors().unwrap().into_values()).map(|tensor| tensor.digest().unwrap()).collect()
        }};
    }
    match module {
        0 => pass_through!(Linear(16, 16)),
        1 => pass_through!(LayerNormLinear(16, 16)),
        2 => pass_through!(LayerNormMLP(16, 24)),
        3 => pass_through!(MultiheadAttention(16, 2), &AttentionOptions::default()),
        _ => pass_through!(TransformerLayer(16, 24, 2), &AttentionOptions::default()),
    }
}

fn pass(is_fp8: bool) -> Pass<'static> {
    if is_fp8 { Pass::fp8(DelayedScaling::default()) } else { Pass::default() }
}

#[test]
fn logging_reaches_every_product_and_changes_no_bit() {
    for (module, is_fp8) in (0..5).flat_map(|module| [(module, false), (module, true)]) {
        let logs =
            Logging::of("LogTensorStats: {stats: [std]}, LogFp8TensorStats: {stats: [mxfp8_mse]}");
        assert_eq!(
            run(module, Some("m"), pass(is_fp8).debug(&logs.session)),
            run(module, Some("m"), pass(is_fp8))
        );
        logs.session.step().unwrap();
        let fp8_stats = ["activation", "weight", "gradient"]
            .into_iter()
            .filter(|_| is_fp8)
            .map(|tensor| format!("{tensor} mxfp8_mse"));
        let stats: Vec<_> =
            TENSORS.iter().map(|tensor| format!("{tensor} std")).chain(fp8_stats).collect();
        let mut expected: Vec<_> = MODULES[module]
            .iter()
            .flat_map(|layer| stats.iter().map(move |stat| format!("{layer} {stat}")))
            .collect();
        let mut found = logs.listed(&["layer", "tensor", "stat"]);
        expected.sort();
        found.sort();
        assert_eq!(found, expected);
        assert_eq!(
            logs.messages().matches("FP8 statistics are skipped").count(),
            if is_fp8 { 0 } else { MODULES[module].len() }
        );
    }
}

#[test]
fn changes_reach_every_product() {
    for module in 0..5 {
        let under = |features, is_fp8| {
            run(module, None, pass(is_fp8).debug(&Logging::of(features).session))
        };
        let (high, current) = (
            run(module, None, pass(false)),
            run(module, None, Pass::fp8(Float8CurrentScaling::default())),
        );
        assert_eq!(under("DisableFP8Layer: {}", true), high);
        assert_eq!(under("DisableFP8GEMM: {gemms: [fprop, dgrad, wgrad]}", true), high);
        assert_eq!(
            under("PerTensorScaling: {gemms: [fprop, dgrad, wgrad]}", true)[..3],
            current[..3]
        );
        let fake = "FakeQuant: {gemms: [fprop, dgrad, wgrad], quant_format: FP8E5M2}";
        assert_eq!(under(fake, true), under(fake, false));
        assert!(under(fake, false).iter().zip(&high).take(3).all(|(fake, high)| fake != high));
    }
}

#[test]
fn layers_are_selected_by_pattern_or_by_part_of_their_name() {
    let selected = |layers: &str| {
        let feature = "LogTensorStats: {stats: [max], tensors: [weight]}";
        let logs = Logging::start(format!(
            "s: {{enabled: yes, layers: {{{layers}}}, transformer_engine: {{{feature}}}}}"
        ))
        .unwrap();
        for module in [0, 2, 3] {
            run(module, None, pass(true).debug(&logs.session));
        }
        logs.session
            .step()
            .map_or_else(|error| error.to_string(), |()| logs.listed(&["layer"]).join(" "))
    };
    assert_eq!(
        selected("layer_types: [all]"),
        "Layer_1 Layer_2.fc1 Layer_2.fc2 Layer_3.linear_qkv Layer_3.proj"
    );
    assert_eq!(selected("layer_types: [linear, fc2]"), "Layer_2.fc2 Layer_3.linear_qkv");
    assert_eq!(
        selected(r"layer_name_regex_pattern: '2\.(?!fc2)|_1$', layer_types: [proj]"),
        "Layer_1 Layer_2.fc1"
    );
    assert_eq!(selected("layer_numbers: [1, 3-9]"), "Layer_1 Layer_3.linear_qkv Layer_3.proj");
    assert_eq!(selected("layer_numbers: 2, layer_types: [1]"), "Layer_2.fc1");
    assert_eq!(selected("exact_layer_names: [Layer_1, Layer_3.qkv]"), "Layer_1 Layer_3.linear_qkv");
    for (layers, idle) in [
        ("exact_layer_names: [Layer_1, Layer_2]", r#"the name "Layer_2""#),
        ("layer_types: [decoder]", r#"the type "decoder""#),
        ("layer_types: [fc1, porj]", r#"the type "porj""#),
        ("layer_types: []", "`layers`"),
        ("layer_numbers: 2, layer_types: [fc1, proj]", r#"the type "proj""#),
        ("layer_numbers: [1, 4-9]", "the range 4-9"),
        ("layer_numbers: [1], layer_types: [fc1]", "`layers`"),
        ("layer_name_regex_pattern: ^fc", r#"the pattern "^fc""#),
    ] {
        let (error, cause) =
            (selected(layers), format!(r#""s" (line 1), {idle} selects no layer"#));
        assert!(error.contains(&cause) && error.contains("Layer_2.fc1"), "{error}");
    }
}

#[test]
fn both_of_transformer_engines_names_for_the_qkv_product_match() {
    for name in ["m.layernorm_linear_qkv", "m.layernorm_qkv"] {
        for layers in [
            "layer_types: [layernorm_qkv]",
            "layer_types: [layernorm_linear_qkv]",
            "exact_layer_names: [m.layernorm_qkv]",
            "exact_layer_names: [m.layernorm_linear_qkv]",
            r"layer_name_regex_pattern: 'm\.(layernorm_qkv|fc1)$'",
            "layer_name_regex_pattern: '^(?!.*proj)'",
        ] {
            assert_eq!(logged_of([name, "m.proj"], layers), [name], "{layers}");
        }
        for excluded in ["layernorm_qkv", "layernorm_linear_qkv"] {
            let layers = format!("layer_name_regex_pattern: '^(?!.*{excluded})'");
            assert_eq!(logged_of([name, "m.proj"], &layers), ["m.proj"]);
        }
    }
}

fn logged_of(names: [&str; 2], layers: &str) -> Vec<String> {
    let config = for_all("LogTensorDigest: {tensors: [weight]}");
    let logs = Logging::start(config.replace("layer_types: [all]", layers)).unwrap();
    names.iter().for_each(|name| drop(run(0, Some(name), pass(true).debug(&logs.session))));
    logs.session.step().unwrap();
    logs.listed(&["layer"])
}

#[test]
fn a_config_like_bionemos_logs_every_product_and_its_three_results() {
    let config = for_all("LogTensorStats: {stats: [max], tensors: [dgrad, wgrad, fprop]}");
    let logs = Logging::start(config.replace("[all]", "[layernorm_qkv, proj, fc1, fc2]")).unwrap();
    run(4, Some("m"), pass(true).debug(&logs.session));
    logs.session.step().unwrap();
    let results = |layer| ["dgrad", "output", "wgrad"].map(|tensor| format!("{layer} {tensor}"));
    let mut expected: Vec<_> = MODULES[4].iter().flat_map(results).collect();
    let mut found = logs.listed(&["layer", "tensor"]);
    expected.sort();
    found.sort();
    assert_eq!(found, expected);
}
