//! Layers, an embedding and an optimizer. Each has a forward pass and a backward one, and there is no tape.

mod attention;
mod embedding;
pub(crate) mod generator;
pub mod hosted;
mod layer_norm_linear;
mod linear;
mod master_weights;
mod mlp;
mod multihead;
mod norm;
pub(crate) mod optimizer;
mod options;
mod parameter;
mod pass;
mod product;
mod scale_update;
mod state;
mod transformer;

pub use self::attention::AttentionOptions;
pub use self::embedding::{Embedding, EmbeddingSaved};
pub use self::generator::Generator;
pub use self::layer_norm_linear::{LayerNormLinear, LayerNormLinearSaved};
pub use self::linear::{Linear, LinearSaved};
pub use self::mlp::{LayerNormMLP, LayerNormMLPSaved};
pub use self::multihead::{MultiheadAttention, MultiheadAttentionSaved};
pub use self::norm::Norm;
pub use self::optimizer::AdamW;
pub use self::options::LayerOptions;
pub use self::parameter::Parameter;
pub use self::pass::Pass;
pub use self::state::State;
pub use self::transformer::{TransformerLayer, TransformerLayerSaved};
pub use crate::ops::layers::activation::Activation;
pub use crate::ops::layers::norm::{NormSaved, Normalization};
pub use crate::ops::layers::rotary::Rotary;
