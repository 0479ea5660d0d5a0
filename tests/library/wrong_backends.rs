//! The suite can fail: it catches backends that are wrong in one small way, and says where.

use pollster::block_on;
use samebits::{DType, Device, DeviceInfo, Result};
use samebits_conformance::{Failure, compare, run_guarded};
use samebits_core::op::{self, Checked, Op};
use samebits_core::{Backend, Buffer, DeviceId, Input, Pending, Reference, host};
use samebits_engine::device::Internals;

use crate::common;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    TiesAwayFromZero,
    SwapsTwoProducts,
    WritesOneByteTooFar,
    SkipsTheLastElement,
}

struct Wrong(Reference, Flaw);

impl Wrong {
    /// A copy of `input` whose bytes `change` has rearranged.
    fn changed(&self, input: Input<'_>, change: impl FnOnce(&mut [u8])) -> Result<Buffer> {
        let mut copy = self.0.allocate(input.byte_range().len())?;
        let bytes = host::slice_mut(copy.output(DType::U8))?;
        bytes.copy_from_slice(host::slice(input)?);
        change(bytes);
        Ok(copy)
    }
}

macro_rules! delegate {
    ($($method:ident: $op:ident),+) => {$(
        fn $method(&self, op: Checked<op::$op<'_>>) -> Result<()> {
            self.0.$method(op)
        }
    )+};
}

impl Backend for Wrong {
    fn id(&self) -> DeviceId {
        self.0.id()
    }

    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn kernel_forms(&self) -> Pending<'_, Vec<(String, String)>> {
        self.0.kernel_forms()
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.0.allocate(bytes)
    }

    fn read<'a>(&'a self, op: Checked<op::Read<'a>>) -> Pending<'a, ()> {
        self.0.read(op)
    }

    delegate!(upload: Upload, copy: StridedCopy, amax: Amax, scales: Scales, quantize: Quantize);
    delegate!(dequantize: Dequantize, cross_entropy: CrossEntropy);
    delegate!(attend: Attend, attend_back: AttendBack);
    delegate!(map: Map, fold: Fold, gather: Gather, scatter: Scatter, statistics: Statistics);

    fn cast(&self, op: Checked<op::Cast<'_>>) -> Result<()> {
        let mut op = op.into_inner();
        let nudged;
        match self.1 {
            // Setting the last bit moves a tie up, and changes no other rounding to FP8.
            Flaw::TiesAwayFromZero if op.x.dtype == DType::F32 => {
                let is_finite = |x: &&mut [u8]| x[3] & 0x7F != 0x7F;
                nudged = self
                    .changed(op.x, |x| x.chunks_mut(4).filter(is_finite).for_each(|x| x[0] |= 1))?;
                op.x = nudged.input(DType::F32);
            }
            Flaw::WritesOneByteTooFar => {
                let end = op.out.as_input().byte_range().end;
                host::slice_mut::<u8>(op.out.buffer.output(DType::U8))?[end] = 0;
            }
            Flaw::SkipsTheLastElement if op.x.len > 0 => {
                (op.x.len, op.out.len) = (op.x.len - 1, op.x.len - 1)
            }
            _ => {}
        }
        self.0.cast(op.checked(self.id())?)
    }

    fn gemm(&self, op: Checked<op::Gemm<'_>>) -> Result<()> {
        let mut op = op.into_inner();
        let (a, b);
        let is_plain_fp8 =
            |side: &op::GemmOperand<'_>| !side.transposed && side.values.dtype.size() == 1;
        if self.1 == Flaw::SwapsTwoProducts && op.k > 20 && [op.a, op.b].iter().all(is_plain_fp8) {
            let swap = |codes: &mut [u8]| codes.chunks_mut(op.k).for_each(|row| row.swap(19, 20));
            (a, b) = (self.changed(op.a.values, swap)?, self.changed(op.b.values, swap)?);
            (op.a.values, op.b.values) = (a.input(op.a.values.dtype), b.input(op.b.values.dtype));
        }
        self.0.gemm(op.checked(self.id())?)
    }
}

/// The first failure among the suite's cases of `op`.
fn caught(flaw: Flaw, op: &str) -> Failure {
    let (reference, wrong) =
        (common::reference(), Device::from_backend(Wrong(Reference::default(), flaw)));
    let mut failures = common::cases_of(&[op]).into_iter().filter_map(|(_, case)| {
        compare(
            &case,
            &block_on(run_guarded(&case, &reference)),
            &block_on(run_guarded(&case, &wrong)),
        )
    });
    failures.next().expect("the suite missed the flaw")
}

#[test]
fn a_wrong_rounding_is_named_with_op_options_position_and_bits() {
    assert_eq!(
        caught(Flaw::TiesAwayFromZero, "cast").to_string(),
        "cast(format=e4m3, overflow=saturate): q: 126 of 1536 elements differ, first at [8]: \
         0x00 (0.0) against 0x01 (0.001953125), 1 ulp; none is further apart"
    );
}

#[test]
fn two_products_added_in_the_wrong_order_are_caught() {
    let failure = caught(Flaw::SwapsTwoProducts, "gemm");
    assert!(failure.op == "gemm" && failure.cause.starts_with("d: "), "{failure}");
}

#[test]
fn a_write_past_the_output_is_caught() {
    let failure = caught(Flaw::WritesOneByteTooFar, "cast");
    assert!(failure.cause.contains("a kernel wrote after its output"), "{failure}");
}

#[test]
fn an_element_left_unwritten_is_caught() {
    let failure = caught(Flaw::SkipsTheLastElement, "cast");
    assert!(failure.cause.contains("first at [1535]: 0xFE (-448.0) against 0xA5"), "{failure}");
}
