//! The command on a Vulkan driver that drops or damages work, and does not say so. `driver.rs` wraps the
//! software driver that `VK_ICD_FILENAMES` names.

#[path = "../common/mod.rs"]
mod common;

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use common::command::{Folder, Ran};
use serde_json::{Value, json};

const TRAIN: &str = "train --steps 3 --recipe mxfp8 --hidden 32 --layers 1 --heads 2 --sequence 8 --batch 4 --sample 0 --json";
const DROPPED: &str = "it dropped work that it had accepted";

/// The manifest of our driver, and the library that it wraps.
static DRIVER: LazyLock<(PathBuf, PathBuf)> = LazyLock::new(|| {
    let manifest = PathBuf::from(
        std::env::var("VK_ICD_FILENAMES").expect("scripts/test.sh names a software driver"),
    );
    let mut contents: Value = serde_json::from_slice(&std::fs::read(&manifest).unwrap()).unwrap();
    let wrapped = PathBuf::from(contents["ICD"]["library_path"].as_str().unwrap());
    let is_bare_name = wrapped.components().count() == 1;
    let wrapped = if is_bare_name { wrapped } else { manifest.parent().unwrap().join(wrapped) };

    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR"));
    let (library, manifest) =
        (folder.join("libfaulty_vulkan.so"), folder.join("faulty_vulkan.json"));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/vulkan/driver.rs");
    let mut rustc = Command::new("rustc");
    assert!(
        rustc
            .args(["--edition=2024", "--crate-type=cdylib", source, "-o"])
            .arg(&library)
            .status()
            .unwrap()
            .success()
    );
    contents["ICD"]["library_path"] = json!(library);
    std::fs::write(&manifest, contents.to_string()).unwrap();
    (manifest, wrapped)
});

/// Verdicts and pipelines are kept in the folder, and no CUDA card is seen.
fn run(folder: &Folder, fault: &str, arguments: &str) -> Ran {
    let [manifest, wrapped] = [&DRIVER.0, &DRIVER.1].map(|path| path.to_str().unwrap());
    let environment = [
        ("VK_ICD_FILENAMES", manifest),
        ("WRAPPED_DRIVER", wrapped),
        ("FAULT", fault),
        ("SAMEBITS_WGSL_CACHE", "cache"),
        ("SAMEBITS_WGSL_TILES", "direct"),
        ("CUDA_VISIBLE_DEVICES", ""),
    ];
    folder.run_with(&environment, arguments)
}

fn noted(ran: &Ran, what: &str) -> Vec<u64> {
    let numbers =
        ran.err.lines().filter_map(|line| line.strip_prefix("driver: ")?.strip_prefix(what));
    numbers.map(|number| number.trim().parse().unwrap()).collect()
}

fn digest(ran: &Ran) -> String {
    assert_eq!(ran.status, 0, "{}", ran.err);
    let last: Value = serde_json::from_str(ran.out.lines().last().unwrap()).unwrap();
    last["digest"].as_str().unwrap().into()
}

#[test]
fn a_sound_gpu_is_chosen_and_starts_again_with_no_trial_and_then_no_lost_work_goes_unseen() {
    let folder = Folder::new();
    let expected = digest(&folder.run(&format!("{TRAIN} --backend cpu")));
    let [first, second] = [(); 2].map(|()| run(&folder, "", TRAIN));
    assert_eq!([digest(&first), digest(&second)], [&*expected; 2]);
    assert!(!first.err.contains("skipping"), "{}", first.err);
    let submissions = [&first, &second].map(|ran| noted(ran, "command buffers").len());
    assert!(submissions[1] > 3 && submissions[1] < submissions[0] * 2 / 3, "{submissions:?}");
    assert!(noted(&second, "kept code").iter().min().is_some_and(|&bytes| bytes > 0));

    // Every kernel has passed, so only the baton can show these.
    let on_wgpu = format!("{TRAIN} --backend wgpu --save state");
    for fault in [
        "dispatches 1",
        "dispatches 200",
        "dispatch 1",
        "dispatch 111",
        "dispatch 300",
        "submission 2",
    ] {
        run(&folder, fault, &on_wgpu).assert_refused(&["the device was lost", DROPPED]);
    }
    run(&folder, "loss 2", &on_wgpu).assert_refused(&["the device was lost"]);
    assert!(!folder.path("state").exists());

    let passed_over = run(&folder, "dispatches 1", TRAIN);
    assert_eq!(digest(&passed_over), expected);
    assert!(passed_over.err.contains("skipping wgpu") && passed_over.err.contains(DROPPED));
}

#[test]
fn a_gpu_that_miscompiles_is_refused_by_name_and_auto_passes_it_over() {
    let folder = Folder::new();
    run(&folder, "shifts 1", &format!("{TRAIN} --backend wgpu"))
        .assert_refused(&["Copy (integer form) failed its trial"]);
    let passed_over = run(&folder, "shifts 1", TRAIN);
    assert_eq!(digest(&passed_over), digest(&folder.run(&format!("{TRAIN} --backend cpu"))));
    assert!(
        passed_over.err.contains("skipping wgpu") && passed_over.err.contains("failed its trial")
    );
    // The refusal is not held against a driver that has been mended.
    let mended = run(&folder, "", TRAIN);
    assert_eq!(digest(&mended), digest(&passed_over));
    assert!(!mended.err.contains("skipping"), "{}", mended.err);
}

/// The integer form has just run the same probe, so memory that is used again holds the right answer.
#[test]
fn a_trial_whose_only_submission_is_dropped_does_not_pass() {
    let ran = run(&Folder::new(), "submission 11", "check --backend wgpu --only kernels");
    let said = ran.out + &ran.err;
    assert!(
        said.contains("REFUSED Arithmetic (native form): the driver dropped its work"),
        "{said}"
    );
    assert_eq!(ran.status, 1);
}

#[test]
fn lack_of_memory_is_named() {
    let arguments =
        "train --steps 1 --hidden 256 --layers 1 --sequence 512 --batch 640 --backend wgpu";
    run(&Folder::new(), "memory 300000000", arguments)
        .assert_refused(&["out of memory", "cannot allocate"]);
}

/// wgpu cuts a submission into command buffers above the graphics API, so Metal gets as many.
#[test]
fn a_step_takes_a_handful_of_metals_4096_command_buffers_however_deep_the_model() {
    let ran = run(
        &Folder::new(),
        "",
        "train --steps 1 --layers 12 --hidden 16 --heads 1 --sequence 8 --batch 4 --sample 0 --backend wgpu",
    );
    assert_eq!(ran.status, 0, "{}", ran.err);
    assert!(noted(&ran, "command buffers").iter().max().is_some_and(|&most| most <= 8));
}

/// The driver's own memory counts too.
#[test]
fn memory_is_flat_under_dropout() {
    let folder = Folder::new();
    // The first run holds the trials.
    let [_, short, long] = [3, 3, 33].map(|steps| {
        let arguments = TRAIN.replace("steps 3", &format!("steps {steps} --dropout 0.1"));
        let ran = run(&folder, "", &arguments);
        assert_eq!(ran.status, 0, "{}", ran.err);
        noted(&ran, "resident pages").into_iter().max().unwrap()
    });
    assert!(long < short + 4000, "{short} pages grew to {long}");
}
