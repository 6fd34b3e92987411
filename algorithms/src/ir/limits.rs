//! How large a schedule may be. `docs/schedules.md` and `algorithms/README.md` list these.

/// Bytes in a file.
pub const FILE_BYTES: u64 = 2 << 30;
/// Bytes in one tag, comment or stretch of text, which is all of a file that is held at once.
pub const PIECE_BYTES: u64 = 128 << 20;
/// Depth of nested elements.
pub const NESTING: usize = 64;
/// Ranks in a schedule.
pub const RANKS: usize = 1 << 16;
/// Channels in a schedule.
pub const CHANNELS: u32 = 1 << 16;
/// Chunks in one buffer.
pub const CHUNKS: u32 = 1 << 24;
/// Steps and blocks, together, over all ranks. Keeps every index of the verifier within `u32`.
pub const STEPS: u64 = 1 << 27;
/// Pairs of ranks, times channels, that a generator may have to visit.
pub const GENERATED: u64 = 1 << 24;
/// Steps that the race check may visit to settle the pairs that no short chain of waits orders.
pub const SWEPT_STEPS: u64 = 1 << 31;
/// Bytes in an MSCCL++ plan, which is held in memory as a whole.
pub const PLAN_BYTES: u64 = 256 << 20;
/// Blocks in one of a plan's groups.
pub const GROUP_BLOCKS: u32 = 1024;
/// Ranks that a plan's operands on switch channels name, all together.
pub const MULTICAST_OPERANDS: usize = 1 << 22;

/// Accesses in one call of a plan, and pieces of its buffers, given its operations and operands.
pub fn plan_items(operands: u64) -> u64 {
    ((1 << 19) + 256 * operands).min(1 << 22)
}

/// Edges that the check of a plan may follow over all its sizes, given [`plan_items`].
pub fn plan_work(items: u64) -> u64 {
    1024 * items
}

/// Chunks that all buffers may hold, and that all steps may move. It grows with the schedule, so
/// that a few large numbers in a short file cannot claim the machine's memory.
pub fn total_chunks(steps: u64) -> u64 {
    ((1 << 21) + 2048 * steps).min(1 << 27)
}

/// Roughly the bytes that the verifier needs, in one placement, for the chunks that are held or
/// moved beyond the few that any step has.
pub fn bytes_for_extra_chunks(chunks: u64, steps: u64) -> u64 {
    192 * chunks.saturating_sub(4 * steps)
}

/// Terms that the result check may visit in sums whose ranks are out of order, given all values.
pub fn walked_terms(values: usize) -> usize {
    (1 << 28) + 64 * values
}

/// Pairs of accesses that the race check may compare, given the chunks that all steps move.
pub fn compared_pairs(moves: usize) -> usize {
    (1 << 22) + 8 * moves
}
