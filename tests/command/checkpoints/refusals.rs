//! Sources and destinations that are refused.

use super::*;

#[track_caller]
fn assert_refused(spoil: impl Fn(&Folder), parts: &[&str]) {
    let folder = model();
    spoil(&folder);
    for command in
        ["quantize model -o out --scheme row", "dequantize model -o out", "inspect model"]
    {
        folder.run(command).assert_refused(parts);
    }
    assert_eq!(folder.list(""), ["model"]);
}

#[test]
fn each_kind_of_damage_has_its_own_message() {
    let (shard, index) = (&format!("model/{}", SHARDS[1]), &format!("model/{INDEX}"));
    let remove = |folder: &Folder, name: &str| std::fs::remove_file(folder.path(name)).unwrap();
    assert_refused(
        |folder| {
            std::fs::File::options()
                .write(true)
                .open(folder.path(shard))
                .unwrap()
                .set_len(5000)
                .unwrap()
        },
        &[SHARDS[1], "truncated"],
    );
    assert_refused(
        |folder| write(folder, shard, "version https://git-lfs.github.com/spec/v1\n"),
        &[SHARDS[1], "Git LFS pointer"],
    );
    assert_refused(
        |folder| write(folder, shard, "PK\u{3}\u{4} and a pickle in it"),
        &[SHARDS[1], "pickle"],
    );
    assert_refused(|folder| remove(folder, shard), &[SHARDS[1], "is missing"]);
    assert_refused(
        |folder| [shard, index].iter().for_each(|name| remove(folder, name)),
        &[SHARDS[1], "is missing"],
    );
    assert_refused(
        |folder| write(folder, "model/config.json", "{\"a\": 1,}"),
        &["config.json", "not a JSON object"],
    );
    assert_refused(|folder| write(folder, index, "{}"), &[INDEX, "no weight_map"]);
    assert_refused(
        |folder| write(folder, index, json!({ "weight_map": { "absent": SHARDS[0] } })),
        &["\"absent\"", "lacks it"],
    );
    for outside in [format!("../model/{}", SHARDS[0]), "/model.safetensors".into()] {
        assert_refused(
            |folder| write(folder, index, json!({ "weight_map": { LINEAR[0]: outside } })),
            &["points outside its folder"],
        );
    }
    let only_a_pickle = |folder: &Folder| {
        std::fs::remove_dir_all(folder.path("model")).unwrap();
        write(folder, "model/pytorch_model.bin", "PK");
    };
    assert_refused(only_a_pickle, &["pytorch_model.bin", "pickle"]);
}

#[test]
fn nothing_is_replaced_without_force_and_the_source_never() {
    let folder = model();
    for model in ["out", "project", "study"] {
        for name in ["config.json", "model.safetensors", "merges.txt", ".DS_Store"] {
            write(&folder, &format!("{model}/{name}"), r#"{"model_type": "old"}"#);
        }
    }
    for name in [
        "project/checkpoint-500/config.json",
        "project/train.py",
        "project/.git/HEAD",
        "lone/a.safetensors",
        "study/modeling_idea.py",
        "study/params.json",
        "study/topics.model",
    ] {
        write(&folder, name, "mine");
    }
    for name in ["a.safetensors", "b.safetensors", "c.safetensors", "thesis.docx"] {
        write(&folder, &format!("loose/{name}"), "mine");
    }
    write(&folder, "papers/thesis.txt", "mine");
    write(&folder, "home/stray.safetensors", "");
    write(&folder, "home/letters/1.txt", "mine");
    let before = contents(&folder, ".");
    for (destination, message) in [
        ("out", "--force replaces it"),
        ("model --force", "the source is never changed"),
        ("out/../model/ --force", "the source is never changed"),
        ("model/fp8", "the source is never changed"),
        (". --force", "the source is never changed"),
        ("home --force", "not one model"),
        ("project", "it holds .git, checkpoint-500, train.py"),
        ("project --force", "not one model"),
        ("study --force", "it holds modeling_idea.py, params.json, topics.model"),
        ("loose --force", "not one model"),
        ("lone --force", "not one model"),
        ("papers", "not one model"),
        ("papers --force", "not one model"),
        ("out/merges.txt --force", "not a folder"),
        ("out/merges.txt/below", "out/merges.txt/below"),
    ] {
        folder
            .run(&format!("quantize model --scheme row -o {destination}"))
            .assert_refused(&[message]);
    }
    folder
        .run(&format!("quantize model/{} --scheme row -o new/", SHARDS[0]))
        .assert_refused(&["names a folder"]);
    folder
        .run(&format!("quantize model/{} --scheme row -o loose/thesis.docx --force", SHARDS[0]))
        .assert_refused(&["not a file of weights"]);
    let mut inside = std::process::Command::new(env!("CARGO_BIN_EXE_samebits"));
    inside
        .current_dir(folder.path("out"))
        .args("quantize ../model --scheme row -o . --force".split(' '));
    assert!(
        String::from_utf8_lossy(&inside.output().unwrap().stderr)
            .contains("holds the working folder")
    );
    assert!(contents(&folder, ".") == before);
    done(&folder, "quantize model --scheme row -o out --force");
    assert_eq!(folder.list("out"), ["config.json", SHARDS[0], SHARDS[1], INDEX, "tokenizer.json"]);
    assert!(folder.list("").iter().all(|name| !name.starts_with('.')));
}

#[test]
fn a_config_does_not_make_other_work_a_model_and_an_empty_folder_needs_no_force() {
    let folder = model();
    for (config, files) in [
        (json!({ "lr": 0.001 }), ["embeddings.safetensors", "medical_vocab.txt"]),
        (json!({ "lr": 0.001 }), ["model.safetensors", "vocab.txt"]),
        (json!({ "model_type": "old" }), ["embeddings.safetensors", "vocab.txt"]),
        (json!({ "model_type": "old" }), ["model.safetensors", "medical_vocab.txt"]),
    ] {
        write(&folder, "work/config.json", config);
        files.iter().for_each(|name| write(&folder, &format!("work/{name}"), "mine"));
        let before = contents(&folder, "work");
        for force in ["", " --force"] {
            folder
                .run(&format!("quantize model --scheme row -o work{force}"))
                .assert_refused(&["not one model"]);
        }
        assert!(contents(&folder, "work") == before);
        std::fs::remove_dir_all(folder.path("work")).unwrap();
    }
    std::fs::create_dir(folder.path("work")).unwrap();
    done(&folder, "quantize model --scheme row -o work");
    assert_eq!(folder.list("work"), folder.list("model"));
}

#[test]
fn a_folder_whose_loader_would_not_read_our_config_is_refused() {
    for (file, name, config, advice) in [
        ("adapter_model", "adapter_config", json!({ "peft_type": "LORA" }), "merge it"),
        ("consolidated", "params", json!({ "dim": 128, "n_layers": 1 }), "Mistral's own format"),
        ("diffusion_pytorch_model", "config", json!({ "_class_name": "Flux" }), "diffusers"),
    ] {
        let (folder, file) = (Folder::new(), format!("in/{file}.safetensors"));
        save(&folder, &file, &[("attn.o_proj.weight", &bell(DType::F32, &[128, 128]))]);
        write(&folder, &format!("in/{name}.json"), config);
        for loader in ["transformers", "vllm"] {
            folder
                .run(&format!("quantize in -o out --scheme row --loader {loader}"))
                .assert_refused(&[advice, "file alone"]);
        }
        done(&folder, &format!("quantize {file} -o out --scheme row"));
    }
}

#[test]
fn an_output_passes_for_no_training_state_or_case_file() {
    let (folder, weight) = (Folder::new(), bell(DType::F32, &[2, 32]));
    let view =
        safetensors::tensor::TensorView::new(Dtype::F32, vec![2, 32], &weight.bytes).unwrap();
    for (key, value) in [("format", "samebits training state"), ("op", "cast")] {
        let bytes = safetensors::serialize(
            [("fc.weight", &view)],
            Some([(key.into(), value.into())].into()),
        );
        std::fs::write(folder.path("in"), bytes.unwrap()).unwrap();
        done(&folder, "quantize in -o out --scheme row --force");
        let (_, header) = SafeTensors::read_metadata(&folder.read("out")).unwrap();
        let metadata = header.metadata().as_ref().unwrap();
        assert!(metadata["format"] == "pt" && !metadata.contains_key("op"));
    }
}
