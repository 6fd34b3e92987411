//! One device's share of a link's data, which the plugin moves from FIFO to FIFO.

use std::collections::VecDeque;
use std::ops::Range;

use super::connection::{Connection, Duplex};

pub(super) struct Rail {
    pub duplex: Duplex,
    /// The addresses that the plugin has yet to take: of sends, and of receives.
    pub unposted: [VecDeque<Range<u64>>; 2],
    /// The addresses of the link's GPU memory.
    gpu: Range<u64>,
    /// How many receives have finished.
    finished: u64,
    /// The latest of those into GPU memory, unless a flush has begun since.
    unflushed: Option<Range<u64>>,
    /// How many the latest flush covers.
    flushed: u64,
    /// How many a kernel can see, and how many of those the link has been told of.
    arrived: u64,
    taken: u64,
    is_receiving: bool,
}

fn post(connection: &mut Connection, queue: &mut VecDeque<Range<u64>>) -> Result<bool, String> {
    let before = queue.len();
    while let Some(range) = queue.front()
        // SAFETY: the link's credits give this part of a FIFO to the network.
        && unsafe { connection.post(range) }?
    {
        queue.pop_front();
    }
    Ok(queue.len() < before)
}

impl Rail {
    pub fn new(duplex: Duplex, gpu: Option<Range<u64>>) -> Self {
        Self {
            duplex,
            unposted: Default::default(),
            gpu: gpu.unwrap_or_default(),
            finished: 0,
            unflushed: None,
            flushed: 0,
            arrived: 0,
            taken: 0,
            is_receiving: false,
        }
    }

    /// Gives the plugin what it has yet to take. Returns whether it took any.
    pub fn post(&mut self) -> Result<bool, String> {
        let (Some([sender, receiver]), [sends, receives]) =
            (self.duplex.ends(), &mut self.unposted)
        else {
            return Ok(false);
        };
        let has_posted = post(receiver, receives)? | post(sender, sends)?;
        self.is_receiving |= receiver.unfinished() > 0;
        Ok(has_posted)
    }

    /// Takes back the requests that have finished. Returns whether anything moved.
    pub fn collect(&mut self) -> Result<bool, String> {
        let Some([sender, receiver]) = self.duplex.ends() else {
            return Ok(false);
        };
        let mut has_moved = false;
        while sender.pop()?.is_some() {
            has_moved = true;
        }
        while let Some((range, reported)) = receiver.pop()? {
            let expected = range.end - range.start;
            if u64::try_from(reported) != Ok(expected) {
                return Err(format!(
                    "the plugin has received {reported} bytes in place of {expected}"
                ));
            }
            (self.finished, has_moved) = (self.finished + 1, true);
            if self.gpu.contains(&range.start) {
                self.unflushed = Some(range);
            }
        }
        // A GPU may not yet see what a device has written. One flush covers all finished receives.
        while self.arrived < self.finished && receiver.is_flushed()? {
            (self.arrived, self.flushed, has_moved) = (self.flushed, self.finished, true);
            if let Some(latest) = self.unflushed.take() {
                receiver.flush(&latest)?;
            }
        }
        self.is_receiving = receiver.unfinished() > 0 || self.arrived < self.finished;
        Ok(has_moved)
    }

    /// Says once of each receive, in order, that a kernel can see it.
    pub fn take_arrival(&mut self) -> bool {
        let has_one = self.taken < self.arrived;
        self.taken += u64::from(has_one);
        has_one
    }

    pub fn has_backlog(&self) -> bool {
        !self.unposted[0].is_empty()
    }

    pub fn is_drained(&self) -> bool {
        !self.has_backlog() && !self.duplex.is_sending()
    }

    pub fn is_idle(&self) -> bool {
        self.is_drained() && self.unposted[1].is_empty() && !self.is_receiving
    }
}
