//! Shows that making and ending something leaves nothing behind in the process.

use std::ops::Range;
use std::time::Duration;
use std::{fs, thread};

use nix::libc;

use crate::in_processes;

fn entries(folder: &str) -> u64 {
    fs::read_dir(folder).unwrap().count() as u64
}

/// A figure of `/proc/self/status`, in bytes.
pub fn process_bytes(name: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name));
    line.unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse::<u64>()
        .unwrap()
        << 10
}

/// Runs `cycle` 1,000 times in a process of its own. The first fill the allocator's caches.
pub fn check_cycles(cycle: impl Fn(u64) + Sync) {
    let failed = in_processes(1, 0, |_| {
        let counts = || ["/proc/self/fd", "/proc/self/task"].map(entries);
        // SAFETY: it only reads the allocator's figures.
        let heap = || unsafe { libc::mallinfo2() }.uordblks as u64;
        let memory = || [heap(), process_bytes("VmRSS:")];
        let mappings = || {
            fs::read_to_string("/proc/self/maps")
                .unwrap()
                .lines()
                .count()
        };
        let before = counts();
        // The allocator counts what it caches for a thread as used, until that thread ends.
        let run = |seeds: Range<u64>| {
            thread::scope(|scope| scope.spawn(|| seeds.for_each(&cycle)).join().unwrap())
        };
        run(0..100);
        let ([heap, resident], mapped) = (memory(), mappings());
        run(100..1000);
        // A thread is listed for a moment after it has been joined.
        let settled = (0..1000).any(|_| {
            thread::sleep(Duration::from_millis(10));
            counts() == before
        });
        assert!(
            settled,
            "{:?} descriptors and threads, and {before:?} before",
            counts()
        );
        // The allocator may add an arena, or keep a stack, but not one for each cycle.
        let [heap_now, resident_now] = memory();
        assert!(heap_now < heap + (24 << 10), "{heap} to {heap_now}");
        assert!(
            resident_now < resident + (3 << 20),
            "{resident} to {resident_now}"
        );
        assert!(mappings() < mapped + 64);
    });
    assert_eq!(failed, []);
}
