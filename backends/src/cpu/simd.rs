//! Which instruction set runs.

use fearless_simd::Level;
use samebits_core::{Error, Result};

/// An instruction set that this processor has.
#[derive(Debug, Clone, Copy)]
pub struct SimdLevel {
    pub(super) name: &'static str,
    pub(super) level: Level,
    pub(super) extension: Extension,
}

/// Instructions that GEMM uses, whatever the level of the other loops.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86-64 has any"))]
pub(super) enum Extension {
    Absent,
    /// AVX512F and AVX512BW.
    Avx512,
    /// AVX512-BF16, once that has passed its trial, at the level of AVX-512. Tests emulate it at the portable one.
    Pairs,
}

/// The levels that have an extension, best first. Skylake has AVX-512, but not all that its level needs.
#[cfg(target_arch = "x86_64")]
fn extended(best: Level) -> Vec<SimdLevel> {
    let has_avx512 = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
    let levels = [
        ("avx512", best.as_avx512().map(Level::Avx512)),
        ("skylake", best.as_avx2().map(Level::Avx2).filter(|_| has_avx512)),
    ];
    let extend = |(name, level): (_, Option<_>)| {
        Some(SimdLevel { name, level: level?, extension: Extension::Avx512 })
    };
    let mut levels = Vec::from_iter(levels.into_iter().filter_map(extend));
    if let Some(&first) = levels
        .first()
        .filter(|_| best.as_avx512().is_some() && is_x86_feature_detected!("avx512bf16"))
    {
        let paired = SimdLevel { name: "avx512bf16", extension: Extension::Pairs, ..first };
        if let Some(are_quicker) = super::gemm::trial::pairs_are_quicker(paired) {
            levels.insert(usize::from(!are_quicker), paired);
        }
    }
    levels
}

#[cfg(not(target_arch = "x86_64"))]
fn extended(_: Level) -> Vec<SimdLevel> {
    Vec::new()
}

impl SimdLevel {
    pub(super) fn has_avx512(self) -> bool {
        self.extension != Extension::Absent && !self.level.is_fallback()
    }

    /// Every level of this processor, best first.
    pub fn available() -> Vec<Self> {
        let best = Level::new();
        let levels = [
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            ("avx2", best.as_avx2().map(Level::Avx2)),
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            ("sse4.2", best.as_sse4_2().map(Level::Sse4_2)),
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            ("sse2", best.as_sse2().map(Level::Sse2)),
            #[cfg(target_arch = "aarch64")]
            ("neon", best.as_neon().map(Level::Neon)),
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            ("simd128", best.as_wasm_simd128().map(Level::WasmSimd128)),
            ("portable", Some(Level::fallback())),
        ];
        let plain = |(name, level): (_, Option<_>)| {
            Some(Self { name, level: level?, extension: Extension::Absent })
        };
        extended(best).into_iter().chain(levels.into_iter().filter_map(plain)).collect()
    }

    /// The level that `SAMEBITS_SIMD` names, or else the best.
    pub fn from_env() -> Result<Self> {
        let levels = Self::available();
        let wanted = std::env::var_os("SAMEBITS_SIMD").unwrap_or_default();
        let found = levels.iter().find(|level| wanted.is_empty() || wanted == level.name);
        found.copied().ok_or_else(|| {
            let names: Vec<_> = levels.iter().map(|level| level.name).collect();
            Error::Option(format!(
                "SAMEBITS_SIMD is {wanted:?}; this processor has {}",
                names.join(", ")
            ))
        })
    }
}
