//! The one order in which a device's work runs. Dispatches gather here, over many ops, and are submitted
//! together when a result is read or a budget is spent.
//!
//! Fills and small uploads are dispatches too. So each step hands on the baton of `launch/entry.wgsl`, and
//! a submission is one pass, which takes a handful of the 4,096 command buffers that Metal allows.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;
use samebits_core::{Error, Result, Traffic};
use samebits_shaders::constants::STATUS_WORDS;
use samebits_shaders::{Kernel, Params};
use wgpu::BufferUsages;

use super::admission::Variant;
use super::budget;
use super::context::{Context, STORAGE, Wait, buffer_size};
use super::dispatch::{Dispatch, Groups};
use super::flight::Flight;
use super::gemm::Bounds;
use super::inbox::{self, Inbox};
use super::pipelines::BATON_FORMAT;
use super::pool::{Lease, Pool, Window};

pub(super) const STATUS_BYTES: usize = STATUS_WORDS as usize * 4;

/// About what the host holds for a dispatch until it has run: its `Params`, its bind group and its commands.
const DISPATCH_BYTES: usize = 8 << 10;

/// What a device has been asked for since it was opened. Trials count only as pipelines.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Submissions to its queue.
    pub submissions: u64,
    /// Buffers that the pool could not supply.
    pub new_buffers: u64,
    /// Launches of the kernels that move octets.
    pub aligned_launches: u64,
    /// Compiled kernels.
    pub pipelines: usize,
    /// What the pool holds now.
    pub kept_bytes: u64,
}

/// What waits to be submitted.
#[derive(Default)]
struct Backlog {
    /// Each with the offset of its `Params` in the inbox.
    dispatches: Vec<(Dispatch, usize)>,
    work: f64,
    /// The bytes of the uploads that go round the inbox.
    large_uploads: usize,
}

pub(super) struct Stream {
    context: Arc<Context>,
    pub pool: Pool,
    pub inbox: Inbox,
    /// The words 0, 1.0 and 0, which stand in for optional inputs.
    pub constants: Lease,
    /// What all tensors without elements share.
    pub nothing: Lease,
    /// Where kernels record a bad label or scale, and where the baton is read.
    pub status: Lease,
    /// Those of the last GEMM.
    pub bounds: Option<Bounds>,
    baton: wgpu::TextureView,
    /// What the baton will hold once all dispatches so far have run.
    ticket: u32,
    /// Drawn at random. A new staging buffer may hold what another stream left there, at the same ticket.
    mark: u32,
    backlog: Backlog,
    in_flight: Flight<wgpu::SubmissionIndex>,
    counts: Counts,
    pub traffic: Traffic,
    failure: Option<Error>,
}

impl Stream {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let (pool, words) = (Pool::default(), [0, 1.0f32.to_bits(), 0]);
        let lease = |bytes, usage| {
            context.create_buffer(bytes, usage).map(|buffer| pool.lease(vec![buffer]))
        };
        let inbox = Inbox::new(lease(inbox::BYTES, STORAGE | BufferUsages::UNIFORM)?);
        let (constants, status) =
            (lease(size_of_val(&words), STORAGE)?, lease(STATUS_BYTES, STORAGE)?);
        let nothing = lease(0, STORAGE)?;
        let baton = context.call(|| {
            context.queue.write_buffer(constants.first(), 0, bytemuck::bytes_of(&words));
            let texture = context.device.create_texture(&wgpu::TextureDescriptor {
                label: None,
                size: wgpu::Extent3d::default(),
                mip_level_count: 1,
                sample_count: 1,
                dimension: wgpu::TextureDimension::D2,
                format: BATON_FORMAT,
                usage: wgpu::TextureUsages::STORAGE_BINDING,
                view_formats: &[],
                texture_binding_view_dimension: None,
            });
            texture.create_view(&Default::default())
        })?;
        Ok(Self {
            context,
            pool,
            inbox,
            constants,
            nothing,
            status,
            bounds: None,
            baton,
            ticket: 0,
            mark: RandomState::new().hash_one(()) as u32,
            backlog: Backlog::default(),
            in_flight: Flight::new(),
            counts: Counts::default(),
            traffic: Traffic::default(),
            failure: None,
        })
    }

    pub fn ensure_sound(&self) -> Result<()> {
        self.context.call(|| ())?;
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Ops that have already returned are lost or in doubt, so every later call fails too.
    pub fn give_up(&mut self, error: Error) -> Error {
        self.failure.get_or_insert(error).clone()
    }

    pub fn counts(&self) -> Counts {
        Counts {
            pipelines: self.context.pipelines.count(),
            kept_bytes: self.pool.kept_bytes(),
            ..self.counts
        }
    }

    /// A buffer with unspecified contents.
    pub fn buffer(&mut self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        if let Some(buffer) = self.pool.take(buffer_size(bytes), usage) {
            return Ok(buffer);
        }
        if self.pool.has_dropped_much() {
            self.drain()?;
        }
        let buffer = self.with_room(|context| context.create_buffer(bytes, usage))?;
        self.counts.new_buffers += 1;
        Ok(buffer)
    }

    /// As many as so many bytes take.
    pub fn lease(&mut self, bytes: usize, usage: BufferUsages) -> Result<Lease> {
        self.with_room(|context| context.ensure_room(bytes))?;
        let size = self.context.piece_bytes;
        let pieces = (0..bytes.max(1))
            .step_by(size)
            .map(|start| self.buffer(size.min(bytes - start), usage));
        let pieces = pieces.collect::<Result<_>>()?;
        Ok(self.pool.lease(pieces))
    }

    /// Tries again after freeing all that can be freed.
    fn with_room<T>(&mut self, allocate: impl Fn(&Context) -> Result<T>) -> Result<T> {
        match allocate(&self.context) {
            Err(Error::OutOfMemory(_)) => {
                self.pool.release_all();
                self.drain()?;
                allocate(&self.context)
            }
            allocated => allocated,
        }
    }

    /// Copies whole words from the host. They travel with the inbox, which the baton vouches for.
    pub fn write(&mut self, words: &[u8], to: &Window) -> Result<()> {
        // wgpu writes before the next submission's dispatches, which may use the buffer's old contents.
        self.submit()?;
        self.backlog.large_uploads += words.len();
        self.context
            .call(|| self.context.queue.write_buffer(&to.buffer, to.bytes.start as u64, words))
    }

    /// Where the next dispatches find `bytes` in the inbox. Zeros fill up the last word.
    pub fn post(&mut self, bytes: &[u8]) -> Result<Range<usize>> {
        self.make_room(bytes.len())?;
        Ok(self.inbox.append(bytes))
    }

    fn make_room(&mut self, bytes: usize) -> Result<()> {
        if self.inbox.has_room(bytes) { Ok(()) } else { self.submit() }
    }

    /// Accounts for work that is about to be added, after submitting what it does not fit beside.
    pub fn reserve(&mut self, work: f64) -> Result<()> {
        if self.backlog.work + work > budget::SUBMISSION {
            self.submit()?;
        }
        self.backlog.work += work;
        Ok(())
    }

    pub fn dispatch(
        &mut self,
        kernel: Kernel,
        dispatch: Dispatch,
        params: Params,
        work: f64,
    ) -> Result<()> {
        self.make_room(size_of::<Params>())?;
        self.reserve(work)?;
        self.traffic.launches += 1;
        self.counts.aligned_launches += u64::from(kernel.moves_octets());
        self.push(kernel, dispatch, params);
        Ok(())
    }

    fn push(&mut self, kernel: Kernel, dispatch: Dispatch, mut params: Params) {
        (params.ticket, params.last_group) = (self.ticket, dispatch.groups.last());
        self.ticket = self.ticket.wrapping_add((!kernel.is_baseline()).into());
        let posted = self.inbox.append(bytemuck::bytes_of(&params));
        self.backlog.dispatches.push((dispatch, posted.start));
    }

    /// Hands what has gathered to the device, without waiting for it.
    pub fn submit(&mut self) -> Result<()> {
        let is_idle = self.inbox.unsent_bytes() == 0 && self.backlog.large_uploads == 0;
        if is_idle { Ok(()) } else { self.submit_with(|_| ()).map(drop) }
    }

    /// The same, with the seal and then `after` at its end. Returns the word that the seal should write.
    pub fn submit_with(&mut self, after: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<u32> {
        let pipeline = self.context.pipeline(Variant::plain(Kernel::Seal))?;
        let windows = self.status.windows(0..STATUS_BYTES).collect();
        let mut params = Params::zeroed();
        params.args[0] = self.mark;
        self.push(
            Kernel::Seal,
            Dispatch { pipeline, windows, groups: Groups::Known([1; 3]) },
            params,
        );

        let Context { device, queue, .. } = &*self.context;
        let Backlog { dispatches, large_uploads, .. } = std::mem::take(&mut self.backlog);
        let held = large_uploads + self.inbox.unsent_bytes() + dispatches.len() * DISPATCH_BYTES;
        let submitted = self.context.call(|| {
            self.inbox.send(queue);
            let mut encoder = device.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for (dispatch, offset) in &dispatches {
                dispatch.encode(
                    device,
                    &mut pass,
                    (self.inbox.buffer.first(), *offset),
                    &self.baton,
                );
            }
            drop(pass);
            after(&mut encoder);
            queue.submit([encoder.finish()])
        });
        drop(dispatches);
        self.counts.submissions += 1;
        let index = submitted.map_err(|error| match error {
            Error::DeviceLost(_) => error,
            other => self.give_up(self.context.lost(&other.to_string())),
        })?;

        let awaited = index.into_iter().find_map(|index| self.in_flight.add(index, held));
        self.traffic.waits += u64::from(awaited.is_some());
        self.context.poll(awaited.map_or(Wait::No, Wait::For)).map(|()| self.ticket ^ self.mark)
    }

    /// Before a wait for all that is in flight.
    pub fn begin_wait(&mut self) {
        self.in_flight = Flight::new();
        self.pool.forget_dropped();
        self.traffic.waits += 1;
    }

    /// Submits, and waits until all of it has run.
    pub fn drain(&mut self) -> Result<()> {
        self.submit()?;
        self.begin_wait();
        self.context.poll(Wait::ForAll)
    }
}
