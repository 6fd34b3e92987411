//! The ports, addresses and partitions that `verbs` links choose. The test wire drops a packet whose
//! address a real fabric would not deliver.

use oxccl_tests::pass_in_processes;
use oxccl_tests::wire::Interface;

use crate::processes::{all_reduce, assert_says};
use crate::wire::with_variables;

/// `NCCL_IB_HCA`, another variable, and words of the error if there must be one.
type Case<'a> = (&'a str, &'a [(&'a str, &'a str)], Option<&'a str>);

/// Two ranks with these devices make a communicator and a call in each case.
fn check(devices: [&str; 2], cases: &[Case]) {
    pass_in_processes(2, cases.len(), |mut place| {
        for &(ports, variables, words) in cases {
            let settings = Interface::Verbs.settings(place.rank, devices[place.rank]);
            let variables = [variables, &[("NCCL_IB_HCA", ports)]].concat();
            let rank = place.join(&with_variables(settings, &variables));
            let outcome = rank.and_then(|mut rank| all_reduce(&mut rank, 1));
            match words {
                None => outcome.unwrap_or_else(|error| panic!("{variables:?}: {error}")),
                Some(words) => assert_says(outcome, words),
            }
        }
    });
}

#[test]
#[ignore = "needs OXCCL_TEST_WIRE"]
fn ports_talk_in_a_partition_that_both_are_in() {
    let devices = [
        "lid=1 pkey=0x7fff pkey=0x8005 pkey=0x8012, lid=2 pkey=0x0012, lid=3 pkey=0x7fff",
        "lid=4 pkey=0x7fff pkey=0x8012 pkey=0x8006, lid=5 pkey=0x8012, lid=6 pkey=0x7fff",
    ];
    let (index, value) = ("NCCL_IB_PKEY", "NCCL_IB_PKEY_VALUE");
    check(
        devices,
        &[
            ("wire0", &[], None),
            ("wire0", &[(value, "0x12"), (index, "0")], None),
            (
                "wire0",
                &[(value, "0x8005")],
                Some("not in the partition of NCCL_IB_PKEY_VALUE=0x8005"),
            ),
            (
                "wire0",
                &[(index, "1")],
                Some("key 1 0x8005 (full)) cannot talk to"),
            ),
            (
                "wire0",
                &[(index, "3")],
                Some("no partition key at NCCL_IB_PKEY=3"),
            ),
            ("wire1", &[(index, "0")], None),
            ("wire2", &[], Some("0x7fff (limited)) cannot talk to")),
        ],
    );
}

#[test]
#[ignore = "needs OXCCL_TEST_WIRE"]
fn infiniband_is_routed_by_floating_lids() {
    let devices = [
        "lid=7 gid=fec0:0:0:1::1 gid=fec0:0:c001:1::1,
         lid=8 gid=fec0:0:0:1::3 gid=fec0:0:c003:1::3,
         lid=9 grh=1,
         switch=1 gid=::ffff:192.0.2.1",
        "lid=7 gid=fec0:0:0:2::2 gid=fec0:0:c002:2::2,
         lid=4 gid=fec0:0:0:1::4 gid=fec0:0:c004:1::4,
         lid=5,
         switch=2 gid=::ffff:192.0.2.2",
    ];
    let elsewhere = [("NCCL_IB_ROUTABLE_FLID_GID_INDEX", "2")];
    check(
        devices,
        &[
            ("wire0", &[], None),
            ("wire0", &elsewhere, Some("does not answer")),
            // One subnet, in which the floating LIDs must not be used.
            ("wire1", &[], None),
            // One end is a virtual function.
            ("wire2", &[], None),
            // The Ethernet ports share a subnet, but no switch.
            ("wire0,wire3", &[], None),
        ],
    );
}

#[test]
#[ignore = "needs OXCCL_TEST_WIRE"]
fn link_local_addresses_are_used_only_if_there_are_no_others() {
    let devices = [
        "switch=1 gid=fe80::1, switch=3 gid=::ffff:169.254.0.1,
         gid=fe80::3 gid=::ffff:192.0.2.1, gid=::ffff:169.254.7.1",
        "switch=2 gid=fe80::2, switch=4 gid=::ffff:169.254.0.2,
         gid=fe80::4 gid=::ffff:198.51.100.1, gid=::ffff:169.254.99.2",
    ];
    check(
        devices,
        &[
            ("wire", &[], None),
            ("wire3", &[], None),
            ("wire0", &[], Some("does not answer")),
        ],
    );
}
