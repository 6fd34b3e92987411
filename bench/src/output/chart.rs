//! A line chart over sizes, as SVG: in a page, or several side by side in a file of their own.

use serde::Deserialize;

use super::html::escape;
use super::units;

/// A chart's width in a page, and in a [`Picture`].
const PAGE_WIDTH: f64 = 640.0;
const PANEL_WIDTH: f64 = 340.0;
const HEIGHT: f64 = 340.0;
/// The plot's edges, which leave room for labels.
const LEFT: f64 = 60.0;
const RIGHT_MARGIN: f64 = 28.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 28.0;
/// The least distance between two size labels.
const LABEL_WIDTH: f64 = (PAGE_WIDTH - RIGHT_MARGIN - LEFT) / 9.0;

/// A point of a line. Its size is above 0, and so is its value on a logarithmic scale.
#[derive(Clone, Deserialize)]
pub struct Mark {
    pub bytes: usize,
    pub value: f64,
    /// The least and the greatest over the rounds.
    pub spread: [f64; 2],
    pub tip: String,
}

#[derive(Clone, Copy)]
pub enum Scale {
    Linear,
    Logarithmic,
}

impl Scale {
    fn apply(self, value: f64) -> f64 {
        match self {
            Self::Linear => value,
            Self::Logarithmic => value.ln(),
        }
    }

    /// At least two round values, which span those from `least` to `most`.
    fn ticks(self, least: f64, most: f64) -> Vec<f64> {
        let round = |steps: &'static [f64]| {
            (-9..12).flat_map(move |power| steps.iter().map(move |step| step * 10f64.powi(power)))
        };
        let all: Vec<f64> = match self {
            Self::Linear => {
                let step = round(&[1.0, 2.0, 5.0]).find(|step| 6.0 * step >= most);
                (0..=6)
                    .map(|count| f64::from(count) * step.unwrap_or(most))
                    .collect()
            }
            Self::Logarithmic if most > 300.0 * least => round(&[1.0]).collect(),
            Self::Logarithmic => round(&[1.0, 2.0, 5.0]).collect(),
        };
        let first = match self {
            Self::Linear => 0,
            Self::Logarithmic => all.partition_point(|&tick| tick <= least).saturating_sub(1),
        };
        let last = all.partition_point(|&tick| tick < most);
        all.into_iter()
            .take(last.max(first + 1) + 1)
            .skip(first)
            .collect()
    }
}

/// Where `value` lies between `ends`, as a place between `from` and `to`.
fn between(value: f64, ends: [f64; 2], from: f64, to: f64) -> f64 {
    let share = (value - ends[0]) / (ends[1] - ends[0]);
    from + (to - from) * if share.is_finite() { share } else { 0.5 }
}

/// A chart for a page, which `page.css` styles. Each of `lines` gets the colour of its index.
pub fn draw(title: &str, scale: Scale, lines: &[Vec<Mark>]) -> String {
    let (title, plot) = (escape(title), plot(PAGE_WIDTH, scale, lines, lines));
    format!(
        "<figure><figcaption>{title}</figcaption>\
         <svg viewBox=\"0 0 {PAGE_WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"{title}\">\n\
         {plot}</svg></figure>\n"
    )
}

/// Charts side by side, on one logarithmic scale.
#[derive(Deserialize)]
pub struct Picture {
    title: String,
    /// The names of each chart's lines.
    labels: Vec<String>,
    /// Each chart's title and lines.
    panels: Vec<(String, Vec<Vec<Mark>>)>,
}

impl Picture {
    /// A whole SVG file.
    pub fn svg(&self) -> String {
        let (width, height) = (PANEL_WIDTH * self.panels.len() as f64, HEIGHT + 76.0);
        let (title, style) = (escape(&self.title), include_str!("picture.css"));
        let mut svg = format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\">\n\
         <style>\n{style}</style>\n<rect width=\"100%\" height=\"100%\"/>\n\
         <text class=\"title\" x=\"50%\" y=\"22\">{title}</text>\n<text class=\"title\" x=\"50%\" y=\"44\">"
        );
        for (index, label) in self.labels.iter().enumerate() {
            let (colour, label) = (colour(index), escape(label));
            svg += &format!("<tspan class=\"{colour}\" dx=\"16\">● {label}</tspan>");
        }
        svg += "</text>\n";
        let all = Vec::from_iter(self.panels.iter().flat_map(|panel| panel.1.clone()));
        for (index, (title, lines)) in self.panels.iter().enumerate() {
            let (x, title) = (PANEL_WIDTH * index as f64, escape(title));
            let plot = plot(PANEL_WIDTH, Scale::Logarithmic, lines, &all);
            svg += &format!(
                "<text x=\"{}\" y=\"76\">{title}</text>\n<svg x=\"{x}\" y=\"76\">\n{plot}</svg>\n",
                x + LEFT
            );
        }
        svg + "</svg>"
    }
}

/// The axes and `lines` of one chart. Its values span those of `all`.
fn plot(width: f64, scale: Scale, lines: &[Vec<Mark>], all: &[Vec<Mark>]) -> String {
    let (marks, right) = (|| all.iter().flatten(), width - RIGHT_MARGIN);
    let mut sizes = Vec::from_iter(lines.iter().flatten().map(|mark| mark.bytes));
    sizes.sort_unstable();
    sizes.dedup();
    let least = marks().map(|mark| mark.spread[0]).fold(f64::MAX, f64::min);
    let most = marks().map(|mark| mark.spread[1]).fold(0.0, f64::max);
    let ticks = scale.ticks(least, most);
    let x_ends = [sizes.first(), sizes.last()].map(|end| (*end.unwrap_or(&1) as f64).ln());
    let y_ends = [ticks.first(), ticks.last()].map(|end| scale.apply(*end.unwrap_or(&1.0)));
    let x = |bytes: usize| between((bytes as f64).ln(), x_ends, LEFT + 10.0, right - 10.0);
    let y = |value| between(scale.apply(value), y_ends, BOTTOM, TOP);

    let mut svg = String::new();
    for tick in ticks {
        let (y, label) = (y(tick), (tick * 1e9).round() / 1e9);
        svg += &format!(
            "<path class=\"grid\" d=\"M{LEFT} {y:.1}H{right}\"/>\
             <text class=\"value\" x=\"{}\" y=\"{y:.1}\">{label}</text>\n",
            LEFT - 8.0
        );
    }
    let mut free_from = 0.0;
    for bytes in sizes {
        if x(bytes) >= free_from {
            let (x, y, label) = (x(bytes), HEIGHT - 8.0, units::bytes(bytes as f64));
            svg += &format!("<text class=\"size\" x=\"{x:.1}\" y=\"{y}\">{label}</text>\n");
            free_from = x + LABEL_WIDTH;
        }
    }
    for (index, line) in lines.iter().enumerate() {
        let corners =
            (line.iter()).map(|mark| format!("{:.1},{:.1} ", x(mark.bytes), y(mark.value)));
        let (colour, corners) = (colour(index), String::from_iter(corners));
        svg += &format!("<g class=\"{colour}\"><polyline points=\"{corners}\"/>\n");
        for mark in line {
            let (x, [low, high], y) = (x(mark.bytes), mark.spread.map(y), y(mark.value));
            svg += &format!(
                "<path d=\"M{x:.1} {low:.1}h-4h8h-4V{high:.1}h-4h8\"/>\
                 <circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3.5\"><title>{}</title></circle>\n",
                escape(&mark.tip)
            );
        }
        svg += "</g>\n";
    }
    svg
}

/// The CSS class that colours a line.
pub fn colour(index: usize) -> String {
    format!("line{}", index % 8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_span_the_values() {
        assert_eq!(Scale::Linear.ticks(30.0, 130.0), [0.0, 50.0, 100.0, 150.0]);
        assert_eq!(Scale::Linear.ticks(0.0, 0.0).len(), 2);
        assert_eq!(Scale::Logarithmic.ticks(3.0, 12.0), [2.0, 5.0, 10.0, 20.0]);
        assert_eq!(
            Scale::Logarithmic.ticks(3.0, 1000.0),
            [1.0, 10.0, 100.0, 1000.0]
        );
        assert_eq!(Scale::Logarithmic.ticks(5.0, 5.0), [5.0, 10.0]);
    }
}
