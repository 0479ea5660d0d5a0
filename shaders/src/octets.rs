//! What the kernels for aligned tensors are specialised on.

use samebits_core::{DType, Format};

/// The elements that such a kernel loads and stores at once.
pub const OCTET: usize = 8;

/// The type of a tensor that moves in octets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "they are the names of types")]
pub enum Stored {
    /// Any format: the view says which.
    Fp8,
    Bf16,
    F16,
    F32,
}

impl Stored {
    pub(crate) const ALL: [Self; 4] = [Self::Fp8, Self::Bf16, Self::F16, Self::F32];
    pub(crate) const FLOATS: [Self; 3] = [Self::Bf16, Self::F16, Self::F32];

    /// None for a type that has no octet kernels.
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::Fp8(_) => Some(Self::Fp8),
            DType::Bf16 => Some(Self::Bf16),
            DType::F16 => Some(Self::F16),
            DType::F32 => Some(Self::F32),
            _ => None,
        }
    }

    /// One of the types that it stands for.
    pub fn dtype(self) -> DType {
        match self {
            Self::Fp8 => DType::Fp8(Format::E4m3),
            Self::Bf16 => DType::Bf16,
            Self::F16 => DType::F16,
            Self::F32 => DType::F32,
        }
    }

    /// The WGSL type of an octet in memory, and the name of its pieces in `launch/octets.wgsl`.
    pub(crate) fn in_memory(self) -> (&'static str, &'static str) {
        match self {
            Self::Fp8 => ("vec2u", "bytes"),
            Self::Bf16 | Self::F16 => ("vec4u", "halves"),
            Self::F32 => ("Octet", "words"),
        }
    }

    /// Its `Encoding` in WGSL: a constant, which the driver folds, unless only the view knows it.
    pub(crate) fn encoding(self, slot: usize) -> String {
        if self == Self::Fp8 {
            return format!("params.views[{slot}].encoding");
        }
        let fields = crate::params::encoding_fields(self.dtype());
        format!("Encoding({})", fields.map(|field| field.to_string()).join(", "))
    }
}

/// What becomes of each element, given its block's factor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the WGSL sources are the documentation")]
pub enum Conversion {
    Cast,
    Quantize,
    Dequantize,
}

/// A kernel that converts octets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct OctetConversion {
    /// Its formula.
    pub conversion: Conversion,
    /// The type of its input.
    pub from: Stored,
    /// The type of its result.
    pub to: Stored,
    /// Whether each column has its own factor.
    pub per_column: bool,
}

/// The longest run, in octets, that a kernel keeps in registers.
pub const HELD_OCTETS: usize = 4;

/// A kernel that measures and quantizes whole blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BlockQuantizer {
    /// The type of its input.
    pub from: Stored,
    /// Whether each column is in a block of its own.
    pub per_column: bool,
    /// Whether a run has at most [`HELD_OCTETS`].
    pub held: bool,
    /// Whether the scales are E8M0.
    pub e8m0: bool,
}

impl BlockQuantizer {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Stored::FLOATS.into_iter().flat_map(|from| {
            (0..8).map(move |bits| Self {
                from,
                per_column: bits & 1 > 0,
                held: bits & 2 > 0,
                e8m0: bits & 4 > 0,
            })
        })
    }
}

impl OctetConversion {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let pairs = Stored::ALL.into_iter().flat_map(|from| Stored::ALL.map(|to| (from, to)));
        pairs.flat_map(|(from, to)| {
            let kernel = move |conversion, per_column| Self { conversion, from, to, per_column };
            let scaling = match (from == Stored::Fp8, to == Stored::Fp8) {
                (false, true) => Some(Conversion::Quantize),
                (true, false) => Some(Conversion::Dequantize),
                _ => None,
            };
            let scaling =
                scaling.into_iter().flat_map(move |it| [kernel(it, false), kernel(it, true)]);
            scaling.chain([kernel(Conversion::Cast, false)])
        })
    }
}
