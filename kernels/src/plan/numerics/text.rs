//! Numerics in sentences.

use std::fmt;

use super::{Agreement, Numerics};

const NARROW: &str = "floats of 8 and 16 bits";

impl fmt::Display for Numerics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(ranks) = self.ranks {
            writeln!(f, "{}", of_ranks(ranks))?;
        }
        if let Some(chunks) = self.chunks {
            let ranks_differ = self.ranks.is_some_and(|ranks| !ranks.same_order);
            writeln!(f, "{}", of_chunks(chunks, ranks_differ))?;
        }
        if self.additions == 0 {
            return f.write_str("no value is rounded");
        }
        write!(f, "a value is rounded {}", times(self.roundings))?;
        if self.additions != self.roundings {
            let wide = times(self.additions);
            write!(f, " in {NARROW}, and {wide} in wider ones")?;
        }
        Ok(())
    }
}

fn of_ranks(agreement: Agreement) -> String {
    let Some([a, b]) = agreement.example else {
        return "all ranks get the same bits".into();
    };
    let (pair, chunk) = (format!("ranks {} and {}", a.rank, b.rank), a.chunk);
    match agreement.same_order {
        true => format!(
            "ranks get different bits in {NARROW}: {pair} round chunk {chunk} at different points"
        ),
        false => format!("ranks get different bits: {pair} sum chunk {chunk} in different orders"),
    }
}

fn of_chunks(agreement: Agreement, ranks_differ: bool) -> String {
    let one_order = match ranks_differ {
        true => "each rank sums all chunks in one order",
        false => "all chunks are summed in one order",
    };
    let Some([a, b]) = agreement.example else {
        return one_order.into();
    };
    let pair = format!("chunks {} and {}", a.chunk, b.chunk);
    match agreement.same_order {
        true => format!("{one_order}, but in {NARROW} {pair} round at different points"),
        false => format!(
            "{pair} are summed in different orders, so an element's bits depend on its place"
        ),
    }
}

fn times(count: u32) -> String {
    match count {
        1 => "once".into(),
        _ => format!("up to {count} times"),
    }
}
