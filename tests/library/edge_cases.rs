//! Inputs that have broken other FP8 libraries, with their right answers, on every backend.

use samebits::{
    Block, CastOptions, DType, Device, Format, GemmOptions, LossOptions, Overflow, Quantized,
    Reduction, Result, ScaleRule, Scheme, Tensor, cast, cross_entropy, cross_entropy_sharded,
    decode, dequantize, gemm, quantize, quantize_with,
};
use samebits_core::Random;

use crate::common;

fn on_every_backend(check: impl Fn(&Device) -> Result<()>) {
    for device in common::every_backend() {
        println!("on {device:?}");
        check(&device).unwrap();
    }
}

fn bell(device: &Device, shape: &[usize]) -> Result<Tensor> {
    let mut random = Random::new(11);
    device.tensor(
        &(0..shape.iter().product()).map(|_: usize| random.bell()).collect::<Vec<_>>(),
        shape,
    )
}

fn restored(quantized: &Quantized) -> Result<Vec<f32>> {
    dequantize(quantized, DType::F32)?.to_vec()
}

const ROWS: Scheme = Scheme::new(Format::E4m3, Block::Row, ScaleRule::F32);

#[test]
fn a_zero_row_gets_zeros_and_scale_one() {
    on_every_backend(|device| {
        let quantized = quantize(&device.tensor(&[0.0f32, 0.0, 896.0, 2.0], &[2, 2])?, ROWS)?;
        assert_eq!(quantized.codes().to_vec::<u8>()?, [0, 0, 0x7E, 0x38]);
        assert_eq!(quantized.scale().to_vec::<f32>()?, [1.0, 2.0]);
        Ok(())
    });
}

#[test]
fn mx_blocks_at_the_edges_of_their_scales() {
    on_every_backend(|device| {
        let maxima = [
            2f32.powi(-120),
            500.0,
            1.0,
            448.0,
            449.0,
            f32::INFINITY,
            f32::NAN,
            f32::from_bits(0x0460_0001),
        ];
        let quantized = quantize(&device.tensor(&maxima, &[8, 1])?, Scheme::MXFP8)?;
        assert_eq!(quantized.scale().to_vec::<u8>()?, [0, 128, 119, 127, 128, 254, 0, 0]);
        assert_eq!(
            quantized.codes().to_vec::<u8>()?,
            [0x70, 0x78, 0x78, 0x7E, 0x76, 0x7E, 0x7F, 0x7E]
        );
        assert_eq!(restored(&quantized)?[..2], [2f32.powi(-120), 512.0]);
        Ok(())
    });
}

#[test]
fn scale_bytes_0_and_255_decode_and_leave_their_neighbours_alone() {
    on_every_backend(|device| {
        let codes = device.tensor(&[0x38u8; 5], &[5, 1])?.reinterpret(Format::E4m3)?;
        let quantized = Quantized::new(
            codes,
            device.tensor(&[127u8, 0, 129, 255, 1], &[5, 1])?,
            Block::Tile(1, 32),
        )?;
        let bits: Vec<_> = restored(&quantized)?.into_iter().map(f32::to_bits).collect();
        assert_eq!(bits, [0x3F80_0000, 0x0040_0000, 0x4080_0000, 0x7FFF_FFFF, 0x0080_0000]);
        Ok(())
    });
}

#[test]
fn casts_of_values_that_libraries_disagree_on() {
    use Overflow::{Nonsaturating, Saturate};
    let rows = [
        (465.0f32, 0, Format::E4m3, Saturate, 0x7E),
        (465.0, 0, Format::E4m3, Nonsaturating, 0x7F),
        (464.0, 0, Format::E4m3, Nonsaturating, 0x7E),
        (-1e-7, 0, Format::E4m3Fnuz, Saturate, 0x00),
        (f32::NEG_INFINITY, 0, Format::E4m3Fnuz, Saturate, 0x80),
        (f32::MIN, 31, Format::E4m3Fnuz, Saturate, 0xFF),
        // Graphcore's published examples.
        (0.75, 0, Format::E4m3Fnuz, Nonsaturating, 0x3C),
        (0.75, -2, Format::E4m3Fnuz, Nonsaturating, 0x2C),
        (0.75, 1, Format::E4m3Fnuz, Nonsaturating, 0x44),
        (250.0, 0, Format::E4m3Fnuz, Nonsaturating, 0x80),
        (250.0, 0, Format::E4m3Fnuz, Saturate, 0x7F),
        (0.25, 0, Format::E5m2Fnuz, Nonsaturating, 0x38),
        (0.25, -3, Format::E5m2Fnuz, Nonsaturating, 0x2C),
        (70_000.0, 0, Format::E5m2Fnuz, Nonsaturating, 0x80),
        (70_000.0, 0, Format::E5m2Fnuz, Saturate, 0x7F),
    ];
    on_every_backend(|device| {
        for (x, log2_scale, format, overflow, code) in rows {
            let options = CastOptions::default().overflow(overflow).log2_scale(log2_scale);
            assert_eq!(
                cast(&device.tensor(&[x], &[])?, format, &options)?.to_vec::<u8>()?,
                [code],
                "{x} to {format}"
            );
        }
        for (format, code) in [
            (Format::E4m3, 0x7F),
            (Format::E5m2, 0x7D),
            (Format::E5m2, 0x7F),
            (Format::E5m2Fnuz, 0x80),
        ] {
            let codes = device.tensor_from_bytes(&[code], format.into(), &[1])?;
            assert_eq!(
                decode(&codes, DType::F32, &CastOptions::default())?.to_vec::<f32>()?[0].to_bits(),
                0x7FFF_FFFF
            );
        }
        Ok(())
    });
}

#[test]
fn the_mean_counts_only_rows_that_are_not_ignored() {
    on_every_backend(|device| {
        let loss = |targets: [i64; 2]| {
            let (logits, target) =
                (device.zeros(DType::F32, &[2, 4])?, device.tensor(&targets, &[2])?);
            cross_entropy(&logits, &target, &LossOptions::default())?.loss().to_vec::<f32>()
        };
        assert_eq!(loss([0, -100])?, [4f64.ln() as f32]);
        assert_eq!(loss([-100, -100])?, [0.0]);
        Ok(())
    });
}

#[test]
fn smoothing_spans_all_shards_and_a_bad_row_spoils_no_other() {
    on_every_backend(|device| {
        let (left, right) = ([1.0f32, 2.0, f32::NAN, 0.0], [3.0f32, 0.5]);
        let pieces = [device.tensor(&left, &[2, 2])?, device.tensor(&right, &[2, 1])?];
        let options = LossOptions::default().label_smoothing(0.1).reduction(Reduction::None);
        let sharded = cross_entropy_sharded(&pieces, &device.tensor(&[2i64, 2], &[2])?, &options)?;
        let alone = cross_entropy(
            &device.tensor(&[1.0f32, 2.0, 3.0], &[3])?,
            &device.tensor(&[2i64], &[])?,
            &options,
        )?;
        let losses = sharded.loss().to_vec::<f32>()?;
        assert!(losses[..1] == alone.loss().to_vec::<f32>()? && losses[1].is_nan());
        assert!((losses[0] - 0.507_606).abs() < 1e-6);
        assert_eq!(
            sharded.gradient(None)?.to_vec::<f32>()?[..3],
            alone.gradient(None)?.to_vec::<f32>()?
        );
        Ok(())
    });
}

#[test]
fn many_shards_without_rows_give_an_empty_gradient() {
    on_every_backend(|device| {
        let pieces = vec![device.zeros(DType::F32, &[0, 255])?; 65_536];
        let target = device.zeros(DType::I64, &[0])?;
        let sharded = cross_entropy_sharded(&pieces, &target, &LossOptions::default())?;
        assert_eq!(sharded.loss().to_vec::<f32>()?, [0.0]);
        assert_eq!(sharded.gradient(None)?.shape(), [0, 255 * 65_536]);
        Ok(())
    });
}

#[test]
fn any_smoothing_at_all_makes_a_masks_loss_infinite() {
    on_every_backend(|device| {
        let (logits, target) =
            (device.tensor(&[0.0, f32::NEG_INFINITY], &[2])?, device.zeros(DType::I64, &[])?);
        for (alpha, loss) in [(0.0, 0.0), (1e-50, f32::INFINITY)] {
            let options = LossOptions::default().label_smoothing(alpha);
            assert_eq!(cross_entropy(&logits, &target, &options)?.loss().to_vec::<f32>()?, [loss]);
        }
        Ok(())
    });
}

#[test]
fn empty_and_ragged_shapes_just_work() {
    on_every_backend(|device| {
        let squares = Scheme::new(Format::E4m3, Block::Tile(128, 128), ScaleRule::Pow2);
        let empty = device.zeros(DType::F32, &[0, 32])?;
        assert_eq!(quantize(&empty, Scheme::MXFP8)?.scale().shape(), [0, 1]);
        assert_eq!(quantize(&empty, Scheme::default())?.scale().to_vec::<f32>()?, [1.0]);

        let mut values = vec![1.0f32; 576 * 40];
        values[512 * 40..].fill(1024.0);
        let tall = quantize(&device.tensor(&values, &[576, 40])?, squares)?;
        assert_eq!(
            tall.scale().to_vec::<f32>()?,
            [1.0, 1.0, 1.0, 1.0, 1024.0].map(|amax| amax / 256.0)
        );
        let ones = quantize(&device.tensor(&values[..2000], &[50, 40])?, Scheme::MXFP8)?;
        let d = gemm(&ones, &tall, &GemmOptions::default())?;
        assert_eq!(
            (d.shape(), &d.to_vec::<f32>()?[511..513]),
            (&[50, 576][..], &[40.0, 40_960.0][..])
        );
        Ok(())
    });
}

#[test]
fn a_row_has_the_same_bits_alone_and_inside_a_batch() {
    on_every_backend(|device| {
        for scheme in [ROWS, Scheme::MXFP8] {
            let (x, weight) =
                (bell(device, &[70, 300])?, quantize(&bell(device, &[90, 300])?, scheme)?);
            let row = device.tensor(&x.to_vec::<f32>()?[41 * 300..][..300], &[1, 300])?;
            let product =
                |x| gemm(&quantize(x, scheme)?, &weight, &GemmOptions::default())?.to_bytes();
            assert!(product(&row)? == product(&x)?[41 * 90 * 4..][..90 * 4]);
        }
        Ok(())
    });
}

#[test]
fn recording_amax_leaves_clones_of_the_old_one_alone() {
    on_every_backend(|device| {
        let before = device.tensor(&[1.5f32], &[])?;
        let (mut amax, x) = (before.clone(), device.tensor(&[f32::NAN, -3.0], &[2])?);
        quantize_with(&x, Format::E4m3, Block::Tensor, &before, Some(&mut amax))?;
        assert_eq!((before.to_vec::<f32>()?, amax.to_vec::<f32>()?), (vec![1.5], vec![3.0]));
        for start in [-0.0, f32::NEG_INFINITY] {
            let mut amax = device.tensor(&[start], &[])?;
            quantize_with(&x, Format::E4m3, Block::Tensor, &before, Some(&mut amax))?;
            assert_eq!(amax.to_vec::<f32>()?, [3.0]);
        }
        Ok(())
    });
}

/// 2.3 billion elements: offsets must not wrap at 32 bits.
#[test]
#[ignore = "a long sweep"]
fn a_tensor_larger_than_any_gpu_buffer_is_right() {
    let shape @ [rows, cols] = [65_536, 34_816];
    for device in &common::every_backend()[1..] {
        let mut values = vec![samebits::bf16::ZERO; rows * cols];
        values[rows * cols - 1] = samebits::bf16::from_f32(-500.0);
        let x = device.tensor(&values, &shape).unwrap();
        drop(values);
        let quantized = quantize(&x, Scheme::MXFP8).unwrap();
        for (tensor, last) in [(quantized.codes(), 0xF8), (quantized.scale(), 128)] {
            let bytes = tensor.to_bytes().unwrap();
            assert!(
                bytes[bytes.len() - 1] == last
                    && bytes[..bytes.len() - 1].iter().all(|&byte| byte == 0)
            );
        }
    }
}
