//! Self-attention with its projections.

use samebits_core::{Result, ensure};

use super::attention::{Attended, Geometry};
use super::{
    AttentionOptions, Generator, LayerOptions, Linear, LinearSaved, Norm, NormSaved, Pass, State,
};
use crate::debug::LayerName;
use crate::ops::copy::Strided;
use crate::{Device, Tensor};

/// Self-attention over [sequence, batch, hidden].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct MultiheadAttention {
    /// The norm of the input, if there is one.
    pub layer_norm: Option<Norm>,
    /// The one product that gives queries, keys and values.
    pub qkv: Linear,
    /// The product of the output.
    pub proj: Linear,
    geometry: Geometry,
    is_interleaved: bool,
    dropout: f64,
}

/// What a [`MultiheadAttention`] keeps for its backward pass.
#[derive(Debug, Clone)]
pub struct MultiheadAttentionSaved {
    norm: Option<NormSaved>,
    qkv: LinearSaved,
    attention: Attended,
    proj: LinearSaved,
}

impl MultiheadAttention {
    /// With so many heads of queries.
    pub fn new(
        device: &Device,
        hidden: usize,
        heads: usize,
        options: &LayerOptions,
        generator: &mut Generator,
    ) -> Result<Self> {
        let geometry = Geometry::new(hidden, heads, options)?;
        let [queries, keys, values] = geometry.widths();
        let fused = [("", queries.saturating_add(keys).saturating_add(values))];
        let apart = [("query", queries), ("key", keys), ("value", values)];
        let layer = Self {
            layer_norm: options
                .input_layernorm
                .then(|| Norm::new(device, hidden, options))
                .transpose()?,
            qkv: Linear::split(
                device,
                hidden,
                if options.fuse_qkv_params { &fused } else { &apart },
                options,
                generator,
            )?,
            proj: Linear::new(device, queries, hidden, options, generator)?,
            geometry,
            is_interleaved: options.fuse_qkv_params && options.qkv_weight_interleaved,
            dropout: options.attention_dropout,
        };
        Ok(layer.named(&options.layer_name()))
    }

    pub(super) fn named(self, name: &LayerName) -> Self {
        let qkv = name.child(if self.layer_norm.is_some() {
            "layernorm_linear_qkv"
        } else {
            "linear_qkv"
        });
        Self { qkv: self.qkv.named(qkv), proj: self.proj.named(name.child("proj")), ..self }
    }

    /// Its parameters and its scaling state.
    pub fn state(&mut self) -> State<'_> {
        let state = match &mut self.layer_norm {
            Some(norm) => State::default()
                .join("layernorm_qkv.layer_norm_", norm.state())
                .join("layernorm_qkv.", self.qkv.state()),
            None => State::default().join("qkv.", self.qkv.state()),
        };
        state.join("proj.", self.proj.state())
    }

    /// Moves columns between the order of an interleaved weight and queries | keys | values.
    fn regroup(&self, qkv: Tensor, interleaves: bool) -> Result<Tensor> {
        if !self.is_interleaved {
            return Ok(qkv);
        }
        let ([rows, width], groups) = (qkv.as_matrix(), self.geometry.groups);
        let (mut out, mut first) = (qkv.device().empty(qkv.dtype(), qkv.shape())?, 0);
        for part in self.geometry.widths() {
            let apart = Strided { offset: first, strides: [0, width, part / groups, 1] };
            let mixed = Strided { offset: first / groups, strides: [0, width, width / groups, 1] };
            let (to, from) = if interleaves { (mixed, apart) } else { (apart, mixed) };
            out.copy_box([1, rows, groups, part / groups], to, &qkv, from)?;
            first += part;
        }
        Ok(out)
    }

    /// The output, of the input's shape.
    pub fn forward(
        &mut self,
        x: &Tensor,
        options: &AttentionOptions,
        pass: &mut Pass<'_>,
    ) -> Result<(Tensor, MultiheadAttentionSaved)> {
        let hidden = self.qkv.shape[1];
        ensure!(
            matches!(x.shape(), &[_, _, width] if width == hidden),
            Shape,
            "attention: the input is {:?}; expected [sequence, batch, {hidden}]",
            x.shape()
        );
        let [queries, keys, values] = self.geometry.widths();
        ensure!(
            self.qkv.shape[0] == queries + keys + values,
            Shape,
            "attention: its qkv layer has been replaced by one of {:?}",
            self.qkv.shape
        );
        let ((projected, qkv), norm) = match &self.layer_norm {
            Some(norm) => norm.before(&mut self.qkv, x, pass).map(|(y, saved)| (y, Some(saved)))?,
            None => (self.qkv.forward(x, pass)?, None),
        };
        let projected = self.regroup(projected, false)?;
        let (context, attention) =
            Attended::new(self.geometry, &projected, options, self.dropout, pass)?;
        let (y, proj) = self.proj.forward(&context, pass)?;
        Ok((y, MultiheadAttentionSaved { norm, qkv, attention, proj }))
    }

    /// The gradient of the input.
    pub fn backward(&mut self, saved: &MultiheadAttentionSaved, dy: &Tensor) -> Result<Tensor> {
        let dqkv = saved.attention.backward(&self.proj.backward(&saved.proj, dy)?)?;
        let dx = self.qkv.backward(&saved.qkv, &self.regroup(dqkv, true)?)?;
        match self.layer_norm.as_mut().zip(saved.norm.as_ref()) {
            Some((norm, saved)) => norm.backward(saved, &dx),
            None => Ok(dx),
        }
    }
}
