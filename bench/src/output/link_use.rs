//! A schedule's use of a topology's links, in words.

use oxccl::tools::LinkUse;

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
    let share = match used.optimum.as_ref().zip(used.share) {
        Some((best, share)) => {
            let (share, most) = (percent(share), rate(best.algbw));
            match best.is_reachable {
                true => format!("{share} of the optimum, {own} of {most} GB/s"),
                false => format!("{share} of a bound on the optimum, {own} of {most} GB/s"),
            }
        }
        None => format!("{own} GB/s"),
    };
    let mut facts = vec![("By link rates", share)];
    if let Some(best) = &used.optimum {
        let cut = best.cut.as_ref().map(|cut| {
            let (links, all) = (counted(cut.links.len(), "link"), rate(cut.rate));
            format!("{links} with {all} GB/s in all, around {}", cut.side)
        });
        let several = "no single one, but the borders of all GPUs or groups together";
        facts.push(("Bottleneck cut", cut.unwrap_or(several.into())));
    }
    if let Some(single) = (used.single_route_algbw).filter(|it| it * SPREADING_GAIN < algbw) {
        let text = format!(
            "{} GB/s if each pair keeps to its fastest route",
            rate(single)
        );
        facts.push(("Without spreading", text));
    }
    if used.forwarded_pairs > 0 {
        let pairs = counted(used.forwarded_pairs, "pair");
        let text = format!("the traffic of {pairs} of sender and receiver, by other GPUs");
        facts.push(("Forwarded", text));
    }
    facts
}
