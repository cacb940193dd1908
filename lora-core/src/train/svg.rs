//! The parts of a plot, as SVG. Their words are markup, so any that are not fixed must come escaped.

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 420.0;
pub(crate) const LEFT: f64 = 64.0;
pub(crate) const RIGHT: f64 = WIDTH - 28.0;
pub(crate) const TOP: f64 = 56.0;
pub(crate) const BOTTOM: f64 = HEIGHT - 56.0;

pub(crate) const KEPT: &str = "#15803d";

pub(crate) type Point = (f64, f64);

/// The start of a plot, with its axes. Each of `x_ticks` is a place and its label.
pub(crate) fn frame(title: &str, x_name: &str, y: &Axis, x_ticks: impl Iterator<Item = (f64, String)>) -> Vec<String> {
    let mut parts = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13" fill="#475569">"##
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        format!(r##"<text x="{LEFT}" y="32" font-size="17" font-weight="bold" fill="#0f172a">{title}</text>"##),
        text((LEFT + RIGHT) / 2.0, HEIGHT - 12.0, "middle", x_name),
    ];
    for (value, label) in y.ticks() {
        let at = y.place(value, BOTTOM, TOP);
        parts.push(line(&[(LEFT, at), (RIGHT, at)], "#e2e8f0", 1.0));
        parts.push(text(LEFT - 10.0, at + 4.5, "end", &label));
    }
    parts.push(line(&[(LEFT, BOTTOM), (RIGHT, BOTTOM)], "#94a3b8", 1.0));
    for (at, label) in x_ticks {
        parts.push(line(&[(at, BOTTOM), (at, BOTTOM + 5.0)], "#94a3b8", 1.0));
        parts.push(text(at, BOTTOM + 21.0, "middle", &label));
    }
    parts
}

pub(crate) fn marker((x, y): Point, colour: &str) -> String {
    format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3.5" fill="{colour}"/>"#)
}

/// Marks what is kept.
pub(crate) fn ring((x, y): Point) -> String {
    format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="7" fill="none" stroke="{KEPT}" stroke-width="2"/>"#)
}

pub(crate) fn line(points: &[Point], colour: &str, width: f64) -> String {
    let points: Vec<String> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
    let style = format!(r#"fill="none" stroke="{colour}" stroke-width="{width}" stroke-linejoin="round""#);
    format!(r#"<polyline points="{}" {style}/>"#, points.join(" "))
}

pub(crate) fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}

pub(crate) fn number(value: f64, decimals: usize) -> String {
    if value.abs() >= 1e6 || decimals > 5 { format!("{value:.1e}") } else { format!("{value:.decimals$}") }
}

pub(crate) struct Axis {
    low: f64,
    high: f64,
    spacing: f64,
}

impl Axis {
    pub(crate) fn steps(last: usize) -> Self {
        Self { low: 0.0, high: last as f64, spacing: round_spacing(last as f64).max(1.0) }
    }

    pub(crate) fn around(low: f64, high: f64) -> Self {
        let spacing = round_spacing((high - low).max(high.abs() * 1e-3).max(1e-12));
        let low = (low / spacing).floor() * spacing;
        Self { low, high: ((high / spacing).ceil() * spacing).max(low + spacing), spacing }
    }

    pub(crate) fn place(&self, value: f64, start: f64, end: f64) -> f64 {
        start + (value - self.low) / (self.high - self.low) * (end - start)
    }

    pub(crate) fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.spacing.log10() - 1e-9).ceil().max(0.0) as usize;
        let values = (0..12).map(|index| self.low + f64::from(index) * self.spacing);
        values.filter(|value| *value <= self.high + self.spacing * 1e-6).map(move |it| (it, number(it, decimals)))
    }
}

/// 1, 2 or 5 times a power of ten, to cut `span` into at most eight parts.
fn round_spacing(span: f64) -> f64 {
    let least = span / 8.0;
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|digit| digit * power).find(|spacing| *spacing >= least).unwrap_or(10.0 * power)
}
