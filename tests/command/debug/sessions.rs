//! When statistics are taken, and how a session starts and ends.

use super::*;

fn forward(session: &Session, name: &str) -> Result<()> {
    let x = cpu().tensor(&[-1.23456f32, 0.5], &[1, 2])?;
    linear(&cpu(), name, 2, 2).forward(&x, &mut Pass::default().debug(session)).map(drop)
}

fn logging_min(keys: &str) -> Logging {
    Logging::of(&format!("LogTensorStats: {{stats: [min], tensors: [activation], {keys}}}"))
}

#[test]
fn ranges_include_both_ends_and_frequency_counts_from_zero() {
    for (keys, expected) in [
        ("start_step: 3, end_step: 5", "3 4 5"),
        ("start_step: 3, freq: 2", "4 6 8"),
        ("start_step: None, end_step: 1", "0 1"),
        ("start_step: 7, end_step: -1", "7 8"),
        ("start_step: 5, start_end_list: [[1, 2], [7, 7]]", "1 2 7"),
        ("freq: 1, tensors_struct: [{tensor: activation, freq: 4}]", "0 4 8"),
    ] {
        let logs = logging_min(keys);
        for _ in 0..9 {
            forward(&logs.session, "layer").and_then(|()| logs.session.step()).unwrap();
        }
        assert_eq!(logs.listed(&["step"]).join(" "), expected, "{keys}");
    }
}

#[test]
fn the_text_log_has_transformer_engines_lines() {
    let logs = logging_min("");
    forward(&logs.session, "a.b").and_then(|()| logs.session.step()).unwrap();
    let text = logs.text("nvdlfw_inspect_statistics_logs/nvdlfw_inspect_globalrank-0.log");
    assert_eq!(
        text[..23].replace(|letter: char| letter.is_ascii_digit(), "0"),
        "0000-00-00 00:00:00,000"
    );
    assert_eq!(
        &text[23..],
        " - INFO - a.b_activation_min \t\t\t\t iteration=000000 \t\t\t\t value=-1.2346\n"
    );
    assert_eq!(logs.value("activation", "min"), f64::from(-1.23456f32));
}

#[test]
fn ending_drops_what_is_pending_and_frees_the_logs() {
    let (logs, mut options) = (logging_min(""), SessionOptions::default());
    (options.config_file, options.log_dir) =
        (logs.folder.path().join("debug.yaml"), logs.folder.path().into());
    forward(&logs.session, "kept").and_then(|()| logs.session.step()).unwrap();
    forward(&logs.session.without_logging(), "evaluated")
        .and_then(|()| logs.session.step())
        .unwrap();
    assert!(
        Session::initialize(&options).unwrap_err().to_string().contains("another debug session")
    );
    forward(&logs.session, "dropped").unwrap();
    logs.session.end();
    logs.session.end();
    forward(&logs.session, "ignored").unwrap();
    assert!(logs.session.step().unwrap_err().to_string().contains("has ended"));
    assert_eq!(logs.listed(&["layer"]), ["kept"]);

    options.init_training_step = 41;
    let next = Session::initialize(&options).unwrap();
    forward(&next, "new").and_then(|()| next.step()).unwrap();
    assert_eq!(
        logs.listed(&["step", "layer", "resumed_at"]),
        ["0 kept null", "null null 41", "41 new null"]
    );
}

#[test]
fn a_mistyped_config_is_an_error_that_leaves_the_logs() {
    let (logs, mut options) = (logging_min(""), SessionOptions::default());
    forward(&logs.session, "kept").and_then(|()| logs.session.step()).unwrap();
    logs.session.end();
    (options.config_file, options.log_dir) =
        (logs.folder.path().join("debug.yml"), logs.folder.path().into());
    assert!(Session::initialize(&options).unwrap_err().to_string().contains("debug.yml: "));
    assert_eq!(logs.listed(&["layer"]), ["kept"]);
}

#[test]
fn an_empty_config_or_none_warns() {
    for empty in ["", "# nothing yet\r\n", "\u{FEFF}", "---\n", "{}"] {
        let logs = Logging::start(empty).unwrap();
        forward(&logs.session, "layer").and_then(|()| logs.session.step()).unwrap();
        assert!(
            logs.messages().contains("is empty, so no feature runs") && logs.lines().is_empty()
        );
    }
    let (folder, mut options) = (TempDir::new().unwrap(), SessionOptions::default());
    options.log_dir = folder.path().into();
    assert!(
        Logging { session: Session::initialize(&options).unwrap(), folder }
            .messages()
            .contains("is missing")
    );
}

#[test]
fn a_layer_in_two_sections_is_an_error() {
    let config = for_all("DisableFP8Layer: {}");
    let logs = Logging::start(format!("{config}\n{}", config.replacen("all", "again", 1))).unwrap();
    let error = forward(&logs.session, "fc").unwrap_err().to_string();
    assert!(
        error.contains(
            r#""fc" is selected by two sections of the config, "all" (line 1) and "again" (line 2)"#
        ),
        "{error}"
    );
}

#[test]
fn a_section_needs_a_layer_on_only_one_rank() {
    let stages = |types: &str| {
        ["first", "second"].map(|name| {
            let logs =
                Logging::start(for_all("LogTensorDigest: {}").replace("[all]", types)).unwrap();
            forward(&logs.session, name).unwrap();
            logs
        })
    };
    let partials = |ranks: &[Logging; 2]| ranks.each_ref().map(|it| it.session.partial().unwrap());
    for (types, is_right) in
        [("[second]", true), ("[first, second]", true), ("[first, third]", false)]
    {
        let ranks = stages(types);
        let gathered = partials(&ranks);
        for rank in &ranks {
            assert_eq!(rank.session.step_merged(&gathered).is_ok(), is_right, "{types}");
        }
    }
    let ranks = stages("[second]");
    ranks[0].session.count_layers_of(&partials(&ranks)).unwrap();
    ranks[0].session.step().unwrap();
    assert!(ranks[0].lines().is_empty());
}

#[test]
fn a_loop_may_step_at_its_top_and_a_model_without_layers_is_an_error() {
    let logs = logging_min("");
    logs.session.step().unwrap();
    for _ in 0..2 {
        assert!(
            logs.session.step().unwrap_err().to_string().contains("no layer of samebits has run")
        );
    }
    forward(&logs.session, "layer").and_then(|()| logs.session.step()).unwrap();
    assert_eq!(logs.listed(&["step", "arithmetic"]), ["3 2"]);
}
