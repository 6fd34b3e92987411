//! Whether peer access beyond the default `NCCL_P2P_LEVEL` is right and pays on this machine.

use anyhow::{Context, Result, ensure};

use super::observation::Observation;
use crate::launch::Invocation;

/// How much faster `SYS` must be to be recommended, which is more than noise.
const MARGIN: f64 = 1.1;

/// Times a checked all-reduce both ways. Each has its own process, since such a path can hang.
pub fn compare(gpus: usize) -> Observation {
    let rate = |level: &str| -> Result<f64> {
        let words = format!("bench all_reduce --sizes 64M -T 10 -g {gpus}");
        let mut bench = Invocation::current().again()?;
        let output = bench
            .args(words.split(' '))
            .env("NCCL_P2P_LEVEL", level)
            .output()?;
        ensure!(output.status.success(), "`oxccl {words}` has failed");
        bus_rate(&String::from_utf8_lossy(&output.stdout)).context("`bench` has given no rate")
    };
    severity(rate(""), rate("SYS"))
}

fn bus_rate(table: &str) -> Option<f64> {
    let (_, rest) = table.split_once("Avg bus bandwidth")?;
    // The rate follows a colon.
    rest.split_whitespace().nth(1)?.parse().ok()
}

fn severity(default: Result<f64>, farther: Result<f64>) -> Observation {
    let words = |rate: &Result<f64>| match rate {
        Ok(rate) => format!("{rate:.1} GB/s"),
        Err(error) => error.to_string(),
    };
    let text = format!(
        "All-reduce by default, with host links between far GPUs: {}\nWith NCCL_P2P_LEVEL=SYS: {}",
        words(&default),
        words(&farther)
    );
    match farther.is_ok_and(|rate| rate > MARGIN * default.unwrap_or(0.0)) {
        true => Observation::note(
            text,
            "set NCCL_P2P_LEVEL=SYS, for example in /etc/nccl.conf",
        ),
        false => Observation::ok(text),
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn only_a_clearly_faster_and_right_run_is_recommended() {
        let rate = bus_rate("8 2 float\n# Avg bus bandwidth    : 10.5 \n#").unwrap();
        let is_recommended = |farther| severity(Ok(rate), farther).remedy.is_some();
        let outcomes = [Ok(20.0), Ok(11.0), Ok(1.0), Err(anyhow!("wrong values"))];
        assert_eq!(outcomes.map(is_recommended), [true, false, false, false]);
    }
}
