//! `samebits check`, rehearsed.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::common::command::{Folder, Ran};
use crate::emulated;

/// With time to spare, unless the arguments set a limit.
fn check(sm: &str, defects: &str, arguments: &str) -> (Ran, Value) {
    let (folder, defects) = (Folder::new(), [("SAMEBITS_EMULATED_DEFECT", defects)]);
    let limit = if arguments.contains("--time-limit") { "" } else { " --time-limit 9000" };
    let ran = emulated(&folder, sm, &defects, &format!("check{limit} --report out {arguments}"));
    assert!(folder.path("out").exists(), "{}{}", ran.out, ran.err);
    (ran, serde_json::from_slice(&folder.read("out")).unwrap())
}

/// The exit status, `identical` and `complete`.
#[track_caller]
fn assert_outcome((ran, report): &(Ran, Value), expected: (i32, bool, bool)) {
    let found = (ran.status, report["identical"] == true, report["complete"] == true);
    assert_eq!(found, expected, "{}{}{report:#}", ran.out, ran.err);
}

fn refused(report: &Value) -> BTreeMap<&str, &str> {
    let refusals = report["backends"][0]["kernels"]["refused"].as_array().unwrap().iter();
    refusals.map(|it| (it["kernel"].as_str().unwrap(), it["reason"].as_str().unwrap())).collect()
}

#[test]
#[ignore = "a long sweep"]
fn a_sound_card_passes_every_step() {
    let outcome = check("90", "", "-- true");
    assert_outcome(&outcome, (0, true, true));
    let (report, cuda) = (&outcome.1, &outcome.1["backends"][0]);
    assert!(refused(report).is_empty() && cuda["software_adapter"] == true);
    assert_eq!(cuda["kernels"]["forms"]["gemm hopper, FP8"], "tensor cores, wgmma");
    assert_eq!(cuda["conformance"]["passed"], samebits_conformance::suite(false).len());
    assert!(cuda["large_cases"]["passed"].as_u64().unwrap() > 10);
    assert!(cuda["bench"].as_array().unwrap().len() > 30);
}

#[test]
fn the_tensor_cores_are_probed_whether_or_not_they_pass_their_trial() {
    let sound = check("89", "", "--only probe");
    assert_outcome(&sound, (0, true, true));
    assert_eq!(sound.1["backends"][0]["probe"].as_array().unwrap().len(), 4);
    let odd = check("90", "tensor-core", "--only probe");
    assert_outcome(&odd, (1, false, true));
    assert!(
        odd.0.out.contains("e4m3: expected hopper, and found block=32,align=14"),
        "{}",
        odd.0.out
    );
}

#[test]
fn the_targets_have_a_value_or_say_what_they_need() {
    let outcome = check("90", "", "--only targets --size 32");
    assert_outcome(&outcome, (0, true, true));
    let rows = outcome.1["backends"][0]["targets"].as_array().unwrap();
    let measured = Vec::from_iter(rows.iter().map(|row| row["value"].is_number()));
    assert_eq!(measured, [true, false, true, true], "{rows:?}");
    assert!(
        rows[0]["value"].as_f64() <= rows[0]["at_most"].as_f64() && rows[1]["needs"].is_string()
    );
    assert!(outcome.0.out.contains("launches of a TransformerLayer's step: "), "{}", outcome.0.out);
}

#[test]
fn a_hundred_steps_on_the_tensor_cores_give_the_digest_of_cpu() {
    let outcome = check("90", "", "--only training");
    assert_outcome(&outcome, (0, true, true));
    assert!(outcome.0.out.contains("9.0, which is no real GPU"), "{}", outcome.0.out);
    let training = &outcome.1["backends"][0]["training"];
    assert!(training["digest"].is_string() && training["digest"] == training["cpu_digest"]);
    assert!(training["steps"] == 100 && training["settings"]["accumulate"] == "hopper");
}

/// This also shows that every other kernel of sm_90 is launched by its trial, and passes it.
#[test]
fn a_wrong_kernel_and_a_crash_each_end_only_their_own_trial() {
    let outcome =
        check("90", "idle:scatter,crash:block_range,idle:gemm_classify", "--only kernels");
    assert_outcome(&outcome, (1, false, true));
    let refused = refused(&outcome.1);
    assert_eq!(Vec::from_iter(refused.keys()), [&"block_range", &"gemm_classify", &"scatter"]);
    assert!(refused["block_range"].contains("SIGABRT") && refused["scatter"].contains("differ"));
    let kernels = samebits_cuda::kernels::all(samebits_cuda::Target(90));
    let distinct = std::collections::HashSet::<_>::from_iter(kernels).len();
    assert!(outcome.1["backends"][0]["kernels"]["tried"].as_u64().unwrap() >= distinct as u64);
}

#[test]
#[ignore = "it waits for the hang"]
fn a_hang_and_a_lost_context_each_end_only_their_own_trial() {
    let folder = Folder::new();
    let defects = [
        ("SAMEBITS_EMULATED_DEFECT", "hang:scatter"),
        ("SAMEBITS_EMULATED_DROP", "cp.async.wait_group"),
    ];
    let ran = emulated(&folder, "80", &defects, "check --only kernels --time-limit 9000");
    let outcome = (ran, serde_json::from_slice(&folder.read("samebits-check.json")).unwrap());
    assert_outcome(&outcome, (1, false, true));
    let refused = refused(&outcome.1);
    assert!(refused["scatter"].contains("hung"), "{refused:?}");
    let is_lost = |(kernel, reason): (&&str, &&str)| {
        *kernel == "scatter" || kernel.contains("mm") && reason.contains("was lost")
    };
    assert!(refused.len() > 9 && refused.iter().all(is_lost), "{refused:?}");
}

#[test]
fn hopper_has_the_bits_of_cublaslt_at_the_split_that_it_chose() {
    let outcome =
        check("90,89,80", "", "--only cublaslt --backend cuda --backend cuda:1 --backend cuda:2");
    assert_outcome(&outcome, (0, true, true));
    let [hopper, ada, ampere] = [0, 1, 2].map(|card| &outcome.1["backends"][card]["cublaslt"]);
    let column = |found: &Value, key: &str| -> Value {
        found["products"].as_array().unwrap().iter().map(|product| product[key].clone()).collect()
    };
    assert_eq!(column(hopper, "differing"), json!(vec![0; 9]));
    // The totals of spans are short enough to add exactly, so only a fast product shows its split.
    assert_eq!(column(hopper, "split_k"), json!([1, 1, 1, 1, 1, 1, 1, 2, 1]));
    assert!(ada["claimed"] == false && column(ada, "differing")[0] != 0);
    assert!(ampere["skipped"].is_string());

    // Its sums then have one bit more than ours, which the emulating kernel takes.
    let outcome = check("90", "tensor-core", "--only cublaslt");
    assert_outcome(&outcome, (1, false, true));
}

#[test]
fn a_step_that_does_not_finish_fails_the_check_and_the_next_one_runs() {
    let steps = "--only training --only tests";
    for (defect, limit, cause) in [("crash", 9000, "SIGABRT"), ("hang", 9, "did not end")] {
        let arguments = format!("{steps} --time-limit {limit} -- true");
        let outcome = check("90", &format!("{defect}:map"), &arguments);
        assert_outcome(&outcome, (2, true, false));
        let (ran, report) = outcome;
        ran.assert_refused(&["did not finish: cuda, training"]);
        assert!(report["backends"][0]["training"]["error"].as_str().unwrap().contains(cause));
        assert!(
            report["unfinished"] == "cuda, training" && report["tests"]["command"][0] == "true"
        );
        assert!(report["version"] == 1 && report["arithmetic"] == samebits::ARITHMETIC);
        assert!(report["skipped"]["wgpu"].as_str().unwrap().contains("no adapter"));
    }
}

#[test]
fn a_backend_that_does_not_open_fails_the_check_and_the_others_are_checked() {
    let outcome = check("90", "", "--backend wgpu --backend cuda --only cublaslt");
    assert_outcome(&outcome, (2, true, false));
    let (ran, report) = outcome;
    ran.assert_refused(&["did not finish: wgpu, opening"]);
    assert!(report["unopened"]["wgpu"].as_str().unwrap().contains("no adapter"));
    assert_eq!(report["backends"][0]["cublaslt"]["products"][0]["differing"], 0);
}

#[test]
fn a_driver_that_does_not_start_is_not_skipped() {
    // The emulator's cuInit fails on a chip that it does not know.
    for (sm, driver, cause) in [("90", "11080", "too old"), ("1", "13000", "does not start")] {
        let ran = emulated(&Folder::new(), sm, &[("SAMEBITS_EMULATED_DRIVER", driver)], "check");
        assert!(ran.status == 2 && ran.err.contains(cause), "{}", ran.err);
        assert!(
            ran.err.contains("no backend opens") && !ran.err.contains("skipping cuda"),
            "{}",
            ran.err
        );
    }
}

#[test]
fn the_tests_are_judged_by_their_status() {
    for (command, expected) in [
        ("echo fine", (0, true, true)),
        ("false", (1, false, true)),
        ("ls absent", (2, true, false)),
        ("./absent", (2, true, false)),
    ] {
        let outcome = check("90", "", &format!("--only tests -- {command}"));
        assert_outcome(&outcome, expected);
        assert_eq!(outcome.1["tests"]["output"] == json!(["fine"]), expected.0 == 0);
    }
}

#[test]
fn what_cannot_be_checked_is_refused_early() {
    let folder = Folder::new();
    emulated(&folder, "none", &[], "check")
        .assert_refused(&["neither a CUDA card nor a wgpu adapter"]);
    let no_compiler = [("SAMEBITS_CUDA_LIBRARIES", "nowhere")];
    let ran = emulated(&folder, "90", &no_compiler, "check");
    ran.assert_refused(&["NVRTC"]);
    assert!(!ran.err.contains("skipping cuda"), "{}", ran.err);
    emulated(&folder, "90", &[], "check --backend cuda --backend vulkan")
        .assert_refused(&["expected auto"]);
    emulated(&folder, "90", &[], "check --only tests").assert_refused(&["no step"]);
    emulated(&folder, "90", &[], "check --report absent/report.json")
        .assert_refused(&["absent/report.json"]);
    assert!(!folder.path("samebits-check.json").exists());
    assert_outcome(&check("90", "", "--time-limit 0"), (2, true, false));
}
