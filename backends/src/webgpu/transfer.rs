//! Copies between host and device.

use samebits_core::host::lock;
use samebits_core::op::Read;
use samebits_core::{Error, Result};
use samebits_shaders::constants::{
    FAULT_INDEX, FAULT_LOG2_SCALE, FAULT_TARGET, STATUS_BATON, STATUS_KIND, STATUS_ROW,
    STATUS_VALUE, STATUS_VOCABULARY, STATUS_WORDS,
};
use wgpu::BufferUsages;

use super::WebGpu;
use super::context::Wait;
use super::pool::{Lease, Window};
use super::recorder::Recorder;
use super::stream::STATUS_BYTES;

/// Large tensors move in pieces, so that staging stays bounded.
const CHUNK_BYTES: usize = 32 << 20;
/// A larger upload is worth a submission of its own.
const LARGEST_POSTED_UPLOAD: usize = 64 << 10;

type Status = [u32; STATUS_WORDS as usize];

impl Recorder<'_> {
    /// Copies from the host, and fills the last word up with zeros.
    pub fn write(&mut self, bytes: &[u8], to: &Lease, start: usize) -> Result<()> {
        self.stream.traffic.uploaded += bytes.len() as u64;
        let large = if bytes.len() > LARGEST_POSTED_UPLOAD { bytes.len() & !3 } else { 0 };
        let (mut words, rest) = bytes.split_at(large);
        for first in (start..start + large).step_by(CHUNK_BYTES) {
            for window in to.windows(first..(first + CHUNK_BYTES).min(start + large)) {
                let (now, later) = words.split_at(window.bytes.len());
                self.stream.write(now, &window)?;
                words = later;
            }
        }
        let posted = self.stream.post(rest)?;
        self.move_words((&self.stream.inbox.buffer.clone(), posted), (to, start + large))
    }
}

impl WebGpu {
    /// Each chunk comes with the status words, which are cleared as they are read.
    pub(super) async fn read_back(&self, op: Read<'_>) -> Result<()> {
        self.hold_owed_trials().await?;
        let (context, source) = (&self.context, op.source.buffer.storage::<Lease>()?);
        let (mut start, mut rest) = (op.source.byte_range().start, op.bytes);
        let staged_bytes = STATUS_BYTES + rest.len().min(CHUNK_BYTES) + 8;
        // Not a lease: a read that fails or is abandoned leaves it mapped, and unfit for the pool.
        let staging =
            self.stream()?.buffer(staged_bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        loop {
            let (chunk, later) = rest.split_at_mut(rest.len().min(CHUNK_BYTES));
            let words = start & !3..(start + chunk.len()).next_multiple_of(4);
            let ticket = self.stage(source.windows(words.clone()), chunk.len(), &staging)?;
            let (sender, mapped) = futures_channel::oneshot::channel();
            // Sending fails only if this read has been abandoned.
            context.call(|| {
                staging.map_async(wgpu::MapMode::Read, .., |outcome| drop(sender.send(outcome)))
            })?;
            context.poll(Wait::ForAll)?;
            let unmappable = || context.lost("a result cannot be read back");
            mapped.await.ok().and_then(Result::ok).ok_or_else(unmappable)?;
            let view = staging.get_mapped_range(..).map_err(|_| unmappable())?;
            self.check(bytemuck::pod_read_unaligned(&view[..STATUS_BYTES]), ticket)?;
            chunk.copy_from_slice(&view[STATUS_BYTES + start - words.start..][..chunk.len()]);
            drop(view);
            context.call(|| staging.unmap())?;
            if later.is_empty() {
                self.stream()?.pool.keep(staging);
                return Ok(());
            }
            (start, rest) = (start + chunk.len(), later);
        }
    }

    /// The status goes last, so that it vouches for the copies too. Returns the baton that it should hold.
    fn stage(
        &self,
        windows: impl Iterator<Item = Window>,
        bytes: usize,
        staging: &wgpu::Buffer,
    ) -> Result<u32> {
        let mut stream = self.stream()?;
        stream.traffic.downloaded += bytes as u64;
        stream.begin_wait();
        let status = stream.status.first().clone();
        stream.submit_with(|encoder| {
            let mut offset = STATUS_BYTES as u64;
            for Window { buffer, bytes } in windows {
                encoder.copy_buffer_to_buffer(
                    &buffer,
                    bytes.start as u64,
                    staging,
                    offset,
                    bytes.len() as u64,
                );
                offset += bytes.len() as u64;
            }
            encoder.copy_buffer_to_buffer(&status, 0, staging, 0, STATUS_BYTES as u64);
            encoder.clear_buffer(&status, 0, None);
        })
    }

    fn check(&self, status: Status, ticket: u32) -> Result<()> {
        let word = |index: u32| status[index as usize];
        if word(STATUS_BATON) != ticket {
            // A browser may have reported the cause by now.
            let reported = self.context.call(|| ()).err().map(|error| format!(" ({error})"));
            let reason = format!(
                "it dropped work that it had accepted{}; a driver does that when memory runs out, or when \
                 a watchdog ends a job",
                reported.unwrap_or_default()
            );
            return Err(lock(&self.stream).give_up(self.context.lost(&reason)));
        }
        let value = i64::from(word(STATUS_VALUE + 1)) << 32 | i64::from(word(STATUS_VALUE));
        let (row, len) = (word(STATUS_ROW) as usize, word(STATUS_VOCABULARY) as usize);
        match word(STATUS_KIND) {
            FAULT_LOG2_SCALE => Err(Error::Log2ScaleOutOfRange(value as i32)),
            FAULT_TARGET => Err(Error::TargetOutOfRange { row, target: value, vocabulary: len }),
            FAULT_INDEX => Err(Error::IndexOutOfRange { index: value, len }),
            _ => Ok(()),
        }
    }
}
