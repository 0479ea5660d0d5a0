//! TransformerEngine's precision debugging: statistics, fake quantization and switches, chosen by a YAML
//! file.
//!
//! Give a [`Session`] to each [`Pass`](crate::nn::Pass), and call [`Session::step`] after each step.
//!
//! ```
//! use samebits::debug::{Session, SessionOptions};
//! use samebits::nn::{Generator, LayerOptions, Linear, Pass};
//!
//! let folder = tempfile::tempdir()?;
//! let mut options = SessionOptions::default();
//! (options.config_file, options.log_dir) = (folder.path().join("debug.yaml"), folder.path().into());
//! let feature = "LogTensorStats: {enabled: True, stats: [max], tensors: [activation]}";
//! let section = format!("{{enabled: True, layers: {{layer_types: [all]}}, transformer_engine: {{{feature}}}}}");
//! std::fs::write(&options.config_file, format!("everything: {section}"))?;
//!
//! let (session, device) = (Session::initialize(&options)?, samebits::Device::open("cpu")?);
//! let mut layer = Linear::new(&device, 2, 4, &LayerOptions::default(), &mut Generator::new(0))?;
//! layer.forward(&device.tensor(&[0.5f32, 3.0], &[2])?, &mut Pass::default().debug(&session))?;
//! session.step()?;
//!
//! let log = std::fs::read_to_string(folder.path().join("samebits_logs/rank-0.jsonl"))?;
//! assert!(log.contains(r#"{"step":0,"layer":"Layer_1","tensor":"activation","stat":"max","value":3.0,"#));
//! # Ok::<(), samebits::Error>(())
//! ```

pub use samebits_engine::debug::{Session, SessionOptions};
