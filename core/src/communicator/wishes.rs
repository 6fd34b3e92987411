//! Calls that ask for an algorithm or a number of blocks.

use std::mem::swap;

use super::Communicator;
use crate::memo::LaunchCache;
use crate::selection::CallOptions;

/// How many different wishes a rank remembers the calls of.
const REMEMBERED: usize = 16;

impl Communicator {
    /// Runs `act` with `wishes` in force for each collective that it makes, prepares or explains.
    #[doc(hidden)]
    pub fn wishing<T>(&mut self, wishes: &CallOptions, act: impl FnOnce(&mut Self) -> T) -> T {
        if *wishes == self.wishes {
            return act(self);
        }
        let known = self.other_memos.iter().position(|(it, _)| it == wishes);
        let mut other = match known {
            Some(index) => self.other_memos.remove(index),
            None => (wishes.clone(), LaunchCache::default()),
        };
        let mut exchange = |rank: &mut Self| {
            swap(&mut rank.wishes, &mut other.0);
            swap(&mut rank.memo, &mut other.1);
        };
        exchange(self);
        let outcome = act(self);
        exchange(self);
        self.other_memos.truncate(REMEMBERED - 1);
        self.other_memos.insert(0, other);
        outcome
    }
}
