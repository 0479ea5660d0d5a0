//! `samebits inspect`.

use std::collections::BTreeMap;

use clap::Args;
use indicatif::HumanBytes;
use samebits_checkpoint::{Kind, Loss, Quality, SchemeName, measure};
use samebits_core::{Result, ensure};
use serde::Serialize;

use super::{Input, total_bytes, with_progress};
use crate::cli::{Status, terminal};

#[derive(Args)]
pub(in crate::cli) struct Options {
    #[command(flatten)]
    input: Input,
    /// One rule for all schemes [default: e8m0-ceil for mxfp8, and otherwise f32]
    #[arg(long, value_name = "R")]
    scale_rule: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    version: u32,
    tensors: Vec<Inspected<'a>>,
    totals: BTreeMap<String, Cost>,
}

#[derive(Serialize)]
struct Inspected<'a> {
    name: &'a str,
    dtype: Option<String>,
    shape: &'a [usize],
    quantized_by_default: bool,
    nan: usize,
    inf: usize,
    schemes: BTreeMap<String, Cost>,
}

#[derive(Serialize)]
struct Cost {
    snr_db: f64,
    underflow: f64,
    clip: f64,
    /// Only a total has it: the size of the checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<usize>,
}

fn by_scheme(cost: impl Fn(usize) -> (Loss, Option<usize>)) -> BTreeMap<String, Cost> {
    let costs = (0..SchemeName::ALL.len()).map(cost).map(|(loss, bytes)| Cost {
        snr_db: loss.snr(),
        underflow: loss.underflow(),
        clip: loss.clip(),
        bytes,
    });
    SchemeName::ALL.iter().map(SchemeName::to_string).zip(costs).collect()
}

fn inspected<'a>(Quality { weight, nans, infinities, losses }: &'a Quality<'_>) -> Inspected<'a> {
    Inspected {
        name: &weight.name,
        dtype: weight.dtype().map(|dtype| dtype.to_string()),
        shape: weight.shape(),
        quantized_by_default: weight.kind == Kind::Linear,
        nan: *nans,
        inf: *infinities,
        schemes: by_scheme(|index| (losses[index], None)),
    }
}

/// So that one element in millions still shows.
fn percent(share: f64) -> String {
    match 100.0 * share {
        0.0 => "0".into(),
        small if small < 0.001 => "<.001".into(),
        percent => format!("{percent:.*}", if percent < 10.0 { 3 } else { 1 }),
    }
}

fn as_cell(loss: &Loss) -> String {
    let snr =
        if loss.snr() == f64::INFINITY { "exact".into() } else { format!("{:.1}", loss.snr()) };
    format!("{snr:>5} {:>6} {:>5}", percent(loss.underflow()), percent(loss.clip()))
}

fn row(name: String, shape: String, cell: impl Fn(usize) -> String, note: String) -> [String; 7] {
    [name, shape, cell(0), cell(1), cell(2), cell(3), note]
}

fn as_row(Quality { weight, nans, infinities, losses }: &Quality<'_>) -> [String; 7] {
    let counts = [(nans, "NaN"), (infinities, "Inf")]
        .into_iter()
        .filter(|(count, _)| **count > 0)
        .map(|(count, what)| format!("{count} {what}"));
    let notes: Vec<_> =
        counts.chain((weight.kind != Kind::Linear).then(|| "left".into())).collect();
    let shape: Vec<_> = weight.shape().iter().map(usize::to_string).collect();
    row(weight.name.clone(), shape.join("x"), |index| as_cell(&losses[index]), notes.join(", "))
}

pub(in crate::cli) fn run(options: &Options) -> Result<Status> {
    let (rule, (source, device)) =
        (options.scale_rule.as_deref().map(str::parse).transpose()?, options.input.open()?);
    let schemes: Vec<_> = SchemeName::ALL.iter().map(|name| name.scheme(rule)).collect();
    let all = with_progress(&source, |watcher| measure(&source, &schemes, &device, watcher))?;
    ensure!(
        !all.is_empty(),
        Malformed,
        "{} has no tensor of f32, bf16, f16 or FP8",
        options.input.source.display()
    );
    // What `quantize` would make of the checkpoint, with each scheme and no other option.
    let linear: Vec<_> = all.iter().filter(|quality| quality.weight.kind == Kind::Linear).collect();
    let total = |index: usize| {
        linear.iter().map(|quality| quality.losses[index]).fold(Loss::default(), Loss::and)
    };
    let left_bytes =
        total_bytes(source.weights.iter().filter(|weight| weight.kind != Kind::Linear));
    let bytes = |index| left_bytes + total(index).bytes;
    if options.json {
        let tensors = all.iter().map(inspected).collect();
        let totals = by_scheme(|index| (total(index), Some(bytes(index))));
        terminal::print_json(&Report { version: 1, tensors, totals })?;
    } else {
        let summary = |name: &str, shape: String, cell: &dyn Fn(usize) -> String| {
            row(name.into(), shape, cell, String::new())
        };
        let size = |bytes: usize| HumanBytes(bytes as u64).to_string();
        let mut rows = vec![summary("", String::new(), &|_| "   dB under% clip%".into())];
        rows.extend(all.iter().map(as_row));
        if !linear.is_empty() {
            rows.push(summary("total, without what is left", String::new(), &|index| {
                as_cell(&total(index))
            }));
            rows.push(summary(
                "size of the checkpoint",
                size(total_bytes(&source.weights)),
                &|index| size(bytes(index)),
            ));
        }
        terminal::print_table(
            ["name", "shape", "tensor", "row", "block128", "mxfp8", ""],
            &[2, 3, 4, 5],
            &rows,
        )?;
        terminal::print("")?;
        terminal::print(
            "Signal-to-noise ratio, and the shares that underflow and clip; the worst first. \"left\" is not quantized by default.",
        )?;
    }
    if let broken @ 1.. = all.iter().filter(|quality| quality.nans + quality.infinities > 0).count()
    {
        log::warn!("{broken} of these tensors hold NaN or Inf, and are listed first");
    }
    Ok(Status::Done)
}
