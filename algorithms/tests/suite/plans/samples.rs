//! Right plans that between them use every operation.

use super::sketch::Sketch;

/// Each GPU reads and sums one chunk for all, in a group of two blocks.
pub fn read_reduce() -> Sketch {
    Sketch::new("allreduce", 3, [3, 3, 0], |r, a, b| {
        let block = |peers: String, slice| {
            format!(
                "rlxsignal {peers}; rlxwait {peers}; nop; \
                 rres i{r} {a}i{r} {b}i{r} > o{r} {a}o{r} {b}i{r} {slice}/2; nop; \
                 signal {peers}; wait {peers}"
            )
        };
        block(format!("{a} {b}"), 0) + "|" + &block(format!("{a}' {b}'"), 1)
    })
}

/// Packets alone order everything.
pub fn packets() -> Sketch {
    let program = |r, a, b| {
        let [x, y, z] = [r, a, b].map(|it| it + 3);
        format!(
            "ppkt i{a} i{b} > {a}s{r} {b}s{r}; respkt i{r} s{a} s{b} > i{r} {a}s{x} {b}s{x} | \
             upkt s{y} > i{a}; upkt s{z} > i{b}"
        )
    };
    Sketch::new("allreduce", 3, [3, 3, 6], program).double()
}

pub fn port_ring() -> Sketch {
    let program = |r, a, b| {
        format!(
            "signal port {b}; wait port {a}; put port {a} i0 > {a}o{r}; signal port {a}; \
             copy i0 > o{r}; wait port {b}; pws port {a} o{b} > {a}o{b}; flush port {a}; \
             wait port {b}"
        )
    };
    Sketch::new("allgather", 3, [1, 3, 0], program).apart()
}

pub fn pipelined() -> Sketch {
    Sketch::new("alltoall", 2, [2, 2, 1], |_, a, _| {
        format!(
            "rlxsignal {a}; rlxwait {a}; nop; \
             pipeline 32 1 {{ put i{a} > {a}s0, nop, signal {a}', sem_release 0 }} | \
             pipeline 32 1 {{ sem_acquire 0, wait {a}', nop, copy s0 > i{a} }}"
        )
    })
}

/// Two blocks release one semaphore, and two acquire another.
pub fn shared_semaphores() -> Sketch {
    let program = |r, a, _| {
        format!(
            "copy i{a} > s0 0/2; nop; sem_release 0; sem_acquire 1; nop; \
             get {a}s0 > s1 0/2; re i{r} s1 > o0 0/2; barrier 0 3 | \
             copy i{a} > s0 1/2; nop; sem_release 0; sem_acquire 1; nop; \
             rre i{r} {a}s0 > o0 1/2; barrier 0 3 | \
             sem_acquire 0; sem_acquire 0; signal {a}; wait {a}; sem_release 1; sem_release 1; \
             barrier 0 3; rlxsignal {a}; rlxwait {a}"
        )
    };
    Sketch::new("reducescatter", 2, [2, 1, 2], program).apart()
}

/// A chain of sums from GPU 0 to 2, and back.
pub fn port_packets() -> Sketch {
    let programs = [
        "cpkt i0 > s0 0/2; barrier 0 2; ppkt port 1 s0 > 1s0 | \
         cpkt i0 > s0 1/2; barrier 0 2; upkt s2 > i0",
        "recpkt i0 s0 > s6 s1 | rppkt port 2 s1 > 2s1 | rppkt s2 > 0s2; upkt s2 > i0",
        "recspkt i0 s1 > i0 s0 1s2",
    ];
    Sketch::new("allreduce", 3, [1, 1, 7], |r, _, _| programs[r].into()).double()
}

/// Two blocks use one port and one memory channel in turn.
pub fn shared_channels() -> Sketch {
    Sketch::new("allreduce", 2, [2, 2, 1], |r, a, _| {
        format!(
            "rlxsignal {a}; rlxwait {a}; put port {a} i{a} > {a}s0; barrier 0 2 | \
             barrier 0 2; signal port {a}; wait port {a}; nop; res i{r} s0 > i{r} {a}i{r}; nop; \
             signal {a}; wait {a}"
        )
    })
}

pub fn broadcast() -> Sketch {
    let programs = [
        "signal port 1; wait port 1",
        "wait port 0 2; pwsf port 0 2 i0 i0 > 0i0 2i0 x2",
        "signal port 1; wait port 1",
    ];
    Sketch::new("broadcast", 3, [2, 2, 0], |r, _, _| programs[r].into())
}

pub fn switch() -> Sketch {
    Sketch::new("allreduce", 3, [3, 3, 0], |r, a, b| {
        format!(
            "rlxsignal {a} {b}; rlxwait {a} {b}; nop; glres *i{r} > *i{r}; nop; \
             signal {a} {b}; wait {a} {b}"
        )
    })
}

pub fn multicast() -> Sketch {
    Sketch::new("allgather", 2, [2, 4, 3], |r, a, _| {
        let [own, next, other] = [2 * r, 2 * r + 1, 2 * a + 1];
        format!(
            "rlxsignal {a}; rlxwait {a}; nop; gstore i0 > *o{own}; nop; signal {a}; wait {a} | \
             cpkt o{next} > s2; gstorepkt s2 > *s{r}; upkt s{a} > o{other}"
        )
    })
    .double()
}

pub fn one_shot() -> Sketch {
    let program = |r, a, b| format!("ppkt i0 i0 > {a}s{r} {b}s{r} | repkt i0 s{a} s{b} > o0");
    Sketch::new("allreduce", 3, [1, 1, 3], program)
        .double()
        .apart()
}

pub fn all() -> [Sketch; 11] {
    [
        read_reduce(),
        packets(),
        port_ring(),
        pipelined(),
        shared_semaphores(),
        port_packets(),
        shared_channels(),
        broadcast(),
        switch(),
        multicast(),
        one_shot(),
    ]
}
