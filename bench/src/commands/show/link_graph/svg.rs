//! The drawing of a graph. Each half of a link has the colour of what its end sends.

use super::layout::{Curve, Layout, Point};
use super::loaded::LoadedGraph;
use crate::output::html::escape;

/// A browser stays responsive with so many links, and so many vertices.
const MOST_DRAWN: usize = 2048;
/// With more links, lines get thin, and numbers would hide them.
const DENSE_LINKS: usize = 100;
const GPU_RADIUS: f64 = 14.0;
const SWITCH_HEIGHT: f64 = 34.0;
const LABEL_SIZE: Point = [30.0, 16.0];
/// The least of the busiest link's time in each colour, and its words in the legend.
const SHADES: [(f64, &str); 6] = [
    (0.0, "idle"),
    (1e-6, "under 25%"),
    (0.25, "25%"),
    (0.5, "50%"),
    (0.75, "75%"),
    (0.95, "95% and more"),
];

/// A rectangle's centre and size.
type Area = (Point, Point);

pub fn figure(subject: &LoadedGraph) -> String {
    let (graph, used) = (subject.fabric.graph(), &subject.used);
    if graph.vertices() > MOST_DRAWN {
        return format!("<p>It is too large to draw: it has more than {MOST_DRAWN} vertices.</p>");
    }
    let texts =
        Vec::from_iter((0..).zip(&used.vertices).map(
            |(vertex, name)| match graph.is_gpu(vertex) {
                true => vec![vertex.to_string()],
                false => wrapped(name),
            },
        ));
    let sizes = Vec::from_iter((0..).zip(&texts).map(|(vertex, lines)| {
        let letters = lines.iter().map(|line| line.chars().count()).max();
        match graph.is_gpu(vertex) {
            true => [2.0 * GPU_RADIUS; 2],
            false => [14.0 + 6.6 * letters.unwrap_or(0) as f64, SWITCH_HEIGHT],
        }
    }));
    let widths = Vec::from_iter(sizes.iter().map(|size| size[0]));
    let layout = Layout::new(graph, subject.fabric.nodes(), &widths);
    let mut taken = Vec::from_iter(layout.points.iter().copied().zip(sizes));
    let mut drawn = subject.by_load();
    drawn.truncate(MOST_DRAWN);

    let mut body = nodes(subject, &layout);
    body += &links(subject, &layout, &drawn);
    for (vertex, (lines, &area)) in (0..).zip(texts.iter().zip(&taken)) {
        body += &shape(subject, vertex, lines, area);
    }
    if drawn.len() <= DENSE_LINKS {
        body += &labels(subject, &layout, &drawn, &mut taken);
    }
    let middles = drawn
        .iter()
        .map(|&link| (at(layout.curves[link], 0.5), LABEL_SIZE));
    let [[left, right], [top, bottom]] = bounds(taken.iter().copied().chain(middles), 24.0);
    let (width, height) = (right - left, bottom - top);
    let left_out = match used.links.len() - drawn.len() {
        0 => String::new(),
        more => format!(" The {more} least busy links are left out."),
    };
    let swatch = |(shade, (_, words)): (usize, &(f64, &str))| {
        format!("<span><i class=\"shade{shade}\"></i>{words}</span>")
    };
    format!(
        "<div class=\"figure\"><svg role=\"img\" aria-label=\"The links and their loads\" \
         viewBox=\"{left:.0} {top:.0} {width:.0} {height:.0}\" \
         style=\"width: {width:.0}px; min-width: {:.0}px\">\n{body}</svg></div>\n\
         <p class=\"muted key\">{}<span><i class=\"cut\"></i>bottleneck cut</span></p>\n\
         <p class=\"muted\">Colours and numbers give a link's time as a percentage of the busiest \
         link's. Each half shows what its end sends, and wider links are faster.{left_out}</p>",
        0.7 * width,
        String::from_iter(SHADES.iter().enumerate().map(swatch)),
    )
}

/// A name on one or two short lines.
fn wrapped(name: &str) -> Vec<String> {
    const LETTERS: usize = 14;
    let cut = |line: &str| match line.chars().count() > LETTERS + 2 {
        true => String::from_iter(line.chars().take(LETTERS).chain(['…'])),
        false => line.into(),
    };
    let spaces = name.match_indices(' ').map(|space| space.0);
    match spaces.min_by_key(|space| space.abs_diff(name.len() / 2)) {
        Some(space) if name.len() > LETTERS => vec![cut(&name[..space]), cut(&name[space + 1..])],
        _ => vec![cut(name)],
    }
}

/// The least and the greatest coordinate on each axis, with a `margin`.
fn bounds(areas: impl Iterator<Item = Area> + Clone, margin: f64) -> [[f64; 2]; 2] {
    [0, 1].map(|axis| {
        let side = |sign: f64| {
            let ends = areas
                .clone()
                .map(|(at, size)| sign * at[axis] + size[axis] / 2.0);
            sign * (ends.fold(f64::MIN, f64::max) + margin)
        };
        [side(-1.0), side(1.0)]
    })
}

/// A band behind the GPUs of each node.
fn nodes(subject: &LoadedGraph, layout: &Layout) -> String {
    let nodes = subject.fabric.nodes();
    let band = |(number, gpus): (usize, &Vec<u32>)| {
        let areas = (gpus.iter()).map(|&gpu| (layout.points[gpu as usize], [2.0 * GPU_RADIUS; 2]));
        let [[left, right], [top, bottom]] = bounds(areas, 7.0);
        format!(
            "<rect class=\"node\" x=\"{left:.0}\" y=\"{top:.0}\" width=\"{:.0}\" height=\"{:.0}\" \
             rx=\"10\"><title>node {number}</title></rect>\n",
            right - left,
            bottom - top
        )
    };
    match layout.is_row && nodes.len() > 1 {
        true => nodes.iter().enumerate().map(band).collect(),
        false => String::new(),
    }
}

/// The `drawn` links, of which the first come to lie on top.
fn links(subject: &LoadedGraph, layout: &Layout, drawn: &[usize]) -> String {
    let all = &subject.used.links;
    let fastest = all.iter().map(|it| it.cable.rate).fold(0.0, f64::max);
    let widest = if drawn.len() > DENSE_LINKS { 1.0 } else { 4.0 };
    let width = |link: usize| 1.0 + widest * (all[link].cable.rate / fastest).sqrt();
    let cut = (subject.used.optimum.iter()).flat_map(|best| &best.cut);
    let halos = cut
        .flat_map(|cut| &cut.links)
        .take(MOST_DRAWN)
        .map(|&link| {
            let (path, width) = (path(layout.curves[link]), width(link) + 2.0 * widest + 2.0);
            format!("<path class=\"cut\" d=\"{path}\" stroke-width=\"{width:.1}\"/>\n")
        });
    let lines = drawn.iter().rev().map(|&link| {
        let [from, to, kind, rate, there, back, busy] = subject.row(link).map(|it| escape(&it));
        let mut backwards = layout.curves[link];
        backwards.reverse();
        let halves = [layout.curves[link], backwards].into_iter();
        let halves = halves.zip(subject.busy(&all[link])).map(|(curve, busy)| {
            let shade = SHADES
                .iter()
                .rposition(|shade| busy >= 0.99 * shade.0)
                .unwrap_or(0);
            format!(
                "<path class=\"shade{shade}\" d=\"{}\"/>",
                path(start(curve, 0.5))
            )
        });
        format!(
            "<g class=\"link\" stroke-width=\"{:.1}\"><title>{kind}, {rate} GB/s, {busy} busy\n\
             {from} to {to}: {there}\n{to} to {from}: {back}</title>{}</g>\n",
            width(link),
            String::from_iter(halves)
        )
    });
    halos.chain(lines).collect()
}

fn shape(subject: &LoadedGraph, vertex: u32, lines: &[String], ([x, y], size): Area) -> String {
    let (kind, radius) = match subject.fabric.graph().is_gpu(vertex) {
        true => ("gpu", GPU_RADIUS),
        false => ("switch", 5.0),
    };
    let [width, height] = size;
    let line = |(index, text): (usize, &String)| {
        let y = y + 13.0 * (index as f64 - (lines.len() - 1) as f64 / 2.0);
        format!("<text x=\"{x:.0}\" y=\"{y:.0}\">{}</text>", escape(text))
    };
    format!(
        "<g class=\"{kind}\"><title>{}</title><rect x=\"{:.0}\" y=\"{:.0}\" width=\"{width:.0}\" \
         height=\"{height:.0}\" rx=\"{radius}\"/>{}</g>\n",
        escape(&subject.used.vertices[vertex as usize]),
        x - width / 2.0,
        y - height / 2.0,
        String::from_iter(lines.iter().enumerate().map(line))
    )
}

/// A number on each busy link that has room for one, for its busier direction.
fn labels(
    subject: &LoadedGraph,
    layout: &Layout,
    drawn: &[usize],
    taken: &mut Vec<Area>,
) -> String {
    let mut text = String::new();
    for &link in drawn {
        let (mut curve, own) = (layout.curves[link], &subject.used.links[link]);
        // It stands on the busier half, or else near the GPUs, where links fan out.
        let ([there, back], [a, b]) = (subject.busy(own), own.cable.ends);
        if back > there + 0.01 || (back > there - 0.01 && a > b) {
            curve.reverse();
        }
        let places = match layout.is_row && curve[0][1] != curve[3][1] {
            true => [0.24, 0.36, 0.5, 0.64, 0.76],
            false => [0.36, 0.26, 0.46, 0.18, 0.66],
        };
        let is_free = |point: &Point| {
            let is_apart = |(at, size): &Area, axis: usize| {
                2.0 * (at[axis] - point[axis]).abs() >= size[axis] + LABEL_SIZE[axis]
            };
            taken
                .iter()
                .all(|area| is_apart(area, 0) || is_apart(area, 1))
        };
        let free = places
            .map(|place| at(curve, place))
            .into_iter()
            .find(is_free);
        let percent = 100.0 * subject.busier(own);
        if let Some([x, y]) = free.filter(|_| percent >= 0.5) {
            text +=
                &format!("<text class=\"load\" x=\"{x:.0}\" y=\"{y:.0}\">{percent:.0}</text>\n");
            taken.push(([x, y], LABEL_SIZE));
        }
    }
    text
}

/// The part of a curve up to `t`, by de Casteljau's algorithm.
fn start([a, b, c, d]: Curve, t: f64) -> Curve {
    let mix = |p: Point, q: Point| [0, 1].map(|axis| p[axis] + t * (q[axis] - p[axis]));
    let (ab, bc, cd) = (mix(a, b), mix(b, c), mix(c, d));
    [a, ab, mix(ab, bc), mix(mix(ab, bc), mix(bc, cd))]
}

fn at(curve: Curve, t: f64) -> Point {
    start(curve, t)[3]
}

fn path(curve: Curve) -> String {
    let [a, b, c, d] = curve.map(|[x, y]| format!("{x:.1} {y:.1}"));
    format!("M{a}C{b} {c} {d}")
}
