//! The lines above a table, and the same facts as JSON.

use std::collections::BTreeMap;
use std::process;

use anyhow::Result;
use serde_json::{Value, json};

use crate::cli::Operation;
use crate::cli::traffic::{self, Traffic};
use crate::harness::machine::devices::driver_release;
use crate::harness::machine::gpu::GpuMachine;
use crate::harness::{Harness, Oxccl};
use crate::launch::is_leader;
use crate::output::columns::comment;
use crate::output::units::counted;

/// Prints the header, and returns it as the `config` object.
pub fn print(harness: &Harness, ours: &Oxccl) -> Result<Value> {
    let (sweep, options) = (harness.sweep, &harness.sweep.options);
    let smallest = options.sizes.iter().copied().min();
    let min_bytes = smallest.unwrap_or(options.min_bytes);
    let (step, step_key, step_value) = match options.step_factor {
        _ if smallest.is_some() => ("0(list)".into(), "sizes", json!(options.sizes)),
        0 | 1 => (
            format!("{}(bytes)", options.step_bytes),
            "step_bytes",
            json!(options.step_bytes),
        ),
        factor => (format!("{factor}(factor)"), "step_factor", json!(factor)),
    };
    say!("# oxccl version {}", env!("CARGO_PKG_VERSION"))?;
    say!("# Collective test starting: {}_perf", options.operation)?;
    say!(
        "# nThread {} nGpus {} minBytes {min_bytes} maxBytes {} step: {step} warmup iters: {} iters: {} agg iters: {} validation: {} graph: {} unalign: {}",
        options.threads,
        sweep.ranks_each / options.threads,
        sweep.max_bytes,
        options.warm_ups,
        harness.iterations,
        options.calls_per_iteration,
        options.checks,
        options.replays,
        options.unalign,
    )?;
    say!("#\n# Using devices")?;
    let devices = devices(harness)?;

    let gpus = harness.machine.gpu().map(|machine| &machine.gpus);
    let backend = if gpus.is_some() { "cuda" } else { "host" };
    let links = ours.ranks[0].link_kinds();
    let named_links = if links.is_empty() {
        "none".into()
    } else {
        links.join(", ")
    };
    say!("#\n# Backend: {backend}; links: {named_links}")?;
    let network_devices = ours.ranks[0].network_devices();
    if !network_devices.is_empty() {
        comment(format!(
            "Network devices of rank 0: {}",
            network_devices.join(", ")
        ))?;
    }
    let mut notices = notices(harness, links.iter().any(|&kind| kind != "p2p"));
    notices.extend(ours.ranks[0].link_notice().map(str::to_owned));
    // Only the first process times copies, so it has the PCIe link to itself.
    let pinned = harness
        .machine
        .gpu()
        .filter(|_| links.contains(&"host") && is_leader());
    let pinned_rate = pinned.map(GpuMachine::pinned_copy_rate).transpose()?;
    notices.extend(
        pinned_rate
            .map(|rate| format!("Pinned copies, both ways at once: {rate:.1} GB/s each way")),
    );
    for notice in &notices {
        comment(notice)?;
    }

    for (name, value) in sweep.settings.variables() {
        comment(format!("{name}={value}"))?;
    }
    let variables = BTreeMap::from_iter(sweep.settings.variables().iter().cloned());
    Ok(json!({
        "collective": options.operation.to_string(),
        "nthreads": options.threads,
        "ngpus": sweep.ranks_each / options.threads,
        "processes": sweep.team.processes(),
        "launcher": sweep.team.launched.as_ref().map(|launched| launched.by),
        "minimum_bytes": min_bytes,
        "maximum_bytes": sweep.max_bytes,
        step_key: step_value,
        "warmup_iters": options.warm_ups,
        "iterations": harness.iterations,
        "aggregated_iterations": options.calls_per_iteration,
        "validation": options.checks,
        "graph": options.replays,
        "blocking_collectives": (options.blocking > 0).to_string(),
        "per_iter_timing": options.times_iterations.to_string(),
        "per_iter_skip": options.skipped_iterations,
        "parallel_init": options.parallel_init.to_string(),
        "stream_null": options.null_stream,
        "average": options.average,
        "unalign": options.unalign,
        "local_register": options.register,
        "rounds": harness.rounds,
        "max_batch_bytes": harness.max_batch_bytes,
        "same_buffers": options.same_buffers,
        "schedule": match &options.schedules[..] {
            [path] => Some(path.display().to_string()),
            _ => None,
        },
        "literal": sweep.settings.literal,
        "backend": backend,
        "driver": gpus.and_then(|_| driver_release().ok()),
        "links": links,
        "network_devices": network_devices,
        "ranks_per_gpu": gpus.map(|gpus| gpus.sharing()),
        "pinned_copy_rate": pinned_rate,
        "devices": devices,
        "variables": variables,
        "notices": notices,
    }))
}

fn devices(harness: &Harness) -> Result<Vec<Value>> {
    let host = nix::unistd::gethostname()?.display().to_string();
    let describe = |local| {
        let gpu = harness
            .machine
            .gpu()
            .map(|machine| machine.gpus.of_rank(local));
        let (device, bus, name) = gpu.map_or((0, "host", "CPU"), |gpu| {
            (gpu.context.ordinal(), &gpu.bus_id, &gpu.name)
        });
        (
            process::id(),
            host.clone(),
            device,
            bus.to_owned(),
            name.to_owned(),
        )
    };
    let own: Vec<_> = (0..harness.sweep.ranks_each).map(describe).collect();
    let all = harness
        .sweep
        .team
        .gather("to describe its device", own)?
        .concat();
    let mut devices = Vec::new();
    for (rank, (pid, host, device, bus, name)) in all.into_iter().enumerate() {
        let group = harness.sweep.team.groups[rank / harness.sweep.ranks_each];
        comment(format!(
            " Rank {rank:2} Group {group:2} Pid {pid:6} on {host:>10} device {device:2} [{bus}] {name}"
        ))?;
        devices.push(json!({
            "rank": rank,
            "group": group,
            "pid": pid,
            "hostname": host,
            "device": device,
            "device_hex": bus,
            "device_info": name,
        }));
    }
    Ok(devices)
}

/// What a reader must know to make sense of the figures.
fn notices(harness: &Harness, uses_host_memory: bool) -> Vec<String> {
    let (sweep, options) = (harness.sweep, &harness.sweep.options);
    let mut notices = sweep.notices.clone();
    match harness.machine.gpu().map(|machine| machine.gpus.sharing()) {
        None => notices.push("Ranks are CPU threads: the times say nothing about a GPU".into()),
        Some(1) => {}
        Some(ranks) if uses_host_memory => notices.push(format!(
            "{ranks} ranks share a GPU, and its connection to host memory"
        )),
        Some(ranks) => notices.push(format!(
            "{ranks} ranks share a GPU: their traffic goes through its memory, not over NVLink or PCIe"
        )),
    }
    let time = ["first's", "mean", "least", "greatest"][options.average];
    if let Some(launched) = &sweep.team.launched {
        let (processes, launcher) = (launched.ranks, launched.by);
        let ranks = counted(sweep.ranks_each, "rank");
        notices.push(format!(
            "{processes} processes from {launcher}, with {ranks} each: a time is the {time}"
        ));
        if launched.overrules_torchrun {
            notices.push(format!(
                "RANK and WORLD_SIZE are ignored: no torchrun runs inside {launcher}"
            ));
        }
    } else if options.threads > 1 {
        notices.push(format!("{} threads: a time is the {time}", options.threads));
    }
    if sweep.team.is_split() {
        let groups = sweep.team.group_sizes().len();
        notices.push(format!(
            "{groups} groups run at once: sizes and rates are for one group, that of rank 0"
        ));
    }
    if let Operation::AllToAllV(traffic) = options.operation {
        notices.push(match traffic {
            Traffic::Spread(spread) => {
                format!("Shares grow with the distance, by a spread of {spread}")
            }
            Traffic::Matrix(matrix) => {
                let file = traffic::matrix_file().unwrap_or_default();
                format!(
                    "Shares are {} times those in {}",
                    matrix.scale,
                    file.display()
                )
            }
        });
    }
    match options.blocking {
        0 => {}
        2 => notices.push("Each iteration is waited for".into()),
        _ => notices.push("Each iteration is waited for, and then an untimed barrier".into()),
    }
    if let [path] = &options.schedules[..] {
        notices.push(format!("Schedule at every size: {}", path.display()));
    }
    if sweep.settings.literal {
        notices.push("Literal: schedules run as written".into());
    }
    if harness.rounds > 1 {
        notices.push(format!(
            "Each time is the median of {} rounds",
            harness.rounds
        ));
    }
    if let Some(limit) = harness.max_batch_bytes {
        notices.push(format!(
            "Iterations are cut where their sizes add up to more than {limit} bytes"
        ));
    }
    if options.same_buffers {
        notices.push("Every call has the same addresses".into());
    }
    notices
}
