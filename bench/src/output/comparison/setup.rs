//! What a run had, from its JSON report, in words for the page.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::output::units::counted;

pub fn title(report: &Value) -> String {
    let config = &report["config"];
    let ranks = counted(items(&config["devices"]).count(), "rank");
    format!("{} on {ranks}", text(&config["collective"]))
}

/// What a reader must know before the figures.
pub fn notices(report: &Value) -> String {
    String::from_iter(items(&report["config"]["notices"]).map(|notice| text(notice) + ". "))
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn joined(list: &Value, separator: &str) -> String {
    items(list).map(text).collect::<Vec<_>>().join(separator)
}

fn assignments(variables: &Value) -> String {
    let variables = variables.as_object().into_iter().flatten();
    let words = variables.map(|(name, value)| format!("{name}={}", text(value)));
    words.collect::<Vec<_>>().join(" ")
}

pub fn facts(report: &Value) -> Vec<(&'static str, String)> {
    let (config, nccl) = (&report["config"], &report["nccl"]);
    let mut places = BTreeMap::<_, Vec<_>>::new();
    for device in items(&config["devices"]) {
        let [name, host, bus] =
            ["device_info", "hostname", "device_hex"].map(|key| text(&device[key]));
        places.entry((host, name)).or_default().push(bus);
    }
    let hardware = places.iter().map(|((host, name), buses)| {
        let (ranks, devices) = (
            counted(buses.len(), "rank"),
            BTreeSet::from_iter(buses).len(),
        );
        format!("{ranks} on {devices} × {name} in {host}")
    });
    let mut software = format!("oxccl {}", text(&report["oxccl_version"]));
    if !nccl.is_null() {
        software += &format!(
            "; NCCL {} from {}",
            text(&nccl["version"]),
            text(&nccl["path"])
        );
    }
    if let Some(driver) = config["driver"].as_str() {
        software += &format!("; driver {driver}");
    }
    let [rounds, calls, replays] = ["rounds", "iterations", "graph"].map(|key| &config[key]);
    let mut facts = vec![
        ("Hardware", hardware.collect::<Vec<_>>().join("; ")),
        ("Links", joined(&config["links"], ", ")),
        ("Network", joined(&config["network_devices"], ", ")),
        ("Software", software),
        ("Command", joined(&report["args"], " ")),
        ("Settings", assignments(&config["variables"])),
        ("NCCL sees", assignments(&nccl["variables"])),
        (
            "Timing",
            format!(
                "Rounds: {rounds}; iterations: {calls}; graph replays: {replays}; started {} UTC. \
             A point is the median round, and its bar spans all rounds.",
                text(&report["start_time"])
            ),
        ),
    ];
    facts.retain(|(_, value)| !value.is_empty());
    facts
}
