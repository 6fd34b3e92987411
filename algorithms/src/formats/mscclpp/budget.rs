//! Bounds the memory and the time that checking one plan may take.

use crate::ir::{Refusal, limits};

pub struct Budget {
    /// The most steps, cells, accesses or edges at one size.
    most_items: u64,
    work_left: u64,
}

impl Budget {
    /// What making one item costs, where following one edge costs 1.
    const ITEM_WORK: u64 = 16;

    pub fn new(operands: u64) -> Self {
        let most_items = limits::plan_items(operands);
        Self {
            most_items,
            work_left: limits::plan_work(most_items),
        }
    }

    /// A further, smaller budget, for sizes that may be left out with a note.
    pub fn share(&self) -> Self {
        Self {
            most_items: self.most_items,
            work_left: limits::plan_work(self.most_items) / 16,
        }
    }

    /// Allows for a table of `items`.
    pub fn hold(&mut self, items: u64, what: &str) -> Result<(), Refusal> {
        self.fit(items, what)?;
        self.spend(items * Self::ITEM_WORK)
    }

    /// Checks a table that is still growing.
    pub fn fit(&self, items: u64, what: &str) -> Result<(), Refusal> {
        let most = self.most_items;
        if items > most {
            let text = format!(
                "checking it takes more than {most} {what}, the limit for a plan of its length"
            );
            return Err(Refusal::malformed(0, text));
        }
        Ok(())
    }

    pub fn spend(&mut self, work: u64) -> Result<(), Refusal> {
        self.work_left = self.work_left.checked_sub(work).ok_or_else(|| {
            let text = "checking it at every size that its block groups \
                        tell apart is beyond the limit of work";
            Refusal::malformed(0, text)
        })?;
        Ok(())
    }
}
