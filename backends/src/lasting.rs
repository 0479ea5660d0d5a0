//! Formulas that live as long as the kernels that GPUs compile for them.

use std::collections::HashSet;
use std::sync::{LazyLock, Mutex};

use samebits_core::formula::{Formula, Program};
use samebits_core::host::lock;

/// An equal formula that can name a kernel. Each distinct one is kept once, for the whole process.
pub(crate) fn lasting(formula: Formula<'_>) -> Formula<'static> {
    static KEPT: LazyLock<Mutex<HashSet<&'static Program>>> = LazyLock::new(Mutex::default);
    match formula {
        Formula::Named(function) => Formula::Named(function),
        Formula::Fused(program) => {
            let mut kept = lock(&KEPT);
            let known = kept.get(program).copied();
            let program = known.unwrap_or_else(|| Box::leak(Box::new(program.clone())));
            kept.insert(program);
            Formula::Fused(program)
        }
    }
}
