//! Configs as people save them, and as they get them wrong.

use super::*;

const CONFIG: &str = "\
watch_fc:  # größte Werte
  enabled: True
  layers:
    layer_types: [fc]
  transformer_engine:
    LogTensorStats:
      enabled: True
      stats:
        - max
        - std
      tensors: [activation]
      freq: 1
";

const WITH_ANCHORS: &str = "\
off:
  enabled: no
  parts: [&stats [max, std], &shared {enabled: on, tensors: [weight], freq: 1}]
watch_fc:
  enabled: yes
  layers: {layer_types: fc}
  transformer_engine:
    LogTensorStats: {<<: *shared, stats: *stats, tensors: [activation]}
    NotAFeatureOfOurs: {enabled: False}
";

const AS_JSON: &str = r#"{"watch_fc": {"enabled": true, "layers": {"layer_types": ["fc"]},
  "transformer_engine": {"LogTensorStats": {"stats": ["max", "std"], "tensors": ["activation"]}}}}"#;

#[test]
fn one_config_saved_in_many_ways() {
    let windows = format!("\u{FEFF}{}", CONFIG.replace('\n', "\r\n"));
    let texts = [
        CONFIG,
        &windows,
        CONFIG.trim_end(),
        &format!("---\n{CONFIG}...\n"),
        &CONFIG.replace("True", "true"),
        &CONFIG.replace("True", "yes"),
        &format!("{CONFIG}---\n"),
        &CONFIG.replace("freq: 1", "freq: 0_1\n      end_step: None"),
        &CONFIG.replace("True", "!!bool 'true'").replace("[fc]", "!!python/tuple [fc]"),
        WITH_ANCHORS,
        &(0..200).fold(WITH_ANCHORS.replace("off:", "off: &off"), |text, number| {
            format!("{text}{number}: {{<<: *off}}\n")
        }),
        "a: {enabled: True, layers: {layer_types: [fc]}, LogTensorStats: {stats: [max, std], tensors: [activation]}}",
        AS_JSON,
    ];
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big_endian = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let latin1 = CONFIG.chars().map(|letter| letter as u8).collect();
    for bytes in
        texts.iter().map(|text| text.as_bytes().to_vec()).chain([utf16, big_endian, latin1])
    {
        let logs = Logging::start(&bytes)
            .unwrap_or_else(|error| panic!("{error}: {}", String::from_utf8_lossy(&bytes)));
        linear(&cpu(), "fc1", 4, 4)
            .forward(&bell(&cpu(), 1, &[4, 4]), &mut Pass::default().debug(&logs.session))
            .unwrap();
        logs.session.step().unwrap();
        assert_eq!(logs.listed(&["tensor", "stat"]), ["activation max", "activation std"]);
    }
}

#[test]
fn a_name_that_looks_like_a_number_or_a_flag_is_taken_as_written() {
    let names = "[1.10, &a 007, *a, y, off, 1e999, 1_0, 123456789012345678901234567890, 'None']";
    let config = CONFIG.replace("layer_types: [fc]", &format!("exact_layer_names: {names}"));
    let logs = Logging::start(config.replace("        - std\n", "")).unwrap();
    let meant =
        ["1.10", "007", "y", "off", "1e999", "1_0", "123456789012345678901234567890", "None"];
    for name in meant.into_iter().chain(["1.1", "7", "true", "10"]) {
        linear(&cpu(), name, 4, 4)
            .forward(&bell(&cpu(), 1, &[4, 4]), &mut Pass::default().debug(&logs.session))
            .unwrap();
    }
    logs.session.step().unwrap();
    assert_eq!(logs.listed(&["layer"]), meant);
}

#[track_caller]
fn assert_refused(config: &str, expected: &str) {
    let Err(error) = Logging::start(config) else { panic!("accepted, though {expected}") };
    assert!(
        error.to_string().contains("debug.yaml: ") && error.to_string().contains(expected),
        "{error}"
    );
}

#[test]
fn a_mistake_is_named_with_its_line_and_the_nearest_name() {
    for (right, wrong, expected) in [
        (
            "LogTensorStats",
            "LogTensorStat",
            r#"line 6: unknown feature "LogTensorStat"; the nearest is "LogTensorStats""#,
        ),
        ("- std", "- l2norm", r#"line 10: unknown statistic "l2norm"; the nearest is "l2_norm""#),
        ("freq", "frequency", r#"line 12: unknown key "frequency"; the nearest is "freq""#),
        (
            "layer_types",
            "layer_type",
            r#"line 4: unknown key "layer_type"; the nearest is "layer_types""#,
        ),
        (
            "[activation]",
            "[activations]",
            r#"line 11: unknown tensor "activations"; the nearest is "activation""#,
        ),
        ("- std", "- mse", "line 10: mse is a statistic of LogFp8TensorStats"),
        ("[activation]", "# [activation]", "line 11: this list is empty"),
        ("freq: 1", "start_end_list: [[5, 1]]", "line 12: these steps end at 1"),
        ("freq: 1", "freq: 0", "line 12: expected a frequency of 1 or more"),
        ("  enabled: True\n  layers", "  layers", "line 1: this section needs `enabled"),
        (
            "  enabled: True\n  layers",
            "  enabled: maybe\n  layers",
            "line 2: expected True or False",
        ),
        (
            "  enabled: True\n  layers",
            "  enabled: False\n  layers",
            "no section of the config is enabled",
        ),
        (
            "layer_types: [fc]",
            "layer_name_regex_pattern: '*fc'",
            "line 4: this is not a valid pattern",
        ),
        (
            "freq: 1",
            "freq: 1\n      freq: 2",
            "line 13: this is not valid YAML: duplicate mapping key `freq`",
        ),
        ("freq: 1", "freq: 5\n      start_end_list: [[1, 4]]", "`freq` divides none"),
        ("freq: 1", "freq: 1.0", r#"line 12: expected a frequency of 1 or more, and found "1.0""#),
        ("      freq", "\0     freq", "line 12: this is not valid YAML"),
        ("freq: 1", "freq: 1\n---\nmore: 1", "line 14: a second YAML document"),
        ("  layers:", "\tlayers:", "this is not valid YAML"),
    ] {
        assert_refused(&CONFIG.replace(right, wrong), expected);
    }
    for (features, expected) in [
        ("LogFp8TensorStats: {stats: [underflows]}", r#"the nearest is "underflows%""#),
        ("LogFp8TensorStats: {stats: [mxfp8_overflows%]}", "only delayed scaling has overflows"),
        ("LogFp8TensorStats: {stats: [mse], tensors: [output]}", "output is never quantized"),
        ("FakeQuant: {gemms: [fprop], quant_format: E4M3}", r#"the nearest is "FP8E4M3""#),
        ("DisableFP8GEMM: {}", "needs `gemms`"),
        ("DisableFP8GEMM: {gemms: []}", "this list is empty"),
        ("LogTensorStats: {stats: []}", "this list is empty"),
        ("LogTensorStats: {tensors_struct: [{tensor: weight, stats: []}]}", "this list is empty"),
        ("LogTensorDigest: {tensors: []}", "this list is empty"),
        ("LogTensorDigest: {gemms: [fprop], tensors: [gradient]}", "selects nothing"),
        (
            "FakeQuant: {gemms: [wgrad], tensors: [weight], quant_format: FP8E4M3}",
            "selects nothing",
        ),
        ("PerTensorScaling: {gemms: [fprop], tensors: [gradient]}", "selects nothing"),
        (
            "FakeQuant: {gemms: [dgrad], quant_format: FP8E4M3}, PerTensorScaling: {gemms: [dgrad]}",
            "both change gradient in dgrad",
        ),
    ] {
        assert_refused(&for_all(features), expected);
    }
}

#[test]
fn oversized_and_expanding_configs_are_refused() {
    let levels = (1..30).map(|level| {
        format!("l{level}: &l{level} [{}]\n", vec![format!("*l{}", level - 1); 9].join(", "))
    });
    assert_refused(
        &format!("l0: &l0 x\n{}", levels.collect::<String>()),
        "expands to more than 100000 values",
    );
    let (text, aliases) = ("x".repeat(500_000), ["*a"; 45_000].join(","));
    for config in [
        format!("a: {{enabled: on, layers: {{layer_types: [&a {text},{aliases}]}}}}"),
        format!("a: &a {{? {text}: 1}}\nb: {{<<: [{aliases}]}}"),
    ] {
        assert_refused(&config, "expands to more than 100000 values or 1048576 bytes");
    }
    assert_refused("a: &a [*a]", "line 1: this is not valid YAML: Recursive reference");
    assert_refused(&"[".repeat(100), "line ");
    assert_refused(&"- ".repeat(100_000), "nested more than 20 deep");
    assert_refused(&"#".repeat(2 << 20), "at most 1048576 bytes");
}
