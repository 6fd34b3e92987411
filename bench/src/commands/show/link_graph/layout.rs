//! Where a graph's vertices and links are drawn.
//!
//! GPUs with switches stand in a row, with the switches above and below by their distance. Without
//! switches they form a grid if their links do, and otherwise a circle.

use std::collections::{HashMap, VecDeque};
use std::f64::consts::TAU;

use oxccl::algorithms::graph::LinkGraph;

pub type Point = [f64; 2];
/// A cubic Bézier curve's start, control points and end.
pub type Curve = [Point; 4];

const ROW_WIDTH: f64 = 1180.0;
const LEVEL_HEIGHT: f64 = 140.0;
const GRID_PITCH: f64 = 120.0;
/// Between two links of the same vertices.
const PARALLEL_GAP: f64 = 22.0;

pub struct Layout {
    /// For each vertex.
    pub points: Vec<Point>,
    /// For each link, from its first end.
    pub curves: Vec<Curve>,
    /// Whether the GPUs stand in a row, node by node.
    pub is_row: bool,
}

impl Layout {
    /// `widths` are those of the vertices' shapes.
    pub fn new(graph: &LinkGraph, nodes: &[Vec<u32>], widths: &[f64]) -> Self {
        let is_row = graph.switches() > 0;
        let columns = grid_columns(graph).filter(|_| !is_row);
        let points = match columns {
            _ if is_row => row(graph, nodes, widths),
            Some(columns) => grid(graph.gpus(), columns),
            None => circle(&nodes.concat()),
        };
        let mut seen = HashMap::<_, u32>::new();
        let curves = graph.links().iter().map(|link| {
            let [a, b] = link.ends;
            let earlier = seen.entry((a.min(b), a.max(b))).or_default();
            // Parallel links go to the one side and the other in turn.
            let side = if *earlier % 2 == 0 { 1.0 } else { -1.0 };
            let aside = side * f64::from(earlier.div_ceil(2)) * PARALLEL_GAP;
            *earlier += 1;
            let [from, to] = [a.min(b), a.max(b)].map(|end| points[end as usize]);
            let mut curve = match columns {
                _ if is_row => between_levels(from, to, aside),
                Some(_) if distance(from, to) > 1.5 * GRID_PITCH => bent(from, to, 52.0 + aside),
                _ => bent(from, to, 1.5 * aside),
            };
            if a > b {
                curve.reverse();
            }
            curve
        });
        Self {
            curves: curves.collect(),
            points,
            is_row,
        }
    }
}

pub fn distance(a: Point, b: Point) -> f64 {
    (a[0] - b[0]).hypot(a[1] - b[1])
}

/// A curve whose control points stand `aside` from its ends.
fn bent(from: Point, to: Point, aside: f64) -> Curve {
    let length = distance(from, to);
    let [x, y] = [0, 1].map(|axis| (to[axis] - from[axis]) / length);
    let along = (length / 3.0).min(30.0);
    let control =
        |at: Point, along: f64| [at[0] + x * along + y * aside, at[1] + y * along - x * aside];
    [from, control(from, along), control(to, -along), to]
}

/// A curve that leaves both ends vertically. Within a level it is an arc away from the GPUs.
fn between_levels(from: Point, to: Point, aside: f64) -> Curve {
    if from[1] == to[1] {
        let away = if from[1] > 0.0 { 1.0 } else { -1.0 };
        let y = from[1] + away * (36.0 + 0.3 * distance(from, to).min(700.0) + aside);
        return [from, [from[0], y], [to[0], y], to];
    }
    let middle = (from[1] + to[1]) / 2.0;
    [from, [from[0] + aside, middle], [to[0] + aside, middle], to]
}

fn circle(order: &[u32]) -> Vec<Point> {
    let (count, mut points) = (order.len() as f64, vec![[0.0; 2]; order.len()]);
    let radius = (count * 30.0).clamp(110.0, 300.0).max(count * 40.0 / TAU);
    for (place, &gpu) in order.iter().enumerate() {
        let (sine, cosine) = (TAU * place as f64 / count).sin_cos();
        points[gpu as usize] = [radius * sine, -radius * cosine];
    }
    points
}

/// The width of a grid in which every link joins neighbours, or the ends of a row or column.
fn grid_columns(graph: &LinkGraph) -> Option<u32> {
    let gpus = graph.gpus();
    let fits = |&columns: &u32| {
        let is_step = |a: u32, b: u32, side: u32| [1, side - 1].contains(&a.abs_diff(b));
        graph.links().iter().all(|link| {
            let [(a, x), (b, y)] = link.ends.map(|gpu| (gpu / columns, gpu % columns));
            (a == b && is_step(x, y, columns)) || (x == y && is_step(a, b, gpus / columns))
        })
    };
    (2..=gpus / 2)
        .filter(|&it| gpus.is_multiple_of(it))
        .rfind(fits)
}

fn grid(gpus: u32, columns: u32) -> Vec<Point> {
    let point = |gpu: u32| [gpu % columns, gpu / columns].map(|it| f64::from(it) * GRID_PITCH);
    (0..gpus).map(point).collect()
}

fn row(graph: &LinkGraph, nodes: &[Vec<u32>], widths: &[f64]) -> Vec<Point> {
    let pitch =
        (ROW_WIDTH / (f64::from(graph.gpus()) + nodes.len() as f64 / 2.0)).clamp(36.0, 130.0);
    let (mut points, mut x) = (vec![[0.0; 2]; graph.vertices()], 0.0);
    for node in nodes {
        // GPUs on one switch stand together.
        let switch = |gpu: u32| {
            graph
                .outgoing(gpu)
                .iter()
                .map(|it| it.1)
                .find(|&it| !graph.is_gpu(it))
        };
        let mut firsts = HashMap::new();
        let mut order = Vec::from_iter(
            node.iter()
                .map(|&it| (*firsts.entry(switch(it)).or_insert(it), it)),
        );
        order.sort_unstable();
        for (_, gpu) in order {
            (points[gpu as usize], x) = ([x, 0.0], x + pitch);
        }
        x += pitch / 2.0;
    }
    let levels = levels(graph);
    let mut switches = Vec::from_iter(graph.gpus() as usize..graph.vertices());
    switches.sort_by_key(|&it| (levels[it].abs(), levels[it]));
    for level in switches.chunk_by_mut(|&a, &b| levels[a] == levels[b]) {
        for &switch in &*level {
            let neighbours = graph.outgoing(switch as u32).iter().map(|it| it.1 as usize);
            let inner =
                Vec::from_iter(neighbours.filter(|&it| levels[it].abs() < levels[switch].abs()));
            let x = inner.iter().map(|&it| points[it][0]).sum::<f64>() / inner.len() as f64;
            points[switch] = [x, f64::from(levels[switch]) * LEVEL_HEIGHT];
        }
        level.sort_by(|&a, &b| points[a][0].total_cmp(&points[b][0]));
        spread(level, &mut points, widths, x / level.len() as f64 / 2.0);
    }
    points
}

/// Moves the switches of a level apart, to both sides alike, until each has its width or `room`.
fn spread(level: &[usize], points: &mut [Point], widths: &[f64], room: f64) {
    let gap = |a: usize, b: usize| room.max((widths[a] + widths[b]) / 2.0 + 12.0);
    let mut rightwards = Vec::from_iter(level.iter().map(|&it| points[it][0]));
    let mut leftwards = rightwards.clone();
    for (index, pair) in level.windows(2).enumerate() {
        rightwards[index + 1] =
            rightwards[index + 1].max(rightwards[index] + gap(pair[0], pair[1]));
    }
    for (index, pair) in level.windows(2).enumerate().rev() {
        leftwards[index] = leftwards[index].min(leftwards[index + 1] - gap(pair[0], pair[1]));
    }
    for (index, &switch) in level.iter().enumerate() {
        points[switch][0] = (rightwards[index] + leftwards[index]) / 2.0;
    }
}

/// Each vertex's links to the nearest GPU, negative above the row. Switches that are linked stay on
/// one side, and each GPU's fastest ones go above, unless links between GPUs need that room.
fn levels(graph: &LinkGraph) -> Vec<i32> {
    let (gpus, vertices) = (graph.gpus(), graph.vertices() as u32);
    let mut levels = Vec::from_iter((0..vertices).map(|it| if it < gpus { 0 } else { i32::MAX }));
    let mut pending = VecDeque::from_iter(0..gpus);
    while let Some(vertex) = pending.pop_front() {
        for &(_, next) in graph.outgoing(vertex) {
            if levels[next as usize] == i32::MAX {
                levels[next as usize] = levels[vertex as usize] + 1;
                pending.push_back(next);
            }
        }
    }
    let mut links = Vec::from(graph.links());
    if links
        .iter()
        .any(|link| link.ends.iter().all(|&end| end < gpus))
    {
        return levels;
    }
    links.sort_by(|a, b| b.rate.total_cmp(&a.rate));
    // Whether a switch has its side, and whether a GPU has a switch above.
    let mut is_taken = vec![false; vertices as usize];
    for start in links
        .iter()
        .flat_map(|link| link.ends)
        .filter(|&it| it >= gpus)
    {
        let (mut group, mut served, mut pending) = (Vec::new(), Vec::new(), vec![start]);
        while let Some(vertex) = pending.pop() {
            if vertex < gpus {
                served.push(vertex as usize);
            } else if !std::mem::replace(&mut is_taken[vertex as usize], true) {
                group.push(vertex as usize);
                pending.extend(graph.outgoing(vertex).iter().map(|it| it.1));
            }
        }
        if !served.iter().any(|&gpu| is_taken[gpu]) {
            served.iter().for_each(|&gpu| is_taken[gpu] = true);
            group.iter().for_each(|&switch| levels[switch] *= -1);
        }
    }
    levels
}
