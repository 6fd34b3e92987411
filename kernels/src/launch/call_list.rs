//! The argument of a kernel that runs several collectives.
//!
//! It is an array of 32-bit words, so that it travels with the launch, into a graph too:
//!
//! 1. the number of calls, and the first call's [`Launch`];
//! 2. for each call, where its changes are;
//! 3. for every 32 calls and each block, a mask of the calls that use the block;
//! 4. each call's changes: masks of the words in which its `Launch` differs from the first, and those words.

use super::WAITING_BLOCKS;
use super::schedule::{Buffers, Launch, Prepared};

pub(crate) const LAUNCH_WORDS: usize = size_of::<Launch>() / 4;
pub(crate) const CHANGE_MASKS: usize = LAUNCH_WORDS.div_ceil(32);
pub(crate) const FIRST_LAUNCH_AT: usize = 1;
pub(crate) const OFFSETS_AT: usize = FIRST_LAUNCH_AT + LAUNCH_WORDS;
/// The words that a kernel's argument may always have, and that it may have from CUDA 12.1 on.
const SHORT_WORDS: usize = 1024;
const LONG_WORDS: usize = 8191;

/// Calls of one rank that may run at the same time.
#[derive(Default)]
pub struct CallList {
    pub(crate) first: Launch,
    /// Where each call's changes start in `changes`.
    starts: Vec<usize>,
    masks: Vec<[u32; WAITING_BLOCKS as usize]>,
    changes: Vec<u32>,
    /// What the calls need of the grid.
    pub(crate) blocks: u32,
    pub(crate) threads: u32,
    pub(crate) shared_bytes: u32,
    /// The length of all calls.
    pub(crate) bytes: u64,
}

impl CallList {
    /// A list of as many of the first `calls` as fit into a short argument, or a long one if that is
    /// allowed. Each must be [listable](Prepared::is_listable), and comes with its variant of the kernel.
    pub fn of<'a>(
        calls: impl Iterator<Item = (&'a Prepared, &'a Buffers, u32)>,
        may_be_long: bool,
    ) -> Self {
        const LONGEST_CALL: usize = 1 + WAITING_BLOCKS as usize + CHANGE_MASKS + LAUNCH_WORDS;
        let room = if may_be_long { LONG_WORDS } else { SHORT_WORDS };
        let mut list = Self::default();
        for (prepared, buffers, variant) in calls {
            if list.used_words() + LONGEST_CALL > room {
                break;
            }
            let launch = prepared.with(buffers);
            list.push(prepared, &Launch { variant, ..launch });
        }
        list
    }

    fn push(&mut self, prepared: &Prepared, launch: &Launch) {
        let (number, start) = (self.calls(), self.changes.len());
        if number == 0 {
            self.first = *launch;
        }
        self.starts.push(start);
        self.changes.extend([0; CHANGE_MASKS]);
        let pairs = words_of(launch).iter().zip(words_of(&self.first));
        for (index, (&word, _)) in pairs.enumerate().filter(|(_, (a, b))| a != b) {
            self.changes[start + index / 32] |= 1 << (index % 32);
            self.changes.push(word);
        }
        self.masks.resize(number / 32 + 1, Default::default());
        for block in launch.block_range() {
            self.masks[number / 32][block as usize] |= 1 << (number % 32);
        }
        self.blocks = self.blocks.max(launch.block_range().end);
        self.threads = self.threads.max(prepared.threads);
        self.shared_bytes = self.shared_bytes.max(prepared.shared_bytes);
        self.bytes = self.bytes.saturating_add(launch.buffer_bytes);
    }

    /// How many calls the list holds.
    pub fn calls(&self) -> usize {
        self.starts.len()
    }

    /// The words in use if the grid has the most blocks.
    fn used_words(&self) -> usize {
        OFFSETS_AT + self.calls() + self.masks.as_flattened().len() + self.changes.len()
    }

    /// The length of the argument, which is part of the kernel's code.
    pub(crate) fn words(&self) -> usize {
        match self.used_words() <= SHORT_WORDS {
            true => SHORT_WORDS,
            false => LONG_WORDS,
        }
    }

    /// The argument. A field of `first` that is changed by now changes for all calls that agreed in it.
    pub(crate) fn image(&self) -> Vec<u32> {
        let blocks = self.blocks as usize;
        let changes_at = OFFSETS_AT + self.calls() + self.masks.len() * blocks;
        let mut image = Vec::with_capacity(self.words());
        image.push(self.calls() as u32);
        image.extend(words_of(&self.first));
        image.extend(self.starts.iter().map(|start| (changes_at + start) as u32));
        image.extend(self.masks.iter().flat_map(|masks| &masks[..blocks]));
        image.extend(&self.changes);
        image.resize(self.words(), 0);
        image
    }
}

fn words_of(launch: &Launch) -> &[u32] {
    bytemuck::cast_slice(std::slice::from_ref(launch))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use oxccl_algorithms::{Algorithm, Collective, Request, verify};
    use oxccl_transports::link::LinkLayout;
    use oxccl_transports::{CallDescriptor, Entry, Transport};

    use super::*;
    use crate::{DataType, Plan, Protocol, ReduceOp};

    /// All-reduces of these counts, on one to three blocks each.
    fn calls(counts: impl Iterator<Item = usize>) -> Vec<(Prepared, Buffers)> {
        let schedule = Algorithm::Ring.generate(&Request::new(Collective::AllReduce, 2));
        let plan = Plan::new(&verify(schedule.unwrap()).unwrap(), false);
        let transport = Transport::on_cpus(2, LinkLayout::new(32, 1, 4096, 4096)).unwrap();
        let (summary, mut entry) = (plan.summary(), Entry::default());
        let call = |(number, count): (u32, usize)| {
            let extent = summary.extent(count, DataType::F32).unwrap();
            let blocks = 1 + count as u32 % 3;
            let cut =
                (summary.cut(&extent, Protocol::Ll, transport.mesh.layout(), blocks, 1)).unwrap();
            let mut prepared =
                Prepared::new(&plan, &extent, (&cut, &cut), &transport, 0, Duration::MAX);
            let (size, kind) = (count as u64, 0);
            entry = entry.next(0, CallDescriptor { size, kind });
            prepared.label(&entry, number % 32);
            let buffers = Buffers {
                input: u64::from(number) << 30,
                output: u64::from(number) << 30,
                in_place: true,
                bytes: [0; 2],
                views: None,
                stale_word: 0,
                data_type: DataType::F32,
                op: ReduceOp::Sum,
                epilogue: None,
            };
            (prepared, buffers)
        };
        (0..).zip(counts).map(call).collect()
    }

    fn list(calls: &[(Prepared, Buffers)], may_be_long: bool) -> CallList {
        CallList::of(calls.iter().map(|it| (&it.0, &it.1, 0)), may_be_long)
    }

    #[test]
    fn each_block_finds_the_launches_of_its_calls() {
        let calls = calls((1..400).map(|number| 97 * number));
        for may_be_long in [false, true] {
            let list = list(&calls, may_be_long);
            let (image, blocks) = (list.image(), list.blocks as usize);
            assert_eq!(image.len() == LONG_WORDS, may_be_long);
            assert!((8..calls.len()).contains(&list.calls()));
            let masks = &image[OFFSETS_AT + image[0] as usize..];
            for (number, (prepared, buffers)) in calls[..list.calls()].iter().enumerate() {
                let has_bit = |word: u32, index: usize| word >> (index % 32) & 1 == 1;
                let changes = &image[image[OFFSETS_AT + number] as usize..];
                let mut changed = changes[CHANGE_MASKS..].iter();
                let word = |index| match has_bit(changes[index / 32], index) {
                    true => *changed.next().unwrap(),
                    false => image[FIRST_LAUNCH_AT + index],
                };
                let launch = prepared.with(buffers);
                assert!((0..LAUNCH_WORDS).map(word).eq(words_of(&launch).to_vec()));
                let is_in_mask =
                    |&block: &u32| has_bit(masks[number / 32 * blocks + block as usize], number);
                assert!((0..list.blocks).filter(is_in_mask).eq(launch.block_range()));
            }
        }
    }

    #[test]
    fn calls_of_one_size_take_few_words() {
        let list = list(&calls([300; 64].into_iter()), true);
        assert_eq!((list.calls(), list.words()), (64, SHORT_WORDS));
    }
}
