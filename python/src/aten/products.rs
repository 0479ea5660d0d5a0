//! Matrix products.

use samebits_core::ensure;
use samebits_core::op::product;
use samebits_engine::ops::attention::{Attention, QkvFormat, Real, Tokens};
use samebits_engine::ops::gemm::product_options;
use samebits_engine::{DType, GemmOptions, Operand, Result, Tensor, gemm};

use super::call::{Call, rounded, widened};
use super::{Op, Outcome};

/// A factor whose last axis is summed, as it lies in memory, and whether that is transposed.
fn stored(factor: Tensor) -> Result<(Tensor, bool)> {
    let (&[.., rows, depth], &[.., row_step, depth_step]) = (factor.shape(), factor.strides())
    else {
        return Ok((factor, false));
    };
    let is_transposed = rows > 1 && depth > 1 && row_step == 1 && depth_step > 1;
    Ok((if is_transposed { factor.transpose()? } else { factor }, is_transposed))
}

fn operand((values, is_transposed): &(Tensor, bool)) -> Operand<'_> {
    if *is_transposed { values.t() } else { values.into() }
}

/// `alpha` · left · right + `beta` · self. Each factor has `rank` dimensions.
fn multiply(call: &Call<'_>, [left, right]: [&str; 2], rank: usize) -> Result<Vec<Tensor>> {
    let (op, a, b) = (call.op, call.tensor(left)?, call.tensor(right)?);
    let (dtype, first, second) = (a.dtype(), a.shape(), b.shape());
    ensure!(
        b.dtype() == dtype,
        Type,
        "{op}: the factors are {dtype} and {}; expected the same dtype",
        b.dtype()
    );
    ensure!(
        [first.len(), second.len()] == [rank; 2]
            && first[..rank - 2] == second[..rank - 2]
            && first[rank - 1] == second[rank - 2],
        Shape,
        "{op}: the shapes {first:?} and {second:?} cannot be multiplied"
    );
    let (shape, out) = (
        [&first[..rank - 1], &second[rank - 1..]].concat(),
        call.dtype("out_dtype").unwrap_or(dtype),
    );
    // A batch that repeats one matrix shares it.
    let is_shared = rank == 3 && second[0] > 1 && b.strides()[0] == 0;
    let b = if is_shared { b.narrow(0, 0, 1)?.reshape(&second[1..])? } else { b };
    let (a, b) = (stored(a)?, stored(b.transpose()?)?);
    let options = |out| product_options(call.accumulate, [dtype; 2], false, out);
    let product = |options| gemm(operand(&a), operand(&b), &options);
    let (Some(alpha), Some(beta)) = (call.number("alpha"), call.number("beta")) else {
        return Ok(vec![product(options(out))?]);
    };
    let addend = call.tensor("self")?;
    ensure!(
        [dtype, out].contains(&addend.dtype()),
        Type,
        "{op}: the addend is {}, and the factors are {dtype}",
        addend.dtype()
    );
    if [alpha, beta] == [1.0; 2] && addend.shape() == &shape[rank - 1..] {
        return Ok(vec![product(options(out).bias(&addend))?]);
    }
    let (scaled, addend) =
        (product(options(DType::F32))? * alpha, widened(&addend.broadcast_to(&shape)?)?);
    // With a beta of 0, not even a NaN is read.
    rounded(&if beta == 0.0 { scaled } else { scaled + addend * beta }, out)
}

/// `linear`, for a call that has nothing unusual.
fn linear(call: &Call<'_>) -> Outcome {
    let (x, weight, bias) = (call.tensor("input")?, call.tensor("weight")?, call.optional("bias")?);
    let (dtype, Some((&width, leading)), &[outputs, inputs]) =
        (x.dtype(), x.shape().split_last(), weight.shape())
    else {
        return Ok(None);
    };
    let fits = |bias: &Tensor| bias.dtype() == dtype && bias.shape() == [outputs];
    if !(call.has_floats("input")
        && weight.dtype() == dtype
        && inputs == width
        && bias.iter().all(fits))
    {
        return Ok(None);
    }
    let (rows, weight) = (stored(x.reshape(&[product(leading), width])?)?, stored(weight.clone())?);
    let options = product_options(call.accumulate, [dtype; 2], false, dtype);
    let y = gemm(operand(&rows), operand(&weight), &bias.iter().fold(options, GemmOptions::bias))?;
    Ok(Some(vec![y.reshape(&[leading, &[outputs]].concat())?]))
}

/// Attention for one query a head that sees all keys, in [batch, heads, tokens, size]. The heads that share
/// keys become the queries of one sequence. That changes no bit, and the keys are read where they lie.
fn attend_once(call: &Call<'_>) -> Outcome {
    let [q, k, v] = [call.lent("query")?, call.lent("key")?, call.lent("value")?];
    let (&[batch, heads, 1, size], &[_, groups, keys, _], &[_, _, _, value_size]) =
        (q.shape(), k.shape(), v.shape())
    else {
        return Ok(None);
    };
    let is_usual = call.has_floats("query")
        && [k, v].iter().all(|it| it.dtype() == q.dtype())
        && !(call.has("attn_mask") || call.flag("dropout_p") || call.flag("is_causal"))
        && !(q.is_empty() || k.is_empty())
        && k.shape() == [batch, groups, keys, size]
        && v.shape() == [batch, groups, keys, value_size]
        && if call.flag("enable_gqa") { heads.is_multiple_of(groups) } else { heads == groups };
    if !is_usual {
        return Ok(None);
    }
    let tokens = Tokens { format: QkvFormat::Bshd, real: Real::All };
    let attention = Attention {
        tokens: [tokens.clone(), tokens],
        scale: call.number("scale"),
        accumulate: call.accumulate,
        ..Attention::default()
    };
    let sequences = |name, len, size| call.tensor(name)?.reshape(&[batch * groups, len, 1, size]);
    let [q, k, v] = [
        sequences("query", heads / groups, size)?,
        sequences("key", keys, size)?,
        sequences("value", keys, value_size)?,
    ];
    Ok(Some(vec![attention.forward([&q, &k, &v])?.0.reshape(&[batch, heads, 1, value_size])?]))
}

pub fn ops() -> Vec<Op> {
    vec![
        Op { name: "whole::linear", arguments: "input weight bias".into(), run: Box::new(linear) },
        Op {
            name: "whole::scaled_dot_product_attention",
            arguments: "query key value attn_mask dropout_p is_causal scale enable_gqa".into(),
            run: Box::new(attend_once),
        },
        Op::of_floats("mm", "self mat2 out_dtype?", |call| multiply(call, ["self", "mat2"], 2)),
        Op::of_floats("bmm", "self mat2 out_dtype?", |call| multiply(call, ["self", "mat2"], 3)),
        Op::of_floats("addmm", "mat1 mat2 self beta alpha out_dtype?", |call| {
            multiply(call, ["mat1", "mat2"], 2)
        }),
        Op::of_floats("baddbmm", "batch1 batch2 self beta alpha out_dtype?", |call| {
            multiply(call, ["batch1", "batch2"], 3)
        }),
    ]
}
