//! The filters of `samebits conform`, and the list that comes with its export.

use std::collections::BTreeSet;

use samebits_conformance::case::Case;
use samebits_conformance::suite;
use serde_json::{Value, json};

use crate::common::command::Folder;
use crate::common::cpu;

const CONFORM: &str = "conform --backend cpu --export out";

#[track_caller]
fn exported(folder: &Folder, filter: &str) -> Vec<Value> {
    let report = folder.run(&format!("{CONFORM} --json {filter}")).json();
    let list: Value = serde_json::from_slice(&folder.read("out/cases.json")).unwrap();
    let cases = list["cases"].as_array().unwrap().clone();
    assert!(list["version"] == 1 && report["cases"] == cases.len(), "{report}");
    cases
}

#[test]
fn the_list_describes_the_files() {
    let (folder, name) = (Folder::new(), "quantize-32x1-e8m0-ceil-extreme");
    let cases = exported(&folder, &format!("--only {}", name.to_uppercase()));
    let case = cases.iter().find(|case| case["name"] == name).unwrap();
    assert!(case["op"] == "quantize" && case["options"]["block"] == "32x1", "{case}");
    assert_eq!(folder.list("out/cases").len(), cases.len());
    for (file, side, tensor) in [("case", "inputs", "x"), ("result", "outputs", "scale")] {
        let path = format!("out/{}", case[file].as_str().unwrap());
        let ((dtype, shape, _), listed) = (folder.load(&path, tensor), &case[side][tensor]);
        assert!(listed["dtype"] == json!(dtype) && listed["shape"] == json!(shape), "{listed}");
    }
    assert_eq!(case["outputs"]["scale"]["type"], "e8m0");
    assert_eq!(case["outputs"]["q"]["type"], case["options"]["format"]);

    // Its own files are replaced, and those of another export are left.
    assert_eq!(exported(&folder, &format!("--only {name}")), cases);
    let ran = folder.run(&format!("{CONFORM} --only scales-e5m2-f32"));
    assert!(ran.status == 0 && ran.err.contains("earlier files"), "{}", ran.err);
}

#[test]
fn cases_are_chosen_by_settings_and_sides() {
    let filter = "--only gemm-mxfp8 --only gemm-tensor --where op=GEMM --where a=e4m3 --where a=e5m2 \
        --where accumulate=f32 --where bias=none --max-side 200";
    let all = exported(&Folder::new(), filter);
    let shapes = |case: &Value| -> [Vec<u64>; 2] {
        ["a", "b"].map(|it| serde_json::from_value(case["inputs"][it]["shape"].clone()).unwrap())
    };
    for case in &all {
        assert!(case["inputs"]["bias"].is_null(), "{case}");
        assert!(shapes(case).concat().iter().all(|side| *side <= 200), "{case}");
    }
    let fits = |case: &&Value| {
        shapes(case).iter().all(|shape| !shape.contains(&0) && shape.last().unwrap() % 2 == 0)
    };
    let even = exported(&Folder::new(), &format!("{filter} --multiple 1x2"));
    assert!(even.len() < all.len() && even.iter().eq(all.iter().filter(fits)));
}

#[test]
fn a_filter_that_leaves_nothing_is_an_error() {
    let folder = Folder::new();
    for (filter, cause) in [
        ("--only cast --only csat", "no case has \"csat\""),
        ("--only cast-e5m2- --where format=e4m3", "format=e4m3; they have e5m2"),
        ("--only scales-e5m2 --where fromat=e5m2", "fromat=e5m2; they have none"),
        ("--only scales-e5m2 --multiple 99991", "fits --multiple"),
        ("--only scales-e5m2 --max-side 0", "fits --max-side"),
        ("--multiple 0", "above 0"),
        ("--where gemm", "KEY=VALUE"),
    ] {
        folder.run(&format!("{CONFORM} {filter}")).assert_refused(&[cause]);
    }
    assert!(folder.list(".").is_empty());
}

#[test]
fn a_foreign_list_is_not_replaced() {
    let folder = Folder::new();
    std::fs::create_dir(folder.path("out")).unwrap();
    std::fs::write(folder.path("out/cases.json"), r#"{"version": 1, "cases": []}"#).unwrap();
    folder.run(CONFORM).assert_refused(&["cases.json", "not a list of cases"]);
    assert_eq!(folder.list("out"), ["cases.json"]);
}

#[test]
fn the_defaults_that_filters_assume_are_those_of_the_ops() {
    let keys = "log2_scale start label_smoothing split_k shards ignore_index scale_rule accumulate out \
        transpose transpose_a transpose_b fast check_range format reduction overflow block block_a block_b";
    let (device, mut tried) = (cpu(), BTreeSet::new());
    for entry in suite(false).iter().filter(|entry| entry.name.contains("-random-1")) {
        let stated = entry.build();
        for key in keys.split(' ').filter(|key| !stated.tensors.contains_key(*key)) {
            let mut silent = stated.clone();
            silent.options.remove(key);
            let Some(default) = silent.setting(key).filter(|it| it != "u8") else { continue };
            let answer = |case: &Case| pollster::block_on(case.run(&device));
            // Codes need their format, and scales their block.
            let Ok(expected) = answer(&silent) else { continue };
            assert!(answer(&silent.option(key, default)) == Ok(expected), "{} {key}", entry.name);
            tried.insert(key);
        }
    }
    assert!(tried.len() > 15, "{tried:?}");
}
