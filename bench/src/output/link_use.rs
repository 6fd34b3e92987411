//! A schedule's use of a topology's links, in words.

use oxccl::tools::{Best, LinkUse};

use super::units::counted;

/// Spreading is worth a remark if it gains more than this.
const SPREADING_GAIN: f64 = 1.01;

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// GB/s with two decimals, or with three digits if that is more.
pub fn rate(rate: f64) -> String {
    let decimals = (2.0 - rate.log10().floor()).clamp(2.0, 12.0) as usize;
    format!("{rate:.decimals$}")
}

/// Labels and values, about the optimum and the schedule's share of it.
pub fn facts(used: &LinkUse) -> Vec<(&'static str, String)> {
    let Some(algbw) = used.algbw else {
        return Vec::new();
    };
    let own = rate(algbw);
    let mut facts = match used.optimum.as_ref().zip(used.share) {
        Some((best, share)) => {
            let (share, most) = (percent(share), rate(best.algbw));
            let goal = match best.is_reachable {
                true => "the optimum",
                false => "an upper bound on the optimum",
            };
            let reached = format!("{share} of {goal}, {own} of {most} GB/s");
            vec![("By link rates", reached), ("Bottleneck cut", cut(best))]
        }
        None => vec![("By link rates", format!("{own} GB/s"))],
    };
    if let Some(single) = (used.single_route_algbw).filter(|it| it * SPREADING_GAIN < algbw) {
        let single = rate(single);
        let text = format!("{single} GB/s if each pair keeps to its fastest route");
        facts.push(("Without spreading", text));
    }
    if used.forwarded_pairs > 0 {
        let pairs = counted(used.forwarded_pairs, "sender-receiver pair");
        facts.push(("Forwarded by other GPUs", format!("the traffic of {pairs}")));
    }
    facts
}

fn cut(best: &Best) -> String {
    let Some(cut) = &best.cut else {
        return "none alone; the links between all GPUs, or groups of them, set the bound together"
            .into();
    };
    let (links, all) = (counted(cut.links.len(), "link"), rate(cut.rate));
    format!("{links} with {all} GB/s in all, around {}", cut.side)
}
