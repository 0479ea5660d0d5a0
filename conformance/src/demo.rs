//! One training step of an output layer: GEMM, loss, and both backward GEMMs.

use std::path::Path;

use samebits_core::op::FLOATS;
use samebits_core::{DType, Error, Random, Result};
use samebits_engine::file::{self, HostTensor, TensorFile, dtype_of};
use samebits_engine::{
    Device, GemmOptions, LossOptions, Operand, Scheme, Tensor, cross_entropy, gemm, quantize_both,
};

use crate::data::{Data, floats, from_values};

/// Rows of the batch.
pub const TOKENS: usize = 32;

/// The weight of a step that is given no file.
pub const DEFAULT_SHAPE: [usize; 2] = [2048, 512];

/// The inputs of the step.
#[derive(Debug, Clone)]
pub struct Step {
    activations: HostTensor,
    weight: HostTensor,
    target: HostTensor,
}

/// What the step computes, on the host.
#[derive(Debug, Clone)]
pub struct Outputs {
    /// The mean loss.
    pub loss: f32,
    /// The loss, the logits, and the gradients of the activations and of the weight.
    tensors: [HostTensor; 4],
}

impl Step {
    /// A step through a generated weight of [vocabulary, hidden].
    pub fn generated(shape: [usize; 2]) -> Self {
        let mut random = Random::new(1);
        Self::with_weight(from_values(
            DType::F32,
            &shape,
            (0..shape[0] * shape[1]).map(|_| random.bell() / 16.0),
        ))
    }

    /// A step through the largest f32, bf16 or f16 matrix of a file, and that matrix's name.
    pub fn from_file(path: &Path) -> Result<(Self, String)> {
        let file = TensorFile::open(path)?;
        let matrices = file.entries.iter().filter(|(_, entry)| {
            let is_float = dtype_of(entry.dtype).is_some_and(|dtype| FLOATS.contains(&dtype));
            is_float && entry.shape.len() == 2 && !entry.shape.contains(&0)
        });
        // Reversed, so that the first name wins a tie.
        let (name, _) = matrices
            .rev()
            .max_by_key(|(_, entry)| entry.shape[0] * entry.shape[1])
            .ok_or_else(|| {
                let count = file.entries.len();
                Error::Malformed(format!(
                    "none of its {count} tensors is a matrix of f32, bf16 or f16"
                ))
                .in_file(path)
            })?;
        Ok((Self::with_weight(file.tensor(name)?), name.clone()))
    }

    fn with_weight(weight: HostTensor) -> Self {
        let mut random = Random::new(2);
        let target: Vec<i64> = (0..TOKENS).map(|_| random.below(weight.shape[0]) as i64).collect();
        let activations = floats(&mut random, Data::Bell, DType::F32, &[TOKENS, weight.shape[1]]);
        Self { activations, weight, target: HostTensor::new(&target, &[TOKENS]) }
    }

    /// The weight's shape.
    pub fn shape(&self) -> &[usize] {
        &self.weight.shape
    }

    /// The step in MXFP8. Each GEMM takes the copies whose blocks lie along its summed dimension.
    pub async fn in_fp8(&self, device: &Device) -> Result<Outputs> {
        let (x_rows, x_cols) = quantize_both(&self.activations.upload(device)?, Scheme::MXFP8)?;
        let (w_rows, w_cols) = quantize_both(&self.weight.upload(device)?, Scheme::MXFP8)?;
        let logits = product(&x_rows, &w_rows)?;
        let (loss, dy) = self.loss(&logits)?;
        let (dy_rows, dy_cols) = quantize_both(&dy, Scheme::MXFP8)?;
        Outputs::read([
            loss,
            logits,
            product(&dy_rows, w_cols.t())?,
            product(dy_cols.t(), x_cols.t())?,
        ])
        .await
    }

    /// The same step with nothing quantized.
    pub async fn in_f32(&self, device: &Device) -> Result<Outputs> {
        let (x, w) = (self.activations.upload(device)?, self.weight.upload(device)?);
        let logits = product(&x, &w)?;
        let (loss, dy) = self.loss(&logits)?;
        Outputs::read([loss, logits, product(&dy, w.t())?, product(dy.t(), x.t())?]).await
    }

    fn loss(&self, logits: &Tensor) -> Result<(Tensor, Tensor)> {
        let forward =
            cross_entropy(logits, &self.target.upload(logits.device())?, &LossOptions::default())?;
        Ok((forward.loss().clone(), forward.gradient(None)?))
    }
}

fn product<'a>(a: impl Into<Operand<'a>>, b: impl Into<Operand<'a>>) -> Result<Tensor> {
    gemm(a, b, &GemmOptions::default())
}

impl Outputs {
    async fn read([loss, logits, dx, dw]: [Tensor; 4]) -> Result<Self> {
        let read = HostTensor::read;
        let tensors =
            [read(&loss).await?, read(&logits).await?, read(&dx).await?, read(&dw).await?];
        Ok(Self { loss: tensors[0].values()[0], tensors })
    }

    /// The SHA-256 of all four tensors.
    pub fn digest(&self) -> String {
        file::digest(&self.tensors)
    }

    /// The largest of the four tensors' errors against `exact`, each relative in the 2-norm.
    pub fn error_against(&self, exact: &Self) -> f64 {
        fn values(tensor: &HostTensor) -> impl Iterator<Item = f64> {
            tensor.bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes).into())
        }
        let errors = self.tensors.iter().zip(&exact.tensors).map(|(found, exact)| {
            let add = |(error, norm), (x, y): (f64, f64)| (error + (x - y) * (x - y), norm + y * y);
            let (error, norm) = values(found).zip(values(exact)).fold((0.0, 0.0), add);
            if error == 0.0 { 0.0 } else { (error / norm).sqrt().abs() }
        });
        // In the total order NaN is largest, so it shows.
        errors.max_by(f64::total_cmp).unwrap_or(0.0)
    }
}
