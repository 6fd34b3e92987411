//! Measures one rank's share of creating a large communicator, and of its first call.
//!
//!     cargo run --release -p oxccl-tests --example first_call -- [RANKS [RANKS_PER_NODE]]
//!
//! The rank is a process of its own on the CPU backend, with a parent and two children in the
//! bootstrap's tree. This process plays those three, and answers each gather for all other ranks with
//! the rank's own value. No peer takes part in the call, so the measurement ends at its launch.

use std::error::Error;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use oxccl::tools::{Bootstrap, RankInfo, tree_neighbours};
use oxccl::{Call, Collective, Communicator, DataType, Settings};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// The size of the cluster.
#[derive(Clone, Copy)]
struct Job {
    ranks: usize,
    per_node: usize,
}

impl Job {
    /// The measured rank. It is the first of its node, and so makes the node's shared memory.
    fn rank(self) -> usize {
        self.per_node
    }

    fn node(self, rank: usize) -> String {
        format!("pretend node {}", rank / self.per_node)
    }
}

fn main() -> Outcome {
    let numbers = std::env::args().skip(1).map(|word| word.parse());
    let numbers = numbers.collect::<Result<Vec<usize>, _>>()?;
    let job = Job {
        ranks: numbers.first().copied().unwrap_or(4096),
        per_node: numbers.get(1).copied().unwrap_or(8),
    };
    if job.per_node == 0 || job.ranks <= job.per_node {
        return Err("the ranks must fill more than one node".into());
    }
    if let [_, _, port, collective, bytes] = numbers[..] {
        return measure(job, port.try_into()?, Collective::ALL[collective], bytes);
    }
    println!(
        "| Collective | Bytes | Choice | Creation, CPU s | First call, CPU s | Peak MiB | Links, MiB |"
    );
    println!("|---|--:|---|--:|--:|--:|--:|");
    let all = Collective::ALL.into_iter().enumerate();
    for (collective, _) in all.filter(|it| it.1 != Collective::Custom) {
        for bytes in [64 << 10, 1 << 30] {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            let port = listener.local_addr()?.port().into();
            let arguments = [job.ranks, job.per_node, port, collective, bytes];
            std::thread::spawn(move || play_the_others(job, &listener));
            let mut rank = Command::new(std::env::current_exe()?);
            let status = rank.args(arguments.map(|it| it.to_string())).status()?;
            if !status.success() {
                return Err(format!("the rank has ended with {status}").into());
            }
        }
    }
    Ok(())
}

/// Answers the rank's gathers until it ends.
fn play_the_others(job: Job, listener: &TcpListener) -> io::Result<()> {
    let (mut parent, _) = listener.accept()?;
    for _ in tree_neighbours(job.rank(), job.ranks).skip(1) {
        let (mut child, _) = listener.accept()?;
        std::thread::spawn(move || io::copy(&mut child, &mut io::sink()));
    }
    let mut messages = BufReader::new(parent.try_clone()?);
    loop {
        let mut length = [0; 4];
        messages.read_exact(&mut length)?;
        let mut text = String::new();
        let length = u32::from_le_bytes(length).into();
        messages.by_ref().take(length).read_to_string(&mut text)?;
        let Some((_, value)) = text.split_once(r#",{"Contribution":"#) else {
            continue;
        };
        let mut answers = BufWriter::new(&mut parent);
        for rank in (0..job.ranks).filter(|&rank| rank != job.rank()) {
            let value = value.replace(&job.node(job.rank()), &job.node(rank));
            let answer = format!(r#"[{rank},{{"Contribution":{value}"#);
            answers.write_all(&(answer.len() as u32).to_le_bytes())?;
            answers.write_all(answer.as_bytes())?;
        }
        answers.flush()?;
    }
}

/// The CPU seconds of all threads so far, and the peak resident MiB.
fn usage() -> Outcome<(f64, i64)> {
    let usage = getrusage(UsageWho::RUSAGE_SELF)?;
    let microseconds = (usage.user_time() + usage.system_time()).num_microseconds();
    Ok((microseconds as f64 / 1e6, usage.max_rss() >> 10))
}

fn measure(job: Job, port: u16, collective: Collective, bytes: usize) -> Outcome {
    let (rank, ranks) = (job.rank(), job.ranks);
    let node = job.node(rank);
    let settings = Settings::from_pairs([("NCCL_HOSTID", &*node), ("NCCL_NET", "Socket")])?;
    let connect = |other| Ok((other, TcpStream::connect((Ipv4Addr::LOCALHOST, port))?));
    let neighbours = tree_neighbours(rank, ranks).map(connect);
    let info = RankInfo {
        rank,
        ranks,
        timeout: Duration::from_secs(60),
    };
    let bootstrap = Bootstrap::over(info, neighbours.collect::<io::Result<_>>()?)?;
    let mut communicator = Communicator::on_bootstrap(bootstrap, &settings)?;
    let (created, _) = usage()?;

    let count = bytes.div_ceil(size_of::<f32>() * collective.shares(ranks));
    let buffers = [(); 2].map(|()| vec![0f32; count * collective.shares(ranks)].leak());
    let [input, output] = buffers.map(|buffer| buffer.as_mut_ptr() as u64);
    let call = Call {
        input,
        output,
        root: rank,
        ..Call::without_buffers(collective, count, DataType::F32)
    };
    // SAFETY: both buffers are as long as the larger must be, and are never freed.
    unsafe { communicator.enqueue(&call, std::ptr::null_mut()) }?;
    let (called, peak) = usage()?;

    let (choice, links) = (
        communicator.explain(&call)?,
        communicator.memory_bytes() >> 20,
    );
    let (algorithm, protocol, first_call) = (choice.algorithm, choice.protocol, called - created);
    println!(
        "| {collective} | {bytes} | {algorithm}, {protocol} | {created:.2} | {first_call:.2} | {peak} | {links} |"
    );
    // An orderly end would wait for the peers.
    std::process::exit(0)
}
