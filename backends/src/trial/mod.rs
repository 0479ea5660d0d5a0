//! No GPU kernel's result is trusted until that kernel has matched the reference on this device.
//!
//! A backend names the [`Probe`]s that launch each of its kernels, and asks [`Trials::verdict`] at the one
//! place where it launches. It runs the probes on a twin of itself, so that the user's queued work and
//! faults are left alone, and checks that they did launch the kernel. A refused kernel gives way to a
//! slower one, or else is the error [`Trials::unfit`].

mod attention;
mod bench;
#[cfg(feature = "wgpu")]
mod composed;
#[cfg(feature = "cuda")]
mod fused;
mod indexed;
mod layers;
mod loss;
mod probe;
mod product;
mod scaling;

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::Hash;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use samebits_core::host::lock;
use samebits_core::{Error, Result};

pub(crate) use self::attention::Attending;
pub(crate) use self::bench::read;
#[cfg(feature = "cuda")]
pub(crate) use self::fused::{Fusion, Rows, Scaled};
pub(crate) use self::loss::Stage;
pub(crate) use self::probe::Probe;
pub(crate) use self::product::Product;
pub(crate) use self::scaling::Matrix;
use crate::cache::{Cache, Entry};

/// `Err` says what the kernel got wrong.
pub(crate) type Verdict = std::result::Result<(), String>;

/// The verdicts on the kernels of one device. Passes are kept on disk. A refusal lasts for the process
/// only, so that one bad moment cannot shut a device out for good.
pub(crate) struct Trials<K> {
    cache: Cache,
    /// All that a verdict depends on besides the kernel: the device, its driver and its compiler.
    identity: String,
    verdicts: Mutex<HashMap<K, Verdict>>,
    forgets: AtomicBool,
}

impl<K: Clone + Eq + Hash + Display> Trials<K> {
    pub fn new(cache: Cache, identity: String) -> Self {
        Self { cache, identity, verdicts: Mutex::default(), forgets: false.into() }
    }

    /// From now on, a pass that an earlier process has kept is removed, and must be earned again.
    pub fn forget_kept_passes(&self) {
        self.forgets.store(true, Ordering::Relaxed);
    }

    /// The verdict, if this process has reached one.
    pub fn known(&self, kernel: &K) -> Option<Verdict> {
        lock(&self.verdicts).get(kernel).cloned()
    }

    /// Runs `trial`, unless this `source` has passed these `probes` here before.
    pub async fn verdict(
        &self,
        kernel: &K,
        source: &str,
        probes: &[Probe],
        trial: impl AsyncFnOnce() -> Result<Verdict>,
    ) -> Result<Verdict> {
        let pass = self.entry("trials/passed", &[source, &format!("{probes:?}")]);
        let forgets = self.forgets.load(Ordering::Relaxed);
        if forgets {
            pass.remove();
        }
        let verdict = if !forgets && pass.read().is_some() {
            Ok(())
        } else {
            log::debug!("trying {kernel}");
            trial().await?.inspect(|()| pass.write(kernel.to_string().as_bytes()))
        };
        Ok(lock(&self.verdicts).entry(kernel.clone()).or_insert(verdict).clone())
    }

    /// The same for a kernel that a sound driver may fail. A refusal is kept too, if a second trial ends
    /// in the same way, so that such a driver is not tried at every start.
    #[cfg(feature = "wgpu")]
    pub async fn lasting_verdict(
        &self,
        kernel: &K,
        source: &str,
        probes: &[Probe],
        trial: impl AsyncFn() -> Result<Verdict>,
    ) -> Result<Verdict> {
        let refusal = self.entry("trials/refused", &[source, &format!("{probes:?}")]);
        if self.forgets.load(Ordering::Relaxed) {
            refusal.remove();
        }
        self.verdict(kernel, source, probes, async || {
            if let Some(reason) = refusal.read() {
                return Ok(Err(String::from_utf8_lossy(&reason).into()));
            }
            let Err(reason) = trial().await? else { return Ok(Ok(())) };
            if trial().await?.is_err_and(|again| again == reason) {
                refusal.write(reason.as_bytes());
            }
            Ok(Err(reason))
        })
        .await
    }

    /// The error for a refused kernel that has no slower one behind it. It becomes the suspect.
    pub fn unfit(&self, device: &str, kernel: &K, reason: &str) -> Error {
        self.entry("trials/suspect", &[]).write(kernel.to_string().as_bytes());
        Error::Device(format!("{device}: the kernel {kernel} failed its trial: {reason}"))
    }

    /// The kernel that last made this device unfit, in any process. It must pass before `auto` chooses
    /// the device again.
    pub fn suspect(&self, kernels: impl IntoIterator<Item = K>) -> Option<K> {
        let name = self.entry("trials/suspect", &[]).read()?;
        kernels.into_iter().find(|kernel| kernel.to_string().as_bytes() == name)
    }

    fn entry(&self, name: &str, inputs: &[&str]) -> Entry {
        self.cache
            .entry(name, [env!("CARGO_PKG_VERSION"), &self.identity].iter().chain(inputs).copied())
    }
}
