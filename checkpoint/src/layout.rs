//! How loaders expect FP8 weights to be named and described.

use samebits_core::{Block, DType, Format, ScaleRule, named_enum};
use samebits_engine::Scheme;
use serde_json::{Value, json};

use super::quirks::Quirk;
use super::{Kind, Source, Split, Weight};

named_enum! {
    /// The elements that share a scale.
    #[allow(missing_docs)]
    pub enum SchemeName as "scheme" {
        Tensor = "tensor",
        Row = "row",
        Block128 = "block128",
        Mxfp8 = "mxfp8",
    }
}

named_enum! {
    /// How scales are named and described. The first is the usual one.
    #[allow(missing_docs)]
    pub enum Layout as "layout" {
        CompressedTensors = "compressed-tensors",
        Fp8 = "fp8",
    }
}

named_enum! {
    /// The program that a checkpoint is for.
    #[allow(missing_docs)]
    pub enum Loader as "loader" {
        Transformers = "transformers",
        Vllm = "vllm",
        Sglang = "sglang",
    }
}

impl Loader {
    /// As it spells itself.
    pub fn title(self) -> &'static str {
        match self {
            Self::Transformers => "transformers",
            Self::Vllm => "vLLM",
            Self::Sglang => "SGLang",
        }
    }
}

impl SchemeName {
    /// With its usual rule, unless another is given.
    pub fn scheme(self, rule: Option<ScaleRule>) -> Scheme {
        let (block, usual) = match self {
            Self::Tensor => (Block::Tensor, ScaleRule::F32),
            Self::Row => (Block::Row, ScaleRule::F32),
            Self::Block128 => (Block::Tile(128, 128), ScaleRule::F32),
            Self::Mxfp8 => (Scheme::MXFP8.block, Scheme::MXFP8.scale_rule),
        };
        Scheme::new(Format::E4m3, block, rule.unwrap_or(usual))
    }
}

/// The form of an FP8 checkpoint.
#[derive(Debug, Clone, Copy)]
pub struct Target {
    /// How its weights are quantized.
    pub scheme: Scheme,
    /// How they are stored.
    pub layout: Layout,
    /// What is to load them.
    pub loader: Loader,
}

/// Loaders take E8M0 for MXFP8 alone. Elsewhere, powers of two are stored as f32.
pub(super) fn stored_scale_dtype(scheme: &Scheme) -> DType {
    if scheme.block == Scheme::MXFP8.block { scheme.scale_rule.scale_dtype() } else { DType::F32 }
}

impl Target {
    pub(super) fn scale_dtype(&self) -> DType {
        stored_scale_dtype(&self.scheme)
    }

    pub(super) fn scale_name(&self, weight: &str) -> String {
        let has_squares = matches!(self.scheme.block, Block::Tile(2.., _));
        let is_inverse =
            self.layout == Layout::Fp8 && (self.loader == Loader::Transformers || has_squares);
        format!("{weight}_scale{}", if is_inverse { "_inv" } else { "" })
    }

    pub(super) fn scale_shape(&self, grid: [usize; 2]) -> Vec<usize> {
        match (self.scheme.block, self.layout) {
            (Block::Tensor, Layout::Fp8) => Vec::new(),
            (Block::Tensor, _) => vec![1],
            _ => grid.into(),
        }
    }

    /// Whether transformers must be told to dequantize as it loads. On a GPU it would otherwise keep FP8,
    /// which it does only for a plain `Linear` with one scale or with blocks.
    pub fn loads_dequantized(&self, source: &Source, split: &Split<'_>) -> bool {
        // It joins the scales of an expert's parts, which must be whole blocks for that.
        let joins = |weight: &Weight| matches!(self.scheme.block, Block::Tile(rows, _) if weight.shape()[0].is_multiple_of(rows));
        let is_plain = |weight: &&Weight| {
            matches!(weight.kind, Kind::Linear | Kind::Head)
                && (weight.experts().is_none() || joins(weight))
        };
        (self.loader, self.layout) == (Loader::Transformers, Layout::Fp8)
            && source.has_loader()
            && (self.scheme.block == Block::Row
                || source.has(Quirk::Dequantized)
                || !split.quantized.iter().all(is_plain))
    }

    pub(super) fn quantization_config(&self, source: &Source, split: &Split<'_>) -> Value {
        let (ignored, is_mx) =
            (source.ignored_modules(self, split), self.scale_dtype() == DType::U8);
        if self.layout == Layout::Fp8 {
            let block = if let Block::Tile(rows, cols) = self.scheme.block {
                json!([rows, cols])
            } else {
                Value::Null
            };
            let method = if is_mx { "mxfp8" } else { "fp8" };
            let mut config = json!({ "quant_method": method, "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block, "modules_to_not_convert": ignored, "ignored_layers": ignored });
            if is_mx && self.loader == Loader::Transformers {
                config["scale_fmt"] = json!("ue8m0");
            }
            if self.loads_dequantized(source, split) {
                config["dequantize"] = json!(true);
            }
            return config;
        }
        let arguments = |mut strategy: Value, is_dynamic: bool| {
            (strategy["num_bits"], strategy["type"], strategy["symmetric"], strategy["dynamic"]) =
                (json!(8), json!("float"), json!(true), json!(is_dynamic));
            if is_mx {
                strategy["scale_dtype"] = json!("torch.uint8");
            }
            strategy
        };
        let (group, whole) = (
            |size| json!({ "strategy": "group", "group_size": size }),
            json!({ "strategy": "tensor" }),
        );
        let (weights, inputs) = match self.scheme.block {
            Block::Tile(1, cols) => (group(cols), group(cols)),
            Block::Tile(rows, cols) => {
                (json!({ "strategy": "block", "block_structure": [rows, cols] }), group(cols))
            }
            Block::Row => (json!({ "strategy": "channel" }), json!({ "strategy": "token" })),
            _ => (whole.clone(), whole),
        };
        // Servers multiply in FP8. transformers would only round the inputs, and gain nothing.
        let inputs = (self.loader != Loader::Transformers).then(|| arguments(inputs, true));
        let has_embeddings = split.quantized.iter().any(|weight| weight.kind == Kind::Embedding);
        let targets = &["Linear", "Embedding"][..1 + usize::from(has_embeddings)];
        json!({
            "quant_method": "compressed-tensors",
            "format": if is_mx { "mxfp8-quantized" } else { "float-quantized" },
            "quantization_status": "compressed",
            "ignore": ignored,
            "config_groups": { "group_0": { "targets": targets, "input_activations": inputs, "weights": arguments(weights, false) } },
        })
    }
}
