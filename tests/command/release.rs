//! What the release stored still opens whole, and what we write still has all that it wrote.

use std::collections::BTreeMap;
use std::process::Command;

use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::common::command::{Folder, Ran};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// A copy of the release's files.
fn released() -> Folder {
    let folder = Folder::new();
    let sources = ["release/files/.", "state-v1.safetensors"].map(|it| format!("{FIXTURES}/{it}"));
    let copied = folder.finish(Command::new("cp").arg("-R").args(sources).arg("."));
    assert_eq!(copied.status, 0, "{}", copied.err);
    folder
}

#[track_caller]
fn done(folder: &Folder, arguments: &str) -> Ran {
    let no_gpu =
        [("SAMEBITS_BACKEND", "cpu"), ("WGPU_BACKEND", "noop"), ("CUDA_VISIBLE_DEVICES", "")];
    let ran = folder.run_with(&no_gpu, arguments);
    assert_eq!(ran.status, 0, "{arguments}: {}{}", ran.out, ran.err);
    ran
}

fn tensors(folder: &Folder, name: &str) -> Tensors {
    let bytes = folder.read(name);
    let views = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    views.map(|(name, it)| (name, (it.dtype(), it.shape().into(), it.data().into()))).collect()
}

/// With the JSON that its strings hold opened up.
fn metadata(folder: &Folder, name: &str) -> Value {
    let header = SafeTensors::read_metadata(&folder.read(name)).unwrap().1;
    let opened = |text: &String| serde_json::from_str(text).unwrap_or(json!(text));
    header.metadata().iter().flatten().map(|(key, text)| (key.clone(), opened(text))).collect()
}

fn text(folder: &Folder, name: &str) -> String {
    String::from_utf8(folder.read(name)).unwrap()
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// The place of the first thing in `old` that `new` lacks. Keys may be added, and lists reordered.
fn lacks(new: &Value, old: &Value, agree: fn(&Value, &Value) -> bool) -> Option<String> {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => old.iter().find_map(|(key, old)| {
            let place = new.get(key).map_or(Some(String::new()), |new| lacks(new, old, agree));
            place.map(|place| format!(".{key}{place}"))
        }),
        (Value::Array(new), Value::Array(old)) => {
            old.iter().enumerate().find_map(|(index, old)| {
                let is_lost = new.iter().all(|new| lacks(new, old, agree).is_some());
                is_lost.then(|| format!("[{index}], which was {old}"))
            })
        }
        _ => (!agree(new, old)).then(|| format!(", which was {old}")),
    }
}

#[track_caller]
fn assert_has_values(new: &Value, old: &Value) {
    assert_eq!(lacks(new, old, Value::eq), None, "{new}");
}

#[track_caller]
fn assert_has_keys(new: &Value, old: &Value) {
    let same_type = |new: &_, old: &_| std::mem::discriminant(new) == std::mem::discriminant(old);
    assert_eq!(lacks(new, old, same_type), None, "{new}");
}

/// For a command's JSON, whose values tell of the machine and the moment.
#[track_caller]
pub fn assert_has_keys_of(new: &Value, name: &str) {
    let old = std::fs::read_to_string(format!("{FIXTURES}/release/files/{name}")).unwrap();
    assert_has_keys(new, &parse(&old));
}

#[test]
fn its_cases_give_its_results() {
    let folder = released();
    let names = folder.list("cases");
    done(&folder, &format!("eval --out-dir out cases/{}", names.join(" cases/")));
    for name in names {
        let [case, old, new] = ["cases", "results", "out"].map(|it| format!("{it}/{name}"));
        assert_has_values(&metadata(&folder, &new), &metadata(&folder, &old));
        // The changelog's other changes of arithmetic leave these cases alone.
        if metadata(&folder, &case)["op"] == "dropout" {
            let layout =
                |name| tensors(&folder, name).into_iter().map(|(name, it)| (name, it.0, it.1));
            assert!(layout(&new).eq(layout(&old)), "{name}");
        } else {
            assert!(tensors(&folder, &new) == tensors(&folder, &old), "{name}");
            done(&folder, &format!("diff {old} {new}"));
        }
    }
    // Its results are known as results.
    done(&folder, &format!("eval --out-dir results cases/{}", folder.list("cases")[0]));
}

/// Those for layers that are left as they are, which grow with the models that we know.
fn without_patterns(mut config: Value) -> Value {
    if let Some(Value::Array(names)) = config.pointer_mut("/quantization_config/ignore") {
        names.retain(|name| !name.as_str().unwrap().starts_with("re:"));
    }
    config
}

/// Every scheme keeps the values of these sources exactly.
#[test]
fn its_quantized_weights_give_their_source_back_and_are_written_alike() {
    let folder = released();
    let names = folder.list("quantized");
    assert_eq!(names.len(), 10);
    for name in names {
        let [scheme, layout, ..] = name.split('.').collect::<Vec<_>>()[..] else {
            panic!("{name}")
        };
        let is_lone = name.ends_with(".safetensors");
        let (source, old) =
            (if is_lone { "weights.safetensors" } else { "model" }, format!("quantized/{name}"));
        let (back, new) = (format!("back-{name}"), format!("new-{name}"));
        done(&folder, &format!("dequantize {old} -o {back}"));
        done(&folder, &format!("quantize {source} -o {new} --scheme {scheme} --layout {layout}"));

        let inside = || folder.list(&old).into_iter().map(|file| format!("/{file}")).collect();
        for file in if is_lone { vec![String::new()] } else { inside() } {
            let [source, old, back, new] =
                [source, &old, &back, &new].map(|it| format!("{it}{file}"));
            if file.ends_with(".json") {
                let read = |name: &str| parse(&text(&folder, name));
                assert_has_values(&read(&back), &read(&source));
                assert!(read(&back).get("quantization_config").is_none());
                assert_has_values(&read(&new), &without_patterns(read(&old)));
            } else {
                assert!(tensors(&folder, &back) == tensors(&folder, &source), "{old}");
                assert!(tensors(&folder, &new) == tensors(&folder, &old), "{old}");
                let written = without_patterns(metadata(&folder, &old));
                assert_has_values(&metadata(&folder, &new), &written);
            }
        }
    }
}

#[test]
fn inspect_has_its_values() {
    let folder = released();
    let new = done(&folder, "inspect noisy.safetensors --json").json();
    assert_has_values(&new, &parse(&text(&folder, "inspect.json")));
}

#[test]
fn its_training_states_open_whole_and_go_on() {
    let folder = released();
    for (old, flags) in
        [("state.safetensors", "--steps 2 --text text.txt"), ("state-v1.safetensors", "--steps 3")]
    {
        done(&folder, &format!("train --resume {old} {flags} --sample 0 --save new --force"));
        assert!(tensors(&folder, "new") == tensors(&folder, old), "{old}");
        assert_has_values(&metadata(&folder, "new"), &metadata(&folder, old));
    }

    let flags = "--text text.txt --steps 3 --sample 4 --json --save state.safetensors";
    let new = parse(&done(&folder, &format!("train --resume state.safetensors {flags}")).out);
    let old = parse(&text(&folder, "train.json"));
    assert_has_keys(&new, &old);
    // Not its bits, since the arithmetic has changed. The second loss follows a step of the optimizer.
    for key in ["step", "loss", "held_out_loss"] {
        let ratio = new[key].as_f64().unwrap() / old[key].as_f64().unwrap();
        assert!((ratio - 1.0).abs() < 1e-3, "{new} against {old}");
    }
}

/// The entries that count: a `resumed_at` voids those of its step and later.
fn entries(log: &str) -> Vec<Value> {
    let mut entries: Vec<Value> = Vec::new();
    for line in log.lines().map(parse) {
        match line["resumed_at"].as_u64() {
            Some(step) => entries.retain(|entry| entry["step"].as_u64().unwrap() < step),
            None => entries.push(line),
        }
    }
    entries
}

#[test]
fn every_value_of_its_logs_is_read() {
    let folder = released();
    for (logs, file, count) in
        [("logs", "rank-0.jsonl", 24), ("logs-not-finite", "rank-1.jsonl", 8)]
    {
        let entries = entries(&text(&folder, &format!("{logs}/samebits_logs/{file}")));
        assert_eq!(entries.len(), count);
        let ran = done(&folder, &format!("diff {logs} {logs}"));
        assert!(ran.out.contains(&format!("identical: {count} values")) && ran.err.is_empty());

        let other = format!("other-{logs}");
        std::fs::create_dir(folder.path(&other)).unwrap();
        for mut entry in entries {
            let value = std::mem::replace(&mut entry["value"], json!(99.5));
            std::fs::write(folder.path(&other).join(file), entry.to_string()).unwrap();
            let said = format!("{}: {value} against 99.5", entry["stat"]).replace('"', "");
            let out = folder.run(&format!("diff {logs} {other}")).out;
            assert!(out.contains(&said), "{said}: {out}");
        }
    }

    // Its page is known as one.
    done(&folder, "report logs-not-finite -o report.html");
    assert!(text(&folder, "report.html").contains("Layer_1"));
}

#[test]
fn a_resumed_run_adds_to_its_logs_in_its_way() {
    let folder = released();
    let logs = || {
        [
            "samebits_logs/rank-0.jsonl",
            "nvdlfw_inspect_statistics_logs/nvdlfw_inspect_globalrank-0.log",
        ]
        .map(|name| text(&folder, &format!("logs/{name}")))
    };
    let before = logs();
    let flags = "--text text.txt --steps 3 --sample 0 --debug-config debug.yaml --log-dir logs";
    done(&folder, &format!("train --resume state.safetensors {flags}"));
    let after = logs();

    // The release did the same last. Only the weights are sure to have the same bits.
    let pairs = |index: usize| {
        let added = after[index].strip_prefix(&before[index]).unwrap().lines();
        Vec::from_iter(added.rev().zip(before[index].lines().rev()))
    };
    assert_eq!([pairs(0).len(), pairs(1).len()], [9, 8]);
    for (new, old) in pairs(0) {
        let assert = if old.contains("activation") { assert_has_keys } else { assert_has_values };
        assert(&parse(new), &parse(old));
    }
    for (new, old) in pairs(1).into_iter().filter(|(_, old)| !old.contains("activation")) {
        let time = old.find(" - ").unwrap();
        assert_eq!(new[time..], old[time..]);
    }
}

#[test]
fn check_replaces_its_report_with_one_that_has_its_keys() {
    let folder = released();
    let mut old = parse(&text(&folder, "check.json"));
    let mut steps = String::from("--only kernels --only large_cases");
    // Timing every kernel takes 25 s at any size.
    if crate::common::full() {
        steps += " --only bench";
    } else {
        old["backends"][0].as_object_mut().unwrap().remove("bench").unwrap();
    }
    done(&folder, &format!("check --backend cpu --size 32 {steps} --report check.json"));
    // That step is long, and reports as `large_cases` does.
    old["backends"][0].as_object_mut().unwrap().remove("conformance").unwrap();
    let new = parse(&text(&folder, "check.json"));
    assert_has_keys(&new, &old);
    assert_eq!(new["version"], old["version"]);
}

#[test]
fn other_commands_print_its_keys() {
    let folder = released();
    for (command, name) in [
        ("bench --backend cpu --size 32 --only cast", "bench.json"),
        ("demo --backend cpu --weights weights.safetensors", "demo.json"),
        ("devices", "devices.json"),
    ] {
        assert_has_keys_of(&done(&folder, &format!("{command} --json")).json(), name);
    }
}
