//! Judges a quantizer: first its scales, and then its codes under those scales.

use samebits_core::{Block, DType, Overflow, Random, Result, Tiling};
use samebits_engine::Scheme;
use samebits_engine::file::HostTensor;

use super::habits::{Habit, Habits, OF_ROUNDING, OF_SCALES, OF_SCALING};
use super::libraries;
use super::rounding::Rounding;
use super::scaling::{Scaled, Scaling};
use super::settings::Settings;
use super::verdict::{Cause, Example, Finding, code, float, number, span};
use super::{Slot, Topic, bytes_of, values_of};
use crate::case::Case;
use crate::data::{from_values, hard_blocks};

const SHAPES: [[usize; 2]; 10] = [
    [1, 1],
    [1, 32],
    [2, 3],
    [2, 64],
    [3, 33],
    [32, 32],
    [5, 100],
    [64, 128],
    [131, 259],
    [2, 4100],
];
/// These come last. Each block has one large value, in another lane than its neighbours' and from the end on.
const OF_LANES: [[usize; 2]; 4] = [[256, 256], [4100, 2], [2, 4100], [520, 520]];
/// More cases of a small shape follow, until there are so many blocks or elements.
const ENOUGH: [usize; 2] = [400, 3 << 20];
/// The search for causes looks at so many wrong codes, and as many right ones.
const EVIDENCE: usize = 6000;

struct Matrix {
    tiling: Tiling,
    x: Vec<f32>,
    codes: Vec<u8>,
    blocks: Vec<Scaled>,
}

/// A case, and a flat index into its blocks or its elements.
type Place = (usize, usize);

pub(super) struct Quantizations {
    scaling: Scaling,
    block: Block,
    dtype: DType,
    /// Each case's, and the number of blocks before it.
    tilings: Vec<(Tiling, usize)>,
    heard: Vec<Matrix>,
}

fn in_lanes(dtype: DType, tiling: &Tiling) -> HostTensor {
    let Tiling { rows, cols, block_rows, block_cols, grid_cols, .. } = *tiling;
    let mut x = vec![1.0; tiling.elements()];
    for block in 0..tiling.blocks() {
        let lane = |index: usize, side: usize, len: usize| {
            let (start, end) = (index * side, len.min((index + 1) * side));
            end - 1 - block % (end - start)
        };
        x[lane(block / grid_cols, block_rows, rows) * cols
            + lane(block % grid_cols, block_cols, cols)] = -100.0;
    }
    from_values(dtype, &[rows, cols], x)
}

impl Quantizations {
    pub fn new(settings: &Settings) -> Result<Self> {
        libraries::ensure_known(&libraries::of_quantizers(), settings)?;
        let (format, nan_bits) =
            (settings.choice("format")?.unwrap_or_default(), settings.flag("nan_bits")?);
        let rounding = Rounding { format, overflow: Overflow::Saturate, nan_bits };
        let (block, rule) =
            (settings.choice("block")?.unwrap_or_default(), settings.choice("scale_rule")?);
        let (mut tilings, mut totals) = (Vec::new(), [0; 2]);
        while tilings.len() < SHAPES.len() || (totals[0] < ENOUGH[0] && totals[1] < ENOUGH[1]) {
            let [rows, cols] =
                SHAPES.get(tilings.len()).unwrap_or(&[4, 64]).map(|side| settings.side(side));
            let tiling = Tiling::new(block, rows, cols)?;
            tilings.push((tiling, totals[0]));
            totals = [totals[0] + tiling.blocks(), totals[1] + tiling.elements()];
        }
        for [rows, cols] in OF_LANES.map(|shape| shape.map(|side| settings.side(side))) {
            tilings.push((Tiling::new(block, rows, cols)?, 0));
        }
        let scaling = Scaling { rounding, rule: rule.unwrap_or_default(), least_scale: 0.0 };
        Ok(Self {
            scaling,
            block,
            dtype: settings.float_type("dtype")?,
            tilings,
            heard: Vec::new(),
        })
    }

    fn places(&self, count: impl Fn(&Matrix) -> usize) -> impl Iterator<Item = Place> {
        self.heard
            .iter()
            .enumerate()
            .flat_map(move |(case, it)| (0..count(it)).map(move |index| (case, index)))
    }

    fn block(&self, (case, index): Place) -> &Scaled {
        &self.heard[case].blocks[index]
    }

    fn position(&self, (case, index): Place) -> [usize; 2] {
        [index / self.heard[case].tiling.cols, index % self.heard[case].tiling.cols]
    }

    fn element(&self, place @ (case, index): Place) -> (&Scaled, f32, u8) {
        let (Matrix { tiling, x, codes, blocks }, [row, col]) =
            (&self.heard[case], self.position(place));
        (&blocks[tiling.block_at(row, col)], x[index], codes[index])
    }

    fn shape(&self, case: usize) -> String {
        format!("a {} x {} matrix", self.heard[case].tiling.rows, self.heard[case].tiling.cols)
    }

    fn scale_example(&self, place @ (case, index): Place) -> Example {
        let (block, nan) =
            (self.block(place), if self.block(place).has_nan { " and a NaN" } else { "" });
        Example {
            case,
            input: format!(
                "block {index} of {}, with an amax of {}{nan}",
                self.shape(case),
                float(block.amax)
            ),
            expected: format!("the scale {}", float(self.scaling.scale(Habits::NONE, block))),
            found: format!("the scale {}", float(block.found)),
        }
    }

    fn code_example(&self, place @ (case, _): Place) -> Example {
        let ((block, x, found), rounding) = (self.element(place), self.scaling.rounding);
        let scaled = self.scaling.scaled(Habits::NONE, block, x);
        Example {
            case,
            input: format!(
                "{} at {:?} of {}, which its block's scale of {} turns into {}",
                float(x),
                self.position(place),
                self.shape(case),
                number(block.found),
                number(scaled)
            ),
            expected: code(rounding.format, rounding.code(Habits::NONE, scaled)),
            found: code(rounding.format, found),
        }
    }

    fn ranges(&self, blocks: &[Place], elements: &[Place]) -> Vec<String> {
        let of_scales = (!blocks.is_empty()).then(|| {
            let ratio = |&it: &Place| {
                self.block(it).found / self.scaling.scale(Habits::NONE, self.block(it))
            };
            format!(
                "{} scales, for an amax of {}, are {} times the right one",
                blocks.len(),
                span(blocks.iter().map(|&it| self.block(it).amax), number),
                span(blocks.iter().map(ratio).filter(|it| !it.is_nan()), number)
            )
        });
        let of_codes = (!elements.is_empty()).then(|| {
            let size = |&it: &Place| {
                self.scaling.scaled(Habits::NONE, self.element(it).0, self.element(it).1).abs()
            };
            let [rows, cols] = [0, 1].map(|axis| {
                span(elements.iter().map(|&it| self.position(it)[axis]), |it| it.to_string())
            });
            let sizes = span(elements.iter().map(size).filter(|it| !it.is_nan()), number);
            format!(
                "{} codes, in rows {rows} and columns {cols}, for scaled magnitudes of {sizes}",
                elements.len()
            )
        });
        of_scales.into_iter().chain(of_codes).collect()
    }
}

impl Topic for Quantizations {
    fn count(&self) -> usize {
        self.tilings.len()
    }

    fn case(&self, index: usize) -> Case {
        let ((tiling, earlier), Scaling { rounding, rule, .. }) =
            (self.tilings[index], self.scaling);
        let scheme = Scheme::new(rounding.format, self.block, rule);
        let x = match index + OF_LANES.len() < self.count() {
            true => {
                hard_blocks(&mut Random::new(index as u64), self.dtype, scheme, &tiling, earlier)
            }
            false => in_lanes(self.dtype, &tiling),
        };
        Case::new("quantize")
            .tensor("x", x)
            .option("format", rounding.format)
            .option("block", self.block)
            .option("scale_rule", rule)
    }

    fn slots(&self, case: &Case) -> Vec<Slot> {
        let shape = &case.tensors["x"].shape;
        let grid = Tiling::new(self.block, shape[0], shape[1]).map_or([0; 2], |it| it.grid());
        vec![
            Slot::new("q", DType::U8, shape),
            Slot::new("scale", self.scaling.rule.scale_dtype(), &grid),
        ]
    }

    fn hear(&mut self, index: usize, case: &Case, answer: &[HostTensor]) -> Result<()> {
        let (tiling, x, scales) =
            (self.tilings[index].0, values_of(&case.tensors["x"]), values_of(&answer[1]));
        let mut members = vec![Vec::new(); tiling.blocks()];
        x.iter().enumerate().for_each(|(at, &x)| {
            members[tiling.block_at(at / tiling.cols, at % tiling.cols)].push(x)
        });
        let amax = |values: &[f32]| values.iter().fold(0f32, |amax, x| amax.max(x.abs()));
        let blocks = members.iter().enumerate().map(|(block, values)| Scaled {
            amax: amax(values),
            signed_max: values.iter().fold(f32::NEG_INFINITY, |most, &x| most.max(x)),
            without_first: amax(&values[1..]),
            without_last: amax(&values[..values.len() - 1]),
            has_nan: values.iter().any(|x| x.is_nan()),
            found: scales[block],
            found_transposed: scales
                [block % tiling.grid_cols * tiling.grid_rows + block / tiling.grid_cols],
        });
        self.heard.push(Matrix {
            tiling,
            codes: bytes_of(&answer[0]),
            blocks: blocks.collect(),
            x,
        });
        Ok(())
    }

    fn finding(&self) -> Result<Finding> {
        let (blocks, elements) =
            (Vec::from_iter(self.places(|it| it.blocks.len())), || self.places(|it| it.x.len()));
        let ordinary =
            blocks.iter().map(|&it| self.block(it)).filter(|it| it.amax > 0.0 && !it.has_nan);
        let least_scale = ordinary.min_by_key(|it| it.amax.to_bits()).map_or(0.0, |it| it.found);
        let scaling = Scaling { least_scale, ..self.scaling };
        let scale_fits = |habits, &it: &Place| scaling.agrees(habits, self.block(it));
        let code_fits = |habits, &it: &Place| {
            let (block, x, code) = self.element(it);
            scaling.agrees_on_code(habits, block, x, code)
        };
        let wrong_under = |habits| -> [Vec<Place>; 2] {
            let scales = blocks.iter().copied().filter(|it| !scale_fits(habits, it));
            [scales.collect(), elements().filter(|it| !code_fits(habits, it)).collect()]
        };
        let (wrong, checked) =
            (wrong_under(Habits::NONE), (blocks.len() + elements().count()) as u64);
        if wrong.iter().all(Vec::is_empty) {
            return Ok(Finding { checked, ..Finding::default() });
        }

        let holds = |habits| {
            blocks.iter().all(|it| scale_fits(habits, it))
                && wrong[1].iter().copied().chain(elements()).all(|it| code_fits(habits, &it))
        };
        let (follows, habits) = libraries::followed(&libraries::of_quantizers(), holds);
        let habits = habits.unwrap_or_else(|| {
            let of_scales = Habits::explaining(OF_SCALES, &blocks, scale_fits);
            let (right, wrong): (Vec<_>, Vec<_>) =
                elements().partition(|it| code_fits(of_scales, it));
            let thinned = |all: Vec<Place>| {
                let step = all.len() / EVIDENCE + 1;
                all.into_iter().step_by(step)
            };
            let evidence = Vec::from_iter(thinned(right).chain(thinned(wrong)));
            let candidates = [OF_ROUNDING, OF_SCALING].concat();
            of_scales
                | Habits::explaining(&candidates, &evidence, |habits, it| {
                    code_fits(of_scales | habits, it)
                })
        });
        let smallest = |[scales, codes]: &[Vec<Place>; 2]| {
            let size = |case: usize| self.heard[case].x.len();
            let scale =
                scales.iter().min_by_key(|&&it| (size(it.0), self.block(it).amax.to_bits()));
            let code =
                codes.iter().min_by_key(|&&it| (size(it.0), self.element(it).1.abs().to_bits()));
            scale
                .map(|&it| self.scale_example(it))
                .or_else(|| code.map(|&it| self.code_example(it)))
        };
        let [scales, codes] = wrong_under(habits);
        // A cast may leave overflow to its caller. A quantizer is that caller.
        let is_convention =
            |&habit: &Habit| habit.is_convention() && habit != Habit::DoesNotSaturate;
        let cause = |habit: Habit| Cause {
            text: habit.text().into(),
            is_convention: is_convention(&habit),
        };
        Ok(Finding {
            checked,
            wrong: (wrong[0].len() + wrong[1].len()) as u64,
            causes: habits.iter().map(cause).collect(),
            follows,
            accumulate: None,
            example: smallest(&wrong_under(habits.iter().filter(is_convention).collect()))
                .or_else(|| smallest(&wrong)),
            unexplained: self.ranges(&scales, &codes),
        })
    }
}
