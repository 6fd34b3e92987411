//! Decides which port of one rank talks to which of another. Both ranks get the same result.

use super::endpoint::Endpoint;
use super::path::Reach;

/// Pairs of indices, into our ports and the peer's. There are none if no two ports can talk.
///
/// The best [`Reach`] wins, and then ports near the GPUs beat far ones. Every port that is part of
/// a best pair is used, each with as few partners as can be. Nearness yields to `keeps_rails`: if the
/// ranks have equally many ports, those with the same index are taken to be on one rail.
pub(super) fn pair(
    ours: &[Endpoint],
    theirs: &[Endpoint],
    are_we_first: bool,
    keeps_rails: bool,
) -> Vec<[usize; 2]> {
    if !are_we_first {
        let pairs = pair(theirs, ours, true, keeps_rails).into_iter();
        return pairs.map(|[theirs, ours]| [ours, theirs]).collect();
    }
    let cost = |&[a, b]: &[usize; 2]| {
        let leaves_rail = keeps_rails && ours.len() == theirs.len() && a != b;
        let (a, b) = (&ours[a], &theirs[b]);
        let distance = a.distance as u8 + b.distance as u8;
        (Reach::between(a, b), leaves_rail, distance)
    };
    let all = (0..ours.len()).flat_map(|a| (0..theirs.len()).map(move |b| [a, b]));
    let possible = all.filter(|&[a, b]| Reach::between(&ours[a], &theirs[b]).is_some());
    let least = possible.clone().map(|pair| cost(&pair)).min();
    let best: Vec<_> = possible.filter(|it| Some(cost(it)) == least).collect();

    let (mut pairs, mut uses) = (Vec::new(), [ours, theirs].map(|all| vec![0; all.len()]));
    loop {
        let fresh = (best.iter()).filter(|&&[a, b]| uses[0][a] == 0 || uses[1][b] == 0);
        let Some(&[a, b]) = fresh.min_by_key(|&&[a, b]| uses[0][a] + uses[1][b]) else {
            return pairs;
        };
        uses[0][a] += 1;
        uses[1][b] += 1;
        pairs.push([a, b]);
    }
}

#[cfg(test)]
mod tests {
    use super::super::endpoint::{select, tests::port};
    use super::super::ports::GidKind;
    use super::*;
    use crate::net::settings::VerbsSettings;
    use crate::topology::Level;

    /// Ports with these addresses. IPv6 stands for InfiniBand, `~` for link-local, and a `*` for near the GPU.
    fn node(addresses: &str) -> Vec<Endpoint> {
        let endpoint = |word: &str| {
            let (address, kind) = match word.trim_end_matches('*') {
                address if address.contains(':') => (address.to_owned(), GidKind::InfiniBand),
                "~" => ("::ffff:169.254.0.1".to_owned(), GidKind::RoceV2),
                address => (format!("::ffff:10.0.{address}"), GidKind::RoceV2),
            };
            let ports = [port(word, &[(0, &address, kind)])];
            let mut ends = select(&ports, &[], None, &VerbsSettings::default()).unwrap();
            if word.ends_with('*') {
                ends[0].distance = Level::Pix;
            }
            ends.remove(0)
        };
        addresses.split(' ').map(endpoint).collect()
    }

    #[test]
    fn rails_beat_nearness_and_yield_to_subnets() {
        for (a, b, expected) in [
            ("1.1* 1.2 1.3", "1.4 1.5 1.6*", &[[0, 0], [2, 2]][..]),
            ("1.1* 2.1", "3.1 4.1*", &[[0, 0], [1, 1]]),
            ("1.1 2.1", "2.2 1.2", &[[0, 1], [1, 0]]),
            ("1.1*", "1.2 1.3*", &[[0, 1]]),
        ] {
            assert_eq!(pair(&node(a), &node(b), true, true), expected, "{a} / {b}");
            let mirrored: Vec<_> = expected.iter().map(|&[a, b]| [b, a]).collect();
            assert_eq!(pair(&node(b), &node(a), false, true), mirrored, "{a} / {b}");
        }
    }

    #[test]
    fn both_ends_pair_by_subnet_then_by_distance() {
        for (a, b, expected) in [
            ("1.1 2.1", "2.2 1.2", &[[0, 1], [1, 0]][..]),
            ("1.1 1.2", "1.3 1.4", &[[0, 0], [1, 1]]),
            ("1.1 2.1", "3.2 2.2", &[[1, 1]]),
            ("1.1 2.1", "3.1 4.1", &[[0, 0], [1, 1]]),
            ("1.1", "1.2 1.3", &[[0, 0], [0, 1]]),
            (
                "1.1 1.2",
                "1.3 1.4 1.5 1.6",
                &[[0, 0], [1, 1], [0, 2], [1, 3]],
            ),
            ("1.1 1.2* 1.3*", "1.4* 1.5* 1.6", &[[1, 0], [2, 1]]),
            ("1.1* 2.1 3.1", "1.2* 2.2 3.2", &[[0, 0]]),
            ("1.1* 2.1 3.1", "1.2 2.2 3.2*", &[[0, 0], [2, 2]]),
            ("1.1* 2.1", "3.1 4.1*", &[[0, 1]]),
            ("1.1* fe80::1", "1.2* fe80::2", &[[1, 1]]),
            ("1.1", "fe80::2", &[]),
            ("~* 1.1", "~* 2.1", &[[1, 1]]),
            ("~ ~", "~ ~", &[[0, 0], [1, 1]]),
            ("1.1 fec0:0:0:1::1", "1.2 fec0:0:0:2::2", &[[0, 0]]),
        ] {
            assert_eq!(pair(&node(a), &node(b), true, false), expected, "{a} / {b}");
            let mirrored: Vec<_> = expected.iter().map(|&[a, b]| [b, a]).collect();
            assert_eq!(
                pair(&node(b), &node(a), false, false),
                mirrored,
                "{a} / {b}"
            );
        }
    }
}
