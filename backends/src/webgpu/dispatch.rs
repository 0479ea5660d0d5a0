//! What a submission is made of, and its encoding as wgpu commands.

use samebits_shaders::constants::BATON_BINDING;
use samebits_shaders::{MAX_BINDINGS, Params};

use super::pool::Window;

/// How many workgroups a dispatch has.
pub(super) enum Groups {
    Known([usize; 3]),
    /// As many as an earlier kernel wrote here, and at least one.
    Indirect(wgpu::Buffer),
}

impl Groups {
    /// The last that is sure to run.
    pub fn last(&self) -> [u32; 3] {
        match self {
            Self::Known(counts) => counts.map(|count| count as u32 - 1),
            Self::Indirect(_) => [0; 3],
        }
    }
}

pub(super) struct Dispatch {
    pub pipeline: wgpu::ComputePipeline,
    pub windows: Vec<Window>,
    pub groups: Groups,
}

impl Dispatch {
    /// Its `Params` are at this offset of `inbox`.
    pub fn encode(
        &self,
        device: &wgpu::Device,
        pass: &mut wgpu::ComputePass<'_>,
        (inbox, params_offset): (&wgpu::Buffer, usize),
        baton: &wgpu::TextureView,
    ) {
        let entry = |slot: usize, buffer, offset: usize, bytes: usize| wgpu::BindGroupEntry {
            binding: slot as u32,
            resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer,
                offset: offset as u64,
                size: wgpu::BufferSize::new(bytes as u64),
            }),
        };
        let baton = wgpu::BindGroupEntry {
            binding: BATON_BINDING,
            resource: wgpu::BindingResource::TextureView(baton),
        };
        let windows = self.windows.iter().enumerate();
        let entries: Vec<_> = windows
            .map(|(slot, Window { buffer, bytes })| entry(slot, buffer, bytes.start, bytes.len()))
            .chain([entry(MAX_BINDINGS, inbox, params_offset, size_of::<Params>()), baton])
            .collect();
        let layout = self.pipeline.get_bind_group_layout(0);
        let group = wgpu::BindGroupDescriptor { label: None, layout: &layout, entries: &entries };

        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &device.create_bind_group(&group), &[]);
        match &self.groups {
            Groups::Known([x, y, z]) => pass.dispatch_workgroups(*x as u32, *y as u32, *z as u32),
            Groups::Indirect(buffer) => pass.dispatch_workgroups_indirect(buffer, 0),
        }
    }
}
