//! One statistic over time, as a small SVG.

/// A longer series keeps only the extremes of each of so many stretches, so that no spike is lost.
const STRETCHES: usize = 90;
const WIDTH: f64 = 180.0;
const HEIGHT: f64 = 44.0;
const MARGIN: f64 = 3.0;

/// Rising steps, each with its value. There is at least one.
#[derive(Clone, Default)]
pub(super) struct Series(pub Vec<(u64, f64)>);

/// In three or four significant digits.
pub(super) fn short(value: f64) -> String {
    match value.abs() {
        size if !size.is_finite() => value.to_string(),
        size if size < 1e5 && value == value.trunc() => format!("{value:.0}"),
        size if !(1e-3..1e5).contains(&size) => format!("{value:.2e}"),
        size => format!(
            "{value:.*}",
            [100.0, 10.0, 1.0, 0.1, 0.01].iter().filter(|&&bound| size < bound).count()
        ),
    }
}

impl Series {
    pub fn last(&self) -> (u64, f64) {
        self.0[self.0.len() - 1]
    }

    pub fn at(&self, step: u64) -> Option<f64> {
        self.0.binary_search_by_key(&step, |point| point.0).ok().map(|index| self.0[index].1)
    }

    /// The median of its later half, which neither the start of a run nor a spike moves.
    pub fn lasting(&self) -> f64 {
        let mut later: Vec<_> =
            self.0[self.0.len() / 2..].iter().map(|point| point.1.abs()).collect();
        later.sort_by(f64::total_cmp);
        later[later.len() / 2]
    }

    fn finite(&self) -> Vec<(u64, f64)> {
        self.0.iter().copied().filter(|(_, value)| value.is_finite()).collect()
    }

    /// The chart over these steps, and its caption. A bar marks a value that is not finite.
    pub fn figure(&self, [first, last]: [u64; 2]) -> String {
        let finite = self.finite();
        let values = || finite.iter().map(|(_, value)| *value);
        let (low, high) =
            (values().fold(f64::INFINITY, f64::min), values().fold(f64::NEG_INFINITY, f64::max));
        let share = |part: f64, whole: f64| {
            if whole > 0.0 && whole.is_finite() { part / whole } else { 0.5 }
        };
        let x = |step: u64| {
            MARGIN + (WIDTH - 2.0 * MARGIN) * share((step - first) as f64, (last - first) as f64)
        };
        let y =
            |value: f64| HEIGHT - MARGIN - (HEIGHT - 2.0 * MARGIN) * share(value - low, high - low);

        let mut points = Vec::new();
        for stretch in finite.chunks(finite.len().div_ceil(STRETCHES).max(1)) {
            let by_value = |a: &&(u64, f64), b: &&(u64, f64)| a.1.total_cmp(&b.1);
            let mut extremes: Vec<_> = stretch
                .iter()
                .min_by(by_value)
                .into_iter()
                .chain(stretch.iter().max_by(by_value))
                .collect();
            extremes.sort_by_key(|(step, _)| *step);
            extremes.dedup();
            points.extend(
                extremes
                    .into_iter()
                    .map(|&(step, value)| format!("{:.1} {:.1}", x(step), y(value))),
            );
        }
        let mut bars: Vec<_> = self
            .0
            .iter()
            .filter(|(_, value)| !value.is_finite())
            .map(|&(step, _)| format!("M{:.0} 0V{HEIGHT}", x(step)))
            .collect();
        bars.dedup();

        let mut figure = format!("<svg viewBox='0 0 {WIDTH} {HEIGHT}' role=img>");
        // The line of no length shows a single point as a dot.
        figure.extend((!points.is_empty()).then(|| format!("<path d='M{}h0'/>", points.join(" "))));
        figure
            .extend((!bars.is_empty()).then(|| format!("<path class=bad d='{}'/>", bars.concat())));
        let range =
            if low < high { format!("{} to {}", short(low), short(high)) } else { String::new() };
        figure + &format!("</svg><p><b>{}</b><span>{range}</span></p>", short(self.last().1))
    }
}
