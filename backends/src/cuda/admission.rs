//! No kernel runs for the user until it has passed its trial on this card.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use pollster::block_on;
use samebits_core::host::lock;
use samebits_core::op::Per;
use samebits_core::{Backend, DType, Error, Format, Function, Result};
use samebits_cuda::{Variant, gemm, kernels};

use super::{Cuda, Options, on_behalf_of, probes};
use crate::cache::Cache;
use crate::retrial::{Refusal, Retrial};
use crate::trial::{self, Probe, Trials, Verdict};

pub(super) struct Admission {
    /// By a kernel's name. A twin has none, and launches what it is told to.
    trials: Option<Trials<String>>,
    /// The kernels that may run, and how often each has.
    launches: Mutex<HashMap<Variant, u64>>,
}

impl Admission {
    pub fn by_trial(identity: String) -> Self {
        let trials = Trials::new(Cache::named_by(super::CACHE_VARIABLE), identity);
        Self { trials: Some(trials), launches: Mutex::default() }
    }

    pub fn is_twin(&self) -> bool {
        self.trials.is_none()
    }

    pub fn allow(&self, variant: &Variant) {
        lock(&self.launches).entry(variant.clone()).or_default();
    }

    pub fn launches(&self) -> Vec<(Variant, u64)> {
        let mut launches = Vec::from_iter(lock(&self.launches).clone());
        launches.retain(|(_, count)| *count > 0);
        launches.sort_by_cached_key(|(variant, _)| variant.to_string());
        launches
    }
}

impl Cuda {
    /// Every launch comes through here, so none can do without a trial.
    pub(super) fn admit(&self, variant: &Variant) -> Result<()> {
        loop {
            if let Some(count) = lock(&self.admission.launches).get_mut(variant) {
                *count += 1;
                return Ok(());
            }
            self.require(variant)?;
            self.admission.allow(variant);
        }
    }

    fn require(&self, variant: &Variant) -> Result<()> {
        let Some(trials) = &self.admission.trials else { return Ok(()) };
        let unfit = |why: String| trials.unfit(&self.info().name, &variant.to_string(), &why);
        self.verdict_by_probes(variant)?.map_err(unfit)
    }

    /// Whether a kernel may run, and not the slower ones behind it. A twin runs it to try it.
    pub(super) fn may_use(&self, variant: &Variant) -> Result<bool> {
        if self.admission.is_twin() || lock(&self.admission.launches).contains_key(variant) {
            return Ok(true);
        }
        let known = self.admission.trials.as_ref().and_then(|it| it.known(&variant.to_string()));
        if let Some(verdict) = known {
            return Ok(verdict.is_ok());
        }
        let warn = |why: &String| {
            log::warn!(
                "{}: the kernel {variant} failed its trial, so a slower one runs: {why}",
                self.info().name
            )
        };
        Ok(self.verdict_by_probes(variant)?.inspect_err(warn).is_ok())
    }

    fn verdict_by_probes(&self, variant: &Variant) -> Result<Verdict> {
        let probes = probes::of(variant, self.card.target);
        self.verdict(variant.to_string(), variant, &probes, |twin| {
            let verdict = block_on(Probe::compare_all(&probes, twin))?;
            let (own, others): (Vec<_>, Vec<_>) =
                twin.launches().into_iter().map(|(kernel, _)| kernel).partition(|it| it == variant);
            let others = Vec::from_iter(others.iter().map(Variant::to_string)).join(", ");
            Ok(match verdict {
                Ok(()) if own.is_empty() => Err("no probe launches it".into()),
                Err(why) if !others.is_empty() => Err(format!("{why} (it also ran {others})")),
                verdict => verdict,
            })
        })
    }

    /// The verdict of the `trial` called `name`. A pass is kept under the compiled code, which tells
    /// apart even the patch releases of NVRTC, as its version does not.
    pub(super) fn verdict(
        &self,
        name: String,
        variant: &Variant,
        probes: &[Probe],
        trial: impl FnOnce(&Self) -> Result<Verdict>,
    ) -> Result<Verdict> {
        let Some(trials) = &self.admission.trials else { return Ok(Ok(())) };
        if let Some(verdict) = trials.known(&name) {
            return Ok(verdict);
        }
        let code = self.modules.digest(variant);
        let source = format!("{name} {code:?}");
        // In our own stream, which no capture has.
        let tried = || on_behalf_of(Vec::new(), || trial(&self.twin_for(variant)?));
        let hold = async || match code.and_then(|_| tried()) {
            // It did not compile, load or launch, and the card is still sound.
            Err(Error::Device(cause)) => Ok(Err(cause)),
            outcome => outcome,
        };
        block_on(trials.verdict(&name, &source, probes, hold))
    }

    /// The same stream and code, with faults and counts of its own, so that the user's are left alone.
    pub(super) fn twin(&self) -> Result<Self> {
        let options = Options { emulating_only: true, ..Options::default() };
        let admission = Admission { trials: None, launches: Mutex::default() };
        Self::on(&self.card, options, &self.context, Arc::clone(&self.modules), admission)
    }

    /// The same card with all its kernels untried, so that their results show what it really does.
    pub fn without_trials(&self) -> Result<Self> {
        let mut twin = self.twin()?;
        twin.options.emulating_only = false;
        Ok(twin)
    }

    fn twin_for(&self, variant: &Variant) -> Result<Self> {
        let mut twin = self.twin()?;
        twin.options.uploads_by_kernel = variant == kernels::put().variant();
        Ok(twin)
    }

    pub(super) fn try_main_kernels(&self) -> Result<()> {
        let Some(trials) = &self.admission.trials else { return Ok(()) };
        // A verdict from the disk does not show that the card works today.
        block_on(trial::read(self, &self.allocate(0)?))?;
        let all = kernels::all(self.card.target);
        let suspect = trials.suspect(all.iter().map(Variant::to_string));
        let suspect = all.into_iter().find(|variant| Some(variant.to_string()) == suspect);
        let main = [
            kernels::cast(DType::F32, Format::E4m3.into()).variant().clone(),
            kernels::amax(DType::F32).variant().clone(),
            kernels::fold(Function::Sum.into(), Per::Row).variant().clone(),
            gemm::pack().variant().clone(),
            gemm::f32_profile().variant().clone(),
        ];
        let vetted = Vec::from_iter(suspect.into_iter().chain(main));
        self.modules.load_all(&vetted);
        vetted.iter().try_for_each(|variant| self.require(variant))
    }

    pub(crate) fn retrials(&self) -> Vec<Retrial<'_>> {
        self.admission.trials.iter().for_each(Trials::forget_kept_passes);
        let by_probes = probes::table(self.card.target).into_iter().map(|(variant, _)| Retrial {
            kernel: variant.to_string(),
            hold: Box::new(move || {
                let reason = self.verdict_by_probes(&variant)?.err();
                Ok(Vec::from_iter(reason.map(|reason| Refusal::new(&variant, reason))))
            }),
        });
        by_probes.chain(self.tensor_core_retrials()).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use samebits_cuda::Target;
    use samebits_cuda::gemm::TensorKernel;

    use super::*;

    /// That each trial does launch its kernel is tested on the emulated driver.
    #[test]
    fn every_kernel_has_a_trial() {
        for target in [75, 80, 89, 90, 100, 120].map(Target) {
            let tried = probes::table(target).into_iter().map(|(variant, _)| variant);
            let tried: HashSet<_> = tried
                .chain(TensorKernel::all(target).iter().map(TensorKernel::variant))
                .chain([gemm::classify().variant().clone()])
                .collect();
            let all = HashSet::from_iter(kernels::all(target));
            assert_eq!(all.symmetric_difference(&tried).next(), None, "{target}");
        }
    }
}
