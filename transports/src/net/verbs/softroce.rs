//! Both ends of a link in one thread, over the four Soft-RoCE devices of `tests/softroce-vm`.

use std::mem::offset_of;
use std::ops::Range;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use serde_json::Value;

use super::*;
use crate::link::{DeviceSubset, LinkLayout, Signals};
use crate::net::buffers::RemoteWrite;
use crate::net::traits::LinkError;

const PROGRESS: u64 = offset_of!(Signals, progress) as u64;

fn layout() -> LinkLayout {
    LinkLayout::new(2, 2, 512, 128 << 10)
}

struct End {
    link: Box<dyn NetLink>,
    info: Value,
    buffers: ConnBuffers,
}

impl End {
    fn new(verbs: &Verbs, flushes: bool) -> Self {
        let buffers = ConnBuffers::new(layout(), None).unwrap();
        let peer = 1 - verbs.rank;
        let rail = |[here, there]: [usize; 2]| {
            let ends = [&verbs.own.ports[here], &verbs.all[peer].ports[there]].map(Clone::clone);
            let mut rail = Rail::new(&verbs.ports[here].device, ends, 2, &buffers, None).unwrap();
            if flushes {
                rail.flush_before_flags().unwrap();
            }
            (here, rail)
        };
        let rails = verbs.pairs(peer).into_iter().map(rail).collect();
        let link = StripedLink::new(rails, 2, &buffers, &verbs.settings);
        Self {
            info: serde_json::from_slice(&link.connect_info().unwrap()).unwrap(),
            link: Box::new(link),
            buffers,
        }
    }

    /// The inbox's and the outbox's bytes.
    fn bytes(&self, range: &Range<u64>) -> [Vec<u8>; 2] {
        // SAFETY: the tests read only what has arrived.
        (self.buffers.fifo(range).unwrap()).map(|place| unsafe { &*place }.to_vec())
    }

    fn send(&mut self, range: Range<u64>) {
        // SAFETY: the tests send each range once.
        let outbox = unsafe { &mut *self.buffers.fifo(&range).unwrap()[1] };
        fastrand::Rng::with_seed(range.start).fill(outbox);
        self.link.post(RemoteWrite::Bytes(range, DeviceSubset::ALL));
    }

    fn flag(&mut self, offset: u64) {
        self.link.post(RemoteWrite::Flag { offset, value: 1 });
    }
}

fn nodes() -> [Verbs; 2] {
    let mut nodes = [(0, "rxe0,rxe1"), (1, "rxe2,rxe3")].map(|(rank, ports)| {
        let settings = VerbsSettings {
            ports: ports.parse().ok(),
            ..Default::default()
        };
        Verbs::open(rank, &settings, None).unwrap()
    });
    let all: Vec<_> = nodes.iter().map(Verbs::addresses).collect();
    (nodes.iter_mut()).for_each(|node| node.set_addresses(all.clone()).unwrap());
    nodes
}

/// `edit` changes what the first end is told of the second.
fn connected(nodes: &[Verbs; 2], flushes: bool, edit: impl FnOnce(&mut Value)) -> [End; 2] {
    let [mut a, mut b] = nodes.each_ref().map(|node| End::new(node, flushes));
    edit(&mut b.info);
    assert!(a.link.connect(b.info.to_string().as_bytes()).unwrap());
    assert!(b.link.connect(a.info.to_string().as_bytes()).unwrap());
    [a, b]
}

/// Runs until the second end has stored `flags` flags.
fn deliver([a, b]: &mut [End; 2], flags: u64) -> Result<(), LinkError> {
    let deadline = Instant::now() + Duration::from_secs(60);
    while b.link.flags_stored() < flags {
        assert!(Instant::now() < deadline);
        a.link.progress(0)?;
        b.link.progress(0)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn the_ports_are_listed() {
    let lines: Vec<_> = rdma_ports()
        .unwrap()
        .iter()
        .map(RdmaPort::to_string)
        .collect();
    assert_eq!(lines.len(), 4);
    assert!(lines[2].starts_with("rxe2:1 active, MTU 4096"), "{lines:?}");
    assert!(lines[2].ends_with("RoCE v2 GID 1 10.77.0.3"), "{lines:?}");
    let device = Device::open("rxe2").unwrap();
    let indices = [0, 1, 2].map(|index| device.gid(1, index).map(|it| it.gid_index));
    assert_eq!(indices, [Some(0), Some(1), None]);
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_sender_that_overruns_every_queue_loses_nothing_with_or_without_flushes() {
    let (nodes, layout) = (nodes(), layout());
    for flushes in [false, true] {
        let mut ends = connected(&nodes, flushes, |_| {});
        let small =
            (0..600).map(|n| layout.channel_fifos + 7 * n..layout.channel_fifos + 7 * (n + 1));
        let ranges: Vec<_> = small
            .chain(Some(layout.simple_fifos + 1..layout.bytes))
            .collect();
        for range in &ranges {
            ends[0].send(range.clone());
            ends[0].flag(PROGRESS);
        }
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(500) {
            ends[0].link.progress(0).unwrap();
        }
        assert!(!ends[0].link.is_drained());
        for (flags, range) in (1..).zip(&ranges) {
            deliver(&mut ends, flags).unwrap();
            assert!(
                ends[1].bytes(range)[0] == ends[0].bytes(range)[1],
                "{range:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_flag_wakes_a_sleeping_receiver() {
    let nodes = nodes();
    let mut ends = connected(&nodes, false, |_| {});
    let sleep = |milliseconds: u16, meanwhile: &mut dyn FnMut()| {
        let wakers = nodes[1].wakers().into_iter();
        let mut wakers: Vec<_> = wakers
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        meanwhile();
        poll(&mut wakers, milliseconds).unwrap() > 0
    };
    for flags in 1..3 {
        assert!(!sleep(10, &mut || {}));
        ends[0].flag(PROGRESS);
        assert!(sleep(60_000, &mut || drop(ends[0].link.progress(0))));
        deliver(&mut ends, flags).unwrap();
    }
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_peer_reaches_only_the_fifos_and_flags_of_its_own_link() {
    let (nodes, layout) = (nodes(), layout());
    let bystander = End::new(&nodes[1], false);
    let edits: [&dyn Fn(&mut Value); 2] = [
        &|inbox| inbox[0] = (inbox[0].as_u64().unwrap() - 8).into(),
        &|inbox| *inbox = bystander.info[0]["inboxes"][0].clone(),
    ];
    for edit in edits {
        let mut ends = connected(&nodes, false, |info| edit(&mut info[0]["inboxes"][0]));
        ends[0].send(layout.channel_fifos..layout.channel_fifos + 8);
        ends[0].flag(PROGRESS);
        let deadline = Instant::now() + Duration::from_secs(60);
        let mut rounds = std::iter::repeat_with(|| ends[0].link.progress(0));
        let error = rounds.find(|round| round.is_err() || Instant::now() > deadline);
        let error = error.unwrap().unwrap_err().reason;
        for words in [
            "rxe0 (RoCE v2 GID 1 10.77.0.1) to rxe2",
            "10.77.0.3",
            "refused access",
        ] {
            assert!(error.contains(words), "{error}");
        }
    }
    let mut ends = connected(&nodes, false, |_| {});
    ends[0].flag(offset_of!(Signals, relayed_rows) as u64);
    let error = deliver(&mut ends, 1).unwrap_err().reason;
    assert!(error.contains("may not write"), "{error}");
}
