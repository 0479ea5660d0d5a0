//! The probes of the kernels that do the work of several.

use samebits_core::op::{self, Coded, Op, Pass, Passes, ScaledBy, Source};
use samebits_core::{
    Block, Buffer, DType, Error, Format, Function, Fused, MAX_INPUTS, Result, ScaleRule, Tiling,
};

use super::bench::{Bench, awkward, encode};

/// A matrix, and the formulas that go over its rows.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Rows {
    pub functions: &'static [Function],
    pub dtype: DType,
    pub shape: [usize; 2],
}

/// Where the multipliers of a probe come from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Scaled {
    /// The rowwise block, and a rule.
    Own(Block, ScaleRule),
    /// A history that gives this multiplier.
    Given(f32),
}

/// One op.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Fusion {
    Passes(Rows),
    /// A stored matrix in E5M2 is a gradient.
    Copies(Rows, Format, Scaled),
    Rescale,
    Adam,
}

/// The tensors of some passes: the matrix, a vector for each column, and the results.
struct Laid {
    rows: Rows,
    x: Buffer,
    per_column: Buffer,
    results: Vec<Buffer>,
}

impl Laid {
    /// Each formula takes the matrix, then the latest results, and then the vector. One of a single input,
    /// if it is no fold, takes the latest result.
    fn passes(&mut self) -> Passes<'_> {
        let Rows { functions, dtype, shape: [rows, cols] } = self.rows;
        let laid = |values, row| Some(op::Laid { values, strides: [0, 0, row, 1] });
        let each = functions.iter().zip(&mut self.results).enumerate();
        let each = each.map(|(index, (&function, out))| {
            let is_narrow = function == Function::InverseRoot;
            let (mut inputs, mut earlier) = ([None; MAX_INPUTS], [None; MAX_INPUTS]);
            for input in 0..function.inputs() {
                match index.checked_sub(input + usize::from(is_narrow)) {
                    _ if input == 0 && !is_narrow => inputs[0] = laid(self.x.input(dtype), cols),
                    Some(pass) => earlier[input] = Some(pass),
                    None => inputs[input] = laid(self.per_column.input(dtype), 0),
                }
            }
            let terms = op::Terms {
                formula: function.into(),
                shape: [1, 1, rows, if is_narrow { 1 } else { cols }],
                inputs,
                parameters: [0.9, 1.1, 0.07, 0.0, 0.0, 0.0, 0.0, 0.0].map(f32::to_bits),
                key: None,
            };
            let out = out.output(if index + 1 == functions.len() { dtype } else { DType::F32 });
            Pass { terms, earlier, divisor: cols as f32, out }
        });
        Passes(each.collect())
    }
}

impl Bench<'_> {
    pub fn fusion(&mut self, fusion: Fusion) -> Result<Vec<Buffer>> {
        match fusion {
            Fusion::Passes(rows) => self.listed_passes(rows),
            Fusion::Copies(rows, format, scaled) => self.copies(rows, format, scaled),
            Fusion::Rescale => self.rescale(),
            Fusion::Adam => self.adam(),
        }
    }

    fn laid(&mut self, rows @ Rows { functions, dtype, shape }: Rows) -> Result<Laid> {
        let (len, earlier) = (op::product(&shape), functions.len().saturating_sub(1));
        let results = (0..earlier).map(|_| self.poison(DType::F32, shape[0]));
        let results = results.chain([self.poison(dtype, len)]).collect::<Result<_>>()?;
        let (x, per_column) =
            (self.floats(dtype, len, 3, 24)?, self.floats(dtype, shape[1], 1, 0)?);
        Ok(Laid { rows, x, per_column, results })
    }

    fn fuse(&self, launch: impl FnOnce(&dyn Fused) -> Result<bool>) -> Result<()> {
        let is_taken = self.backend.fused().map_or(Ok(false), launch)?;
        is_taken.then_some(()).ok_or_else(|| Error::Device("it has declined a probe".into()))
    }

    fn listed_passes(&mut self, rows: Rows) -> Result<Vec<Buffer>> {
        let mut laid = self.laid(rows)?;
        self.backend.passes(laid.passes().checked(self.backend.id())?).map(|()| laid.results)
    }

    fn copies(&mut self, rows: Rows, format: Format, scaled: Scaled) -> Result<Vec<Buffer>> {
        let (mut laid, Rows { functions, dtype, shape }) = (self.laid(rows)?, rows);
        let (block, rule, given) = match scaled {
            Scaled::Own(block, rule) => (block, rule, 0.0),
            Scaled::Given(given) => (Block::Tensor, ScaleRule::F32, given),
        };
        if block == Block::Tensor {
            // An infinity would hide the amax.
            laid.x = self.floats(dtype, op::product(&shape), 3, 0)?;
        }
        let (blocks, mut outputs) = ([block, block.transposed()], Vec::new());
        for block in blocks {
            let grid = Tiling::new(block, shape[0], shape[1])?.blocks();
            outputs.push([
                self.poison(DType::U8, op::product(&shape))?,
                self.poison(rule.scale_dtype(), grid)?,
            ]);
        }
        let copies = outputs.iter_mut().zip(blocks).zip([false, true]);
        let copies = copies.map(|(([codes, scale], block), is_turned)| {
            let (codes, scale) = (codes.output(format.into()), scale.output(rule.scale_dtype()));
            Coded { block, is_turned, codes, scale }
        });
        let (given, mut amax) = (self.upload(&[given])?, self.poison(DType::F32, 1)?);
        let (mut sums, is_stored) = (self.poison(dtype, shape[1])?, functions.is_empty());
        let is_gradient = is_stored && format == Format::E5m2;
        let op = op::QuantizeCopies {
            source: match is_stored {
                true => Source::Stored(laid.x.input(dtype)),
                false => Source::Computed(laid.passes()),
            },
            shape,
            format,
            marks_infinities: is_gradient,
            scaled_by: match scaled {
                Scaled::Own(..) if rule.scale_dtype() == DType::U8 => {
                    ScaledBy::Own { rule, epsilon: 0.0 }
                }
                Scaled::Own(..) => ScaledBy::Own { rule, epsilon: 7.0 },
                Scaled::Given(_) => ScaledBy::History {
                    given: Some(given.input(DType::F32)),
                    target: 300.0,
                    amax: amax.output(DType::F32),
                },
            },
            copies: copies.collect(),
            column_sums: is_gradient.then(|| sums.output(dtype)),
        };
        self.fuse(|fused| fused.quantize_copies(op.checked(self.backend.id())?))?;
        // The last need not have been written.
        laid.results.pop();
        Ok(outputs.into_iter().flatten().chain([amax, sums]).chain(laid.results).collect())
    }

    /// Every kind of step, on histories with and without amaxes, some of which are not finite.
    fn rescale(&mut self) -> Result<Vec<Buffer>> {
        let mut tensors = Vec::new();
        for index in 0..24 {
            let [slots, rows, length] = [[3, 200, 200], [2, 9, 4], [3, 1, 1]][index % 3];
            let mut draw = |len| {
                self.elements(DType::F32, len, |random, at| match random.below(8) {
                    _ if at % slots == 1 && index % 5 == 0 => 0,
                    0 => awkward(random, DType::F32),
                    1 | 2 => 0,
                    _ => encode(DType::F32, random.in_binades(-9, 9).abs()),
                })
            };
            tensors.push((length, [draw(slots)?, draw(rows * slots)?, draw(slots - 1)?]));
        }
        let histories = tensors.iter().enumerate().map(|(index, (length, buffers))| {
            let [scale, amaxes, latest] = buffers.each_ref().map(|it| it.input(DType::F32));
            let step = (index >= 6).then(|| op::HistoryStep {
                latest: (index >= 9).then_some(latest),
                replaces: index % 2 == 0,
                follows_latest: index % 4 < 2,
                target: 224.0,
            });
            op::History { scale, amaxes, length: *length, step }
        });
        let histories = Vec::from_iter(histories);
        let mut result =
            self.poison(DType::F32, histories.iter().map(op::History::results).sum())?;
        let op = op::Rescale { histories, out: result.output(DType::F32) };
        self.fuse(|fused| fused.rescale(op.checked(self.backend.id())?)).map(|()| vec![result])
    }

    /// Parameters of each type, of less and more than a thread block, with and without state.
    fn adam(&mut self) -> Result<Vec<Buffer>> {
        let kinds = [
            (DType::Bf16, 4099),
            (DType::F32, 0),
            (DType::F32, 67),
            (DType::F16, 40),
            (DType::F32, 9),
        ];
        let (schedule, mut tensors) =
            (self.upload(&[0.99f32, 1.7, 0.013, 0.9, 0.1, 0.95, 0.05, 0.01])?, Vec::new());
        for (dtype, len) in kinds {
            let exact = Vec::from_iter((0..len).map(|_| self.random.in_binades(-2, 2)));
            // Every third weight has been set since its master was.
            let weight = self
                .elements(dtype, len, |_, at| encode(dtype, exact[at] + f32::from(at % 3 == 0)))?;
            let second = self.upload(&Vec::from_iter(exact.iter().map(|x| x * x)))?;
            let (gradient, first) =
                (self.floats(dtype, len, 2, 8)?, self.floats(DType::F32, len, 2, 0)?);
            let [a, b, c, rounded] =
                [DType::F32, DType::F32, DType::F32, dtype].map(|it| self.poison(it, len));
            tensors.push((
                [weight, self.upload(&exact)?, gradient, first, second],
                [a?, b?, c?],
                rounded?,
            ));
        }
        let parameters =
            tensors.iter_mut().zip(kinds).map(|((inputs, out, rounded), (dtype, len))| {
                let [weight, master, gradient, first, second] = inputs.each_ref();
                op::Stepped {
                    weight: weight.input(dtype),
                    master: (dtype != DType::F32).then(|| master.input(DType::F32)),
                    gradient: gradient.input(dtype),
                    moments: (len > 9).then(|| [first, second].map(|it| it.input(DType::F32))),
                    schedule: schedule.input(DType::F32),
                    maximizes: len == 67,
                    out: out.each_mut().map(|it| it.output(DType::F32)),
                    rounded: (dtype != DType::F32).then(|| rounded.output(dtype)),
                }
            });
        let op = op::Adam(parameters.collect());
        self.fuse(|fused| fused.adam(op.checked(self.backend.id())?))?;
        Ok(tensors
            .into_iter()
            .flat_map(|(_, out, rounded)| out.into_iter().chain([rounded]))
            .collect())
    }
}
