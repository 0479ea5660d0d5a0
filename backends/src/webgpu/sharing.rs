//! A device that the caller has opened, and copies between its buffers and ours.

use std::ops::Range;

use samebits_core::{Buffer, Error, Input, Result, ensure};
use wgpu::BufferUsages;

use super::context::Context;
use super::pool::{Lease, Window};
use super::{Options, WebGpu, adapters};

impl WebGpu {
    /// Runs on the caller's device, whose handlers for errors stay as they are.
    pub fn borrowing(
        adapter: &wgpu::Adapter,
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        options: Options,
    ) -> Result<Self> {
        let adapter = adapters::describe((0, adapter.clone()));
        let mut context = Context::on(&adapter, device.clone(), queue.clone(), options)?;
        // The caller has chosen the shader compiler, and wgpu does not say which. So no verdict is kept.
        context.pipelines.cache.folder = None;
        Self::with(context, options)
    }

    /// Fills `to` from a buffer of the caller's, from byte `offset` on.
    pub fn import(&self, from: &wgpu::Buffer, offset: u64, to: &mut Buffer) -> Result<()> {
        self.exchange(to.storage()?, 0..to.bytes(), from, offset, BufferUsages::COPY_SRC)
    }

    /// Copies elements to a buffer of the caller's, from byte `offset` on.
    pub fn export(&self, from: Input<'_>, to: &wgpu::Buffer, offset: u64) -> Result<()> {
        self.exchange(from.buffer.storage()?, from.byte_range(), to, offset, BufferUsages::COPY_DST)
    }

    fn exchange(
        &self,
        ours: &Lease,
        bytes: Range<usize>,
        theirs: &wgpu::Buffer,
        mut offset: u64,
        usage: BufferUsages,
    ) -> Result<()> {
        let (len, size) = (bytes.len() as u64, theirs.size());
        ensure!(
            theirs.usage().contains(usage),
            Option,
            "the wgpu buffer lacks the usage {usage:?}"
        );
        ensure!(
            (len | offset).is_multiple_of(4) && offset.saturating_add(len) <= size,
            Shape,
            "{len} bytes at {offset} of a wgpu buffer of {size}; both must be multiples of 4, and fit"
        );
        // Our work goes first and apart, so that a bad buffer cannot take it down with the copy.
        let mut stream = self.stream()?;
        stream.submit_with(|_| ())?;
        let Context { device, queue, .. } = &*self.context;
        let copied = self.context.call(|| {
            let mut encoder = device.create_command_encoder(&Default::default());
            for Window { buffer, bytes } in ours.windows(bytes) {
                let (start, len) = (bytes.start as u64, bytes.len() as u64);
                if usage == BufferUsages::COPY_SRC {
                    encoder.copy_buffer_to_buffer(theirs, offset, &buffer, start, len);
                } else {
                    encoder.copy_buffer_to_buffer(&buffer, start, theirs, offset, len);
                }
                offset += len;
            }
            queue.submit([encoder.finish()]);
        });
        copied.map_err(|error| match error {
            Error::Device(cause) => {
                Error::Option(format!("the wgpu buffer cannot be used: {cause}"))
            }
            other => other,
        })
    }
}
