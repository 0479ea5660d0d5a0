//! The arithmetic on tensors that a case can name.

use samebits_core::{Error, Result};
use samebits_engine::graph::Pointwise;

use super::arguments::Arguments;
use super::ops::Outputs;

pub(super) fn elementwise(arguments: &Arguments<'_>) -> Result<Outputs> {
    let function: Pointwise = arguments.required("function", Arguments::choice)?;
    let given = ["a", "b", "c"].map(|name| arguments.optional_tensor(name).transpose());
    let operands = given.into_iter().flatten().collect::<Result<Vec<_>>>()?;
    Ok(vec![("y", function.of(operands.iter().map(Into::into).collect()).eval()?)])
}

pub(super) fn reduce(arguments: &Arguments<'_>) -> Result<Outputs> {
    let (x, axes) = (arguments.tensor("x")?, &[arguments.required("axis", Arguments::count)?]);
    let y = match arguments.number::<String>("function", "a name")?.as_deref() {
        None | Some("sum") => x.sum(axes),
        Some("mean") => x.mean(axes),
        Some("max") => x.max(axes),
        Some("min") => x.min(axes),
        Some(other) => {
            let message = format!("function is {other:?}; expected sum, mean, max or min");
            return Err(Error::Option(message));
        }
    };
    Ok(vec![("y", y.eval()?)])
}

pub(super) fn gather(arguments: &Arguments<'_>) -> Result<Outputs> {
    let (x, axis) = (arguments.tensor("x")?, arguments.required("axis", Arguments::count)?);
    Ok(vec![("y", x.gather(axis, arguments.tensor("indices")?).eval()?)])
}

pub(super) fn scatter(arguments: &Arguments<'_>) -> Result<Outputs> {
    let (x, axis) = (arguments.tensor("x")?, arguments.required("axis", Arguments::count)?);
    let (indices, source) = (arguments.tensor("indices")?, arguments.tensor("source")?);
    let y = match arguments.flag("add")? {
        Some(true) => x.scatter_add(axis, indices, source),
        _ => x.scatter(axis, indices, source),
    };
    Ok(vec![("y", y.eval()?)])
}
