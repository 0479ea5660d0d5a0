//! Every kernel compiles on a Vulkan driver, through wgpu. `scripts/compilers.sh` runs this on Mesa's
//! drivers with a faked card, on which nothing can run.

use pollster::block_on;
use samebits_shaders::Kernel;

/// The adapter whose name has `wanted` in it.
fn adapter(wanted: &str) -> wgpu::Adapter {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.backends = wgpu::Backends::VULKAN;
    // As in the backend. A debug build's default would add names and source to the SPIR-V.
    descriptor.flags = wgpu::InstanceFlags::empty();
    let found =
        block_on(wgpu::Instance::new(descriptor).enumerate_adapters(wgpu::Backends::VULKAN));
    let names: Vec<_> = found.iter().map(|adapter| adapter.get_info().name).collect();
    let index = names.iter().position(|name| name.contains(wanted));
    found[index.unwrap_or_else(|| panic!("no adapter is {wanted}; there are {names:?}"))].clone()
}

/// Success is machine code in the pipeline's cache, so a driver cannot pass by putting the work off. One
/// that `is_listed` prints that code instead.
fn compile(device: &wgpu::Device, source: String, is_listed: bool) -> Result<(), String> {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
    let scopes = [Validation, Internal, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let empty = wgpu::PipelineCacheDescriptor { label: None, data: None, fallback: false };
    // SAFETY: no data is passed in.
    let cache = unsafe { device.create_pipeline_cache(&empty) };
    let cached_bytes = || cache.get_data().map_or(0, |data| data.len());
    let before = cached_bytes();
    let source = wgpu::ShaderSource::Wgsl(source.into());
    let module = device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
    let _pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &module,
        entry_point: Some("main"),
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: Some(&cache),
    });
    match scopes.into_iter().rev().fold(None, |first, scope| first.or(block_on(scope.pop()))) {
        Some(error) => Err(error.to_string()),
        None if !is_listed && cached_bytes() <= before => Err("the driver gave no code".into()),
        None => Ok(()),
    }
}

#[test]
fn every_kernel_compiles() {
    let wanted = std::env::var("SAMEBITS_ADAPTER").expect("scripts/compilers.sh names the adapter");
    let adapter = adapter(&wanted);
    let info = adapter.get_info();
    let compiler = format!("{}, {}", info.name.trim(), info.driver_info);
    let descriptor = wgpu::DeviceDescriptor {
        required_features: wgpu::Features::SUBGROUP | wgpu::Features::PIPELINE_CACHE,
        ..Default::default()
    };
    let (device, _queue) = block_on(adapter.request_device(&descriptor))
        .unwrap_or_else(|error| panic!("{compiler} cannot be opened: {error}"));

    let (mut kernels, only) = (Kernel::all(), std::env::var("SAMEBITS_KERNEL").ok());
    kernels.retain(|(kernel, _)| only.as_ref().is_none_or(|it| *it == format!("{kernel:?}")));
    assert!(!kernels.is_empty(), "no kernel is {only:?}");
    let compiled = kernels.iter().filter(|&&(kernel, form)| {
        // Said first, since a driver may crash.
        println!("compiling {kernel:?}, {form}");
        compile(&device, kernel.source(form), only.is_some())
            .inspect_err(|error| eprintln!("{compiler}: {kernel:?}, {form} is refused: {error}"))
            .is_ok()
    });
    let compiled = compiled.count();
    println!("{compiler}: {compiled} of {} kernels compile", kernels.len());
    assert_eq!(compiled, kernels.len(), "{compiler}");
}
