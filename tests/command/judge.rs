//! `samebits judge`, on the C example.

use std::fs::File;
use std::process::Command;

use crate::common::command::{Folder, Ran};

/// It has the programs `cast` and `ties`.
fn with_the_example() -> Folder {
    let (folder, source) = (Folder::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/demos/cast.c"));
    for (name, flag) in [("cast", "-DRIGHT"), ("ties", "-DTIES_AWAY")] {
        let ran = folder
            .finish(Command::new("cc").args(["-O1", "-Wall", "-Werror", flag, source, "-o", name]));
        assert_eq!(ran.status, 0, "{}", ran.err);
    }
    folder
}

fn through_shell(folder: &Folder, options: &str, script: &str) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_samebits"));
    folder.finish(command.arg("judge").args(options.split(' ')).args(["--", "sh", "-c", script]))
}

#[test]
fn a_program_is_judged_through_pipes() {
    let folder = with_the_example();
    let right = folder.run_with(&[], "judge cast --nan-bits --json -- ./cast").json();
    assert!(
        right["passed"] == true
            && right["version"] == 1
            && right["checked"].as_u64() > Some(300_000)
    );
    let wrong = folder.run_with(&[], "judge cast -- ./ties");
    assert!(
        wrong.status == 1 && wrong.out.contains("\n  bug: it rounds ties away from zero\n"),
        "{}",
        wrong.out
    );

    for (options, script, cause) in [
        (
            "cast",
            "./cast | head -c 3; exit 7",
            "the program ended in case 2 (3), after 0 of its 3 bytes",
        ),
        ("cast", "./cast; echo done", "more bytes than the answers have"),
        ("cast", "./cast; exit 3", "after its last answer with exit status: 3"),
        ("cast --timeout 1", "exec sleep 60", "silent for 1 s in case 0 (1)"),
        ("cast --block 1x32", "./cast", "cast takes no \"block\""),
    ] {
        through_shell(&folder, options, script).assert_refused(&[cause]);
    }
    folder
        .run_with(&[], "judge cast -- ./missing")
        .assert_refused(&["\"./missing\" did not start"]);
}

#[test]
fn a_program_is_judged_through_a_folder() {
    let folder = with_the_example();
    assert_eq!(folder.run_with(&[], "judge cast --write cases").status, 0);
    folder.run_with(&[], "judge cast --read cases").assert_refused(&["0000.out"]);
    for case in
        Vec::from_iter(folder.path("cases").read_dir().unwrap().map(|entry| entry.unwrap().path()))
    {
        let (input, output) =
            (File::open(&case).unwrap(), File::create(case.with_extension("out")).unwrap());
        assert!(
            Command::new(folder.path("cast"))
                .stdin(input)
                .stdout(output)
                .status()
                .unwrap()
                .success()
        );
    }
    assert_eq!(folder.run_with(&[], "judge cast --read cases").status, 0);
    folder.run_with(&[], "judge cast --write cases").assert_refused(&["exists already"]);
    folder
        .run_with(&[], "judge cast --multiple 4 --read cases")
        .assert_refused(&["0000.in", "other options"]);
    std::fs::write(folder.path("cases/0001.out"), [0; 3]).unwrap();
    folder
        .run_with(&[], "judge cast --read cases")
        .assert_refused(&["0001.out", "must have 2 bytes"]);
}
