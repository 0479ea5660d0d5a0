//! The options that the cases of 0.1.0 draw from. These lists never change, since another length or order
//! would give those cases other inputs. A new value gets cases of its own.

use samebits_core::op::Reduction;
use samebits_core::{DType, Format, Overflow, ScaleRule};
use samebits_engine::ScaleLayout;
use samebits_engine::nn::{Activation, Normalization};
use samebits_engine::recipe::Direction;

use crate::data::Data;

pub const DATA: &[Data] = &[Data::Bell, Data::Wide, Data::Extreme, Data::Hostile];
pub const FLOATS: &[DType] = &[DType::F32, DType::Bf16, DType::F16];
pub const SCALES: &[DType] = &[DType::F32, DType::U8];
pub const FORMATS: &[Format] = &[Format::E4m3, Format::E5m2, Format::E4m3Fnuz, Format::E5m2Fnuz];
pub const OVERFLOWS: &[Overflow] = &[Overflow::Saturate, Overflow::Nonsaturating];
pub const SCALE_RULES: &[ScaleRule] =
    &[ScaleRule::F32, ScaleRule::Pow2, ScaleRule::E8m0Ceil, ScaleRule::E8m0Floor];
pub const LAYOUTS: &[ScaleLayout] = &[ScaleLayout::Padded, ScaleLayout::Swizzled];
pub const REDUCTIONS: &[Reduction] = &[Reduction::Mean, Reduction::Sum, Reduction::None];
pub const NORMALIZATIONS: &[Normalization] = &[Normalization::LayerNorm, Normalization::RmsNorm];
pub const DIRECTIONS: &[Direction] = &[Direction::Forward, Direction::Backward];
pub const ACTIVATIONS: &[Activation] = {
    use Activation::*;
    &[Gelu, Relu, Srelu, Silu, Qgelu, Geglu, Reglu, Sreglu, Swiglu, Qgeglu]
};
