//! The `samebits` command, run as users run it.

use std::path::Path;
use std::process::Command;

use safetensors::Dtype;

use crate::common::command::{Folder, Stored};

fn f32s(values: &[f32]) -> &[u8] {
    bytemuck::cast_slice(values)
}

const NO_CARDS: (&str, &str) = ("CUDA_VISIBLE_DEVICES", "");
const X: Stored = ("x", Dtype::F32, &[1], &465f32.to_le_bytes());

#[test]
fn demo_gives_one_known_digest_on_every_backend() {
    let folder = Folder::new();
    let report = folder.run("demo --json").json();
    let backends = report["backends"].as_array().unwrap();
    assert_eq!(
        backends.iter().take(3).map(|run| &run["name"]).collect::<Vec<_>>(),
        ["reference", "cpu", "wgpu"]
    );
    assert_eq!(report["identical"], true);
    for run in backends {
        assert!(run["digest"].as_str().unwrap().starts_with("31447d0ee74ee88a"), "{run}");
        assert!((0.01..0.06).contains(&run["error"].as_f64().unwrap()), "{run}");
    }
    let table = folder.run_with(&[("SAMEBITS_BACKEND", "cpu")], "demo").out;
    assert!(table.contains("31447d0ee74ee88a") && !table.contains("reference"), "{table}");
}

#[test]
fn demo_takes_the_largest_float_matrix_of_a_file() {
    let folder = Folder::new();
    let weights: Vec<f32> = (0..70 * 40).map(|i| (i % 23) as f32 / 50.0).collect();
    let digest = |weights: &[f32]| {
        let others = [
            ("ids", Dtype::U8, &[100, 100][..], &[0; 10_000][..]),
            ("small", Dtype::F32, &[2, 2], &[0; 16]),
        ];
        folder.save(
            "model",
            "format=pt",
            &[others[0], others[1], ("head", Dtype::F32, &[70, 40], f32s(weights))],
        );
        let report = folder.run("demo --weights model --backend cpu --backend wgpu --json").json();
        assert!(report["weight"] == "head" && report["identical"] == true, "{report}");
        report["backends"][1]["digest"].clone()
    };
    assert_ne!(digest(&weights), digest(&weights.iter().rev().copied().collect::<Vec<_>>()));
    folder.save("vectors", "", &[X]);
    folder
        .run("demo --weights vectors")
        .assert_refused(&["vectors", "none of its 1 tensors is a matrix"]);
}

#[test]
fn devices_says_what_runs_and_why_the_rest_does_not() {
    let folder = Folder::new();
    let report = folder
        .run_with(
            &[("SAMEBITS_WGSL", "integer"), ("RAYON_NUM_THREADS", "3"), NO_CARDS],
            "devices --json",
        )
        .json();
    let named = |name: &str| {
        report["backends"].as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap()
    };
    assert!(named("cpu")["description"].as_str().unwrap().ends_with("3 threads"));
    assert_eq!(named("wgpu")["kernels"]["quantize"], "integer");
    assert!(named("cuda")["available"] == false && named("cuda")["reason"].is_string());
    assert!(named("wgpu")["native_profile"].is_null());
}

#[test]
fn a_missing_or_unknown_backend_is_an_error_and_never_a_fallback() {
    let folder = Folder::new();
    folder.run("demo --backend tpu").assert_refused(&["\"tpu\"", "reference, cpu, wgpu"]);
    folder
        .run_with(&[NO_CARDS], "conform --backend cuda")
        .assert_refused(&["no such device", "CUDA"]);
    folder.run("bench --backend wgpu:99").assert_refused(&["wgpu:99"]);
    folder
        .run_with(&[("WGPU_BACKEND", "noop")], "demo --backend wgpu")
        .assert_refused(&["no adapter", "mesa-vulkan-drivers"]);
    folder
        .run_with(&[("SAMEBITS_WGSL", "fast")], "demo")
        .assert_refused(&["SAMEBITS_WGSL", "integer"]);
    folder
        .run_with(&[("SAMEBITS_SIMD", "mmx")], "demo")
        .assert_refused(&["SAMEBITS_SIMD", "portable"]);
}

#[test]
fn a_backend_that_was_not_found_is_mentioned() {
    let ran = Folder::new().run_with(&[("WGPU_BACKEND", "noop")], "demo");
    assert!(
        ran.status == 0 && ran.err.contains("skipping wgpu: wgpu found no adapter"),
        "{}",
        ran.err
    );
}

#[cfg(target_os = "linux")]
#[test]
fn running_out_of_threads_or_memory_is_an_error() {
    let folder = Folder::new();
    folder.save(
        "big",
        "op=gemm",
        &[("a", Dtype::F32, &[15_000, 0], &[]), ("b", Dtype::F32, &[15_000, 0], &[])],
    );
    let limited = |kilobytes: u32, stack_bytes: u32| {
        let limits =
            format!("ulimit -v {kilobytes}; RAYON_NUM_THREADS=1 RUST_MIN_STACK={stack_bytes}");
        let script = format!("{limits} exec \"$0\" eval --backend cpu --out-dir out big");
        folder.finish(Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_samebits")]))
    };
    // One huge stack, since many small ones could leave a running thread without memory, which aborts.
    limited(200_000, 1 << 30).assert_refused(&["cannot start its threads", "RAYON_NUM_THREADS"]);
    limited(800_000, 2 << 20).assert_refused(&[
        "big: out of memory",
        "[15000, 15000]",
        "900000000 bytes",
    ]);
    assert!(folder.list("out").is_empty());
}

#[test]
fn exported_cases_evaluate_to_the_exported_files() {
    let folder = Folder::new();
    let report = folder.run("conform --backend cpu --json --export suite").json();
    assert!(
        report["identical"] == true && report["backends"][0]["passed"] == report["cases"],
        "{report}"
    );
    crate::release::assert_has_keys_of(&report, "conform.json");
    let names = folder.list("suite/cases");
    assert!(names.len() > 600 && names == folder.list("suite/results"));
    let cases: Vec<_> = names.iter().map(|name| format!("suite/cases/{name}")).collect();
    assert_eq!(
        folder.run(&format!("eval --backend cpu --out-dir out {}", cases.join(" "))).status,
        0
    );
    for name in names {
        let read = |within: &str| std::fs::read(folder.path(within).join(&name)).unwrap();
        assert!(read("out") == read("suite/results"), "{name}");
    }
}

#[test]
fn a_case_file_of_version_1_still_gives_its_result() {
    let (folder, fixtures) =
        (Folder::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"));
    for name in ["case-v1.safetensors", "result-v1.safetensors"] {
        std::fs::copy(fixtures.join(name), folder.path(name)).unwrap();
    }
    assert_eq!(folder.run("eval --out-dir out case-v1.safetensors").status, 0);
    assert_eq!(folder.run("diff out/case-v1.safetensors result-v1.safetensors").status, 0);
}

#[test]
fn eval_reads_fp8_as_bytes_or_as_its_own_type() {
    let folder = Folder::new();
    folder.save(
        "bytes",
        "op=decode format=e5m2 log2_scale=1",
        &[("q", Dtype::U8, &[2], &[0x3C, 0xC0])],
    );
    folder.save("typed", "op=decode log2_scale=1", &[("q", Dtype::F8_E5M2, &[2], &[0x3C, 0xC0])]);
    folder.save(
        "mx",
        "op=dequantize block=1x32",
        &[("q", Dtype::F8_E5M2, &[2], &[0x3C, 0xC0]), ("scale", Dtype::F8_E8M0, &[1, 1], &[128])],
    );
    assert_eq!(folder.run("eval --backend wgpu --out-dir out bytes typed mx").status, 0);
    for name in ["out/bytes", "out/typed", "out/mx"] {
        assert_eq!(folder.load(name, "y"), (Dtype::F32, vec![2], f32s(&[2.0, -4.0]).into()));
    }
}

#[test]
fn each_bad_case_is_reported_by_name_and_the_rest_still_run() {
    let folder = Folder::new();
    folder.save("good", "op=cast format=e4m3", &[X]);
    let whole = std::fs::read(folder.path("good")).unwrap();
    let raw: [(&str, &[u8], &str); 7] = [
        ("empty", b"", "the file is empty"),
        ("cut-in-header", &whole[..20], "truncated"),
        ("cut-in-data", &whole[..whole.len() - 1], "truncated"),
        ("longer", &[&whole[..], b"\n"].concat(), "too long"),
        (
            "pointer",
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "Git LFS pointer",
        ),
        ("pickle", b"PK\x03\x04\0\0\x08\x08\0\0\0\0\0\0", "pickle"),
        ("text", b"one, two, three\n", "not a safetensors file"),
    ];
    let thin: Stored = ("a", Dtype::F32, &[1 << 22, 0], &[]);
    let (logits, target): (Stored, Stored) = (
        ("logits", Dtype::F32, &[1, 1], &[0; 4]),
        ("target", Dtype::I64, &[1], &7i64.to_le_bytes()),
    );
    let saved: [(&str, &str, &[Stored], &str); 13] = [
        ("no-op", "", &[X], "no `op`"),
        ("odd-op", "op=conv", &[X], "op is \"conv\""),
        ("future", "op=cast version=2", &[X], "version \"2\""),
        ("typo", "op=cast fromat=e5m2", &[X], "no option \"fromat\""),
        ("value", "op=cast format=e3m4", &[X], "format is \"e3m4\"; expected one of e4m3"),
        ("range", "op=cast log2_scale=32", &[X], "log2_scale is 32, outside -32..=31"),
        ("no-input", "op=cast", &[], "needs the tensor x"),
        ("booleans", "op=cast", &[("x", Dtype::BOOL, &[1], &[1])], "x is bool"),
        ("no-format", "op=decode", &[("q", Dtype::U8, &[1], &[1])], "needs the option format"),
        (
            "two-formats",
            "op=decode format=e4m3",
            &[("q", Dtype::F8_E5M2, &[1], &[1])],
            "q is e5m2, but format is e4m3",
        ),
        ("label", "op=cross_entropy", &[logits, target], "row 0 is 7, outside the vocabulary of 1"),
        (
            "fast",
            "op=gemm fast=true",
            &[("a", Dtype::F32, &[1, 1], X.3), ("b", Dtype::F32, &[1, 1], X.3)],
            "fast",
        ),
        ("huge", "op=gemm", &[thin, ("b", thin.1, thin.2, thin.3)], "[4194304, 4194304]"),
    ];
    raw.iter().for_each(|(name, bytes, _)| std::fs::write(folder.path(name), bytes).unwrap());
    saved.iter().for_each(|(name, metadata, tensors, _)| folder.save(name, metadata, tensors));
    let expected =
        raw.iter().map(|row| (row.0, row.2)).chain(saved.iter().map(|row| (row.0, row.3)));
    let expected: Vec<_> = expected.chain([("absent", "os error 2"), (".", "folder")]).collect();

    for backend in ["cpu", "wgpu"] {
        let names: Vec<_> = expected.iter().map(|(name, _)| *name).collect();
        let ran = folder
            .run(&format!("eval --backend {backend} --out-dir {backend} {} good", names.join(" ")));
        ran.assert_refused(&[]);
        for (name, cause) in &expected {
            let line = ran.err.lines().find(|line| line.starts_with(&format!("error: {name}: ")));
            assert!(line.is_some_and(|line| line.contains(cause)), "{name}: {line:?}");
        }
        assert_eq!(folder.list(backend), ["good"]);
        assert_eq!(folder.load(&format!("{backend}/good"), "q"), (Dtype::U8, vec![1], vec![0x7E]));
    }
}

#[test]
fn eval_replaces_no_case_and_no_result_of_the_same_run() {
    let folder = Folder::new();
    folder.save("a/case", "op=cast", &[X]);
    folder.save("b/case", "op=cast format=e5m2", &[X]);
    folder.run("eval --out-dir a a/case").assert_refused(&["a/case: this is a case file"]);
    assert_eq!(folder.load("a/case", "x").2, X.3);
    folder
        .run("eval --out-dir out a/case b/case")
        .assert_refused(&["b/case", "the result of a/case"]);
    assert_eq!(folder.load("out/case", "q").2, [0x7E]);
}

#[test]
fn an_output_replaces_only_its_own_kind_of_file() {
    let folder = Folder::new();
    let entry = r#"{"step":0,"layer":"a","tensor":"weight","stat":"max","value":1}"#;
    let files: [(&str, &[u8]); 6] = [
        ("rank-0.jsonl", entry.as_bytes()),
        ("state", include_bytes!("../fixtures/state-v1.safetensors")),
        ("result", include_bytes!("../fixtures/result-v1.safetensors")),
        ("index.html", b"<!doctype html><title>Mine</title>"),
        ("config.json", br#"{"version": 1}"#),
        ("check", br#"{"version": 1, "samebits": "0.1.0", "backends": [], "complete": true}"#),
    ];
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.path(name), bytes).unwrap());
    folder.save("in/target", "op=cast", &[X]);
    folder.save("case", "op=cast", &[X]);
    for name in ["model", "weights"] {
        folder.save(name, "", &[("fc.weight", Dtype::F32, &[1, 1], X.3)]);
    }
    assert_eq!(folder.run("report . -o page").status, 0);
    let others = ["case", "weights", "page"];
    for (command, own) in [
        ("report . -o target", "page"),
        ("eval --backend cpu --out-dir . in/target", "result"),
        ("quantize model -o target --scheme row --force", "weights"),
        ("train --backend cpu --resume state --steps 3 --sample 0 --save target", "state"),
        ("check --backend cpu --report target --time-limit 0", "check"),
    ] {
        for name in files.iter().map(|(name, _)| *name).chain(others) {
            std::fs::copy(folder.path(name), folder.path("target")).unwrap();
            let ran = folder.run(command);
            if name == own {
                assert!(!ran.err.contains("not replaced"), "{command}: {}", ran.err);
                assert!(ran.status == 0 || own == "check", "{command}: {}", ran.err);
            } else {
                ran.assert_refused(&["target: this is", "so it is not replaced"]);
                assert!(folder.read("target") == folder.read(name), "{command}: {name}");
            }
        }
    }
}

#[test]
fn an_export_writes_nothing_if_a_file_of_another_kind_is_in_its_way() {
    let folder = Folder::new();
    let last = include_str!("../fixtures/golden.txt").lines().last().unwrap();
    let name = format!("suite/results/{}.safetensors", last.split(' ').next().unwrap());
    folder.save(&name, "", &[X]);
    folder.run("conform --backend cpu --export suite").assert_refused(&[&name, "not a result"]);
    assert_eq!(folder.list("suite"), ["results"]);
}

#[cfg(unix)]
#[test]
fn what_a_terminal_would_obey_is_shown_as_text() {
    let (folder, name) = (Folder::new(), "a\x1b]0;b\x07\u{9b}2J\r\u{202e}\nforged.weight");
    folder.save("model", "", &[(name, Dtype::F32, &[1, 1], X.3)]);
    folder.save("case", "op=cast", &[X, (name, Dtype::BOOL, &[1], &[1])]);
    folder.save(name, "op=cast", &[X]);
    for command in [
        "demo --backend cpu --weights model",
        "demo --backend cpu --weights model --json",
        "inspect model",
        "inspect model --json",
        "diff model case",
        "diff model case --json",
        "eval --backend cpu --out-dir out case",
        &format!("eval --backend cpu --out-dir out {name}"),
        &format!("report {name} -o page"),
    ] {
        let ran = folder.run(command);
        let text = ran.out + &ran.err;
        assert!(text.contains("2J\\r") && text.contains("\\nforged"), "{command}: {text}");
        assert!(text.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')), "{command}: {text}");
    }
    assert_eq!(folder.run("demo --backend cpu --weights model --json").json()["weight"], name);
    let usage = folder.run(&format!("diff model case {name}"));
    usage.assert_refused(&["unexpected argument"]);
    assert!(usage.err.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')), "{}", usage.err);
}

#[cfg(target_os = "linux")]
#[test]
fn looking_for_a_gpu_prints_nothing_without_a_desktop_session() {
    for session in ["unset XDG_RUNTIME_DIR", "export XDG_RUNTIME_DIR="] {
        let script = format!("unset NODEVICE_SELECT; {session}; samebits demo --backend auto");
        let ran = Folder::new().shell(&script);
        assert!(ran.status == 0 && !ran.err.contains("XDG_RUNTIME_DIR"), "{}", ran.err);
    }
}

#[test]
fn a_very_long_name_widens_only_its_own_row_of_a_table() {
    let (folder, name) = (Folder::new(), "n".repeat(1 << 16));
    let matrix = |name| (name, Dtype::F32, &[1, 1][..], X.3);
    folder.save("model", "", &[matrix(&name[..]), matrix("short")]);
    let ran = folder.run("inspect model");
    assert!(ran.status == 0 && ran.out.contains(&name), "{}", ran.err);
    assert!(ran.out.lines().any(|line| line.starts_with("short") && line.len() < 200));
}

#[test]
fn a_table_counts_the_width_of_each_character() {
    let folder = Folder::new();
    let names = ["abcd", "世界", "abce\u{301}"];
    folder.save("model", "", &names.map(|name| (name, Dtype::F32, &[1, 1][..], X.3)));
    let out = folder.run("inspect model").out;
    let rests = names.map(|name| out.lines().find_map(|line| line.strip_prefix(name)).unwrap());
    assert_eq!(rests, [rests[0]; 3], "{out}");
}

#[test]
fn bench_holds_wgpu_against_shaders_on_the_same_adapter() {
    let timed = |only: &str| {
        let report = Folder::new()
            .run(&format!("bench --backend wgpu --size 33 --only {only} --json"))
            .json();
        let kernels = report["backends"][0]["kernels"].as_array().unwrap().iter();
        Vec::from_iter(
            kernels
                .map(|it| ["kernel", "baseline"].map(|key| it[key].as_str().unwrap().to_owned())),
        )
    };
    assert_eq!(timed("shielded"), [["gemm f32 shader, shielded", "f32 shader"]]);
    assert_eq!(timed("cast"), [["cast e4m3", "copy shader"]; 2]);
}

#[test]
fn bench_reports_each_kernel_beside_its_baseline() {
    let report = Folder::new().run("bench --backend cpu --size 64 --only 1x32 --json").json();
    let kernels = report["backends"][0]["kernels"].as_array().unwrap();
    assert_eq!(kernels.len(), 4);
    for kernel in kernels {
        let [seconds, baseline, ratio] =
            ["seconds", "baseline_seconds", "time_ratio"].map(|key| kernel[key].as_f64().unwrap());
        assert!(
            kernel["baseline"] == "memcpy" && (ratio * baseline / seconds - 1.0).abs() < 1e-9,
            "{kernel}"
        );
    }
}

#[test]
fn run_points_to_the_python_package() {
    for arguments in ["run", "run --help", "run train.py --steps 3"] {
        Folder::new().run(arguments).assert_refused(&["python -m samebits run"]);
    }
}
