//! Which files of a model folder come along.

use super::*;

#[test]
fn the_models_own_files_are_copied_and_no_others() {
    let folder = model();
    let own = "LICENSE README.md chat_template.jinja generation_config.json merges.txt spiece.model
        mm_projector.bin voices/anna.pt 1_Pooling/config.json 2_Dense/pytorch_model.bin
        speech_tokenizer/config.json additional_chat_templates/tools.jinja net.py layers/norm.py";
    let others = "hf_token.txt notes.md train.py data_processing_utils.py wandb_config.json trainer_state.json training_args.bin
        optimizer.pt scheduler.pt rng_state_0.pth events.out.tfevents.1 data/train.jsonl data/cached.pt
        deploy/config.json runs/events.1 checkpoint-500/config.json checkpoint-500/model.safetensors
        pytorch_model.bin pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json consolidated.00.pth
        original/params.json onnx/model.onnx model.gguf speech_tokenizer/pytorch_model.bin .env .git/HEAD";
    for name in own.split_whitespace().chain(others.split_whitespace()) {
        write(&folder, &format!("model/{name}"), name);
    }
    write(
        &folder,
        "model/config.json",
        json!({ "auto_map": { "AutoModel": "net.Net" }, "data": "train.jsonl" }),
    );
    write(&folder, "model/net.py", "from .layers.norm import Norm\n");
    let (same, further) = (bell(DType::F32, &[64]), bell(DType::F32, &[3]));
    save(&folder, "model/speech_tokenizer/model.safetensors", &[("model.norm.weight", &further)]);
    let unrelated = floats(&mut Random::new(7), Data::Bell, DType::F32, &[64]);
    save(&folder, "model/draft/model.safetensors", &[("model.norm.weight", &unrelated)]);
    for copy in ["model.fp32.safetensors", "merged/model.safetensors"] {
        save(&folder, &format!("model/{copy}"), &[("model.norm.weight", &same)]);
    }

    let summary = done(&folder, "quantize model -o out --scheme row").out;
    assert!(
        summary.contains("did not copy: checkpoint-500, consolidated.00.pth, data,"),
        "{summary}"
    );
    let (source, output) = (contents(&folder, "model"), contents(&folder, "out"));
    let copied = own.split_whitespace().chain([
        "tokenizer.json",
        "draft/model.safetensors",
        "speech_tokenizer/model.safetensors",
    ]);
    assert!(copied.clone().all(|name| output.get(name) == source.get(name)), "{:?}", output.keys());
    let mut expected: Vec<_> = copied.chain(SHARDS).chain([INDEX, "config.json"]).collect();
    expected.sort();
    assert_eq!(Vec::from_iter(output.keys()), expected);
    // All of that is the model, so it may be replaced.
    done(&folder, "quantize model -o out --scheme tensor --force");
}
