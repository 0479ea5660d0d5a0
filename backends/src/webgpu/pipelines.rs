//! Compiles each kernel on first use, and keeps it: in memory, and on disk where the driver hands out
//! its code. Vulkan's do. Metal and Direct3D keep caches of their own.

use std::collections::HashMap;
use std::sync::Mutex;

use samebits_core::Result;
use samebits_core::host::lock;
use samebits_shaders::constants::BATON_BINDING;
use samebits_shaders::{Fallback, MAX_BINDINGS};
use wgpu::{BindingType, BufferBindingType};

use super::admission::Variant;
use super::context::Context;
use crate::cache::Cache;

pub(super) const BATON_FORMAT: wgpu::TextureFormat = wgpu::TextureFormat::R32Uint;

pub(super) struct Pipelines {
    pub cache: Cache,
    /// All that decides what becomes of a source: the adapter, its driver, and how wgpu drives it.
    pub identity: String,
    /// Lets a test play a driver that rewrites shaders.
    pub rewrite: fn(String) -> String,
    fallback: Fallback,
    compiled: Mutex<HashMap<Variant, wgpu::ComputePipeline>>,
}

impl Pipelines {
    pub fn of(adapter: &wgpu::Adapter) -> Self {
        // Metal names no driver: its compiler comes with the system.
        let system = sysinfo::System::os_version();
        let (info, features) = (adapter.get_info(), adapter.features());
        let options = wgpu::BackendOptions::from_env_or_default();
        Self {
            cache: Cache::named_by("SAMEBITS_WGSL_CACHE"),
            identity: format!("{info:?} {features:?} {options:?} {system:?}"),
            rewrite: std::convert::identity,
            // lavapipe runs both sides of every branch.
            fallback: if info.name.starts_with("llvmpipe") {
                Fallback::Looped
            } else {
                Fallback::Straight
            },
            compiled: Mutex::default(),
        }
    }

    pub fn count(&self) -> usize {
        lock(&self.compiled).len()
    }

    pub fn source(&self, variant: Variant) -> String {
        (self.rewrite)(variant.kernel.source_with(variant.form, self.fallback))
    }
}

impl Context {
    pub fn pipeline(&self, variant: Variant) -> Result<wgpu::ComputePipeline> {
        let Pipelines { cache, identity, compiled, .. } = &self.pipelines;
        if let Some(pipeline) = lock(compiled).get(&variant) {
            return Ok(pipeline.clone());
        }
        let source = self.pipelines.source(variant);
        let entry = cache.entry("pipelines/code", [&**identity, &source]);
        let kept = entry.read();
        let (pipeline, code) = self.call(|| {
            let descriptor = wgpu::PipelineCacheDescriptor {
                label: None,
                data: kept.as_deref(),
                fallback: true,
            };
            let hands_out_code = self.device.features().contains(wgpu::Features::PIPELINE_CACHE);
            // SAFETY: the data came from `get_data` on this adapter and driver, as its name and checksum show.
            let code =
                hands_out_code.then(|| unsafe { self.device.create_pipeline_cache(&descriptor) });
            (self.compile(variant, source, code.as_ref()), code.and_then(|code| code.get_data()))
        })?;
        if let Some(code) = code.filter(|code| Some(code) != kept.as_ref()) {
            entry.write(&code);
        }
        lock(compiled).insert(variant, pipeline.clone());
        Ok(pipeline)
    }

    fn compile(
        &self,
        variant: Variant,
        source: String,
        cache: Option<&wgpu::PipelineCache>,
    ) -> wgpu::ComputePipeline {
        let label = variant.to_string();
        log::debug!("compiling {label}");
        let entry = |binding: usize, ty| wgpu::BindGroupLayoutEntry {
            binding: binding as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty,
            count: None,
        };
        let buffer =
            |ty| BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
        let storage = variant.kernel.bindings().into_iter().enumerate().map(|(slot, binding)| {
            entry(slot, buffer(BufferBindingType::Storage { read_only: binding.is_read_only() }))
        });
        let baton = BindingType::StorageTexture {
            access: wgpu::StorageTextureAccess::ReadWrite,
            format: BATON_FORMAT,
            view_dimension: wgpu::TextureViewDimension::D2,
        };
        let shared = [
            entry(MAX_BINDINGS, buffer(BufferBindingType::Uniform)),
            entry(BATON_BINDING as usize, baton),
        ];
        let entries: Vec<_> = storage.chain(shared).collect();
        let group = wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries };
        let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&self.device.create_bind_group_layout(&group))],
            ..Default::default()
        });
        let module = self.device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: Some(&label),
            source: wgpu::ShaderSource::Wgsl(source.into()),
        });
        self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(&label),
            layout: Some(&layout),
            module: &module,
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                // Kernels write their workgroup memory before they read it.
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache,
        })
    }
}
