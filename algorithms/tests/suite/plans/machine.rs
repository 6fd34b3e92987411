//! Runs a sketch on numbers, one thread's access at a time, in a random order.
//!
//! It shares nothing with the checker. Stores wait in their block until a fence, the kernel's end
//! or chance lets them out, proxies work when they please, and ranks run ahead of each other.

use std::collections::{HashMap, VecDeque};

use fastrand::Rng;

use super::sketch::{Op, Operand, Place, Sketch};

const THREADS: usize = 2;
const CALLS: u64 = 4;
/// The bytes of a word, which a packet holds. A plain access moves two.
const WORD: usize = 8;

/// A rank, a region and a word. The regions are the input, the output, and each half of plain
/// scratch and of packets.
type Address = (usize, usize, usize);
/// The data and, in a packet, the flag.
type Word = (u64, u64);
/// The kind, the sender, the receiver and a number.
type Counter = (u8, usize, usize, usize);

#[derive(Clone, Copy)]
enum Action {
    Clear,
    Add(Address),
    AddPacket(Address),
    /// With a flag or without.
    Store(Address, u64),
    Fence,
    Signal(Counter),
    Queue(Counter),
    Await(Counter),
    /// Arrives at a barrier of so many threads.
    Arrive(Counter, u64),
    Request(Counter, Job),
    Flush(Counter),
}

#[derive(Clone, Copy)]
enum Job {
    /// The two ends, and the call.
    Copy(Address, Address, u64),
    Signal,
}

#[derive(Default)]
struct Thread {
    actions: VecDeque<Action>,
    sum: u64,
    ticket: u64,
}

struct Pending {
    address: Address,
    word: Word,
    /// The thread that alone sees it, until the block is joined.
    owner: Option<usize>,
}

#[derive(Default)]
struct Block {
    threads: [Thread; THREADS],
    pending: Vec<Pending>,
}

#[derive(Clone, Copy)]
enum Actor {
    Caller(usize),
    Thread(usize, usize, usize),
    Stores(usize, usize),
    Proxy(Counter),
}

struct Machine<'a> {
    sketch: &'a Sketch,
    /// In a chunk.
    words: usize,
    memory: HashMap<Address, Word, foldhash::fast::FixedState>,
    /// What each counter has been given, and the places that have been taken in its queue.
    counters: HashMap<Counter, (u64, u64), foldhash::fast::FixedState>,
    proxies: HashMap<Counter, VecDeque<Job>, foldhash::fast::FixedState>,
    blocks: Vec<Vec<Block>>,
    /// For each rank, its latest call from 1, and whether it is still in it.
    calls: Vec<(u64, bool)>,
    fault: Option<String>,
}

/// Runs the calls with chunks of `units` times 16 bytes, and says what went wrong.
pub fn run(sketch: &Sketch, units: usize, rng: &mut Rng) -> Option<String> {
    let ranks = sketch.ops.len();
    let mut machine = Machine {
        sketch,
        words: 2 * units,
        memory: HashMap::default(),
        counters: HashMap::default(),
        proxies: HashMap::default(),
        blocks: Vec::from_iter(
            sketch
                .ops
                .iter()
                .map(|gpu| gpu.iter().map(|_| Block::default()).collect()),
        ),
        calls: vec![(0, false); ranks],
        fault: None,
    };
    let mut actors = Vec::new();
    for rank in 0..ranks {
        actors.push(Actor::Caller(rank));
        for block in 0..sketch.ops[rank].len() {
            actors.push(Actor::Stores(rank, block));
            actors.extend((0..THREADS).map(|thread| Actor::Thread(rank, block, thread)));
        }
        for id in 0..2 {
            machine
                .counters
                .insert((2, rank, rank, id), (sketch.semaphores[id] as u64, 0));
            let peers = (0..ranks).filter(|&peer| peer != rank);
            actors.extend(peers.map(|peer| Actor::Proxy((1, rank, peer, id))));
        }
    }
    // The first actor that can act does, and now and then goes to the back of the line.
    rng.shuffle(&mut actors);
    let patience = 2 << rng.u32(..7);
    while machine.fault.is_none() {
        let Some(place) = actors.iter().position(|&actor| machine.act(actor, rng)) else {
            let is_done = machine.calls.iter().all(|&call| call == (CALLS, false));
            return (!is_done).then(|| "it hangs".into());
        };
        if rng.u32(..patience) == 0 {
            actors[place..].rotate_left(1);
        }
    }
    machine.fault
}

fn input(call: u64, rank: usize, word: usize) -> u64 {
    Rng::with_seed(call << 32 | (rank as u64) << 16 | word as u64).u64(..)
}

impl Machine<'_> {
    /// Says whether it could.
    fn act(&mut self, actor: Actor, rng: &mut Rng) -> bool {
        match actor {
            Actor::Caller(rank) => self.call_or_return(rank),
            Actor::Thread(rank, block, thread) => self.step(rank, block, thread),
            Actor::Stores(rank, block) => {
                let pending = &mut self.blocks[rank][block].pending;
                let Some(chosen) = rng.choice(pending.iter()).map(|it| it.address) else {
                    return false;
                };
                let oldest = pending.iter().position(|it| it.address == chosen).unwrap();
                let store = pending.remove(oldest);
                self.store(store.address, store.word, self.calls[rank].0);
                true
            }
            Actor::Proxy(port) => {
                match self.proxies.get_mut(&port).and_then(VecDeque::pop_front) {
                    None => return false,
                    Some(Job::Signal) => self.counters.entry(port).or_default().0 += 1,
                    Some(Job::Copy(from, to, call)) => {
                        let word = self.load(from, call);
                        self.store(to, word, call);
                    }
                }
                true
            }
        }
    }

    fn load(&mut self, address: Address, call: u64) -> Word {
        if address.1 < 2 && self.calls[address.0] != (call, true) {
            self.fault = Some(format!("{address:?} is touched outside call {call}"));
        }
        self.memory.get(&address).copied().unwrap_or((99, 0))
    }

    fn store(&mut self, address: Address, word: Word, call: u64) {
        self.load(address, call);
        self.memory.insert(address, word);
    }

    /// Lets out the stores of a block that `thread` can see, or all.
    fn fence(&mut self, rank: usize, block: usize, thread: Option<usize>) {
        let is_seen =
            |it: &mut Pending| thread.is_none() || it.owner.is_none() || it.owner == thread;
        let stores = Vec::from_iter(self.blocks[rank][block].pending.extract_if(.., is_seen));
        stores
            .iter()
            .for_each(|it| self.store(it.address, it.word, self.calls[rank].0));
    }

    fn step(&mut self, rank: usize, block: usize, thread: usize) -> bool {
        let (call, own) = (self.calls[rank].0, &self.blocks[rank][block]);
        let Thread {
            ref actions,
            mut sum,
            mut ticket,
        } = own.threads[thread];
        let Some(&action) = actions.front() else {
            return false;
        };
        match action {
            Action::Clear => sum = 0,
            Action::Add(address) | Action::AddPacket(address) => {
                let is_seen =
                    |it: &&Pending| it.address == address && it.owner.is_none_or(|it| it == thread);
                let own = own.pending.iter().rfind(is_seen).map(|it| it.word);
                let (data, flag) = own.unwrap_or_else(|| self.load(address, call));
                if matches!(action, Action::AddPacket(_)) && flag != call {
                    return false;
                }
                sum = sum.wrapping_add(data);
            }
            Action::Store(address, flag) => {
                let (word, owner) = ((sum, flag), Some(thread));
                self.blocks[rank][block].pending.push(Pending {
                    address,
                    word,
                    owner,
                });
            }
            Action::Fence => self.fence(rank, block, Some(thread)),
            Action::Signal(counter) => self.counters.entry(counter).or_default().0 += 1,
            Action::Queue(counter) => {
                let queued = &mut self.counters.entry(counter).or_default().1;
                *queued += 1;
                ticket = *queued;
            }
            Action::Await(counter) if self.counters[&counter].0 < ticket => return false,
            Action::Await(_) => {}
            Action::Arrive(counter, threads) => {
                let arrived = &mut self.counters.entry(counter).or_default().0;
                *arrived += 1;
                ticket = arrived.next_multiple_of(threads);
                let pending = self.blocks[rank][block].pending.iter_mut();
                pending.for_each(|it| it.owner = it.owner.filter(|&owner| owner != thread));
            }
            Action::Request(port, job) => self.proxies.entry(port).or_default().push_back(job),
            Action::Flush(port) if self.proxies.get(&port).is_some_and(|it| !it.is_empty()) => {
                return false;
            }
            Action::Flush(_) => {}
        }
        let own = &mut self.blocks[rank][block].threads[thread];
        (own.sum, own.ticket) = (sum, ticket);
        own.actions.pop_front();
        true
    }

    fn call_or_return(&mut self, rank: usize) -> bool {
        let (sketch, (call, is_inside)) = (self.sketch, self.calls[rank]);
        let mut threads = self.blocks[rank].iter().flat_map(|block| &block.threads);
        if threads.any(|it| !it.actions.is_empty()) || (call, is_inside) == (CALLS, false) {
            return false;
        }
        let words = |buffer: usize| 0..sketch.chunks[buffer] * self.words;
        let (inputs, outputs) = (words(0), words(1));
        if !is_inside {
            self.calls[rank] = (call + 1, true);
            for word in inputs {
                self.memory
                    .insert(self.user(rank, 0, word), (input(call + 1, rank, word), 0));
            }
            for (block, ops) in sketch.ops[rank].iter().enumerate() {
                ops.iter()
                    .for_each(|op| self.compile(rank, block, op, None));
            }
            return true;
        }
        (0..self.blocks[rank].len()).for_each(|block| self.fence(rank, block, None));
        let outputs =
            outputs.map(|word| (self.user(rank, 1, word), self.expected(call, rank, word)));
        let inputs = inputs
            .filter(|_| !sketch.in_place)
            .map(|word| ((rank, 0, word), input(call, rank, word)));
        for (address, wanted) in Vec::from_iter(outputs.chain(inputs)) {
            if self.load(address, call).0 != wanted {
                self.fault = Some(format!("{address:?} is wrong after call {call}"));
            }
        }
        self.calls[rank].1 = false;
        true
    }

    fn expected(&self, call: u64, rank: usize, word: usize) -> u64 {
        let ranks = self.calls.len();
        let [inputs, outputs, _] = self.sketch.chunks.map(|chunks| chunks * self.words);
        let sum = |word| (0..ranks).fold(0u64, |sum, it| sum.wrapping_add(input(call, it, word)));
        let share = outputs / ranks;
        match self.sketch.collective {
            "allreduce" => sum(word),
            "reducescatter" => sum(rank * outputs + word),
            "allgather" => input(call, word / inputs, word % inputs),
            "alltoall" => input(call, word / share, rank * share + word % share),
            _ => input(call, 1, word),
        }
    }

    fn user(&self, rank: usize, buffer: usize, word: usize) -> Address {
        let (own, other) = (self.sketch.chunks[buffer], self.sketch.chunks[1 - buffer]);
        match self.sketch.in_place {
            true if own < other => (rank, 0, rank * own * self.words + word),
            true => (rank, 0, word),
            false => (rank, buffer, word),
        }
    }

    /// Where a word of an operand lies, on each GPU that it names.
    fn addresses(
        &self,
        rank: usize,
        op: &Op,
        at: &Operand,
        is_packed: bool,
        word: usize,
    ) -> Vec<Address> {
        let word = at.index * self.words + word;
        let has_halves =
            self.sketch.is_double && (is_packed || (at.place == Place::Local && !op.is_port));
        let half = usize::from(has_halves && self.calls[rank].0.is_multiple_of(2));
        let ranks = match at.place {
            Place::Local => rank..rank + 1,
            Place::Remote(peer) => peer..peer + 1,
            Place::Switch => 0..self.calls.len(),
        };
        Vec::from_iter(ranks.map(|rank| match at.buffer {
            2 => (rank, 2 + half + 2 * usize::from(is_packed), word),
            buffer => self.user(rank, buffer, word),
        }))
    }

    fn push(
        &mut self,
        rank: usize,
        block: usize,
        thread: usize,
        actions: impl IntoIterator<Item = Action>,
    ) {
        self.blocks[rank][block].threads[thread % THREADS]
            .actions
            .extend(actions);
    }

    fn join(&mut self, rank: usize, block: usize) {
        let key = (3, rank, rank, block);
        for thread in 0..THREADS {
            self.push(
                rank,
                block,
                thread,
                [Action::Arrive(key, THREADS as u64), Action::Await(key)],
            );
        }
    }

    /// Gives each thread its part of an operation. `round` is a first word and a length.
    fn compile(&mut self, rank: usize, block: usize, op: &Op, round: Option<(usize, usize)>) {
        match op.name.as_str() {
            "nop" => self.join(rank, block),
            "barrier" if op.numbers[1].0 == 1 => self.join(rank, block),
            "barrier" => {
                let (key, blocks) = ((4, rank, rank, op.numbers[0].0), op.numbers[1].0 as u64);
                self.join(rank, block);
                self.push(
                    rank,
                    block,
                    0,
                    [
                        Action::Fence,
                        Action::Arrive(key, blocks),
                        Action::Await(key),
                    ],
                );
                self.join(rank, block);
            }
            "pipeline" => {
                let unit = op.numbers[0].0 / WORD;
                for first in (0..op.numbers[1].0 * self.words).step_by(unit) {
                    op.inner
                        .iter()
                        .for_each(|op| self.compile(rank, block, op, Some((first, unit))));
                }
            }
            name if op.sources.is_empty() => {
                for (thread, &(peer, second)) in op.numbers.iter().enumerate() {
                    let [out, back] = match name.starts_with("sem") {
                        true => [(2, rank, rank, peer); 2],
                        false => [(rank, peer), (peer, rank)]
                            .map(|(a, b)| (op.is_port.into(), a, b, second)),
                    };
                    let actions = match name {
                        "flush" => vec![Action::Flush(out)],
                        "wait" | "rlxwait" | "sem_acquire" => {
                            vec![Action::Queue(back), Action::Await(back)]
                        }
                        _ if op.is_port => vec![Action::Fence, Action::Request(out, Job::Signal)],
                        "rlxsignal" => vec![Action::Signal(out)],
                        _ => vec![Action::Fence, Action::Signal(out)],
                    };
                    self.push(rank, block, thread, actions);
                }
            }
            _ => self.compile_data(rank, block, op, round),
        }
    }

    fn compile_data(&mut self, rank: usize, block: usize, op: &Op, round: Option<(usize, usize)>) {
        let (name, call) = (op.name.as_str(), self.calls[rank].0);
        let (units, (slice, slices)) = (op.size * self.words / 2, op.slice);
        let mut sizes =
            (0..slices).map(|it| 2 * (units / slices + usize::from(it < units % slices)));
        let start: usize = sizes.by_ref().take(slice).sum();
        let has_packets = name.ends_with("pkt");
        let (skipped, most) = round.filter(|_| !has_packets).unwrap_or((0, usize::MAX));
        let words = (start..start + sizes.next().unwrap())
            .skip(skipped)
            .take(most);

        let (plain_sources, plain_destinations) = match name {
            "cpkt" | "ppkt" => (op.sources.len(), 0),
            "upkt" => (0, 1),
            "rppkt" | "gstorepkt" => (0, 0),
            _ if has_packets => (1, 1),
            _ => (usize::MAX, usize::MAX),
        };
        let groups = match name {
            _ if op.is_port && name == "rppkt" => vec![(&op.sources[..], &[][..])],
            _ if op.is_port => vec![],
            "put" | "get" | "ppkt" => op
                .sources
                .chunks(1)
                .zip(op.destinations.chunks(1))
                .collect(),
            _ => vec![(&op.sources[..], &op.destinations[..])],
        };
        for (sources, destinations) in groups {
            for (offset, word) in words.clone().enumerate() {
                let mut actions = vec![Action::Clear];
                // Plain sources are read once the packets are there.
                for (index, at) in sources.iter().enumerate().rev() {
                    let is_packed = index >= plain_sources;
                    let add = if is_packed {
                        Action::AddPacket
                    } else {
                        Action::Add
                    };
                    actions.extend(
                        self.addresses(rank, op, at, is_packed, word)
                            .into_iter()
                            .map(add),
                    );
                }
                for (index, at) in destinations.iter().enumerate() {
                    let is_packed = index >= plain_destinations;
                    let store = |address| Action::Store(address, call * u64::from(is_packed));
                    actions.extend(
                        self.addresses(rank, op, at, is_packed, word)
                            .into_iter()
                            .map(store),
                    );
                    // The two orders that the checker takes on trust.
                    if at.place == Place::Switch || (name.starts_with("rec") && index == 0) {
                        actions.push(Action::Fence);
                    }
                }
                self.push(
                    rank,
                    block,
                    if has_packets { offset } else { offset / 2 },
                    actions,
                );
            }
        }
        if op.is_port && name == "rppkt" {
            self.join(rank, block);
        }
        let channels = op
            .numbers
            .iter()
            .zip(&op.destinations)
            .filter(|_| op.is_port);
        for (thread, (&(peer, second), to)) in channels.enumerate() {
            let (port, from) = (
                (1, rank, peer, second),
                &op.sources[thread.min(op.sources.len() - 1)],
            );
            let mut actions = vec![Action::Fence];
            actions.extend(words.clone().map(|word| {
                let [from, to] =
                    [from, to].map(|at| self.addresses(rank, op, at, has_packets, word)[0]);
                Action::Request(port, Job::Copy(from, to, call))
            }));
            actions.extend(
                name.starts_with("pws")
                    .then_some(Action::Request(port, Job::Signal)),
            );
            actions.extend((name == "pwsf").then_some(Action::Flush(port)));
            self.push(rank, block, thread, actions);
        }
    }
}
