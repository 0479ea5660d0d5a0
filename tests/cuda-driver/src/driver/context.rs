//! Primary contexts, the objects they own, and each thread's stack of current contexts.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::device::primary_context;
use super::graph::{Executable, Graph};
use super::timeline::timeline;
use super::{Handle, Out, Outcome, Status, complain, driver, entry, give};
use crate::chip::Chip;
use crate::config::Config;
use crate::fault::Kind;
use crate::memory::{Memory, lock};
use crate::ptx::Module;

const MAX_NESTING: usize = 32;

#[derive(Clone)]
pub enum Object {
    Pool,
    Graph(Arc<Graph>),
    Executable(Arc<Executable>),
    /// With the handles of its kernels, in order.
    Module(Arc<Module>, Vec<Handle>),
    Function {
        module: Arc<Module>,
        index: usize,
        max_dynamic_shared: u32,
    },
}

#[derive(Default)]
struct State {
    retains: u32,
    objects: HashMap<Handle, Object>,
    /// A kernel's fault. It stays unseen until a synchronising call, and then fails every call.
    fault: Option<Status>,
    fault_is_seen: bool,
}

pub struct Context {
    pub chip: &'static Chip,
    pub memory: Memory,
    pub handle: Handle,
    state: Mutex<State>,
}

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

thread_local! {
    /// The top comes first, and zeros follow the bottom. With no destructor, it still works while a
    /// thread's other locals are dropped.
    static STACK: Cell<[Handle; MAX_NESTING]> = const { Cell::new([0; MAX_NESTING]) };
}

fn context_named(handle: Handle) -> Outcome<&'static Context> {
    driver()?.contexts.iter().find(|context| context.handle == handle).ok_or(Status::InvalidContext)
}

/// The calling thread's context, if it is usable.
pub fn current() -> Outcome<&'static Context> {
    let context = context_named(STACK.get()[0])?;
    match *lock(&context.state) {
        State { retains: 0, .. } => Err(Status::ContextIsDestroyed),
        State { fault: Some(status), fault_is_seen: true, .. } => Err(status),
        _ => Ok(context),
    }
}

impl Context {
    pub fn new(chip: &'static Chip, config: &Config) -> Self {
        let memory = Memory::new(config.memory, config.host_memory);
        Self { chip, memory, handle: new_handle(), state: Mutex::default() }
    }

    pub fn add(&self, object: Object) -> Handle {
        let handle = new_handle();
        lock(&self.state).objects.insert(handle, object);
        handle
    }

    /// Looks at an object. `visit` returns `None` for the wrong kind.
    pub fn with<T>(
        &self,
        handle: Handle,
        visit: impl FnOnce(&mut Object) -> Option<T>,
    ) -> Outcome<T> {
        lock(&self.state).objects.get_mut(&handle).and_then(visit).ok_or(Status::InvalidHandle)
    }

    pub fn check(&self, handle: Handle, kind: &Object) -> Outcome {
        self.with(handle, |object| {
            (std::mem::discriminant(object) == std::mem::discriminant(kind)).then_some(())
        })
    }

    pub fn remove(&self, handle: Handle) {
        lock(&self.state).objects.remove(&handle);
    }

    pub fn has_faulted(&self) -> bool {
        lock(&self.state).fault.is_some()
    }

    pub fn record_fault(&self, status: Status) {
        lock(&self.state).fault.get_or_insert(status);
    }

    /// Records a fault outside a kernel. Only the first is printed, since the others may follow from it.
    pub fn report(&self, kind: Kind, detail: &str) {
        if !self.has_faulted() {
            complain(format_args!("{}: {detail}", kind.name()));
            self.record_fault(kind.into());
        }
    }

    /// Waits for all its work.
    pub fn synchronise(&self) -> Outcome {
        timeline().finish_all(self);
        self.notice_fault()
    }

    pub fn notice_fault(&self) -> Outcome {
        let mut state = lock(&self.state);
        state.fault_is_seen = state.fault.is_some();
        state.fault.map_or(Ok(()), Err)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(handle: Out<Handle>, device: i32) -> u32 {
    entry(|| {
        let context = primary_context(device)?;
        give(handle, context.handle)?;
        lock(&context.state).retains += 1;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> u32 {
    entry(|| {
        let context = primary_context(device)?;
        // The timeline is always locked first.
        let (mut timeline, mut state) = (timeline(), lock(&context.state));
        state.retains = state.retains.checked_sub(1).ok_or(Status::InvalidContext)?;
        if state.retains == 0 {
            *state = State::default();
            context.memory.free_all();
            timeline.forget(context);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) -> u32 {
    entry(|| {
        give(flags, 0)?;
        give(active, i32::from(lock(&primary_context(device)?.state).retains > 0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(handle: Out<Handle>) -> u32 {
    entry(|| driver().and_then(|_| give(handle, STACK.get()[0])))
}

fn pop() -> Handle {
    let mut stack = STACK.get();
    let top = std::mem::take(&mut stack[0]);
    stack.rotate_left(1);
    STACK.set(stack);
    top
}

fn push(context: &Context) -> Outcome {
    let mut stack = STACK.get();
    stack.rotate_right(1);
    if std::mem::replace(&mut stack[0], context.handle) != 0 {
        return Err(
            Status::OutOfMemory.because(format!("more than {MAX_NESTING} contexts are pushed"))
        );
    }
    STACK.set(stack);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(handle: Handle) -> u32 {
    entry(|| {
        driver()?;
        let context = (handle != 0).then(|| context_named(handle)).transpose()?;
        pop();
        context.map_or(Ok(()), push)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(handle: Handle) -> u32 {
    entry(|| push(context_named(handle)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(handle: Out<Handle>) -> u32 {
    entry(|| {
        let context = context_named(pop())?;
        if handle.is_some() { give(handle, context.handle) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> u32 {
    entry(|| {
        let context = current()?;
        timeline().check_none_capturing(context.handle)?;
        timeline().check_safe("cuCtxSynchronize")?;
        context.synchronise()
    })
}
