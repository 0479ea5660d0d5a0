//! Views, and arithmetic on tensors.

mod exchange;
mod functions;
mod oracle;
mod random;

use samebits::{DType, Device, Error, Expr, GemmOptions, Result, Scheme, Tensor, gemm, quantize};

use crate::common::{cpu, every_backend, reference};

fn counting(device: &Device, shape: &[usize]) -> Tensor {
    let values = Vec::from_iter((0..shape.iter().product()).map(|index: usize| index as f32));
    device.tensor(&values, shape).unwrap()
}

fn floats(tensor: Result<Tensor>) -> Vec<f32> {
    tensor.unwrap().to_vec().unwrap()
}

#[test]
fn views_change_only_strides() -> Result<()> {
    let x = counting(&cpu(), &[2, 3, 4]);
    let turned = x.permute(&[2, 0, 1])?;
    assert_eq!((turned.shape(), turned.strides()), (&[4, 2, 3][..], &[1, 12, 4][..]));
    assert_eq!(turned.reshape(&[2, 2, 6])?.strides(), [2, 1, 4]);
    assert_eq!(turned.reshape(&[8, 3])?.strides(), [3, 1]);
    assert_eq!(floats(turned.reshape(&[8, 3])?.narrow(0, 1, 2)), [12., 16., 20., 1., 5., 9.]);
    let column = x.narrow(2, 1, 1)?.narrow(0, 1, 1)?.broadcast_to(&[2, 1, 3, 2])?;
    assert_eq!(column.strides(), [0, 12, 4, 0]);
    assert_eq!(floats(column.contiguous()), [13., 13., 17., 17., 21., 21.].repeat(2));
    let pieces = [x.narrow(1, 2, 1)?.narrow(2, 3, 1)?, x.narrow(1, 0, 1)?.narrow(2, 0, 2)?];
    assert_eq!(floats(Tensor::concatenate(&pieces, 2)), [11., 0., 1., 23., 12., 13.]);
    Ok(())
}

#[test]
fn other_ops_take_views_and_never_write_through_them_on_every_backend() -> Result<()> {
    for device in every_backend() {
        let whole = counting(&device, &[41, 67]);
        for view in [whole.narrow(0, 1, 33)?, whole.narrow(0, 2, 33)?, whole.transpose()?] {
            let own = device.tensor(&view.to_vec::<f32>()?, view.shape())?;
            let [found, expected] = [&view, &own].map(|x| {
                let product = gemm(&quantize(x, Scheme::MXFP8)?, x, &GemmOptions::default())?;
                product.digest()
            });
            assert_eq!(found?, expected?, "{device:?}");
            let first = view.scatter(0, device.tensor(&[0i64], &[1])?, -1.0).eval()?;
            assert_eq!(first.to_vec::<f32>()?[0], -1.0);
        }
        assert_eq!(whole.digest()?, counting(&device, &[41, 67]).digest()?);
    }
    Ok(())
}

#[test]
fn a_bad_index_is_the_error_of_the_next_read_on_every_backend() -> Result<()> {
    for device in every_backend() {
        let x = counting(&device, &[2, 3]);
        for index in [3, -1, 1 << 32] {
            let indices = device.tensor(&[2, index, 0, 9i64], &[4])?;
            let expected =
                [[2., 0., 0., 0., 5., 0., 3., 0.].to_vec(), [1., 1., 3., 4., 4., 6.].to_vec()];
            for (expr, values) in
                [x.gather(1, &indices), x.scatter_add(1, &indices, 1)].iter().zip(expected)
            {
                let y = expr.eval()?;
                assert_eq!(y.to_vec::<f32>(), Err(Error::IndexOutOfRange { index, len: 3 }));
                assert_eq!(y.to_vec::<f32>()?, values, "{device:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn steps_along_rows_have_the_bits_that_they_have_one_by_one() -> Result<()> {
    let steps = |x: &Tensor, after: &dyn Fn(Expr) -> Expr| {
        let (shape, last) = (x.shape(), x.shape().len() - 1);
        let of_rows = |totals: Expr| after(totals.reshape(&[&shape[..last], &[1]].concat()));
        let weights = after((x - of_rows(x.max(&[last]))).exp().reshape(shape));
        let root = of_rows(of_rows((x * x).mean(&[last])).sqrt());
        [&weights / of_rows(weights.sum(&[last])), x / root].map(|it| it.eval()?.to_bytes())
    };
    let shapes: [&[usize]; 5] = [&[5], &[300, 1], &[2, 130, 7], &[5, 2304], &[2, 3, 2, 2, 3]];
    for (device, shape) in every_backend().iter().flat_map(|it| shapes.map(|shape| (it, shape))) {
        let on = |device: &Device| (counting(device, shape) * 0.37).sin().eval();
        let gapped = |x: Tensor| {
            x.narrow(0, 0, shape[0] - 1)?.narrow(
                shape.len() - 1,
                0,
                1.max(shape[shape.len() - 1] - 1),
            )
        };
        for laid in [&Ok as &dyn Fn(Tensor) -> Result<Tensor>, &gapped] {
            let expected = steps(&laid(on(&reference())?)?, &|it| it.eval().unwrap().into());
            assert!(expected.iter().all(Result::is_ok));
            assert!(steps(&laid(on(device)?)?, &|it| it) == expected, "{device:?}, {shape:?}");
        }
    }
    Ok(())
}

#[test]
fn mistakes_name_their_cause() -> Result<()> {
    let (device, message) = (cpu(), |result: Result<Tensor>| result.unwrap_err().to_string());
    let (x, bytes) = (counting(&device, &[2, 3]), device.tensor(&[1u8, 2], &[2])?);
    let (codes, empty) = (bytes.reinterpret(samebits::Format::E4m3)?, x.narrow(1, 0, 0)?);
    let huge = x.narrow(0, 0, 1)?.narrow(1, 0, 1)?.broadcast_to(&[1 << 20, 1 << 20])?;
    let expressions = [
        (&x + x.transpose()?, "addition: [[2, 3], [3, 2]] cannot be broadcast"),
        ((&x * &bytes).sqrt() + 1.0, "the operands are f32 and u8"),
        (&bytes / 2, "there is no division of u8"),
        (&bytes * 0.5, "the number 0.5 is no u8"),
        (&bytes + 256, "the number 256 is no u8"),
        (&codes + &codes, "no arithmetic on e4m3"),
        (x.to(DType::F64), "no arithmetic on f64"),
        (x.select(1, 2), "the condition is f32"),
        ((&x + 1.0).reshape(&[5]), "[2, 3] cannot become [5]"),
        (x.sum(&[2]), "[2, 3] has no axis 2"),
        (x.sum(&[1, 1]), "names an axis twice"),
        (bytes.mean(&[0]), "the input is u8"),
        (empty.min(&[1]), "min: axis 1 of [2, 0] is empty"),
        (huge.sum(&[0, 1]), "the limit is 2147483647"),
        (x.gather(0, &x), "the index tensor is f32"),
        (x.gather(0, bytes.reshape(&[1, 2])?), "the indices are [1, 2]"),
        (empty.gather(1, &bytes), "has no places to index"),
        (x.scatter(1, &bytes, &x), "the source is [2, 3], but the indices name [2, 2]"),
        (&x + counting(&reference(), &[3]), "different devices"),
        (Expr::from(1.0) + 2.0, "numbers alone"),
    ];
    let views = [
        (x.permute(&[0, 0]), "does not name each axis"),
        (x.narrow(1, 2, usize::MAX), "axis 1 of [2, 3] has no"),
        (x.broadcast_to(&[3, 3]), "cannot be broadcast to [3, 3]"),
        (Tensor::concatenate(&[x.clone(), x.transpose()?], 0), "differ in more than axis 0"),
        (Tensor::concatenate(&[], 0), "no pieces"),
    ];
    for (result, cause) in
        expressions.map(|(expr, cause)| (expr.eval(), cause)).into_iter().chain(views)
    {
        let message = message(result);
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}

#[test]
fn a_chain_of_any_length_runs() -> Result<()> {
    let x = counting(&cpu(), &[3]);
    let sum = (0..50_000).fold(Expr::from(&x), |sum, _| sum + 1.0);
    assert_eq!(floats(sum.eval()), [50_000., 50_001., 50_002.]);
    // Each level uses the last twice, so a walk that did not share would never end.
    let doubled = (0..100).fold(Expr::from(&x), |sum, _| &sum + &sum);
    assert_eq!(floats(doubled.eval()), [0., 2f32.powi(100), 2f32.powi(101)]);
    Ok(())
}

#[cfg(feature = "wgpu")]
#[test]
fn a_chain_and_its_sum_are_one_kernel() -> Result<()> {
    let device = Device::open("wgpu")?;
    let (x, bias) = (counting(&device, &[5, 4]).transpose()?, counting(&device, &[5]));
    let chain = (2.0 * &x - &bias).to(DType::Bf16).maximum(0).to(DType::F32).sqrt();
    for expr in [chain.sum(&[1]), chain] {
        let launches = || device.traffic().launches;
        expr.eval()?.to_bytes()?;
        let before = launches();
        expr.eval()?;
        assert_eq!(launches() - before, 1);
    }
    Ok(())
}

#[test]
fn a_comparison_finds_the_number_that_was_stored() -> Result<()> {
    let x = cpu().tensor(&[0.1f32, 0.2], &[2])?.to(DType::Bf16);
    assert_eq!(x.equal(0.1).eval()?.to_vec::<bool>()?, [true, false]);
    assert_eq!(x.greater(0.1).eval()?.to_vec::<bool>()?, [false, true]);
    Ok(())
}

#[test]
fn an_empty_axis_sums_to_zero_under_any_strides() -> Result<()> {
    let x = counting(&cpu(), &[2, 3, 4, 5, 6]).permute(&[3, 2, 1, 0, 4])?.narrow(4, 0, 0)?;
    assert_eq!(floats(x.sum(&[4]).eval()), [0.0; 120]);
    assert_eq!(x.sum(&[0]).eval()?.shape(), [4, 3, 2, 0]);
    Ok(())
}
