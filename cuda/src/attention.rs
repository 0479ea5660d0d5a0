//! The variants of the attention kernels.

use samebits_core::{Accumulate, DType, TensorCore};

use crate::args::AttentionArgs;
use crate::constants::{ATTENTION_OWNERS, ATTENTION_TILE};
use crate::kernels::{THREADS, type_name};
use crate::{Kernel, Target};

/// How a kernel adds its products.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Chains {
    /// By the `f32` profile.
    Fma,
    /// By the rule of any tensor-core profile, in integers.
    Emulated,
    /// By any rule at all.
    AnyRule,
    /// On the card's own tensor cores, for inputs of this type.
    Mma(DType),
}

impl Chains {
    /// The profile that a card's 16-bit tensor cores follow.
    pub fn own_profile(target: Target) -> Option<Accumulate> {
        target.tensor_cores(2).map(|(profile, _)| profile)
    }

    /// Whether they add by `rule`.
    pub fn is_own(target: Target, rule: Option<TensorCore>) -> bool {
        Self::own_profile(target).is_some_and(|own| TensorCore::of(own, [DType::Bf16; 2]) == rule)
    }

    /// Those that a card has.
    pub fn all(target: Target) -> impl Iterator<Item = Self> {
        let on_units = Self::own_profile(target).map(|_| [DType::Bf16, DType::F16].map(Self::Mma));
        [Self::Fma, Self::Emulated, Self::AnyRule].into_iter().chain(on_units.into_iter().flatten())
    }

    /// The kernel of one pass.
    pub fn kernel(self, is_backward: bool) -> Kernel<AttentionArgs> {
        let stage = (ATTENTION_OWNERS + ATTENTION_TILE) * (32 + 4);
        let words = stage + ATTENTION_OWNERS * (ATTENTION_TILE + 4) + 3 * ATTENTION_TILE;
        let kernel =
            Kernel::new(if is_backward { "attend_back" } else { "attend" }, THREADS, 4 * words);
        match self {
            Self::Fma => kernel.name("CHAINS", "CHAINS_FMA"),
            Self::Emulated => kernel.name("CHAINS", "CHAINS_EMULATED"),
            Self::AnyRule => kernel.name("CHAINS", "CHAINS_ANY_RULE"),
            Self::Mma(dtype) => kernel
                .name("CHAINS", "CHAINS_MMA")
                .name("Element", type_name(dtype))
                .name("TYPE", if dtype == DType::F16 { "f16" } else { "bf16" }),
        }
    }
}
