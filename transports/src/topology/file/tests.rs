use std::fs;

use super::*;
use crate::topology::{Level, Probe};

/// Two switches, one within the other, beside a device on the CPU; and a second CPU.
const NODE: &str = r#"<system version="1">
  <cpu numaid="0">
    <pci busid="ffff:ff:01.0" class="0x060400">
      <pci busid="00a1:00:00.0"><gpu dev="0"><nvlink target="00a4:00:00.0" count="9"/></gpu></pci>
      <pci busid="00a2:00:00.0"><nic><net name="rdma7"/></nic></pci>
      <pci busid="ffff:ff:02.0"><pci busid="00a3:00:00.0"/></pci>
    </pci>
    <pci busid="00a4:00:00.0"/>
  </cpu>
  <cpu numaid="1"><pci busid="00a5:00:00.0"/></cpu>
</system>
"#;

fn distance(file: &TopologyFile, a: &str, b: &str) -> Level {
    let [a, b] = [a, b].map(|name| file.place(Path::new(name), None).unwrap());
    a.distance(&b)
}

#[test]
fn nesting_gives_nccls_levels() {
    let file = TopologyFile::parse(NODE).unwrap();
    let to = |device| distance(&file, "00a1:00:00.0", &format!("00a{device}:00:00.0"));
    let levels = [1, 2, 3, 4, 5].map(|device| to(device).to_string());
    assert_eq!(levels, ["LOC", "PIX", "PXB", "PHB", "SYS"]);
    assert_eq!(distance(&file, "00a1:00:00.0", "rdma7"), Level::Pix);
}

#[test]
fn the_file_comes_before_sysfs_which_completes_it() {
    let sysfs = tempfile::tempdir().unwrap();
    let place = |way: &str| {
        let path = sysfs.path().join(way).join("infiniband/mlx5_0");
        fs::create_dir_all(&path).unwrap();
        PciPlace::at(&path).unwrap()
    };
    let (gpu, card) = ("00a1:00:00.0", "00a2:00:00.0");
    assert_eq!(place(gpu).distance(&place(card)), Level::Phb);

    Arc::new(TopologyFile::parse(NODE).unwrap()).use_in_this_process();
    let gpu = Probe::new(sysfs.path(), "libabsent.so".as_ref()).gpu(gpu);
    let to = |way| gpu.place.as_ref().unwrap().distance(&place(way));
    assert_eq!([to(card), to("00a2:00:00.1")], [Level::Pix; 2]);
    let behind_listed_switch = "00b0:00:00.0/ffff:ff:01.0/00b1:00:00.0/00b2:00:00.0";
    assert_eq!(to(behind_listed_switch), Level::Pix);
    assert_eq!(to("00b3:00:00.0"), Level::Sys);
}

#[test]
fn a_file_as_people_save_it_reads_the_same() {
    let clean = TopologyFile::parse(NODE).unwrap().places;
    for text in [
        format!("\u{feff}{}", NODE.replace('\n', "\r\n")),
        format!("<?xml version='1.0'?>\n<!-- R&D -->\n{NODE}"),
        NODE.replace('"', "'"),
        NODE.replace("00a", "000000A"),
        NODE.replace("pci", "PCI")
            .replace("busid=\"", "BusId = \" "),
    ] {
        assert_eq!(TopologyFile::parse(&text).unwrap().places, clean, "{text}");
    }
}

#[test]
fn a_fault_is_named_with_its_line() {
    for (text, cause) in [
        (NODE.replace("</system>", ""), "the file is cut off"),
        (
            NODE.replace("00a4:00:00.0\"/", "gpu\"/"),
            "line 8: busid=\"gpu\"",
        ),
        (NODE.replace("numaid=\"1\"", ""), "line 10: numaid=\"\""),
        (NODE.replace("</nic>", ""), "line 5: "),
        ("<a>".repeat(100), "nested more than 64"),
        ("version = 1".into(), "it is not XML"),
    ] {
        let error = TopologyFile::parse(&text).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
#[ignore = "needs OXCCL_TOPOLOGIES"]
fn vendors_files_are_read() {
    let folder = std::env::var("OXCCL_TOPOLOGIES").unwrap();
    for (name, a, b, level) in [
        (
            "azure-ndv4-topo",
            "0003:00:00.0",
            "0104:00:00.0",
            Level::Pix,
        ),
        (
            "azure-ndv4-topo",
            "0003:00:00.0",
            "0101:00:00.0",
            Level::Sys,
        ),
        ("azure-ncv4-topo", "0001:00:00.0", "eth0", Level::Phb),
        ("azure-ncv4-topo", "0002:00:00.0", "eth0", Level::Sys),
        ("rccl-topo_8p_90a", "0000:c1:00.0", "eth0", Level::Phb),
    ] {
        let path = Path::new(&folder).join(format!("{name}.xml"));
        let file = TopologyFile::read(&path).unwrap().unwrap();
        assert_eq!(distance(&file, a, b), level, "{name}: {a} to {b}");
    }
}
