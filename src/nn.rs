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

pub use samebits_engine::nn::{
    Activation, AdamW, AttentionOptions, Embedding, EmbeddingSaved, Generator, LayerNormLinear,
    LayerNormLinearSaved, LayerNormMLP, LayerNormMLPSaved, LayerOptions, Linear, LinearSaved,
    MultiheadAttention, MultiheadAttentionSaved, Norm, NormSaved, Normalization, Parameter, Pass,
    Rotary, State, TransformerLayer, TransformerLayerSaved,
};
