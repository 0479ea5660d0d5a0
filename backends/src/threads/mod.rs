//! Deals tasks out to threads. The caller is always one of them, so small jobs wake nobody.

pub mod openmp;
mod pool;

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use samebits_core::Result;
use samebits_core::host::lock;

use self::openmp::OpenMp;
pub(crate) use self::pool::Pool;

thread_local! {
    /// Whether this thread is in a task. It does the tasks that arise there by itself.
    static IS_BUSY: Cell<bool> = const { Cell::new(false) };
}

enum Team {
    OpenMp(&'static OpenMp),
    Pool(Pool),
}

/// With its size, unless this thread is to work alone.
fn team() -> Option<(Team, usize)> {
    if IS_BUSY.get() {
        return None;
    }
    if let Some((runtime, size)) = OpenMp::shared() {
        return Some((Team::OpenMp(runtime), size));
    }
    // Only a forked child can fail here, since opening the device has started the pool.
    Pool::started().ok().map(|pool| (Team::Pool(pool), pool.size())).filter(|&(_, size)| size > 1)
}

/// How many threads would share this thread's tasks.
pub(crate) fn count() -> usize {
    team().map_or(1, |(_, size)| size)
}

/// One thread's next task, on a cache line of its own.
#[repr(align(128))]
struct Cursor(AtomicUsize);

/// Does all tasks, in any order. Each thread starts on its own stretch of them, so that it finds in its
/// cache what it wrote in the op before, and then helps the others.
pub fn each<T: Send>(tasks: impl IntoIterator<Item = T>, work: impl Fn(T) + Sync) {
    let mut tasks = tasks.into_iter().peekable();
    let Some(first) = tasks.next() else { return };
    let team = tasks.peek().and_then(|_| team());
    let tasks = std::iter::once(first).chain(tasks);
    let work: &(dyn Fn(T) + Sync) = &work;
    let Some((team, size)) = team else { return tasks.for_each(work) };
    let tasks = Vec::from_iter(tasks.map(|task| Mutex::new(Some(task))));
    share(&team, size, tasks.len(), &|index| {
        let task = lock(&tasks[index]).take();
        task.into_iter().for_each(work);
    });
}

fn share(team: &Team, size: usize, count: usize, work: &(dyn Fn(usize) + Sync)) {
    struct Busy(bool);
    impl Drop for Busy {
        fn drop(&mut self) {
            IS_BUSY.set(self.0);
        }
    }
    let seats = size.min(count);
    let start = |seat: usize| seat * count / seats;
    let cursors = Vec::from_iter((0..seats).map(|seat| Cursor(start(seat).into())));
    let member = |own: usize| {
        let _busy = Busy(IS_BUSY.replace(true));
        for seat in (own..own + seats).map(|seat| seat % seats).take_while(|_| own < seats) {
            let next = || cursors[seat].0.fetch_add(1, Ordering::Relaxed);
            std::iter::repeat_with(next).take_while(|&it| it < start(seat + 1)).for_each(work);
        }
    };
    match team {
        Team::OpenMp(runtime) => runtime.run(size, &member),
        Team::Pool(pool) => pool.run(seats, &member),
    }
}

/// The same for work that can fail. It gives one of the errors.
pub(crate) fn try_each<T: Send>(
    tasks: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let outcome = Mutex::new(Ok(()));
    each(tasks, |task| {
        if let Err(error) = work(task) {
            *lock(&outcome) = Err(error);
        }
    });
    std::mem::replace(&mut *lock(&outcome), Ok(()))
}

/// Calls `work` on each chunk of `len` elements, with its number. A task has `per_task` chunks.
pub(crate) fn each_chunk<T: Send>(
    out: &mut [T],
    [len, per_task]: [usize; 2],
    work: impl Fn(usize, &mut [T]) + Sync,
) {
    each(out.chunks_mut(len * per_task).enumerate(), |(task, out)| {
        (task * per_task..).zip(out.chunks_mut(len)).for_each(|(index, out)| work(index, out));
    });
}
