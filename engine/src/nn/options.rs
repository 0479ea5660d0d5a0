//! How layers are built.

use samebits_core::op::{FLOATS, ensure_dtype};
use samebits_core::{DType, Result, ensure};

use super::{Activation, Normalization};
use crate::debug::LayerName;
use crate::ops::layers::dropout::ensure_probability;
use crate::ops::layers::norm::NormRule;
use crate::setters::setters;

/// The settings of every layer, with TransformerEngine's names and defaults. A layer reads those that
/// apply to it, and hands them on to its parts.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct LayerOptions {
    /// What debug configs select it by. By default, `Layer_1` and so on, in the order of first use.
    pub name: Option<String>,
    /// The type of the parameters: f32 (the default), bf16 or f16.
    pub params_dtype: DType,
    /// The deviation of the initial weights. By default, 0.023.
    pub init_std: f64,
    /// Whether products have a bias. By default, they do.
    pub bias: bool,
    /// By default, LayerNorm.
    pub normalization: Normalization,
    /// What a norm adds to the variance. By default, 1e-5.
    pub eps: f64,
    /// Whether a norm multiplies by 1 + gamma, and gamma starts at 0. By default, not.
    pub zero_centered_gamma: bool,
    /// By default, GELU.
    pub activation: Activation,
    /// The size of a head. By default, the hidden size over the number of heads.
    pub kv_channels: Option<usize>,
    /// How many heads of keys and values the queries share. By default, each has its own.
    pub num_gqa_groups: Option<usize>,
    /// The share of attention probabilities that training drops. By default, 0.1.
    pub attention_dropout: f64,
    /// The share of each branch of a `TransformerLayer` that training drops. By default, 0.1.
    pub hidden_dropout: f64,
    /// Whether a `MultiheadAttention` starts with a norm. By default, not.
    pub input_layernorm: bool,
    /// Whether a `TransformerLayer` has its norm at its end and not before attention. By default, not.
    pub output_layernorm: bool,
    /// Whether queries, keys and values share one `weight`. By default, not.
    pub fuse_qkv_params: bool,
    /// Whether that weight has its rows group by group, or all queries first. By default, by group.
    pub qkv_weight_interleaved: bool,
}

setters!(LayerOptions {
    params_dtype: DType,
    init_std: f64,
    bias: bool,
    normalization: Normalization,
    eps: f64,
    zero_centered_gamma: bool,
    activation: Activation,
    kv_channels: usize,
    num_gqa_groups: usize,
    attention_dropout: f64,
    hidden_dropout: f64,
    input_layernorm: bool,
    output_layernorm: bool,
    fuse_qkv_params: bool,
    qkv_weight_interleaved: bool,
});

impl LayerOptions {
    /// The same, with this `name`.
    #[must_use]
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }
}

impl Default for LayerOptions {
    fn default() -> Self {
        Self {
            name: None,
            params_dtype: DType::F32,
            init_std: 0.023,
            bias: true,
            normalization: Normalization::LayerNorm,
            eps: 1e-5,
            zero_centered_gamma: false,
            activation: Activation::Gelu,
            kv_channels: None,
            num_gqa_groups: None,
            attention_dropout: 0.1,
            hidden_dropout: 0.1,
            input_layernorm: false,
            output_layernorm: false,
            fuse_qkv_params: false,
            qkv_weight_interleaved: true,
        }
    }
}

impl LayerOptions {
    pub(super) fn layer_name(&self) -> LayerName {
        LayerName::new(self.name.as_deref())
    }

    pub(super) fn norm_rule(&self) -> NormRule {
        NormRule {
            normalization: self.normalization,
            eps: self.eps,
            zero_centered_gamma: self.zero_centered_gamma,
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure_dtype("a layer", "params_dtype", self.params_dtype, FLOATS)?;
        ensure!(
            self.init_std >= 0.0 && self.init_std.is_finite(),
            Option,
            "init_std is {}; expected a finite number that is not negative",
            self.init_std
        );
        ensure_probability("attention_dropout", self.attention_dropout)?;
        ensure_probability("hidden_dropout", self.hidden_dropout)?;
        self.norm_rule().validate()
    }
}
