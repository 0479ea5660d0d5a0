//! `samebits train`, as users run it.

use samebits_engine::train::SavedRun;
use serde_json::Value;

use super::SMALL;
use crate::common::command::{Folder, Ran};

fn train(folder: &Folder, flags: &str) -> Ran {
    folder.run(format!("train --backend cpu --json {flags}").trim())
}

#[track_caller]
fn lines(ran: Ran) -> Vec<Value> {
    assert_eq!(ran.status, 0, "{}", ran.err);
    ran.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn last(ran: Ran) -> Value {
    lines(ran).pop().unwrap()
}

#[test]
fn with_the_defaults_the_loss_plainly_falls() {
    let lines = lines(train(&Folder::new(), ""));
    assert!(lines.iter().map(|line| line["step"].as_u64().unwrap()).eq(1..=60));
    assert!(
        lines[0]["loss"].as_f64().unwrap() > 5.0
            && lines[59]["held_out_loss"].as_f64().unwrap() < 1.8
    );
    assert!(lines[58]["digest"].is_null() && lines[59]["digest"].is_string());
    assert!(lines[59]["sample"].as_str().unwrap().contains(" the "), "{}", lines[59]);
}

#[test]
fn where_a_run_stops_saves_and_evaluates_changes_nothing() {
    let folder = Folder::new();
    let whole = lines(train(&folder, &format!("{SMALL} --steps 12")));
    let first = lines(train(
        &folder,
        &format!("{SMALL} --steps 5 --save state --save-every 2 --eval-every 3"),
    ));
    assert!(first[2]["held_out_loss"].is_f64() && first[4]["loss"] == whole[4]["loss"]);
    // A flag that agrees with the file may be repeated, in any spelling.
    assert_eq!(
        lines(train(&folder, "--resume state --save state --steps 12 --dropout 1e-1")),
        whole[5..]
    );
    assert_eq!(last(train(&folder, "--resume state --steps 12"))["digest"], whole[11]["digest"]);
    assert_ne!(
        last(train(&folder, &format!("{SMALL} --steps 12 --seed 1")))["digest"],
        whole[11]["digest"]
    );
    assert_eq!(folder.list("."), ["state"]);
}

#[test]
fn a_run_replaces_only_the_state_that_it_resumed_unless_it_is_forced() {
    let folder = Folder::new();
    last(train(&folder, &format!("{SMALL} --steps 2 --save state")));
    last(train(&folder, &format!("{SMALL} --steps 1 --save other")));
    let before = folder.read("state");
    for flags in [SMALL, "--resume other"] {
        let ran = train(&folder, &format!("{flags} --steps 3 --save state"));
        ran.assert_refused(&["state: this holds a run at step 2", "--resume", "--force"]);
        assert!(ran.out.is_empty() && folder.read("state") == before);
    }
    last(train(&folder, &format!("{SMALL} --steps 1 --save state --force")));
    assert!(folder.read("state") == folder.read("other"));
    assert_eq!(folder.list("."), ["other", "state"]);
}

#[test]
fn a_state_of_version_1_still_goes_on_to_its_digest() {
    let folder = Folder::new();
    std::fs::write(folder.path("state"), include_bytes!("../../fixtures/state-v1.safetensors"))
        .unwrap();
    let digest = &last(train(&folder, "--resume state --steps 6"))["digest"];
    assert!(digest.as_str().unwrap().starts_with("1076b328118099f6"), "{digest}");
}

#[test]
fn a_state_records_its_arithmetic_and_diff_names_another_as_the_cause() {
    let folder = Folder::new();
    std::fs::write(folder.path("old"), include_bytes!("../../fixtures/state-v1.safetensors"))
        .unwrap();
    let kept = last(train(&folder, "--resume old --steps 3 --save same"));
    assert!(kept["digest"].as_str().unwrap().starts_with("a7f733f3389f7ccf"), "{kept}");
    last(train(&folder, "--resume old --steps 4 --save new"));
    let arithmetic = |name| SavedRun::load(&folder.path(name)).unwrap().arithmetic();
    assert_eq!([arithmetic("old"), arithmetic("new")], [1, 2]);
    let cause = "the cause: arithmetic 1 against arithmetic 2";
    for (pair, status, has_cause) in
        [("old new", 1, true), ("same new", 1, false), ("old same", 0, false)]
    {
        let ran = folder.run(&format!("diff {pair}"));
        assert_eq!((ran.status, ran.out.contains(cause)), (status, has_cause), "{}", ran.out);
    }

    let (mut bytes, key) = (folder.read("new"), br#""arithmetic":"2"#);
    let at = bytes.windows(key.len()).position(|found| found == key).unwrap();
    bytes[at + key.len() - 1] = b'3';
    std::fs::write(folder.path("later"), bytes).unwrap();
    train(&folder, "--resume later").assert_refused(&["later: ", "has arithmetic \"3\""]);
}

#[test]
fn any_bytes_are_a_text_and_too_few_are_an_error() {
    let folder = Folder::new();
    let utf16: Vec<u8> =
        "\u{FEFF}Grüße, 世界\r\n".repeat(9).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files: [(&str, &[u8]); 5] = [
        ("utf16", &utf16),
        ("binary", &[0, 27, 255, 7].repeat(30)),
        ("least", &[b'a'; 28]),
        ("short", &[b'a'; 27]),
        ("empty", b""),
    ];
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.path(name), bytes).unwrap());
    let run =
        |name: &str| folder.run(&format!("train --backend cpu {SMALL} --steps 9 --text {name}"));
    for name in ["utf16", "binary", "least"] {
        let ran = run(name);
        assert!(ran.status == 0 && ran.out.contains("held-out loss"), "{name}: {}", ran.err);
        assert!(ran.out.chars().all(|letter| letter == '\n' || !letter.is_control()));
    }
    run("short").assert_refused(&["short is too short", "27 bytes", "needs 28"]);
    run("empty").assert_refused(&["empty is empty"]);
    run("absent").assert_refused(&["absent", "os error 2"]);
    run(".").assert_refused(&["folder"]);
    run("least --save ./least").assert_refused(&["least", "not a training state"]);
}

#[test]
fn bad_settings_are_refused_before_any_step() {
    let folder = Folder::new();
    for (flags, cause) in [
        ("--recipe fp4", "recipe is \"fp4\"; expected one of none, delayed"),
        ("--hidden 0", "hidden is \"0\""),
        ("--hidden 100", "each of 4 heads an even size"),
        ("--kv-heads 3", "4 heads cannot share 3"),
        ("--dropout nan", "dropout is \"nan\""),
        ("--hidden 65536 --layers 1000", "out of memory"),
        ("--save absent/state", "absent/state: cannot be created"),
        ("--save .", "folder"),
        ("--save absent/", "folder"),
    ] {
        let ran = train(&folder, flags);
        ran.assert_refused(&[cause]);
        assert_eq!(ran.out, "");
    }
}

#[test]
fn a_damaged_or_mismatched_state_is_refused_by_name() {
    let folder = Folder::new();
    last(train(&folder, &format!("{SMALL} --steps 3 --save good")));
    let good = std::fs::read(folder.path("good")).unwrap();
    let edited = |from: &str, to: &str| {
        let at = good.windows(from.len()).position(|window| window == from.as_bytes()).unwrap();
        [&good[..at], to.as_bytes(), &good[at + from.len()..]].concat()
    };
    let mut flipped = good.clone();
    flipped[good.len() - 1000] ^= 1;
    for (name, bytes, cause) in [
        ("flipped", flipped, "damaged"),
        ("recounted", edited("\"step\":\"3\"", "\"step\":\"2\""), "damaged"),
        ("cut", good[..good.len() / 2].to_vec(), "truncated"),
        ("future", edited("\"version\":\"1\"", "\"version\":\"2\""), "version \"2\""),
        (
            "case",
            include_bytes!("../../fixtures/case-v1.safetensors").to_vec(),
            "not a training state",
        ),
    ] {
        std::fs::write(folder.path(name), bytes).unwrap();
        train(&folder, &format!("--resume {name} --save good"))
            .assert_refused(&[&format!("{name}: "), cause]);
    }
    std::fs::write(folder.path("other"), [b'x'; 500]).unwrap();
    for (flags, cause) in [
        ("--recipe mxfp8", "--recipe current, not mxfp8"),
        ("--hidden 30", "--hidden 24, not 30"),
        ("--text other", "not trained on other"),
        ("--steps 2", "at step 3 already"),
    ] {
        train(&folder, &format!("--resume good --save good {flags}"))
            .assert_refused(&["good", cause]);
    }
    assert!(std::fs::read(folder.path("good")).unwrap() == good);
}

#[cfg(unix)]
mod signals {
    use std::io::{BufRead, BufReader, Lines};
    use std::process::{Child, ChildStdout, Command, Stdio};

    use super::*;

    const BINARY: &str = env!("CARGO_BIN_EXE_samebits");

    /// A run that has taken a step, and does not end by itself.
    struct Endless {
        child: Child,
        lines: Lines<BufReader<ChildStdout>>,
    }

    impl Endless {
        fn start(folder: &Folder, shell_setup: &str, flags: &str) -> Self {
            let flags =
                format!("--backend cpu --json {SMALL} {flags} --steps 100000000 --save state");
            let mut child = Command::new("sh")
                .args(["-c", &format!("{shell_setup} exec \"$0\" train {flags}"), BINARY])
                .current_dir(folder.path("."))
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
            lines.next().unwrap().unwrap();
            Self { child, lines }
        }

        fn send(&self, signal: &str) {
            let script = format!("kill -{signal} {}", self.child.id());
            assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
        }

        /// Its exit status, and its last line.
        fn stop(mut self, signal: &str) -> (Option<i32>, Value) {
            self.send(signal);
            let last = self.lines.by_ref().last().map(Result::unwrap).unwrap_or_default();
            (self.child.wait().unwrap().code(), serde_json::from_str(&last).unwrap_or_default())
        }
    }

    impl Drop for Endless {
        fn drop(&mut self) {
            let _ = self.child.kill();
        }
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_signal_that_was_ignored_at_the_start_stays_ignored() {
        let folder = Folder::new();
        let run = Endless::start(&folder, "trap '' HUP INT;", "");
        let status = std::fs::read_to_string(format!("/proc/{}/status", run.child.id())).unwrap();
        let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap();
        assert_eq!(u64::from_str_radix(ignored.trim(), 16).unwrap() & 0b11, 0b11);
        run.send("HUP");
        assert_eq!(run.stop("TERM").0, Some(130));
        assert_eq!(folder.list("."), ["state"]);
    }

    #[test]
    fn ctrl_c_saves_a_state_that_goes_on_to_the_unbroken_digest() {
        for signal in ["INT", "TERM"] {
            let folder = Folder::new();
            let (status, stopped) = Endless::start(&folder, "", "").stop(signal);
            assert_eq!(status, Some(130));

            let steps = format!("--steps {}", stopped["step"].as_u64().unwrap() + 2);
            assert_eq!(
                last(train(&folder, &format!("--resume state {steps}"))),
                last(train(&folder, &format!("{SMALL} {steps}")))
            );
        }
    }

    #[test]
    fn of_two_runs_that_save_to_one_file_the_second_is_refused() {
        let folder = Folder::new();
        let first = Endless::start(&folder, "", "");
        std::os::unix::fs::symlink("state", folder.path("link")).unwrap();
        for name in ["state", "link"] {
            let second = train(&folder, &format!("{SMALL} --steps 1 --save {name}"));
            second.assert_refused(&["another run is saving here"]);
            assert_eq!(second.out, "");
        }
        assert_eq!(first.stop("TERM").0, Some(130));
        assert_eq!(folder.list("."), ["link", "state"]);
    }

    #[test]
    fn a_state_that_comes_during_a_run_is_kept_and_so_is_the_run() {
        let folder = Folder::new();
        let first = Endless::start(&folder, "", "");
        last(train(&folder, &format!("{SMALL} --seed 1 --steps 1 --save state --force")));
        let forced = folder.read("state");
        assert_eq!(first.stop("TERM").0, Some(2));
        let [state, beside] = &folder.list(".")[..] else { panic!("{:?}", folder.list(".")) };
        assert!(folder.read(state) == forced);
        train(&folder, &format!("--resume {beside} --steps 0")).assert_refused(&["already"]);
    }

    #[test]
    fn a_run_whose_folder_has_gone_is_saved_in_the_working_folder() {
        let folder = Folder::new();
        let run = Endless::start(&folder, "mkdir inner; ln -s inner/state state;", "");
        std::fs::remove_dir_all(folder.path("inner")).unwrap();
        assert_eq!(run.stop("TERM").0, Some(2));
        train(&folder, &format!("--resume {} --steps 0", folder.list(".")[1]))
            .assert_refused(&["already"]);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_signal_saves_a_run_whose_output_nobody_reads() {
        let folder = Folder::new();
        let mut run = Endless::start(&folder, "", "");
        // Another writer fills the pipe, and ends when that is full.
        let pipe = format!("/proc/{}/fd/1", run.child.id());
        folder.shell(&format!("dd if=/dev/zero of={pipe} bs=1 oflag=nonblock"));
        run.send("TERM");
        assert_eq!(run.child.wait().unwrap().code(), Some(130));
        assert_eq!(folder.list("."), ["state"]);
    }

    #[test]
    fn a_disk_without_room_for_the_state_is_found_before_the_first_step() {
        for settings in ["--recipe delayed", "--recipe none --dtype bf16"] {
            let (folder, flags) = (Folder::new(), format!("{SMALL} {settings} --steps 2"));
            last(train(&folder, &format!("{flags} --save whole")));
            // A limit on the size of files, in blocks of 512 bytes, stands in for a full disk.
            let limited = |blocks: usize| {
                folder.shell(&format!(
                    "ulimit -f {blocks}; samebits train --backend cpu --json {flags} --save state"
                ))
            };
            let blocks = (folder.read("whole").len() - 1) / 512;
            let ran = limited(blocks);
            ran.assert_refused(&["state: File too large", "the state needs"]);
            assert!(ran.out.is_empty() && folder.list(".") == ["whole"]);
            last(limited(blocks * 3 / 2));
        }
    }

    #[test]
    fn a_save_goes_through_a_link_and_keeps_permissions() {
        use std::os::unix::fs::{PermissionsExt, symlink};
        let folder = Folder::new();
        last(train(&folder, &format!("{SMALL} --steps 1 --save real")));
        std::fs::set_permissions(folder.path("real"), PermissionsExt::from_mode(0o600)).unwrap();
        symlink("real", folder.path("link")).unwrap();
        let ran = train(&folder, "--resume real --steps 2 --save link");
        assert_eq!(last(train(&folder, "--resume real --steps 2"))["digest"], last(ran)["digest"]);
        assert_eq!(folder.path("real").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_disk_that_fills_during_a_run_leaves_the_previous_file() {
        let folder = Folder::new();
        last(train(&folder, &format!("{SMALL} --steps 3 --save state")));
        let before = folder.read("state");
        let run = Endless::start(&folder, "", "--resume state");
        assert_eq!(
            folder.shell(&format!("prlimit --pid {} --fsize=999", run.child.id())).status,
            0
        );
        assert_eq!(run.stop("TERM").0, Some(2));
        assert!(folder.list(".") == ["state"] && folder.read("state") == before);
    }

    #[test]
    fn a_killed_run_leaves_a_whole_state_and_hinders_no_other() {
        let folder = Folder::new();
        let (status, printed) = Endless::start(&folder, "", "--save-every 1").stop("KILL");
        assert_eq!(status, None);
        let steps = printed["step"].as_u64().unwrap_or(1) + 2;
        last(train(&folder, &format!("--resume state --save state --steps {steps}")));
    }
}
