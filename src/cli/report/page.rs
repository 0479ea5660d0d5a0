//! The page. It has no script and loads nothing, and every name in it is escaped.

use std::collections::{HashMap, HashSet};

use samebits_engine::debug::log::Key;
use samebits_engine::file::PAGE_TITLE_END;

use super::chart::{Series, short};
use super::ranking::{self, Cost};

const STYLE: &str = include_str!("style.css");
const WORST_ROWS: usize = 12;

fn escaped(text: &str) -> String {
    [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;"), ("'", "&#39;")]
        .iter()
        .fold(text.into(), |text: String, (from, to)| text.replace(from, to))
}

fn distinct<'a>(names: impl Iterator<Item = &'a String>) -> Vec<&'a String> {
    let mut seen = HashSet::new();
    names.filter(|name| seen.insert(*name)).collect()
}

type Plotted = (Key, Series);

fn ranking_table(costs: &[Cost<'_>], link: impl Fn(&String) -> String, steps: [u64; 2]) -> String {
    let advice = if costs.iter().any(|cost| cost.error.is_some()) {
        "Error is relative to the tensor's own size."
    } else {
        "To rank by relative error, log <code>mse</code> with LogFp8TensorStats, and <code>std</code> and <code>mean</code> with LogTensorStats."
    };
    if costs.is_empty() {
        return format!("<p>{advice}</p>\n");
    }
    let row = |cost: &Cost<'_>| {
        let percent = |series: &Series| format!("{}%", short(series.lasting()));
        let [error, underflows, overflows] =
            cost.columns().map(|series| series.map_or("–".into(), percent));
        let chart: String =
            cost.columns().iter().flatten().take(1).map(|it| it.figure(steps)).collect();
        format!(
            "<tr><td>{}<small>{}</small><td><b>{error}</b><td>{underflows}<td>{overflows}<td>{chart}\n",
            link(cost.layer),
            escaped(cost.tensor)
        )
    };
    format!(
        "<p class=note>Each layer's worst tensor, by its median over the later half of the steps. {advice}</p>\n\
         <table class=worst><tr><th>Layer<th>Error<th>Under&shy;flows<th>Over&shy;flows<th>Over time\n{}</table>\n",
        costs.iter().take(WORST_ROWS).map(row).collect::<String>()
    )
}

/// Tensors in which an infinity or a NaN has stood, the earliest first.
fn broken<'a>(all: &'a [Plotted]) -> Vec<(u64, &'a Key)> {
    // The range of zeros is infinite with nothing wrong.
    let is_broken = |stat: &str, value: f64| {
        if stat.contains("dynamic_range") { value.is_nan() } else { !value.is_finite() }
    };
    let first = |(key, series): &'a Plotted| {
        Some((series.0.iter().find(|point| is_broken(&key.stat, point.1))?.0, key))
    };
    let mut broken: Vec<_> = all.iter().filter_map(first).collect();
    broken.sort_by_key(|(step, _)| *step);
    broken
}

fn layer_table(plotted: &[&Plotted], steps: [u64; 2]) -> String {
    let tensors = distinct(plotted.iter().map(|(key, _)| &key.tensor));
    let mut stats = distinct(plotted.iter().map(|(key, _)| &key.stat));
    stats.sort_by_key(|stat| !stat.contains("flows%"));
    let header: String = tensors.iter().map(|tensor| format!("<th>{}", escaped(tensor))).collect();
    let row = |stat: &&String| {
        let cell = |tensor: &&String| {
            let found =
                plotted.iter().find(|(key, _)| key.tensor == **tensor && key.stat == **stat);
            format!("<td>{}", found.map_or_else(String::new, |(_, series)| series.figure(steps)))
        };
        format!(
            "<tr><th scope=row>{}{}\n",
            escaped(stat).replace('_', "_<wbr>"),
            tensors.iter().map(cell).collect::<String>()
        )
    };
    format!(
        "<div class=wide><table class=grid><tr><th>{header}\n{}</table></div>",
        stats.iter().map(row).collect::<String>()
    )
}

pub(super) fn render(title: &str, arithmetic: &str, all: Vec<Plotted>) -> String {
    let (costs, title) = (ranking::by_layer(&all), escaped(title));
    let layers =
        distinct(costs.iter().map(|cost| cost.layer).chain(all.iter().map(|(key, _)| &key.layer)));
    let places: HashMap<_, _> =
        layers.iter().enumerate().map(|(place, layer)| (*layer, place)).collect();
    let link = |layer: &String| {
        format!("<a href=#layer-{}>{}</a>", places[layer], escaped(layer).replace('.', ".<wbr>"))
    };
    let first = all.iter().map(|(_, series)| series.0[0].0).min().unwrap_or(0);
    let steps @ [_, last] =
        [first, all.iter().map(|(_, series)| series.last().0).max().unwrap_or(0)];

    let mut page = format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>\n\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>{title}{PAGE_TITLE_END}<style>{STYLE}</style>\n<h1>FP8 statistics: {title}</h1>\n"
    );
    if all.is_empty() {
        return page
            + "<p>This log has only digests, which <code>samebits diff</code> compares.</p></html>\n";
    }
    page += &format!(
        "<p class=note>Steps {first} to {last}, under arithmetic {arithmetic}. Each chart has its own scale, with its last value and its range below it. A red bar is an infinity or a NaN.</p>\n"
    );
    if let [(step, key), ..] = broken(&all)[..] {
        page += &format!(
            "<p class=alarm>The first infinity or NaN is at step {step}, in the {} of {}.</p>\n",
            escaped(&key.tensor),
            link(&key.layer)
        );
    }
    page += "<h2>The layers that suffer most</h2>\n";
    page += &ranking_table(&costs, link, steps);

    page += "<h2>Layers, in that order</h2>\n";
    let mut by_layer = vec![Vec::new(); layers.len()];
    all.iter().for_each(|plotted| by_layer[places[&plotted.0.layer]].push(plotted));
    for (place, (layer, plotted)) in layers.iter().zip(by_layer).enumerate() {
        page += &format!(
            "<details open id=layer-{place}><summary>{}</summary>\n{}</details>\n",
            escaped(layer),
            layer_table(&plotted, steps)
        );
    }
    page + "</html>\n"
}
