"""Any architecture of transformers, with random weights, small enough to save in a moment."""

import copy
import functools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

WIDTH = 128
MAX_PARAMETERS = 40_000_000
# The first task that a model has. Those with tied heads come first.
TASKS = (
    "FOR_IMAGE_TEXT_TO_TEXT FOR_MULTIMODAL_LM FOR_SEQ_TO_SEQ_CAUSAL_LM FOR_SPEECH_SEQ_2_SEQ "
    "FOR_MASKED_LM FOR_CAUSAL_LM FOR_PRETRAINING FOR_OBJECT_DETECTION FOR_IMAGE_CLASSIFICATION "
    "FOR_CTC FOR_TEXT_TO_WAVEFORM FOR_DEPTH_ESTIMATION FOR_SEMANTIC_SEGMENTATION"
).split()
CLASS_NAMES = dict(modeling_auto.MODEL_MAPPING_NAMES)
for task in reversed(TASKS):
    CLASS_NAMES |= getattr(modeling_auto, f"MODEL_{task}_MAPPING_NAMES")
# These need timm or another library, do not shrink by the rules below, or give no loading report.
NOT_BUILT = """
apertus1p5 cohere_asr_v2 cohere_compass cohere_compass_text cosmos3_edge_text cvt d_fine
deepseek_ocr2 deimv2 diffusion_gemma dinat dory dots3_note dots3_note_text edgetam
edgetam_vision_model efficientloftr fast_vlm fun_asr_nano gemma3n gemma3n_vision gemma4_assistant
granite4_vision hiera higgs_audio_v2_tokenizer kolibri1_1 layoutlmv2 moonshine_streaming muse_spark
muse_spark_audio musicgen musicgen_melody omdet-turbo pe_audio_video pe_audio_video_encoder pe_video
pe_video_encoder perception_lm pp_ocrv5_server_det pp_ocrv6_medium_det qwen2_5_omni qwen4_exp
qwen4_exp_text sapiens2 sew sew-d t5gemma2_encoder timm_backbone timm_wrapper tvp vibevoice
vibevoice_acoustic_tokenizer vibevoice_acoustic_tokenizer_decoder
vibevoice_acoustic_tokenizer_encoder vibevoice_asr voxtral_realtime_text zamba
""".split()
MODEL_TYPES = sorted(CLASS_NAMES.keys() - NOT_BUILT)

LAYERS = r"(^|_)(layers?|depth|blocks)$"
# The largest value of each setting, by the first pattern that its name has.
LIMITS = {
    r"token_(id|index)$|^(first_k_dense|num_dense_layers)|per_tok|top_?k|n_group$": 1,
    r"kv_shared_layers": 0,
    r"feat_extract_layers": 7,
    rf"{LAYERS}|heads?$|experts$|^depths$": 2,
    r"head_(dim|size)$|^d_(kv|head)$|kv_channels": WIDTH // 2,
    r"(?<!image_)(?<!patch_)sizes?$|dims?$|^d_|channels$|width$|^n_(embd|inner)|^dff$|rank$"
    r"|vocab|upsample_groups|positions?(_embeddings)?$|per_layer_input$": WIDTH,
}
# What some default configs leave unset, although their models need it.
UNSET = dict(
    head_dim=WIDTH // 2,
    vocab_size=WIDTH,
    num_key_value_heads=2,
    n_routed_experts=2,
    n_shared_experts=1,
    num_experts_per_tok=1,
    prediction_length=8,
    context_length=8,
    vocabulary_map={},
)
BERT, GPT2 = dict(model_type="bert"), dict(model_type="gpt2", add_cross_attention=True)
MROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[12, 12, 8])
RESNET = dict(backbone_config=dict(model_type="resnet", out_features=["stage4"]))
# What some configs need before they are shrunk,
GIVEN = {
    "encoder-decoder": dict(encoder=BERT, decoder=dict(BERT, is_decoder=True)),
    "speech-encoder-decoder": dict(encoder=dict(model_type="wav2vec2"), decoder=GPT2),
    "vision-encoder-decoder": dict(encoder=dict(model_type="vit"), decoder=GPT2),
    "lfm2_moe": dict(num_hidden_layers=2, layer_types=["conv", "full_attention"]),
    "qwen3_omni_moe": dict(enable_audio_output=False),
    **dict.fromkeys(
        ["conditional_detr", "dab-detr", "deformable_detr", "detr", "table-transformer"], RESNET
    ),
}
# and after.
SET = {
    "dbrx": dict(attn_config__rope_theta=1e4, ffn_config__hidden_size=WIDTH),
    "cosmos3_edge": dict(text_config__rope_parameters=MROPE),
    "ernie4_5_vl_moe": dict(text_config__rope_parameters=MROPE),
    "glm5_next": dict(text_config__index_topk=16),
    "glm5_next_text": dict(index_topk=16),
    "janus": dict(vq_config__channel_multiplier=[1]),
    "emu3": dict(vq_config__channel_multiplier=[1]),
    "molmo2": dict(adapter_config__vision_feature_layer=[0, 1]),
    "molmo3": dict(adapter_config__vision_feature_layer=[0, 1]),
    "reformer": dict(axial_pos_embds_dim=[WIDTH // 2] * 2),
    "xlnet": dict(d_head=WIDTH // 2),
}


def shrink(config):
    counts = {
        value
        for name, value in vars(config).items()
        if re.search(LAYERS, name) and type(value) is int and value > 2
    }
    for name, value in list(vars(config).items()):
        limit = next((most for pattern, most in LIMITS.items() if re.search(pattern, name)), None)
        if name == "num_hidden_layers" and "stage_names" in vars(config):
            # A backbone names the layers that it gives out.
            continue
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif value is None and name in UNSET:
            vars(config)[name] = UNSET[name]
        elif type(value) is int and limit is not None:
            vars(config)[name] = min(value, limit)
        elif isinstance(value, list | tuple) and value:
            if limit is not None and all(type(each) is int for each in value):
                value = [min(each, limit) for each in value]
            if len(value) in counts and re.search(
                "layer|types|limit|pattern|intermediate_size", name
            ):
                # One entry for each layer: keep two kinds, if there are two.
                value = [value[0], next((each for each in value if each != value[0]), value[0])]
            vars(config)[name] = value
    for value in list(vars(config).values()):
        if overrides := getattr(value, "per_layer_overrides", None):
            config.per_layer_config = {1: overrides[max(overrides)]}
    if "mamba_d_head" in vars(config):
        config.mamba_d_head = WIDTH * config.mamba_expand // config.mamba_n_heads
        if getattr(config, "mamba_d_ssm", None):
            config.mamba_d_ssm = WIDTH * config.mamba_expand
    if config.model_type == "mamba2":
        config.head_dim = WIDTH * config.expand // config.num_heads
    return config


def tiny_model(model_type):
    given = copy.deepcopy(GIVEN.get(model_type, {}))
    config = shrink(transformers.AutoConfig.for_model(model_type, **given))
    for path, value in SET.get(model_type, {}).items():
        *parts, last = path.split("__")
        vars(functools.reduce(getattr, parts, config))[last] = value
    # Some settings are derived from others as a config loads.
    config = type(config).from_dict(config.to_dict())
    name = CLASS_NAMES[config.model_type]
    kind = getattr(transformers, name if isinstance(name, str) else name[0])
    with torch.device("meta"):
        count = kind(config).num_parameters()
    if count > MAX_PARAMETERS:
        raise ValueError(f"{count} parameters are left")
    torch.manual_seed(0)
    model = kind(config).float()
    for weight in model.parameters():
        if weight.ndim > 1 and weight.is_floating_point():
            weight.data.normal_(std=0.02)
    return model
