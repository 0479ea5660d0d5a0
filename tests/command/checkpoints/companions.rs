//! Which files of a model folder come along.

use super::*;

#[test]
fn the_models_own_files_are_copied_and_no_others() {
    let folder = model();
    let own = "LICENSE README.md chat_template.jinja generation_config.json merges.txt spiece.model
        mm_projector.bin voices/anna.pt 1_Pooling/config.json 2_Dense/pytorch_model.bin
        speech_tokenizer/config.json additional_chat_templates/tools.jinja net.py layers/norm.py
        tokenizer-e351c8d8-checkpoint125.safetensors MODEL_LICENSE LICENSE-APACHE-2.0 LICENSE.DeepSeek
        custom_generate/generate.py draft/config.json spm_char.model prior.pt mean.bin";
    let others = "hf_token.txt notes.md train.py data_processing_utils.py wandb_config.json trainer_state.json training_args.bin
        optimizer.pt scheduler.pt rng_state_0.pth events.out.tfevents.1 data/train.jsonl data/cached.pt
        deploy/config.json runs/events.1 checkpoint-500/config.json checkpoint-500/model.safetensors
        pytorch_model.bin pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json consolidated.00.pth
        original/params.json onnx/model.onnx model.gguf speech_tokenizer/pytorch_model.bin .env .git/HEAD
        tokens.bin corpus.bin fineweb/shard_000.bin fineweb/config.json calibration.pt calib_samples.safetensors
        patient_embeddings.pt adam.pt sampler.bin pytorch_model_fsdp.bin model_final.pt ema.pt weights.pth
        state_dict.pt params.json README_internal.md churn.model email_prompt.jinja medical_vocab.txt
        license_key.txt encoder_features.pt exp1/model.pt";
    for name in own.split_whitespace().chain(others.split_whitespace()) {
        write(&folder, &format!("model/{name}"), name);
    }
    write(
        &folder,
        "model/config.json",
        json!({ "auto_map": { "AutoModel": "net.Net" }, "data": "train.jsonl", "prior": "./prior.pt" }),
    );
    write(&folder, "model/net.py", "from .layers.norm import Norm\nload(f'{folder}/mean.bin')");
    write(&folder, "model/params.json", json!({ "hf_token": "mine", "quantization": null }));
    let (same, further) = (bell(DType::F32, &[64]), bell(DType::F32, &[3]));
    save(&folder, "model/speech_tokenizer/model.safetensors", &[("model.norm.weight", &further)]);
    let unrelated = floats(&mut Random::new(7), Data::Bell, DType::F32, &[64]);
    save(&folder, "model/draft/model.safetensors", &[("model.norm.weight", &unrelated)]);
    for copy in ["model.fp32.safetensors", "merged/model.safetensors"] {
        save(&folder, &format!("model/{copy}"), &[("model.norm.weight", &same)]);
    }

    let summary = done(&folder, "quantize model -o out --scheme row").out;
    for part in [
        "did not copy: README_internal.md, adam.pt,",
        "copied further weights, unchanged: 2_Dense/pytorch_model.bin, draft/model.safetensors,",
    ] {
        assert!(summary.contains(part), "{summary}");
    }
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

#[test]
fn mistrals_config_is_copied() {
    let folder = model();
    write(&folder, "model/params.json", json!({ "dim": 64, "n_layers": 2 }));
    done(&folder, "quantize model -o out --scheme row");
    assert_eq!(folder.read("out/params.json"), folder.read("model/params.json"));
}
