//! From what a user asks for to a form that the loader reads, or to the advice that leads to one.

use samebits_core::{Error, Result, ScaleRule};

use super::quirks::Quirk;
use super::{Kind, Layout, Loader, SchemeName, Selection, Source, Split, Target};

/// What `quantize` is asked for.
#[derive(Debug, Clone)]
pub struct Request {
    /// The elements that share a scale.
    pub scheme: SchemeName,
    /// By default the scheme's usual one.
    pub rule: Option<ScaleRule>,
    /// By default the first that the loader reads.
    pub layout: Option<Layout>,
    /// What is to load it.
    pub loader: Loader,
    /// The tensors.
    pub selection: Selection,
}

/// A request that can be met.
pub(super) struct Settled {
    pub target: Target,
    /// For each weight, whether it gets codes.
    pub chosen: Vec<bool>,
    /// What speaks against the usual layout, if another was chosen.
    pub reason: Option<String>,
}

impl Request {
    /// With every default.
    pub fn new(scheme: SchemeName) -> Self {
        Self {
            scheme,
            rule: None,
            layout: None,
            loader: Loader::Transformers,
            selection: Selection::default(),
        }
    }

    /// The inner error says what the loader would do with each layout.
    fn attempt(&self, source: &Source) -> Result<Result<Settled, String>> {
        let chosen = self.selection.choose(source, self.loader)?;
        let (split, mut hazards) = (Split::new(source, &chosen), Vec::new());
        if split.quantized.is_empty() {
            return Ok(Err("there is no linear weight to quantize".into()));
        }
        for &layout in self.layout.as_ref().map_or(Layout::ALL, std::slice::from_ref) {
            let target =
                Target { scheme: self.scheme.scheme(self.rule), layout, loader: self.loader };
            match target.check(source, &split) {
                Ok(()) => return Ok(Ok(Settled { target, chosen, reason: hazards.pop() })),
                Err(hazard) => hazards.push(hazard),
            }
        }
        hazards.dedup();
        Ok(Err(hazards.join("; and ")))
    }

    /// The nearest request that can be met. Each is tried, so the advice holds.
    fn advice(&self, source: &Source) -> Option<String> {
        let (free, Selection { include, exclude }) =
            (Self { layout: None, ..self.clone() }, self.selection.clone());
        let with =
            |include, exclude| Self { selection: Selection { include, exclude }, ..free.clone() };
        let has_conv1d = source.weights.iter().any(|weight| weight.kind == Kind::Transposed);
        let selections = [
            (free.clone(), ""),
            (with(Vec::new(), exclude), ", without this --include"),
            (with(include, Vec::new()), ", without this --exclude"),
            (with(Vec::new(), Vec::new()), ", without --include and --exclude"),
            (with(vec!["c_*".into()], Vec::new()), " --include 'c_*', for its Conv1D weights"),
        ];
        let schemes = [self.scheme, SchemeName::Row, SchemeName::Tensor];
        selections[..selections.len() - usize::from(!has_conv1d)].iter().find_map(
            |(request, change)| {
                let mut variants = [(self.scheme, self.rule)]
                    .into_iter()
                    .chain(schemes.map(|scheme| (scheme, None)));
                variants.find_map(|(scheme, rule)| {
                    let Target { layout, .. } =
                        Self { scheme, rule, ..request.clone() }.attempt(source).ok()?.ok()?.target;
                    let scheme = if scheme == self.scheme {
                        String::new()
                    } else {
                        format!("--scheme {scheme} ")
                    };
                    let rule = if rule == self.rule { "" } else { ", without --scale-rule" };
                    Some(format!("use {scheme}--layout {layout}{change}{rule}"))
                })
            },
        )
    }

    pub(super) fn settle(&self, source: &Source) -> Result<Settled> {
        if let Some(why) = source.other_loader() {
            let why =
                format!("{why}; for a program of your own, quantize a safetensors file alone");
            return Err(Error::Option(why).in_file(&source.path));
        }
        if let (Loader::Transformers, Some(model)) =
            (self.loader, source.type_with(Quirk::Unloadable))
        {
            let why = format!(
                "transformers fails on or misreads a model of type {model} in either layout; for another program, name a --loader, or quantize a safetensors file alone"
            );
            return Err(Error::Option(why).in_file(&source.path));
        }
        self.attempt(source)?.map_err(|hazard| {
            let has_linear = source.weights.iter().any(|weight| weight.kind == Kind::Linear);
            let last = if has_linear {
                "leave those with --exclude"
            } else {
                "name matrices with --include"
            };
            let advice = self.advice(source).unwrap_or(last.into());
            Error::Option(format!("{hazard}; {advice}")).in_file(&source.path)
        })
    }
}
