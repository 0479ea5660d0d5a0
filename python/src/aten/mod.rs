//! PyTorch's frequent ops as kernels that its dispatcher calls directly, and the primitives from which
//! `samebits.torch._exact` composes the others.

mod activations;
mod call;
mod kernel;
mod pages;
mod pointwise;
mod primitives;
mod products;
mod recorder;
mod reductions;
mod replay;
mod routes;
mod torch;

use std::sync::LazyLock;

use pyo3::prelude::*;
use samebits_engine::{Result, Tensor};

use self::call::Call;
pub use self::kernel::{Engine, Kernel};
pub use self::routes::{Inference, Shortcut, Switch, linear_in_steps};

/// The results, or `None` for a call whose types are not those of the kernel.
type Outcome = Result<Option<Vec<Tensor>>>;

struct Op {
    name: &'static str,
    /// The arguments that it understands, as PyTorch names them. One with `?` may be absent.
    arguments: String,
    run: Box<dyn Fn(&Call<'_>) -> Outcome + Send + Sync>,
}

impl Op {
    /// One that runs if its first argument is f32, bf16 or f16.
    fn of_floats(
        name: &'static str,
        arguments: &'static str,
        run: fn(&Call<'_>) -> Result<Vec<Tensor>>,
    ) -> Self {
        let first = arguments.split(' ').next().unwrap_or_default();
        let run = move |call: &Call<'_>| call.has_floats(first).then(|| run(call)).transpose();
        Self { name, arguments: arguments.into(), run: Box::new(run) }
    }
}

static OPS: LazyLock<Vec<Op>> = LazyLock::new(|| {
    let tables =
        [pointwise::ops, activations::ops, reductions::ops, products::ops, primitives::ops];
    tables.into_iter().flat_map(|table| table()).collect()
});

/// The name and the arguments of each kernel.
#[pyfunction]
pub fn kernel_signatures() -> Vec<(&'static str, &'static str)> {
    OPS.iter().map(|op| (op.name, &op.arguments[..])).collect()
}
