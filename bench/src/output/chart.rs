//! A line chart over sizes, as SVG.

use super::html::escape;
use super::units;

const WIDTH: f64 = 640.0;
const HEIGHT: f64 = 340.0;
/// The plot's edges, within the room for labels.
const LEFT: f64 = 60.0;
const RIGHT: f64 = WIDTH - 28.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 28.0;
const MOST_SIZE_LABELS: usize = 9;

/// Sizes are above 0, and so are values on a logarithmic scale.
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

/// Each of `lines` gets the colour of its index.
pub fn draw(title: &str, scale: Scale, lines: &[Vec<Mark>]) -> String {
    let marks = || lines.iter().flatten();
    let mut sizes: Vec<_> = marks().map(|mark| mark.bytes).collect();
    sizes.sort_unstable();
    sizes.dedup();
    let least = marks().map(|mark| mark.spread[0]).fold(f64::MAX, f64::min);
    let most = marks().map(|mark| mark.spread[1]).fold(0.0, f64::max);
    let ticks = scale.ticks(least, most);
    let x_ends = [sizes.first(), sizes.last()].map(|end| (*end.unwrap_or(&1) as f64).ln());
    let y_ends = [ticks.first(), ticks.last()].map(|end| scale.apply(*end.unwrap_or(&1.0)));
    let x = |bytes: usize| between((bytes as f64).ln(), x_ends, LEFT + 10.0, RIGHT - 10.0);
    let y = |value| between(scale.apply(value), y_ends, BOTTOM, TOP);

    let title = escape(title);
    let mut svg = format!(
        "<figure><figcaption>{title}</figcaption>\
         <svg viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"{title}\">\n"
    );
    for tick in ticks {
        let (y, label) = (y(tick), (tick * 1e9).round() / 1e9);
        svg += &format!(
            "<path class=\"grid\" d=\"M{LEFT} {y:.1}H{RIGHT}\"/>\
             <text class=\"value\" x=\"{}\" y=\"{y:.1}\">{label}</text>\n",
            LEFT - 8.0
        );
    }
    let mut free_from = 0.0;
    for bytes in sizes {
        if x(bytes) >= free_from {
            let (x, y, label) = (x(bytes), HEIGHT - 8.0, units::bytes(bytes as f64));
            svg += &format!("<text class=\"size\" x=\"{x:.1}\" y=\"{y}\">{label}</text>\n");
            free_from = x + (RIGHT - LEFT) / MOST_SIZE_LABELS as f64;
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
    svg + "</svg></figure>\n"
}

/// The class in `page.css` that colours a line.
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
