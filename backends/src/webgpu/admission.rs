//! Decides which variant of a kernel runs: the fastest that has passed its trial on this adapter.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once};

use samebits_core::host::lock;
use samebits_core::{Backend, Error, Formula, Function, Result};
use samebits_shaders::{Form, Kernel, Merge};

use super::context::Context;
use super::speed::Speed;
use super::{WebGpu, probes};
use crate::retrial::{Refusal, Retrial};
use crate::trial::{self, Probe, Trials, Verdict};

/// The most reads that wait for the errors of a failed trial.
const LATE_ERROR_READS: usize = 16;
/// A browser cannot block. There a fast variant runs only once [`WebGpu::forms`] has tried it, and a
/// plain one is tried before the next read returns.
pub(super) const CAN_BLOCK: bool = !cfg!(target_family = "wasm");

/// Those that `auto` tries before it chooses an adapter.
const MAIN_KERNELS: [Kernel; 9] = [
    Kernel::Copy,
    Kernel::Cast,
    Kernel::Amax(Merge::Alone),
    Kernel::Quantize,
    Kernel::GemmInteger,
    Kernel::GemmScale,
    Kernel::LossSums(Merge::Alone),
    Kernel::Layer(Formula::Named(Function::Swish)),
    Kernel::Layer(Formula::Named(Function::Sum)),
];

/// A shader.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub kernel: Kernel,
    pub form: Form,
}

impl Variant {
    pub fn all() -> impl Iterator<Item = Self> {
        Kernel::all().into_iter().map(|(kernel, form)| Self { kernel, form })
    }

    pub fn native(kernel: Kernel) -> Self {
        Self { kernel, form: Form::Native }
    }

    /// The one that asks least of a driver. Nothing can take its place.
    pub fn plain(kernel: Kernel) -> Self {
        Self { kernel: kernel.alone(), form: Form::Integer }
    }

    pub fn is_plain(self) -> bool {
        self == Self::plain(self.kernel)
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ({} form)", self.kernel, self.form)
    }
}

pub(super) enum Admission {
    ByTrial(Court),
    /// The twin that runs one variant's probes. All its other kernels are plain.
    OnTrial {
        variant: Variant,
        launched: AtomicBool,
    },
}

pub(super) struct Court {
    trials: Trials<Variant>,
    integer_only: bool,
    /// Plain variants that have been launched in a browser, and not yet tried.
    owed: Mutex<Vec<Variant>>,
    warned: Once,
}

impl Admission {
    pub fn by_trial(context: &Context, integer_only: bool) -> Self {
        let trials =
            Trials::new(context.pipelines.cache.clone(), context.pipelines.identity.clone());
        Self::ByTrial(Court { trials, integer_only, owed: Mutex::default(), warned: Once::new() })
    }
}

impl WebGpu {
    /// Every launch comes through here, so none can do without a trial.
    pub(super) fn choose(&self, kernel: Kernel) -> Result<Variant> {
        if kernel.is_baseline() {
            let form = if kernel.has_form(Form::Native) { Form::Native } else { Form::Integer };
            return Ok(Variant { kernel, form });
        }
        let (mut chosen, by_subgroup) =
            (Variant::plain(kernel), Variant { kernel, form: Form::Integer });
        for variant in [Variant::native(kernel), Variant::native(kernel.alone()), by_subgroup] {
            if !variant.is_plain() && self.admits(variant)? {
                chosen = variant;
                break;
            }
        }
        match &self.admission {
            Admission::OnTrial { variant, launched } => {
                _ = launched.fetch_or(chosen == *variant, Ordering::Relaxed)
            }
            Admission::ByTrial(court) if court.trials.known(&chosen) == Some(Ok(())) => {}
            Admission::ByTrial(court) if CAN_BLOCK => {
                pollster::block_on(self.require(court, chosen))?
            }
            Admission::ByTrial(court) => {
                let mut owed = lock(&court.owed);
                if !owed.contains(&chosen) {
                    owed.push(chosen);
                }
            }
        }
        Ok(chosen)
    }

    /// Whether a fast variant exists, and this device and its options allow it.
    pub(super) fn offers(&self, Variant { kernel, form }: Variant) -> bool {
        let integer_only =
            matches!(&self.admission, Admission::ByTrial(court) if court.integer_only);
        kernel.has_form(form)
            && !integer_only
            && (kernel == kernel.alone() || self.context.has_subgroups)
    }

    /// Whether a fast variant may run. This blocks the first time.
    pub(super) fn admits(&self, variant: Variant) -> Result<bool> {
        match &self.admission {
            _ if !self.offers(variant) => Ok(false),
            Admission::OnTrial { variant: on_trial, .. } => Ok(variant == *on_trial),
            Admission::ByTrial(court) => match court.trials.known(&variant) {
                None if CAN_BLOCK => Ok(pollster::block_on(self.verdict(variant))?.is_ok()),
                known => Ok(known == Some(Ok(()))),
            },
        }
    }

    async fn require(&self, court: &Court, variant: Variant) -> Result<()> {
        let unfit = |reason: String| court.trials.unfit(&self.info().name, &variant, &reason);
        self.verdict(variant).await?.map_err(unfit)
    }

    pub(super) async fn hold_owed_trials(&self) -> Result<()> {
        let Admission::ByTrial(court) = &self.admission else { return Ok(()) };
        let owed = lock(&court.owed).clone();
        for variant in owed {
            self.require(court, variant)
                .await
                .map_err(|error| lock(&self.stream).give_up(error))?;
            lock(&court.owed).retain(|&other| other != variant);
        }
        Ok(())
    }

    pub(super) async fn try_main_kernels(&self) -> Result<()> {
        let Admission::ByTrial(court) = &self.admission else { return Ok(()) };
        // A verdict from the disk does not show that the device works today.
        trial::read(self, &self.allocate(0)?).await?;
        for variant in
            court.trials.suspect(Variant::all()).into_iter().chain(MAIN_KERNELS.map(Variant::plain))
        {
            self.require(court, variant).await?;
        }
        Ok(())
    }

    pub(super) async fn verdict(&self, variant: Variant) -> Result<Verdict> {
        let Admission::ByTrial(Court { trials, warned, .. }) = &self.admission else {
            return Ok(Ok(()));
        };
        if let Some(verdict) = trials.known(&variant) {
            return Ok(verdict);
        }
        let (source, probes) = (self.context.pipelines.source(variant), probes::of(variant.kernel));
        let trial = async || self.trial(variant, &probes).await;
        if variant.kernel.is_optional() {
            return trials.lasting_verdict(&variant, &source, &probes, trial).await;
        }
        let verdict = trials.verdict(&variant, &source, &probes, trial).await?;
        if let (Err(reason), false) = (&verdict, variant.is_plain()) {
            warned.call_once(|| {
                log::warn!(
                    "{}: the kernel {variant} failed its trial, so a slower one runs: {reason}. `samebits \
                     devices` lists all such kernels",
                    self.info().name
                )
            });
        }
        Ok(verdict)
    }

    pub(crate) fn retrials(&self) -> Vec<Retrial<'_>> {
        if let Admission::ByTrial(court) = &self.admission {
            court.trials.forget_kept_passes();
        }
        let is_used = |variant: &Variant| match variant.kernel {
            Kernel::GemmNative(_, tiles) if tiles != self.tiles => false,
            kernel => {
                !probes::of(kernel).is_empty() && (variant.is_plain() || self.offers(*variant))
            }
        };
        let retrial = |variant: Variant| Retrial {
            kernel: variant.to_string(),
            hold: Box::new(move || {
                let reason = pollster::block_on(self.verdict(variant))?.err();
                let reason = reason.filter(|_| !variant.kernel.is_optional());
                Ok(Vec::from_iter(reason.map(|reason| Refusal::new(&variant, reason))))
            }),
        };
        Variant::all().filter(is_used).map(retrial).collect()
    }

    /// The same pipelines with a stream of their own, so that the user's work and faults stay waiting.
    pub(super) fn twin(&self, variant: Variant) -> Result<Self> {
        let tiles =
            if let Kernel::GemmNative(_, tiles) = variant.kernel { tiles } else { self.tiles };
        Self::on(
            Arc::clone(&self.context),
            tiles,
            // Its ops are known to be short.
            Some(Speed::FASTEST),
            Admission::OnTrial { variant, launched: false.into() },
        )
    }

    async fn trial(&self, variant: Variant, probes: &[Probe]) -> Result<Verdict> {
        let twin = self.twin(variant)?;
        let (reason, loss) = match Probe::compare_all(probes, &twin).await {
            Ok(Ok(())) => {
                let was_launched = matches!(&twin.admission, Admission::OnTrial { launched, .. } if launched.load(Ordering::Relaxed));
                return Ok(if was_launched { Ok(()) } else { Err("no probe launches it".into()) });
            }
            Ok(Err(reason)) => (reason.clone(), self.context.lost(&reason)),
            Err(loss @ Error::DeviceLost(_)) => ("the driver dropped its work".into(), loss),
            Err(error) => return Err(error),
        };
        // A round trip tells whether only this kernel is at fault. It may take several: a browser reports
        // errors late, and these must not fall on the next call.
        for _ in 0..LATE_ERROR_READS {
            let round_trip = async || {
                let twin = self.twin(variant)?;
                trial::read(&twin, &twin.allocate(0)?).await
            };
            if round_trip().await.is_ok() {
                return Ok(Err(reason));
            }
        }
        Err(loss)
    }
}
