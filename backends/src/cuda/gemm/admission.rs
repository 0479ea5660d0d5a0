//! A tensor-core kernel is used only for the classes of input on which it has matched the reference on
//! this card. The emulating kernel takes all others, so the user may lose speed but never bits.

use std::collections::HashMap;
use std::sync::{Mutex, Once};

use samebits_core::host::lock;
use samebits_core::op::Gemm;
use samebits_core::{Accumulate, DType, Error, Format, Result, TensorCore};
use samebits_cuda::gemm::TensorKernel;

use super::classes::Classes;
use super::trial::{Refusal, Trial, Verdict};
use crate::cuda::Cuda;

pub(in crate::cuda) struct Admission {
    verdicts: Mutex<HashMap<Trial, Verdict>>,
    /// Whether the user has been told which profile is this card's.
    pub(super) hinted: Once,
    /// And that the profile which they named is emulated.
    pub(super) told_of_emulation: Once,
}

impl Default for Admission {
    fn default() -> Self {
        Self { verdicts: Mutex::default(), hinted: Once::new(), told_of_emulation: Once::new() }
    }
}

impl Cuda {
    /// Only a kernel that has failed a class has its operands looked at.
    pub(super) fn admits(&self, kernel: TensorKernel, op: &Gemm<'_>) -> Result<bool> {
        Ok(match self.admitted(Trial { kernel, with_c: op.c.is_some() })? {
            Classes::ALL => true,
            Classes::NONE => false,
            some => some.include(self.classes_in(op)?),
        })
    }

    fn admitted(&self, trial: Trial) -> Result<Classes> {
        // Held throughout, so that each kernel is tried, and warned of, once.
        let mut verdicts = lock(&self.admission.verdicts);
        if let Some(verdict) = verdicts.get(&trial) {
            return Ok(verdict.admitted);
        }
        let verdict = match trial.judge(self) {
            // It did not compile, load or launch, and the card is still sound.
            Err(Error::Device(cause)) => {
                Verdict { admitted: Classes::NONE, refusals: vec![trial.refusal(cause)] }
            }
            outcome => outcome?,
        };
        for Refusal { kernel, reason, .. } in &verdict.refusals {
            let name = &self.card.info().name;
            log::warn!(
                "{name}: using the slower emulating kernel in place of {kernel}, because {reason}"
            );
        }
        Ok(verdicts.entry(trial).or_insert(verdict).admitted)
    }

    /// Puts every tensor-core kernel of this card on trial, and gives those that are refused.
    pub fn refused_kernels(&self) -> Result<Vec<Refusal>> {
        let mut refused = Vec::new();
        for trial in TensorKernel::all(self.card.target).into_iter().flat_map(Trial::all_of) {
            self.admitted(trial)?;
            refused.extend(lock(&self.admission.verdicts)[&trial].refusals.clone());
        }
        Ok(refused)
    }

    /// How each profile runs here. One kernel of each kind is tried, if none has been.
    pub(in crate::cuda) fn gemm_forms(&self) -> Result<Vec<(String, String)>> {
        let mut forms = vec![("gemm f32".into(), "without tensor cores".into())];
        for &profile in Accumulate::ALL {
            for (name, dtype) in [("FP8", DType::Fp8(Format::E4m3)), ("16-bit", DType::Bf16)] {
                if let Some(rule) = TensorCore::of(profile, [dtype; 2]) {
                    forms.push((format!("gemm {profile}, {name}"), self.form(rule, dtype)?));
                }
            }
        }
        Ok(forms)
    }

    fn form(&self, rule: TensorCore, dtype: DType) -> Result<String> {
        let target = self.card.target;
        let Some(instruction) =
            target.instruction(rule, [dtype; 2]).filter(|_| !self.options.emulating_only)
        else {
            return Ok("emulating kernel".into());
        };
        if let Some(kernel) =
            TensorKernel::all(target).into_iter().find(|kernel| kernel.types() == [dtype; 2])
        {
            self.admitted(Trial { kernel, with_c: false })?;
        }
        let verdicts = lock(&self.admission.verdicts);
        let of_kind =
            verdicts.iter().filter(|(trial, _)| trial.kernel.types()[0].size() == dtype.size());
        let all_have = |classes| of_kind.clone().all(|(_, verdict)| verdict.admitted == classes);
        Ok(if all_have(Classes::ALL) {
            format!("tensor cores, {instruction}")
        } else if all_have(Classes::NONE) {
            format!("emulating kernel: {instruction} failed its trial")
        } else {
            format!("tensor cores, {instruction}, but for inputs that failed their trial")
        })
    }
}
