//! Ranks as threads, over loopback.

mod without_deadline;

use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use nix::sys::socket::Backlog;

use super::rendezvous::{Client, ID_BYTES};
use super::socket::{dial, listen, outgoing, wire};
use super::*;
use crate::timeouts::{ABORT_PAUSE, Deadline};
use crate::{Error, lock};

pub(super) const LONG: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_secs(2);

pub(super) fn new_id() -> Id {
    let id = Id::serve(Some("lo"), LONG).unwrap();
    Id::from_bytes(&id.to_bytes()).unwrap()
}

/// Runs `work` on a thread for each `(rank, ranks)`.
pub(super) fn run_ranks<T: Send>(
    infos: impl IntoIterator<Item = (usize, usize)>,
    timeout: Duration,
    work: impl Fn(RankInfo) -> T + Sync,
) -> Vec<T> {
    let run = |(rank, ranks)| {
        work(RankInfo {
            timeout,
            ..info(rank, ranks)
        })
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(infos.into_iter().map(|it| scope.spawn(move || run(it))));
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

/// Runs `work` on a thread for each of so many ranks, once they have joined.
pub(super) fn run_joined(ranks: usize, work: impl Fn(Bootstrap, RankInfo) + Sync) {
    let id = new_id();
    let join = |info| work(Bootstrap::join(&id, info).unwrap(), info);
    run_ranks(all(ranks), LONG, join);
}

/// A connection on which `opening` was sent, as far as the other end took it.
fn open_with(address: SocketAddr, opening: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    let _ = stream.write_all(opening);
    stream
}

pub(super) fn all(ranks: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..ranks).map(move |rank| (rank, ranks))
}

fn info(rank: usize, ranks: usize) -> RankInfo {
    RankInfo {
        rank,
        ranks,
        timeout: LONG,
    }
}

/// An address at which nothing listens.
pub(super) fn agreed_id() -> Id {
    let (_, address) = listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    Id::agreed(&address.to_string(), Secret::from_token(b"ours")).unwrap()
}

#[track_caller]
pub(super) fn assert_says<T>(outcome: Result<T, Error>, words: &str) {
    let message = outcome.err().expect("an error").to_string();
    assert!(message.contains(words), "{message}");
}

fn rendezvous(id: &Id, info: RankInfo) -> (Uninherited<TcpListener>, ranks::Neighbours) {
    let client = Client::begin(id, info, Interrupt::default());
    client.and_then(Client::finish).unwrap()
}

pub(super) fn join_and_gather(id: &Id, info: RankInfo) {
    let bootstrap = Bootstrap::join(id, info).unwrap();
    for round in 0..20 {
        let values = bootstrap.gather("to count", &(info.rank + round)).unwrap();
        assert!(values.into_iter().eq(round..round + info.ranks));
    }
}

#[test]
#[ignore = "needs 13,000 descriptors"]
fn a_rendezvous_serves_thousands_of_ranks() {
    let (id, ranks) = (new_id(), 4096);
    let begin = |rank| Client::begin(&id, info(rank, ranks), Interrupt::default()).unwrap();
    for (rank, client) in Vec::from_iter((0..ranks).map(begin))
        .into_iter()
        .enumerate()
    {
        let (_, neighbours) = client.finish().unwrap();
        assert!(neighbours.into_keys().eq(tree_neighbours(rank, ranks)));
    }
}

#[test]
fn every_rank_gathers_every_value() {
    for ranks in [1, 2, 7, 20] {
        let id = new_id();
        run_ranks(all(ranks), LONG, |info| join_and_gather(&id, info));
    }
}

#[test]
fn an_agreed_address_serves_one_rendezvous_after_another() {
    let id = agreed_id();
    run_ranks(all(3), LONG, |info| {
        (0..3).for_each(|_| join_and_gather(&id, info))
    });
}

#[test]
fn a_client_that_has_yet_to_greet_is_reset_when_an_agreed_rendezvous_closes() {
    let id = agreed_id();
    let first = Client::begin(&id, info(0, 2), Interrupt::default()).unwrap();
    let slow = TcpStream::connect(id.address).unwrap();
    let _second = Client::begin(&id, info(1, 2), Interrupt::default()).unwrap();
    first.finish().unwrap();
    let error = slow.peek(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
}

#[test]
fn strangers_neither_join_nor_keep_ranks_out() {
    let id = new_id();
    let info = info(1, 3);
    let wrong = Id {
        secret: Secret::from_token(b"a guess"),
        ..id
    };
    let absurd = RankInfo {
        ranks: u32::MAX as usize,
        ..info
    };
    let openings = [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        vec![0xff; 1 << 16],
        info.greeting(1).encode(id.secret)[..40].to_vec(),
        absurd.greeting(1).encode(id.secret),
    ];
    let idle = std::iter::repeat_n(Vec::new(), 200);
    let connect = |opening: Vec<u8>| open_with(id.address, &opening);
    let _strangers: Vec<_> = idle.chain(openings).map(connect).collect();
    assert_says(
        Bootstrap::join(&wrong, info),
        "no answer from the rendezvous",
    );
    run_ranks(all(3), LONG, |info| join_and_gather(&id, info));
}

#[test]
fn strangers_at_a_data_port_neither_pass_for_a_rank_nor_keep_it_out() {
    run_joined(2, |bootstrap, info| {
        let port = DataPort::open(&bootstrap, None).unwrap();
        let openings = [
            Vec::new(),
            vec![0xff; 4096],
            info.greeting(0).encode(Secret::from_token(b"a guess")),
        ];
        let connect = |opening: &Vec<u8>| open_with(port.address(0), opening);
        let strangers = openings.iter().filter(|_| info.rank == 1);
        let _strangers: Vec<_> = strangers.map(connect).collect();
        let peer = 1 - info.rank;
        let stream = &loop {
            if info.rank == 1 {
                let (mut stream, greeting) = port.dial(peer, PortUse::Control).unwrap();
                stream.set_nonblocking(false).unwrap();
                stream.write_all(&greeting).unwrap();
                break stream;
            }
            if let Some((rank, stream)) = port.accept().unwrap().pop() {
                assert_eq!(rank, peer);
                break stream;
            }
            std::thread::yield_now();
        };
        stream.set_read_timeout(Some(LONG)).unwrap();
        wire::send(stream, &info.rank).unwrap();
        assert_eq!(wire::receive::<usize>(&**stream).unwrap(), peer);
    });
}

#[test]
fn a_rank_that_never_arrives_is_named() {
    let id = new_id();
    run_ranks([(0, 4), (1, 4), (3, 4)], SHORT, |info| {
        assert_says(Bootstrap::join(&id, info), "for rank 2 to arrive");
    });
}

#[test]
fn ranks_that_contradict_each_other_are_told_so() {
    for (infos, words) in [
        ([(0, 3), (1, 4)], "expects 4"),
        ([(1, 3), (1, 3)], "rank 1 has come twice"),
    ] {
        let id = new_id();
        run_ranks(infos, LONG, |info| {
            assert_says(Bootstrap::join(&id, info), words)
        });
    }
}

#[test]
fn at_an_agreed_address_a_contradiction_points_to_a_second_job() {
    for (second, words) in [((1, 3), "come twice"), ((2, 4), "expects 4")] {
        let id = agreed_id();
        let clients = [(0, 3), (1, 3), second].map(|(rank, ranks)| {
            Client::begin(&id, info(rank, ranks), Interrupt::default()).unwrap()
        });
        for client in clients.into_iter().rev() {
            let error = client.finish().unwrap_err().to_string();
            assert!(
                error.contains(words) && error.contains("two jobs"),
                "{error}"
            );
        }
    }
}

#[test]
fn a_rank_that_hangs_up_at_the_rendezvous_is_named_to_latecomers_too() {
    let id = new_id();
    let greet = |rank| open_with(id.address, &info(rank, 3).greeting(1).encode(id.secret));
    let waiting = greet(0);
    drop(greet(2));
    let answer: rendezvous::Reply = wire::receive(waiting).unwrap();
    assert!(answer.unwrap_err().contains("rank 2 is gone"));
    assert_says(Bootstrap::join(&id, info(1, 3)), "rank 2 is gone");
}

#[test]
fn a_rank_that_fails_leaves_or_stays_silent_is_named_by_all() {
    for words in [
        "rank 5 failed: no luck",
        "rank 5 has left",
        "for rank 5 to count",
    ] {
        let (id, done) = (new_id(), std::sync::Barrier::new(7));
        run_ranks(all(7), SHORT, |info| {
            let mut bootstrap = Some(Bootstrap::join(&id, info).unwrap());
            let own = bootstrap.as_ref().unwrap();
            let outcome = (info.rank != 5).then(|| own.gather("to count", &()));
            match words {
                _ if info.rank != 5 => {}
                "rank 5 failed: no luck" => own.fail("no luck"),
                "rank 5 has left" => drop(bootstrap.take()),
                _ => {}
            }
            done.wait();
            outcome
                .into_iter()
                .for_each(|outcome| assert_says(outcome, words));
        });
    }
}

#[test]
fn lengths_and_ids_are_checked() {
    let error = wire::receive::<u8>(&[0xff; 8][..]).unwrap_err();
    assert!(error.to_string().contains("above the limit"));
    assert_says(Id::from_bytes(&[0; ID_BYTES]), "not an oxccl unique id");
    assert_says(
        Id::agreed("127.0.0.1", Secret::from_token(b"")),
        "NCCL_COMM_ID",
    );
}

#[test]
fn a_memfd_socket_serves_only_its_secret_and_its_length() {
    let (secret, other) = (Secret::random().unwrap(), Secret::random().unwrap());
    let _server = memfd::serve(secret, memfd::create(64).unwrap(), drop).unwrap();
    let fetch = |secret, bytes| {
        memfd::fetch(
            (0, secret),
            info(1, 2),
            Duration::ZERO,
            Some(bytes),
            &|| false,
        )
    };
    assert!(fetch(secret, 64).unwrap().set_len(0).is_err());
    assert_says(fetch(secret, 65), "another length");
    assert_says(fetch(other, 64), "from rank 0");
}

#[test]
fn a_rank_of_another_version_is_named_by_all() {
    let id = new_id();
    run_ranks(all(3), LONG, |info| {
        let words = "the id's maker has 0.";
        if info.rank != 1 {
            return assert_says(Bootstrap::join(&id, info), "and rank 1 has 9.9\\n");
        }
        let mut greeting = info.greeting(1);
        greeting.version = "9.9\n".into();
        let stream = open_with(id.address, &greeting.encode(id.secret));
        let answer: rendezvous::Reply = wire::receive(stream).unwrap();
        assert!(answer.unwrap_err().contains(words));
    });
}

/// Inner rank 1 of seven does `fault` after the rendezvous, and keeps what that returns. The others
/// must say `words`, and may wait for their deadline only if it is [`SHORT`].
fn after_the_rendezvous<T>(
    (words, timeout): (&str, Duration),
    fault: impl Fn(Uninherited<TcpListener>, &dyn Fn() -> Uninherited) -> T + Sync,
) {
    let (id, done) = (new_id(), std::sync::Barrier::new(7));
    run_ranks(all(7), timeout, |info| {
        if info.rank == 1 {
            let (listener, neighbours) = rendezvous(&id, info);
            let _kept = fault(listener, &|| {
                dial(
                    info,
                    (0, neighbours[&0]),
                    id.secret,
                    &[],
                    &Interrupt::default(),
                )
                .unwrap()
            });
            done.wait();
        } else {
            let outcome = Bootstrap::join(&id, info).and_then(|it| it.gather("to count", &()));
            done.wait();
            let message = outcome.unwrap_err().to_string();
            let is_prompt = timeout == SHORT || !message.contains("OXCCL_TIMEOUT");
            assert!(message.contains(words) && is_prompt, "{message}");
        }
    });
}

#[test]
fn a_rank_that_is_stopped_while_the_tree_grows_is_named_by_all() {
    after_the_rendezvous(("rank 1 ", SHORT), |listener, _| listener);
    after_the_rendezvous(("rank 1 does not answer", SHORT), |listener, connect| {
        (listener, connect())
    });
}

#[test]
fn a_rank_that_ends_or_talks_nonsense_while_the_tree_grows_is_named_by_all() {
    after_the_rendezvous(("rank 1 ", LONG), |_, _| ());
    after_the_rendezvous(
        ("rank 1 failed: it sent a message", LONG),
        |listener, connect| {
            let children = [(); 2].map(|()| listener.accept().unwrap().0);
            let neighbours: Vec<_> = children
                .map(Uninherited::new)
                .into_iter()
                .chain([connect()])
                .collect();
            (neighbours.iter()).for_each(|stream| wire::send(stream, &"news").unwrap());
            neighbours
        },
    );
}

#[test]
fn strangers_are_turned_away_ahead_of_a_shrink() {
    let id = new_id();
    run_ranks(all(2), LONG, |info| {
        let listener = ReconnectListener::open(&Bootstrap::join(&id, info).unwrap()).unwrap();
        let connect = |_| TcpStream::connect(listener.contacts.addresses[info.rank]).unwrap();
        let strangers: Vec<_> = (0..140).map(connect).collect();
        strangers[0].set_read_timeout(Some(LONG)).unwrap();
        assert_eq!(strangers[0].peek(&mut [0]).unwrap(), 0);
        let shrunk = listener.shrink(&[0, 1], Interrupt::default()).unwrap();
        assert_eq!(shrunk.gather("to count", &info.rank).unwrap(), [0, 1]);
    });
}

/// A listener whose backlog is full, so that it drops the packets of further connections, and what fills it.
fn silent_listener() -> (SocketAddr, impl Sized) {
    let (listener, address) = listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    nix::sys::socket::listen(&listener, Backlog::new(0).unwrap()).unwrap();
    let connect = || TcpStream::connect_timeout(&address, 4 * ABORT_PAUSE).ok();
    (
        address,
        (listener, Vec::from_iter(std::iter::from_fn(connect))),
    )
}

#[test]
fn an_abort_ends_a_shrink_whose_parent_drops_packets() {
    let (id, (silent, _held)) = (new_id(), silent_listener());
    run_ranks(all(2), LONG, |info| {
        let mut listener = ReconnectListener::open(&Bootstrap::join(&id, info).unwrap()).unwrap();
        if info.rank == 1 {
            listener.contacts.addresses[0] = silent;
            let flag = Arc::new(AtomicBool::new(true));
            assert_says(listener.shrink(&[0, 1], Interrupt::of(&flag)), "aborted");
        }
    });
}

#[test]
fn a_connection_that_gets_no_answer_times_out() {
    let (silent, _held) = silent_listener();
    let error = outgoing::connect(silent, ABORT_PAUSE, &Interrupt::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
}

#[test]
fn strangers_that_pile_up_before_a_listener_is_served_leave_room() {
    let (_listener, address) = listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    for _ in 0..300 {
        TcpStream::connect_timeout(&address, SHORT).unwrap();
    }
}

#[test]
fn an_answer_that_names_other_neighbours_is_refused() {
    let (listener, address) = listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let id = Id::agreed(&address.to_string(), Secret::from_token(b"")).unwrap();
    thread::scope(|scope| {
        let joining = scope.spawn(|| Bootstrap::join(&id, info(1, 2)));
        let (stream, _) = listener.accept().unwrap();
        let answer: rendezvous::Reply = Ok([(0, address), (99, address)].into());
        wire::send(&stream, &answer).unwrap();
        assert_says(joining.join().unwrap(), "not this version of oxccl");
    });
}

#[test]
fn a_leader_is_not_blamed_for_closing_its_memfd_socket_at_another_ranks_failure() {
    run_joined(3, |bootstrap, info| {
        if info.rank == 1 {
            return assert_says(bootstrap.share_memory(0, 64), "rank 2 failed: no luck");
        }
        let secret = Secret::random().unwrap();
        bootstrap.gather("to give a secret", &secret).unwrap();
        match info.rank {
            2 => bootstrap.fail("no luck"),
            _ => assert_says(bootstrap.gather("to fetch", &()), "no luck"),
        }
    });
}

/// What this process has logged.
struct Warnings(Mutex<Vec<String>>);

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        lock(&self.0).push(record.args().to_string());
    }

    fn flush(&self) {}
}

#[test]
fn every_long_wait_of_a_start_is_reported_and_then_ends_well() {
    static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));
    log::set_logger(&WARNINGS).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    // Other tests log too, so each scenario has a timeout of its own.
    let scenario = |timeout: Duration, late: usize, warnings: &[&str], start: Start| {
        let end = format!("gives up after {timeout:?} (OXCCL_TIMEOUT)");
        let is_ours = |line: &String| timeout == Duration::MAX || line.ends_with(&end);
        let is_reported = |words: &&str| {
            (lock(&WARNINGS.0).iter()).any(|line| line.contains(words) && is_ours(line))
        };
        run_ranks(all(2), timeout, |info| {
            let deadline = Deadline::after(timeout.min(LONG));
            let delay = || {
                while info.rank == late && !warnings.iter().all(is_reported) {
                    assert!(deadline.left().is_some(), "no warning of {warnings:?}");
                    thread::sleep(ABORT_PAUSE);
                }
            };
            start(info, &delay);
        });
    };
    type Start<'a> = &'a (dyn Fn(RankInfo, &dyn Fn()) + Sync);
    let [arriving, growing, gathering] = [(); 3].map(|()| new_id());
    let (agreed, job) = (agreed_id(), Secret::random().unwrap().0);
    let arrive = |id: Id| move |info, delay: &dyn Fn()| (delay(), join_and_gather(&id, info)).1;
    let scenarios: [(usize, &[&str], Start); 5] = [
        (
            1,
            &["rank 1 to arrive", "the other ranks to reach"],
            &arrive(arriving),
        ),
        (0, &["rank 0 to listen at"], &arrive(agreed)),
        (0, &["rank 0 to arrive"], &|info, delay| {
            delay();
            Bootstrap::join_job(&job, info).unwrap();
        }),
        (1, &["rank 1 to connect"], &|info, delay| {
            let (listener, neighbours) = rendezvous(&growing, info);
            delay();
            let interrupt = Interrupt::default();
            Bootstrap::connect(info, growing.secret, listener, neighbours, interrupt).unwrap();
        }),
        (1, &["rank 1 to count"], &|info, delay| {
            let bootstrap = Bootstrap::join(&gathering, info).unwrap();
            delay();
            bootstrap.gather("to count", &()).unwrap();
        }),
    ];
    thread::scope(|scope| {
        let words = &["rank 1 to arrive, and has no deadline"];
        scope.spawn(|| scenario(Duration::MAX, 1, words, &arrive(new_id())));
        for (seconds, (late, warnings, start)) in (40..).zip(scenarios) {
            scope.spawn(move || scenario(Duration::from_secs(seconds), late, warnings, start));
        }
    });
}

mod namespaces {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn a_memfd_socket_serves_no_other_user_whatever_its_secret() {
        let secret = Secret::random().unwrap();
        let _server = memfd::serve(secret, memfd::create(64).unwrap(), drop).unwrap();
        let ask = move |user: u32| {
            // SAFETY: unlike libc's function, the bare call changes the user of this thread alone.
            let outcome = unsafe { nix::libc::syscall(nix::libc::SYS_setresuid, -1, user, -1) };
            assert_eq!(outcome, 0);
            let mut stream = UnixStream::connect_addr(&memfd::address(secret).unwrap()).unwrap();
            let _ = stream.write_all(&info(1, 2).greeting(0).encode(secret));
            stream.read_exact(&mut [0]).is_ok()
        };
        let is_served = [0, 65534].map(|user| thread::spawn(move || ask(user)).join().unwrap());
        assert_eq!(is_served, [true, false]);
    }
}
