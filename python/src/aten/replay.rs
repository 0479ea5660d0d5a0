//! What a call does on `cpu` depends only on its options and on the types and layouts of its tensors. So
//! it is worked out once, and later calls like it go straight to the kernels.

use pyo3::prelude::*;
use samebits_backends::cpu::Cpu;
use samebits_core::host::lock;
use samebits_core::op::{self, Op};
use samebits_core::{Backend, Buffer};
use samebits_engine::device::Internals;
use samebits_engine::{Device, Result, Tensor, sharing};

use super::recorder::{Action, Number, Recorder, Taken, Tape};
use super::torch::{Blueprint, Lent, Torch};
use crate::run::run_for;

/// One that holds more data is not kept.
const MOST_UPLOADED_BYTES: usize = 1024;

pub struct Recording {
    tape: Tape,
    /// The size of each tensor among the arguments. They are the first buffers.
    arguments: Vec<usize>,
    results: Vec<(usize, Blueprint)>,
    /// If it is one map in place: the input that is the first argument.
    updated: Option<usize>,
}

fn number_of(tensor: &Tensor) -> Option<usize> {
    sharing::whole_buffer(tensor)?.storage_as::<Number>().map(|number| number.0)
}

impl Recording {
    /// Of `call`, which gets a device and the `tensors` on it. `None` if it fails, or cannot be recorded.
    pub fn of(
        py: Python<'_>,
        torch: &Torch,
        tensors: &[Lent],
        in_place: bool,
        call: impl FnOnce(Device, Vec<Tensor>) -> Option<Vec<Tensor>>,
    ) -> Option<Self> {
        let device = Device::from_backend(Recorder::new());
        let recorder = device.backend_as::<Recorder>()?;
        let numbers = Vec::from_iter(tensors.iter().map(|_| recorder.number()));
        let views = tensors
            .iter()
            .zip(numbers)
            .map(|(tensor, number)| tensor.standing_in(py, torch, &device, number));
        let (views, arguments): (Vec<_>, _) = views.collect::<Option<_>>()?;
        let (mut results, mut kept) = (Vec::new(), Vec::new());
        for result in call(device.clone(), views.clone())? {
            let mut in_order = result.permute(&sharing::memory_order(&result)).ok()?;
            let is_own = |&number: &usize| {
                number >= tensors.len() && results.iter().all(|(it, _)| *it != number)
            };
            if number_of(&in_order).filter(is_own).is_none() {
                let mut copy =
                    sharing::unwritten(&device, result.dtype(), in_order.shape()).ok()?;
                sharing::overwrite(&mut copy, &in_order).ok()?;
                in_order = copy;
            }
            results.push((number_of(&in_order)?, torch.blueprint(py, &result).ok()?));
            kept.push((in_order, result));
        }
        let tape = std::mem::take(&mut *lock(&recorder.tape));
        let recording = Self { tape, arguments, results, updated: None };
        if in_place {
            recording.updating(views.first()?, &kept.first()?.1)
        } else {
            Some(recording)
        }
    }

    /// The same in place, if it is one map that reads each element of `target` just where it writes it.
    fn updating(mut self, target: &Tensor, result: &Tensor) -> Option<Self> {
        let [Action::Allocate { .. }, Action::Map(terms, out, out_strides)] =
            &mut self.tape.actions[..]
        else {
            return None;
        };
        let order = sharing::memory_order(target);
        let is_laid_alike = (target.dtype(), target.shape()) == (result.dtype(), result.shape())
            && number_of(&target.permute(&order).ok()?) == Some(0)
            && number_of(&result.permute(&order).ok()?) == Some(out.buffer);
        let mut reads = (0..)
            .zip(&mut terms.inputs)
            .filter(|(_, input)| input.is_some_and(|it| it.0.buffer == 0));
        let (Some((index, input)), None) = (reads.next(), reads.next()) else { return None };
        let (place, strides) = input.take()?;
        let goes_along = strides == *out_strides || target.len() == 1;
        (is_laid_alike && goes_along && place.offset == 0 && place.dtype == out.dtype)
            .then_some(())?;
        out.buffer = 0;
        self.tape.actions.remove(0);
        Some(Self { results: Vec::new(), updated: Some(index), ..self })
    }

    pub fn is_worth_keeping(&self) -> bool {
        self.tape.uploaded <= MOST_UPLOADED_BYTES
    }

    /// In place, no other tensor may share memory with the first.
    pub fn suits(&self, tensors: &[Lent]) -> bool {
        let range =
            |index: usize| tensors[index].address..tensors[index].address + self.arguments[index];
        let is_apart =
            |index| range(index).end <= range(0).start || range(0).end <= range(index).start;
        self.updated.is_none() || (1..tensors.len()).all(is_apart)
    }

    /// The results for tensors that are like the recorded ones. In place there are none.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        (device, cpu): (&Device, &Cpu),
        tensors: &[Lent],
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let mut buffers = Vec::with_capacity(self.tape.buffers);
        for (index, (tensor, &bytes)) in tensors.iter().zip(&self.arguments).enumerate() {
            // SAFETY: the recorded tensor had this layout, and so these bytes. The buffers end with this
            // call, and PyTorch has given the first to be overwritten if that is asked for here.
            buffers.push(Some(unsafe {
                tensor.buffer(cpu.id(), bytes, index == 0 && self.updated.is_some())
            }));
        }
        buffers.resize_with(self.tape.buffers, || None);
        let mut results = Vec::with_capacity(self.results.len());
        for (number, blueprint) in &self.results {
            // SAFETY: `results` keeps the tensor, and gives it out only once the kernels are done.
            let (tensor, buffer) = unsafe { blueprint.build(py, cpu.id()) }?;
            buffers[*number] = Some(buffer);
            results.push(tensor);
        }
        let results_bytes = self.results.iter().map(|(_, blueprint)| &blueprint.bytes);
        run_for(py, self.arguments.iter().chain(results_bytes).sum(), || {
            self.tape.actions.iter().try_for_each(|action| self.act(cpu, action, &mut buffers))?;
            if self.tape.can_fault { device.synchronize() } else { Ok(()) }
        })?;
        Ok(results)
    }

    fn act(&self, cpu: &Cpu, action: &Action, buffers: &mut [Option<Buffer>]) -> Result<()> {
        match *action {
            Action::Allocate { buffer, bytes } if buffers[buffer].is_none() => {
                buffers[buffer] = Some(cpu.allocate(bytes)?);
            }
            // A result, which PyTorch has allocated.
            Action::Allocate { .. } => {}
            Action::Free(buffer) => buffers[buffer] = None,
            Action::Map(ref terms, place, out_strides) => {
                let mut taken = Taken::from(buffers, place);
                let op = op::Map { terms: terms.among(buffers), out: taken.output(), out_strides }
                    .checked(cpu.id())?;
                match self.updated {
                    Some(updated) => cpu.update(op, updated)?,
                    None => cpu.map(op)?,
                }
                taken.put_back(buffers);
            }
            Action::Passes(ref passes) => {
                let mut taken =
                    Vec::from_iter(passes.iter().map(|pass| Taken::from(buffers, pass.3)));
                let passes = passes.iter().zip(&mut taken).map(
                    |(&(ref terms, earlier, divisor, _), out)| op::Pass {
                        terms: terms.among(buffers),
                        earlier,
                        divisor,
                        out: out.output(),
                    },
                );
                cpu.passes(op::Passes(passes.collect()).checked(cpu.id())?)?;
                taken.into_iter().for_each(|taken| taken.put_back(buffers));
            }
            Action::Launch(ref launch, place) => {
                let mut taken = Taken::from(buffers, place);
                launch(cpu, buffers, taken.output())?;
                taken.put_back(buffers);
            }
        }
        Ok(())
    }
}
