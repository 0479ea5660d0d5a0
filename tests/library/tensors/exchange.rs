//! The ways into and out of a tensor: text, files, typed slices, and the caller's wgpu buffers.

use samebits::nn::{Generator, LayerOptions, Linear, Pass};
use samebits::recipe::DelayedScaling;
use samebits::{CastOptions, DType, F8E4M3, F8E5M2, Format, Result, Tensor, cast, decode};

use super::counting;
use crate::common::{cpu, reference};

#[test]
fn printing_shows_values_and_only_the_ends_of_large_tensors() -> Result<()> {
    let device = cpu();
    let x = device.tensor(&[0.3f32, -20.0, f32::NAN, 1e-9], &[2, 2])?;
    assert_eq!(x.to_string(), "[[  0.3, -20.0],\n [  NaN,  1e-9]]");
    let codes = cast(&x.narrow(0, 0, 1)?, Format::E4m3, &CastOptions::default())?;
    assert_eq!(format!("{codes} {codes:.1}"), "[[0.3125,  -20.0]] [[  0.3, -20.0]]");
    assert_eq!(
        device.tensor(&[true, false], &[2, 1, 1])?.to_string(),
        "[[[ true]],\n\n [[false]]]"
    );
    assert_eq!(device.tensor(&[i64::MIN], &[])?.to_string(), "-9223372036854775808");
    let huge = counting(&device, &[7]).to(DType::I8).eval()?.broadcast_to(&[1 << 30, 7])?;
    let rows = ["[0, 1, 2, ..., 4, 5, 6]"; 3].join(",\n ");
    assert_eq!(huge.to_string(), format!("[{rows},\n ...,\n {rows}]"));
    assert_eq!(x.narrow(1, 0, 0)?.to_string(), "Tensor(f32 [2, 0] on cpu)");
    Ok(())
}

#[test]
fn printing_leaves_a_fault_for_the_next_read() -> Result<()> {
    let x = counting(&cpu(), &[2]);
    let y = x.gather(0, x.device().tensor(&[2i64], &[1])?).eval()?;
    assert_eq!(x.to_string(), "<the index 2 is outside an axis of length 2>");
    assert_eq!(y.to_vec::<f32>(), Err(samebits::Error::IndexOutOfRange { index: 2, len: 2 }));
    assert_eq!(x.to_string(), "[0.0, 1.0]");
    let huge = x.narrow(0, 1, 1)?.broadcast_to(&[1 << 30, 1 << 30])?;
    assert_eq!(huge.to_string().matches("1.0").count(), 36);
    Ok(())
}

#[test]
fn the_float8_crates_slices_go_in_and_come_out() -> Result<()> {
    let (device, options) = (cpu(), CastOptions::default());
    let codes = device.tensor(&[448.0, -0.5].map(F8E4M3::from_f32), &[2])?;
    let values = decode(&codes, DType::F32, &options)?;
    assert_eq!(values.to_vec::<f32>()?, [448.0, -0.5]);
    let wider = cast(&values, Format::E5m2, &options)?.to_vec::<F8E5M2>()?;
    assert_eq!(Vec::from_iter(wider.iter().map(|it| it.to_f32())), [448.0, -0.5]);
    assert!(
        codes.to_vec::<F8E5M2>().unwrap_err().to_string().contains("e4m3 cannot be read as e5m2")
    );
    Ok(())
}

#[test]
fn a_saved_layer_goes_on_with_the_same_bits_on_another_device() -> Result<()> {
    let (folder, recipe) =
        (tempfile::tempdir().unwrap(), DelayedScaling::default().amax_history_len(4));
    let (path, options) = (
        folder.path().join("layer.safetensors"),
        LayerOptions::default().params_dtype(DType::Bf16),
    );
    let (first, second) = (cpu(), reference());
    let mut trained = Linear::new(&first, 8, 4, &options, &mut Generator::new(1))?;
    let mut fresh = Linear::new(&second, 8, 4, &options, &mut Generator::new(2))?;
    let run = |layer: &mut Linear, x: Tensor| {
        layer.forward(&x, &mut Pass::fp8(recipe.clone()))?.0.digest()
    };
    run(&mut trained, (counting(&first, &[3, 8]) * 100).eval()?)?;
    trained.state().update_scales(&recipe.clone().into(), samebits::recipe::Direction::Forward)?;
    samebits::save(&path, &trained.state().tensors()?)?;
    fresh.state().load(samebits::load(&path, &second)?)?;
    assert_eq!(
        run(&mut fresh, counting(&second, &[3, 8]))?,
        run(&mut trained, counting(&first, &[3, 8]))?
    );

    let others = [
        ("flags", first.tensor(&[true, false], &[2])?),
        ("view", first.tensor(&[1i16, 2, 3, -4], &[2, 2])?.transpose()?),
    ];
    samebits::save(&path, &others.map(|(name, tensor)| (name.into(), tensor)).into())?;
    let loaded = samebits::load(&path, &second)?;
    assert_eq!(
        (loaded["flags"].to_vec()?, loaded["view"].to_vec()?),
        (vec![true, false], vec![1i16, 3, 2, -4])
    );

    std::fs::write(&path, "my notes").unwrap();
    assert!(samebits::save(&path, &loaded).unwrap_err().to_string().contains("layer.safetensors"));
    assert_eq!(std::fs::read(&path).unwrap(), b"my notes");
    Ok(())
}

#[cfg(feature = "wgpu")]
#[test]
fn the_callers_wgpu_device_and_buffers_serve_and_keep_their_handlers() -> Result<()> {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use pollster::block_on;
    use samebits::wgpu::{self, BufferUsages};

    let instance =
        wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = block_on(instance.request_adapter(&Default::default())).unwrap();
    let (gpu, queue) = block_on(adapter.request_device(&Default::default())).unwrap();
    let errors = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&errors);
    gpu.on_uncaptured_error(Arc::new(move |_| _ = counter.fetch_add(1, Ordering::Relaxed)));
    let buffer = |usage| {
        gpu.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 32,
            usage,
            mapped_at_creation: false,
        })
    };
    let (input, output) = (
        buffer(BufferUsages::COPY_SRC | BufferUsages::COPY_DST),
        buffer(BufferUsages::COPY_DST | BufferUsages::MAP_READ),
    );
    queue.write_buffer(&input, 8, bytemuck::cast_slice(&[1f32, 2., 3., 4.]));

    let device = samebits::Device::from_wgpu(&adapter, &gpu, &queue)?;
    let x = device.tensor_from_wgpu(&input, 8, DType::F32, &[2, 2])?;
    queue.write_buffer(&input, 8, &[0; 16]);
    let y = (&x * &x).eval()?;

    let gone = buffer(BufferUsages::COPY_DST);
    gone.destroy();
    let mistakes = [
        (y.copy_to_wgpu(&gone, 0), "cannot be used"),
        (y.copy_to_wgpu(&output, 20), "16 bytes at 20"),
        (device.tensor_from_wgpu(&output, 0, DType::F32, &[1]).map(drop), "COPY_SRC"),
        (counting(&cpu(), &[1]).copy_to_wgpu(&output, 0), "cpu"),
    ];
    for (result, cause) in mistakes {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }

    y.transpose()?.copy_to_wgpu(&output, 4)?;
    output.map_async(wgpu::MapMode::Read, .., Result::unwrap);
    gpu.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    let found: Vec<f32> = bytemuck::pod_collect_to_vec(&output.get_mapped_range(..).unwrap());
    assert_eq!(found, [0., 1., 9., 4., 16., 0., 0., 0.]);
    assert_eq!(errors.load(Ordering::Relaxed), 0);
    queue.write_buffer(&input, 64, &[0; 4]);
    assert_eq!(errors.load(Ordering::Relaxed), 1);
    Ok(())
}
