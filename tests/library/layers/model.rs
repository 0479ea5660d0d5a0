//! The layers in f64, from their textbook formulas. Parameters are found by TransformerEngine's names.

use std::collections::BTreeMap;

use samebits::nn::{LayerOptions, Normalization};

use super::dropout::{is_dropped, threefry};
use super::tape::{Real, real, sum};

/// Position after position, and within each, item after item.
pub type Rows = Vec<Vec<Real>>;

pub const DROPOUT_SEED: u32 = 99;
pub const ROTARY_BASE: f64 = 50.0;

#[derive(Debug, Clone, Default)]
pub struct Masks {
    pub bidirectional: bool,
    /// [batch, sequence].
    pub padding: Option<Vec<u8>>,
    pub rotary: bool,
    pub dropout: bool,
}

pub struct Model<'a> {
    pub parameters: BTreeMap<String, Vec<Real>>,
    pub options: &'a LayerOptions,
    pub masks: &'a Masks,
    pub batch: usize,
    pub heads: usize,
    pub draws: u32,
}

fn dot(a: &[Real], b: &[Real]) -> Real {
    sum(a.iter().zip(b).map(|(&a, &b)| a * b))
}

impl Model<'_> {
    pub fn linear(&self, prefix: &str, x: &Rows) -> Rows {
        let (weight, bias) = (
            &self.parameters[&format!("{prefix}weight")],
            self.parameters.get(&format!("{prefix}bias")),
        );
        assert_eq!(bias.is_some(), self.options.bias);
        let output = |row: &[Real], index: usize, weights| {
            dot(row, weights) + bias.map_or(real(0.0), |bias| bias[index])
        };
        x.iter()
            .map(|row| {
                weight
                    .chunks(row.len())
                    .enumerate()
                    .map(|(index, weights)| output(row, index, weights))
                    .collect()
            })
            .collect()
    }

    pub fn norm(&self, prefix: &str, x: &Rows) -> Rows {
        let is_rms = self.options.normalization == Normalization::RmsNorm;
        let (gamma, beta) = (
            &self.parameters[&format!("{prefix}weight")],
            self.parameters.get(&format!("{prefix}bias")),
        );
        assert_eq!(beta.is_none(), is_rms);
        let normalize = |row: &Vec<Real>| {
            let count = real(row.len() as f64);
            let mean = if is_rms { real(0.0) } else { sum(row.iter().copied()) / count };
            let deviation = (sum(row.iter().map(|&x| (x - mean) * (x - mean))) / count
                + real(self.options.eps))
            .sqrt();
            let gain = |index: usize| gamma[index] + real(self.options.zero_centered_gamma.into());
            (0..row.len())
                .map(|index| {
                    (row[index] - mean) / deviation * gain(index)
                        + beta.map_or(real(0.0), |beta| beta[index])
                })
                .collect()
        };
        x.iter().map(normalize).collect()
    }

    fn activate(&self, row: &[Real]) -> Vec<Real> {
        let name = self.options.activation.to_string();
        let sigmoid = |x: Real| real(1.0) / (real(1.0) + (real(0.0) - x).exp());
        let relu = |x: Real| if x.value > 0.0 { x } else { real(0.0) };
        let function = |x: Real| match &*name {
            "gelu" | "geglu" => {
                let inner =
                    real((2.0 / std::f64::consts::PI).sqrt()) * (x + real(0.044715) * x * x * x);
                real(0.5) * x * (real(1.0) + inner.tanh())
            }
            "relu" | "reglu" => relu(x),
            "srelu" | "sreglu" => relu(x) * relu(x),
            "silu" | "swiglu" => x * sigmoid(x),
            "qgelu" | "qgeglu" => x * sigmoid(real(1.702) * x),
            other => panic!("{other} has no formula here"),
        };
        let (first, second) = row.split_at(row.len() / 2);
        match name.ends_with("glu") {
            true => first.iter().zip(second).map(|(&x, &gate)| function(x) * gate).collect(),
            false => row.iter().copied().map(function).collect(),
        }
    }

    pub fn mlp(&self, prefix: &str, x: &Rows) -> Rows {
        let wide =
            self.linear(&format!("{prefix}fc1_"), &self.norm(&format!("{prefix}layer_norm_"), x));
        self.linear(&format!("{prefix}fc2_"), &wide.iter().map(|row| self.activate(row)).collect())
    }

    /// The factor of each row and column under the next mask. Attention has one for each sequence and head.
    fn draw(
        &mut self,
        probability: f64,
    ) -> impl Fn(Option<[u32; 2]>, usize, usize) -> Real + use<> {
        let probability = if self.masks.dropout { probability } else { 0.0 };
        let key = threefry([DROPOUT_SEED, 0], [self.draws, 0]);
        self.draws += u32::from(probability > 0.0);
        move |head, row, col| {
            let key = head.map_or(key, |head| threefry(key, head));
            let is_dropped = is_dropped(key, probability, row, col);
            real(if is_dropped { 0.0 } else { 1.0 / (1.0 - probability) })
        }
    }

    fn turn(&self, head: &[Real], position: usize) -> Vec<Real> {
        let (half, mut turned) = (head.len() / 2, head.to_vec());
        for pair in (0..half).filter(|_| self.masks.rotary) {
            let (sin, cos) = (position as f64
                * ROTARY_BASE.powf(-2.0 * pair as f64 / head.len() as f64))
            .sin_cos();
            turned[pair] = head[pair] * real(cos) - head[pair + half] * real(sin);
            turned[pair + half] = head[pair + half] * real(cos) + head[pair] * real(sin);
        }
        turned
    }

    pub fn attention(&mut self, prefix: &str, x: &Rows, has_norm: bool) -> Rows {
        let (options, batch, heads) = (self.options, self.batch, self.heads);
        let qkv = format!("{prefix}{}qkv.", if has_norm { "layernorm_" } else { "" });
        let x = if has_norm { self.norm(&format!("{qkv}layer_norm_"), x) } else { x.clone() };
        let names: &[&str] =
            if options.fuse_qkv_params { &[""] } else { &["query_", "key_", "value_"] };
        let parts: Vec<_> =
            names.iter().map(|name| self.linear(&format!("{qkv}{name}"), &x)).collect();
        let rows: Rows = (0..x.len())
            .map(|row| parts.iter().flat_map(|part| part[row].clone()).collect())
            .collect();

        let (size, groups) = (
            options.kv_channels.unwrap_or(x[0].len() / heads),
            options.num_gqa_groups.unwrap_or(heads),
        );
        let (shared_by, positions, factor) =
            (heads / groups, x.len() / batch, self.draw(options.attention_dropout));
        let is_padding = |item: usize, at: usize| {
            self.masks.padding.as_ref().is_some_and(|pads| pads[item * positions + at] != 0)
        };
        let attend = |query: usize, item: usize, head: usize| {
            let group = head / shared_by;
            let [q, k, v] = match options.fuse_qkv_params && options.qkv_weight_interleaved {
                true => [head % shared_by, shared_by, shared_by + 1]
                    .map(|place| group * (shared_by + 2) + place),
                false => [head, heads + group, heads + groups + group],
            };
            let at = |position: usize, index: usize| {
                &rows[position * batch + item][index * size..][..size]
            };
            let sees = |&key: &usize| {
                (self.masks.bidirectional || key <= query)
                    && !is_padding(item, key)
                    && !is_padding(item, query)
            };
            let score = |key| {
                dot(&self.turn(at(query, q), query), &self.turn(at(key, k), key))
                    / real((size as f64).sqrt())
            };
            let weights: Vec<_> =
                (0..positions).filter(sees).map(|key| (key, score(key).exp())).collect();
            let total = sum(weights.iter().map(|(_, weight)| *weight));
            let first = (0..positions).position(|at| !is_padding(item, at)).unwrap_or(0);
            let kept = |key| factor(Some([item as u32, head as u32]), query - first, key - first);
            (0..size)
                .map(|index| {
                    sum(weights
                        .iter()
                        .map(|&(key, weight)| weight / total * kept(key) * at(key, v)[index]))
                })
                .collect::<Vec<_>>()
        };
        let context = (0..x.len()).map(|row| {
            (0..heads).flat_map(|head| attend(row / batch, row % batch, head)).collect()
        });
        self.linear(&format!("{prefix}proj."), &context.collect())
    }

    fn add_branch(&mut self, x: &Rows, branch: &Rows) -> Rows {
        let factor = self.draw(self.options.hidden_dropout);
        (0..x.len())
            .map(|row| {
                (0..x[row].len())
                    .map(|col| x[row][col] + branch[row][col] * factor(None, row, col))
                    .collect()
            })
            .collect()
    }

    pub fn transformer(&mut self, x: &Rows) -> Rows {
        let branch = self.attention("self_attention.", x, !self.options.output_layernorm);
        let h = self.add_branch(x, &branch);
        let y = self.add_branch(&h, &self.mlp("layernorm_mlp.", &h));
        if self.options.output_layernorm { self.norm("layernorm.", &y) } else { y }
    }
}
