//! TransformerEngine's layers, an embedding and an optimizer, with the same bits on every backend.
//!
//! There is no tape. `forward` gives the output and what it has saved. `backward` takes that and the
//! gradient of the output, adds to the gradients of the layer's parameters, and gives the gradient of
//! the input. Outputs have the type of the input.
//!
//! ```
//! use samebits::nn::{AdamW, Generator, LayerOptions, Linear, Pass};
//! use samebits::recipe::MXFP8BlockScaling;
//!
//! let device = samebits::Device::open("cpu")?;
//! let mut layer = Linear::new(&device, 64, 10, &LayerOptions::default(), &mut Generator::new(1))?;
//! let (x, target) = (device.tensor(&[0.5f32; 64], &[1, 64])?, device.tensor(&[7i64], &[1])?);
//! let (mut optimizer, mut losses) = (AdamW::default(), Vec::new());
//! for _ in 0..10 {
//!     let (logits, saved) = layer.forward(&x, &mut Pass::fp8(MXFP8BlockScaling::default()))?;
//!     let loss = samebits::cross_entropy(&logits, &target, &Default::default())?;
//!     layer.backward(&saved, &loss.gradient(None)?)?;
//!     optimizer.step(layer.state())?;
//!     losses.push(loss.loss().to_vec::<f32>()?[0]);
//! }
//! assert!(losses[9] < losses[0]);
//! # Ok::<(), samebits::Error>(())
//! ```

mod attention;
mod embedding;
pub(crate) mod generator;
#[doc(hidden)]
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
