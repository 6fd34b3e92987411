//! Runs several calls in a row on symbolic data, and records what orders their events.
//!
//! A block's threads are joined only by `nop` and `barrier`. In between, thread k serves an
//! operation's k-th counter or port, and all threads share each flow, by offset from its start. A
//! packet's flag shows that the events before it have run, but makes only that packet visible.

use std::ops::Range;

use foldhash::HashMap;

use super::budget::Budget;
use super::call::{Call, StepId};
use super::graph::{Event, Graph, Node, Order};
use super::memory::{Access, Content, Memory, Mode};
use super::plan::{ChannelType, CounterId, Flow, Kind, Operand};
use super::progress::Tickets;
use super::queues::Queues;
use crate::ir::dataflow::{Origin, ValueId};
use crate::ir::{Buffer, Location, Rank, Refusal};

/// What one call leaves behind.
pub struct Outcome {
    pub inputs: Vec<Content>,
    pub outputs: Vec<Content>,
    /// For each column, the value that each transfer brings.
    pub transfers: Vec<Vec<ValueId>>,
}

/// Flows give a byte to the same thread if they agree in this: the kind of their loop, the column
/// at which they start, and the piece's place from there.
type Stride = (u8, usize, usize);

/// A block's events since it was last joined.
#[derive(Default)]
struct Threads {
    join: Node,
    open: Vec<Node>,
    /// The last event of each thread that has served a counter or a port.
    single: HashMap<usize, Node>,
    shared: HashMap<Stride, Range<Node>>,
}

pub struct Replay<'a> {
    call: &'a Call<'a>,
    pub graph: Graph,
    pub memory: Memory<'a>,
    /// For each call and rank, the event at which it starts, and the call before it has returned.
    pub entries: Vec<Vec<Node>>,
    /// One for each call of the first period.
    pub outcomes: Vec<Outcome>,
    /// Steps that await packets which a port has sent on without their flags.
    pub starved: Vec<(StepId, Location)>,
    blocks: Vec<Threads>,
    /// The number of the call that is running.
    number: u32,
    /// For each cell, the first store of packets to it in this call.
    flags: Vec<Option<Node>>,
    transfers: Vec<Vec<ValueId>>,
    arrived: Vec<usize>,
}

impl<'a> Replay<'a> {
    /// Also gives the last place that each wait on a shared counter can have.
    pub fn new(
        call: &'a Call,
        order: &[StepId],
        budget: &mut Budget,
    ) -> Result<(Self, Tickets), Refusal> {
        let mut replay = Self {
            call,
            graph: Graph::default(),
            memory: Memory::new(call),
            entries: Vec::new(),
            outcomes: Vec::new(),
            starved: Vec::new(),
            blocks: Vec::new(),
            number: 0,
            flags: Vec::new(),
            transfers: Vec::new(),
            arrived: Vec::new(),
        };
        let (mut queues, header) = (Queues::new(call), &call.plan.header);
        // Two calls after any other, even double scratch has been used again.
        let calls = call.period + 2;
        for _ in 0..calls {
            replay.enter();
            for &step in order {
                replay.run(step, &mut queues);
                budget.fit(replay.graph.edges() as u64 / u64::from(4 * calls), "waits")?;
            }
            queues.end_call();
            if replay.number < call.period {
                replay.outcomes.push(Outcome {
                    inputs: replay.memory.contents(Buffer::Input, header.input_chunks()),
                    outputs: replay
                        .memory
                        .contents(Buffer::Output, header.output_chunks()),
                    transfers: std::mem::take(&mut replay.transfers),
                });
            }
            replay.number += 1;
        }
        replay.enter();
        budget.spend(8 * (replay.graph.edges() + replay.memory.accesses.len()) as u64)?;
        let tickets = queues.settle(&mut replay.graph, budget)?;
        Ok((replay, tickets))
    }

    /// Ends the call before, if there is one, and starts the next.
    fn enter(&mut self) {
        let plan = self.call.plan;
        let mut ends = vec![Vec::new(); plan.header.ranks()];
        for (ends, &entry) in ends
            .iter_mut()
            .zip(self.entries.last().into_iter().flatten())
        {
            ends.push(entry);
        }
        for block in 0..self.blocks.len() {
            ends[plan.blocks[block].rank.index()].push(self.join(block));
        }
        let entries = Vec::from_iter(
            ends.into_iter()
                .map(|it| self.graph.add(Event::BetweenCalls, it)),
        );
        for (rank, &entry) in (0..).map(Rank).zip(&entries) {
            self.memory.refill(rank, entry, self.number);
        }
        self.blocks = Vec::from_iter(plan.blocks.iter().map(|block| Threads {
            join: entries[block.rank.index()],
            ..Threads::default()
        }));
        self.entries.push(entries);
        self.flags = vec![None; self.call.cells];
        self.transfers = vec![Vec::new(); self.call.layout.columns()];
    }

    fn join(&mut self, block: usize) -> Node {
        let threads = &mut self.blocks[block];
        if !threads.open.is_empty() {
            threads.join = self.graph.add(Event::Join, threads.open.drain(..));
            threads.single.clear();
            threads.shared = HashMap::default();
        }
        threads.join
    }

    fn last_of(&self, block: usize, thread: usize) -> Node {
        let threads = &self.blocks[block];
        threads.single.get(&thread).copied().unwrap_or(threads.join)
    }

    fn continue_at(&mut self, block: usize, thread: usize, node: Node) -> Node {
        self.blocks[block].single.insert(thread, node);
        self.blocks[block].open.push(node);
        node
    }

    /// Adds the next event of one thread, which also follows `after`.
    fn event(&mut self, block: usize, thread: usize, after: Option<Node>) -> Node {
        let node = self
            .graph
            .node(after.into_iter().chain([self.last_of(block, thread)]));
        self.continue_at(block, thread, node)
    }

    fn run(&mut self, id: StepId, queues: &mut Queues) {
        let (call, block) = (self.call, self.call.steps[id].block);
        match &call.steps[id].op.kind {
            Kind::Join | Kind::Pipeline(..) => drop(self.join(block)),
            Kind::Barrier { blocks, .. } => {
                self.join(block);
                self.arrived.push(block);
                if self.arrived.len() == *blocks as usize {
                    let met = self.graph.add(
                        Event::Join,
                        self.arrived.iter().map(|&it| self.blocks[it].join),
                    );
                    self.arrived
                        .drain(..)
                        .for_each(|it| self.blocks[it].join = met);
                }
            }
            Kind::Signal {
                counters,
                is_fenced,
            } => {
                for (thread, &counter) in counters.iter().enumerate() {
                    let node = match call.plan.counters[counter].channel {
                        Some(ChannelType::Port) => self.request(queues, id, thread, counter, None),
                        _ => self.event(block, thread, None),
                    };
                    queues.signal(counter, node, *is_fenced);
                }
            }
            Kind::Wait {
                counters,
                is_fenced,
            } => {
                for (thread, &counter) in counters.iter().enumerate() {
                    let start = self.last_of(block, thread);
                    let end =
                        queues.wait(&mut self.graph, counter, start, (id, thread), *is_fenced);
                    self.continue_at(block, thread, end);
                }
            }
            Kind::Flush(ports) => {
                for (thread, &port) in ports.iter().enumerate() {
                    let done = self.request(queues, id, thread, port, None);
                    self.event(block, thread, Some(done));
                }
            }
            Kind::Data(flows) => {
                let own = flows.iter().take_while(|flow| flow.port.is_none()).count();
                flows[..own].iter().for_each(|flow| self.share(id, flow));
                if (1..flows.len()).contains(&own) {
                    self.join(block);
                }
                let handed = flows.iter().filter_map(|flow| Some((flow, flow.port?)));
                for (thread, (flow, port)) in handed.enumerate() {
                    let done = self.request(queues, id, thread, port.channel, Some(flow));
                    if port.signals {
                        queues.signal(port.channel, done, true);
                    }
                    if port.flushes {
                        self.event(block, thread, Some(done));
                    }
                }
            }
        }
    }

    /// Has a port's proxy do a flow, or only reach this place in its queue. Gives the end of that.
    fn request(
        &mut self,
        queues: &mut Queues,
        id: StepId,
        thread: usize,
        port: CounterId,
        flow: Option<&Flow>,
    ) -> Node {
        let step = &self.call.steps[id];
        let made = self.event(step.block, thread, None);
        let start = queues.begin_request(&mut self.graph, port, (step.block, thread), made);
        let mut last = start;
        if let Some(flow) = flow {
            for piece in self.call.pieces(step, flow) {
                last = self.move_piece(id, flow, piece, start..start + 1).end - 1;
            }
        }
        let end = self.graph.add(Event::Join, start..=last);
        queues.end_request(port, (step.block, thread), made, end);
        end
    }

    /// Has all threads of a block do a flow.
    fn share(&mut self, id: StepId, flow: &Flow) {
        let step = &self.call.steps[id];
        let pieces = self.call.pieces(step, flow);
        let kind = u8::from(flow.extent.has_packets) + 2 * u8::from(flow.sources[0].is_multicast);
        for piece in pieces.clone() {
            let stride = (
                kind,
                pieces.start % self.call.layout.columns(),
                piece - pieces.start,
            );
            let Threads { join, shared, .. } = &self.blocks[step.block];
            let after = shared.get(&stride).cloned().unwrap_or(*join..*join + 1);
            let events = self.move_piece(id, flow, piece, after);
            self.blocks[step.block].open.extend(events.clone());
            self.blocks[step.block].shared.insert(stride, events);
        }
    }

    /// Does a flow for one piece. Its events are the move itself, and then each store of packets.
    fn move_piece(
        &mut self,
        id: StepId,
        flow: &Flow,
        piece: usize,
        after: Range<Node>,
    ) -> Range<Node> {
        let (call, number) = (self.call, self.number);
        let (rank, column) = (call.steps[id].op.name.rank, piece % call.layout.columns());
        let cell = |operand: &Operand| call.cell(operand, piece, number);
        let is_by_proxy = flow.port.is_some();
        let is_awaited = |source: &Operand| source.is_packed && !is_by_proxy;
        let awaited = flow.sources.iter().filter(|it| is_awaited(it));
        let start = self
            .graph
            .node(after.chain(awaited.filter_map(|it| self.flags[cell(it)])));
        let access = |operand: &Operand, mode, end| Access {
            step: Some(id as u32),
            number,
            mode,
            is_by_proxy,
            start,
            end,
            rank: operand.rank,
            chunk: call.chunk_of(operand, piece),
        };

        let mut sum = None;
        for source in &flow.sources {
            let held = self
                .memory
                .read(cell(source), access(source, Mode::Read, start));
            if held.is_none() && source.is_packed {
                if is_by_proxy {
                    break;
                }
                self.starved.push((id, call.chunk_of(source, piece)));
            }
            let held = held.unwrap_or_else(|| self.memory.value(source.rank, Origin::Undefined));
            let term = self.bring(held, rank, column);
            sum = Some(sum.map_or(term, |sum| self.memory.value(rank, Origin::Sum(sum, term))));
        }

        // `recpkt` stores its plain result just before its local packet, and MSCCL++'s own plans
        // rely on that order. So the two count as one store.
        let has_local_copy = matches!(flow.destinations[..], [plain, packed, ..]
            if !plain.is_packed && packed.is_packed && packed.rank == rank);
        let mut last = start;
        for destination in &flow.destinations {
            let mut end = start + Node::from(has_local_copy);
            if destination.is_packed {
                self.graph.edge(start, Order::Relaxed);
                last = self.graph.node([]);
                end = last;
                self.flags[cell(destination)].get_or_insert(last);
            }
            if matches!(&flow.sources[..], [only] if cell(only) == cell(destination)) {
                self.memory
                    .read(cell(destination), access(destination, Mode::Rewrite, end));
                continue;
            }
            let mode = if destination.is_multicast {
                Mode::Multicast
            } else {
                Mode::Write
            };
            let value = sum.map(|sum| self.bring(sum, destination.rank, column));
            self.memory
                .write(cell(destination), access(destination, mode, end), value);
        }
        start..last + 1
    }

    /// `value` as `rank` holds it, by a transfer if it lies elsewhere.
    fn bring(&mut self, value: ValueId, rank: Rank, column: usize) -> ValueId {
        if self.memory.values[value.index()].rank == rank {
            return value;
        }
        let received = self.memory.value(rank, Origin::Received(value));
        self.transfers[column].push(received);
        received
    }
}
