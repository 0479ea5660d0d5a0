//! Links, modes, limits, full disks and signals.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Stdio};

use super::*;

const SAMEBITS: &str = env!("CARGO_BIN_EXE_samebits");

#[test]
fn the_links_of_a_cache_folder_are_followed() {
    let folder = model();
    std::fs::create_dir_all(folder.path("snapshots/main")).unwrap();
    for name in folder.list("model") {
        symlink(format!("../../model/{name}"), folder.path(&format!("snapshots/main/{name}")))
            .unwrap();
    }
    done(&folder, "quantize model -o direct --scheme row");
    done(&folder, "quantize snapshots/main -o linked --scheme row");
    assert!(
        contents(&folder, "linked") == contents(&folder, "direct")
            && !folder.path("linked/tokenizer.json").is_symlink()
    );
    folder
        .run("quantize snapshots/main -o model --force --scheme row")
        .assert_refused(&["the source is never changed"]);
}

#[test]
fn a_link_is_followed_only_to_what_is_plainly_the_same_file() {
    let (folder, blob) = (model(), format!("objects/{}", "5e".repeat(20)));
    for (link, target) in [
        ("spiece.model", "blobs/1"),
        ("merges.txt", &blob[..]),
        ("vocab.json", "base/vocab.json"),
        ("vocab.txt", "home/secret"),
        ("README.md", "home/README.md"),
        ("notes.txt", "home/notes.txt"),
    ] {
        write(&folder, target, link);
        symlink(folder.path(target), folder.path(&format!("model/{link}"))).unwrap();
    }
    symlink(folder.path("base"), folder.path("model/tokenizer")).unwrap();
    let summary = done(&folder, "quantize model -o out --scheme row").out;
    assert!(
        summary.contains("did not copy: README.md, notes.txt, tokenizer, vocab.txt\n"),
        "{summary}"
    );
    assert!(
        ["merges.txt", "spiece.model", "vocab.json"]
            .iter()
            .all(|name| contents(&folder, "out")[*name] == name.as_bytes())
    );
}

#[test]
fn no_mode_is_widened() {
    let folder = model();
    write(&folder, "model/1_Pooling/config.json", "{}");
    let mode = |name: &str| folder.path(name).metadata().unwrap().permissions().mode() & 0o777;
    let set = |name: &str, mode| {
        std::fs::set_permissions(folder.path(name), PermissionsExt::from_mode(mode)).unwrap()
    };
    let private = [
        ("", 0o700),
        ("1_Pooling", 0o700),
        (SHARDS[0], 0o600),
        ("config.json", 0o600),
        ("tokenizer.json", 0o400),
    ];
    private.iter().for_each(|(name, bits)| set(&format!("model/{name}"), *bits));
    done(&folder, "quantize model -o out --scheme row");
    assert!(private.iter().all(|(name, bits)| mode(&format!("out/{name}")) == *bits));
    assert_eq!(mode(&format!("out/{INDEX}")), mode(&format!("model/{INDEX}")));

    set(&format!("out/{INDEX}"), 0o600);
    done(&folder, "quantize model -o out --scheme row --force");
    done(&folder, &format!("quantize model/{} -o lone --scheme row", SHARDS[0]));
    assert_eq!([mode(&format!("out/{INDEX}")), mode("lone")], [0o600; 2]);
}

#[test]
fn a_model_may_have_more_shards_than_a_process_may_have_open_files() {
    let (folder, weight) = (Folder::new(), bell(DType::F32, &[2, 32]));
    for shard in 1..=282 {
        let name = format!("model/model-{shard:05}-of-00282.safetensors");
        save(&folder, &name, &[(&format!("layers.{shard}.fc.weight"), &weight)]);
    }
    let script = "ulimit -n 64 && $0 quantize model -o out --scheme row && $0 inspect out && $0 diff out out";
    let ran = folder.finish(Command::new("sh").args(["-c", script, SAMEBITS]));
    assert!(ran.out.ends_with("identical: 282 tensors\n"), "{}", ran.err);
}

#[test]
fn a_write_that_fails_leaves_the_earlier_output() {
    let folder = model();
    done(&folder, "quantize model -o out --scheme row");
    let before = contents(&folder, ".");
    // A limit on the size of files stands in for a full disk.
    let script =
        "trap '' XFSZ; ulimit -f 100; exec \"$0\" quantize model -o out --force --scheme mxfp8";
    folder
        .finish(Command::new("sh").args(["-c", script, SAMEBITS]))
        .assert_refused(&["out: File too large"]);
    assert!(contents(&folder, ".") == before);
}

#[test]
fn ctrl_c_or_a_kill_leaves_nothing_that_looks_finished() {
    let folder = Folder::new();
    save(
        &folder,
        "model/model.safetensors",
        &[(
            "fc.weight",
            &HostTensor {
                dtype: DType::Bf16,
                shape: vec![8192, 4096],
                bytes: vec![0x3C; 64 << 20],
            },
        )],
    );
    let unfinished = ".out.samebits-partial/new/model.safetensors";
    for (signal, status, left) in
        [("-INT", Some(130), &["model"][..]), ("-KILL", None, &[".out.samebits-partial", "model"])]
    {
        let arguments = "quantize model -o out --scheme row --backend reference".split(' ');
        let mut child = Command::new(SAMEBITS)
            .args(arguments)
            .current_dir(folder.path(""))
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while !folder.path(unfinished).metadata().is_ok_and(|status| status.len() > 0) {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::yield_now();
        }
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill {signal} {}", child.id())])
                .status()
                .unwrap()
                .success()
        );
        assert_eq!(child.wait().unwrap().code(), status);
        assert_eq!(folder.list(""), left);
    }
    folder.run(&format!("inspect {unfinished}")).assert_refused(&["not a safetensors file"]);
    done(&folder, "quantize model -o out --scheme row");
    assert_eq!(folder.list(""), ["model", "out"]);
}
