//! Pass: numbers the cells and writes each rank's table.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashMapExt};
use oxccl_algorithms::cost::Hop;

use super::in_place::Safety;
use crate::plan::graph::{ShareClass, Source, TaskGraph};
use crate::plan::neighbour::{Neighbour, Remote};
use crate::plan::shape::Shape;
use crate::plan::table::{Operand, Table, Task, place};

/// A plan's tasks, either all staged or direct where possible.
#[derive(Clone, Debug)]
pub(crate) struct Form {
    /// A table for each rank.
    pub(crate) tables: Vec<Table>,
    pub(crate) safety: Safety,
}

impl Form {
    pub(crate) fn new(
        graph: &TaskGraph,
        depths: &[u32],
        shapes: &BTreeSet<Shape>,
        safety: Safety,
    ) -> Self {
        let empty = Table {
            neighbours: vec![Neighbour::default(); graph.ranks],
            ..Table::default()
        };
        let mut tables = vec![empty; graph.ranks];
        let mut cells: HashMap<(usize, usize), u32> = HashMap::new();
        let remote_cells = remote_cells(graph, depths);
        let mut sources = vec![Vec::new(); graph.tasks.len()];
        let mut sinks = vec![Vec::new(); graph.tasks.len()];
        let copies_input = graph.copies_input();
        for (index, task) in graph.tasks.iter().enumerate() {
            let (rank, depth) = (task.rank.index(), depths[index]);
            for (position, &source) in task.sources.iter().enumerate() {
                if let Some(producer) = source.producer() {
                    let from = graph[producer].rank.index();
                    note_result(&mut tables, (from, depths[producer.0]), (rank, depth));
                }
                let operand = match source {
                    Source::Buffer(location) | Source::Delivered(_, location) => {
                        access(&mut tables, rank, location)
                    }
                    Source::Staged(producer) => {
                        let from = graph[producer].rank.index();
                        note_cell(&mut tables, (from, depths[producer.0]), (rank, depth));
                        let ends = |cell| {
                            [
                                Operand::new(rank, place::OUTBOX, cell),
                                Operand::new(from, place::INBOX, cell),
                            ]
                        };
                        let [sink, source] = if task.is_remote(position) {
                            let (all, made) = (&remote_cells[&(from, rank)], depths[producer.0]);
                            let number = all.partition_point(|&it| it < (made, index, position));
                            ends(number as u32).map(|end| end.remote(made - all[0].0))
                        } else {
                            let count = cells.entry((from, rank)).or_default();
                            *count += 1;
                            ends(*count - 1)
                        };
                        sinks[producer.0].push(sink);
                        source
                    }
                };
                sources[index].push(operand.marked(source.is_unreduced(&copies_input)));
            }
            sinks[index].extend(
                task.outputs
                    .iter()
                    .map(|&location| access(&mut tables, rank, location)),
            );
        }

        // Each rank starts with the peer after it, so that they do not all turn to one at once.
        let distance = |index: usize, operand: &Operand| {
            (operand.peer() + graph.ranks - 1 - graph.tasks[index].rank.index()) % graph.ranks
        };
        for (index, sinks) in sinks.iter_mut().enumerate() {
            sinks.sort_by_key(|sink| (!sink.is_cell(), distance(index, sink)));
        }
        let mut order: Vec<usize> = (0..graph.tasks.len()).collect();
        order.sort_by_cached_key(|&index| {
            let operands = sinks[index].iter().chain(&sources[index]);
            (
                depths[index],
                operands.map(|operand| distance(index, operand)).min(),
            )
        });
        for index in order {
            let task = &graph.tasks[index];
            let table = &mut tables[task.rank.index()];
            (table.depth_starts).resize(depths[index] as usize + 1, table.tasks.len() as u32);
            table.results.push(task.result);
            table.tasks.push(Task {
                operands: table.operands.len() as u32,
                class_index: task.class,
                depth: depths[index],
                shape: shapes.range(..&task.shape).count() as u8,
                sources: sources[index].len() as u8,
                sinks: sinks[index].len() as u8,
                completes: task.completes.into(),
            });
            table
                .operands
                .extend(sources[index].iter().chain(&sinks[index]));
        }
        for table in &mut tables {
            table.depth_starts.push(table.tasks.len() as u32);
        }

        list_remotes(&mut tables, &remote_cells);
        Self { tables, safety }
    }

    /// Whether a rank must finish each tick before the next, even where no wait asks for it.
    pub(crate) fn orders_ticks(&self, in_place: bool) -> bool {
        self.safety == Safety::Ordered || (self.safety == Safety::OrderedInPlace && in_place)
    }

    /// The hops, as the tables have them.
    pub(crate) fn transfers(&self) -> impl Iterator<Item = Hop> {
        let tables = self.tables.iter().enumerate();
        tables.flat_map(|(rank, table)| table.transfers(rank))
    }
}

/// For the writer and the reader of each network link, its cells in order: the depth at which each is
/// filled, the task that reads it, and its position among that task's sources.
type RemoteCells = HashMap<(usize, usize), Vec<(u32, usize, usize)>>;

fn remote_cells(graph: &TaskGraph, depths: &[u32]) -> RemoteCells {
    let mut links = RemoteCells::new();
    for (index, task) in graph.tasks.iter().enumerate() {
        for (position, source) in task.sources.iter().enumerate() {
            if let Some(producer) = source.producer().filter(|_| task.is_remote(position)) {
                let link = links.entry((graph[producer].rank.index(), task.rank.index()));
                (link.or_default()).push((depths[producer.0], index, position));
            }
        }
    }
    links.values_mut().for_each(|cells| cells.sort_unstable());
    links
}

/// Moves the neighbours on network links to the tables' `remotes`.
fn list_remotes(tables: &mut [Table], links: &RemoteCells) {
    let mut remotes = BTreeMap::<_, Remote>::new();
    for (&(from, to), cells) in links {
        let depths = || cells.iter().map(|cell| cell.0).collect();
        remotes.entry((from, to)).or_default().fills = depths();
        remotes.entry((to, from)).or_default().reads = depths();
    }
    for ((rank, peer), remote) in remotes {
        let neighbour = std::mem::take(&mut tables[rank].neighbours[peer]);
        tables[rank].remotes.push(Remote {
            peer,
            neighbour,
            ..remote
        });
    }
}

fn widen(from: &mut u32, to: &mut u32, depth: u32) {
    *from = if *to == 0 { depth } else { depth.min(*from) };
    *to = (depth + 1).max(*to);
}

fn note_result(tables: &mut [Table], (from, made): (usize, u32), (to, used): (usize, u32)) {
    let producer = &mut tables[to].neighbours[from];
    let lag = used - made;
    producer.lag = if producer.awaits_to == 0 {
        lag
    } else {
        lag.min(producer.lag)
    };
    widen(&mut producer.awaits_from, &mut producer.awaits_to, used);
    tables[from].neighbours[to].needs_progress = 1;
}

fn note_cell(tables: &mut [Table], (from, made): (usize, u32), (to, used): (usize, u32)) {
    let consumer = &mut tables[from].neighbours[to];
    consumer.hold = consumer.hold.max(used - made);
    widen(&mut consumer.fills_from, &mut consumer.fills_to, made);
    tables[to].neighbours[from].needs_progress = 1;
}

fn access(tables: &mut [Table], rank: usize, location: ShareClass) -> Operand {
    let owner = location.rank.index();
    if owner != rank {
        tables[owner].neighbours[rank].accesses_us = 1;
        tables[rank].neighbours[owner].needs_progress = 1;
    }
    Operand::new(owner, location.place, location.share)
}
