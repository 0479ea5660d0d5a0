//! What a kernel that takes several passes over each row is made of, and its text.

use std::fmt::{self, Write};

use samebits_core::op::MAX_EARLIER_PASSES;
use samebits_core::{Formula, Function, MAX_INPUTS};

use crate::formula::{self, Fallback};
use crate::kernel::INPUT_NAMES;

/// The bindings of the results of all passes but the last.
pub(crate) const EARLIER_NAMES: [&str; MAX_EARLIER_PASSES] = ["earlier0", "earlier1", "earlier2"];

/// Where a pass finds one of its inputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Origin {
    /// In one of the kernel's tensors, which are numbered in the order of their first use.
    Tensor(u8),
    /// In the row's result of this pass.
    Pass(u8),
}

/// Formulas over the same rows. The last gives a value for each position, and the others one for each row.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct RowPasses([Option<RowPass>; MAX_EARLIER_PASSES + 1]);

type RowPass = (Formula<'static>, [Option<Origin>; MAX_INPUTS]);

impl RowPasses {
    /// From each formula with the origins of its inputs.
    pub fn new<I: IntoIterator<Item = Origin>>(
        passes: impl IntoIterator<Item = (Formula<'static>, I)>,
    ) -> Self {
        let mut passes = passes.into_iter().map(|(formula, origins)| {
            let mut origins = origins.into_iter();
            (formula, std::array::from_fn(|_| origins.next()))
        });
        Self(std::array::from_fn(|_| passes.next()))
    }

    /// The one whose kernel is checked ahead of use.
    pub(crate) fn layer_norm() -> Self {
        use Origin::{Pass, Tensor};
        Self::new([
            (Function::Sum.into(), vec![Tensor(0)]),
            (Function::Variance.into(), vec![Tensor(0), Pass(0)]),
            (Function::InverseRoot.into(), vec![Pass(1)]),
            (Function::Normalize.into(), vec![Tensor(0), Pass(0), Pass(2), Tensor(1), Tensor(2)]),
        ])
    }

    /// Each formula, with the origins of its inputs.
    pub fn iter(&self) -> impl Iterator<Item = (Formula<'static>, Vec<Origin>)> + '_ {
        let listed =
            |&(formula, origins): &RowPass| (formula, origins.into_iter().flatten().collect());
        self.0.iter().flatten().map(listed)
    }

    /// The passes before the last.
    pub fn earlier(&self) -> usize {
        self.0.iter().flatten().count().saturating_sub(1)
    }

    /// The tensors that it reads.
    pub fn tensors(&self) -> usize {
        let count = |origin| if let Origin::Tensor(it) = origin { usize::from(it) + 1 } else { 0 };
        self.iter().flat_map(|(_, origins)| origins).map(count).max().unwrap_or(0)
    }

    /// What `layers/passes.wgsl` and `layers/store.wgsl` call.
    pub(crate) fn text(&self, fallback: Fallback) -> String {
        let (mut functions, mut calls) = (String::new(), String::new());
        for (pass, (formula, origins)) in self.iter().enumerate() {
            let input = |index: usize| match origins[index] {
                Origin::Tensor(tensor) => formula::element_of(INPUT_NAMES[usize::from(tensor)]),
                Origin::Pass(pass) => format!("earlier[{pass}]"),
            };
            functions +=
                &formula::functions(formula, pass, &input, (crate::Form::Native, fallback));
            if pass == self.earlier() {
                functions += &formula::stored_term(pass);
                break;
            }
            let value = match formula.combine() {
                Some(_) => format!("total_{pass}(first, local)"),
                None => format!("with_one_nan(term_{pass}(min(first, params.extent - 1u)))"),
            };
            // Writing to a string cannot fail.
            let _ = writeln!(
                calls,
                "    earlier[{pass}] = {value};\n    if leads(first, local) {{\n        \
                 atomicStore(&{0}_words[offset_of({0}_view(), first)], earlier[{pass}]);\n    }}",
                EARLIER_NAMES[pass]
            );
        }
        format!("{functions}fn take_earlier_passes(first: vec4u, local: u32) {{\n{calls}}}\n")
    }
}

impl fmt::Debug for RowPasses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(self.iter().map(|(formula, _)| format!("{formula:?}")));
        f.write_str(&names.join(", "))
    }
}
