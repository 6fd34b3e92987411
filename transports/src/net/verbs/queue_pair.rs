//! A reliable connection's queue pair, with the bookkeeping of its send queue.

use std::collections::VecDeque;
use std::ffi::{CStr, c_int};
use std::io;
use std::ptr::null_mut;
use std::rc::Rc;

use ibverbs_sys::{
    self as sys, ibv_qp_attr_mask as Mask, ibv_qp_state, ibv_send_flags as Flags, ibv_wc_status,
    ibv_wr_opcode,
};

use super::device::{CompletionQueue, Owned, ProtectionDomain, check_errno, explain};
use super::endpoint::Endpoint;
use super::path::Path;
use super::stripes::Marker;
use crate::net::settings::VerbsSettings;

/// The most work requests in one post. Only the last is signalled.
const BATCH: usize = 32;
/// A peer that has no receive posted is tried again after 0.64 ms, for ever.
const NOT_READY_DELAY: u8 = 12;
const NOT_READY_RETRIES: u8 = 7;

/// An address at the other end, and its rkey.
pub(super) type RemoteAddress = (u64, u32);

/// Room for the markers of one send. The call log's entry, a block's call hash and its progress mostly go together.
pub(super) type Markers = [Marker; 3];
/// Every adapter takes so many markers inline, and most grant more than is asked for.
const ASSURED_MARKERS: usize = 2;

pub(super) enum WorkRequest {
    Write(sys::ibv_sge, RemoteAddress),
    Read(sys::ibv_sge, RemoteAddress),
    /// The first so many of the markers.
    Send(Markers, usize),
}

/// A work request's `wr_id`, which tells what a completion belongs to.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(super) struct WorkId {
    /// The queue pair's index among those that share a completion queue.
    pub(super) pair: u16,
    pub(super) is_receive: u16,
    /// A receive's slot, or the length of a batch of sends.
    pub(super) number: u32,
}

pub(super) struct QueuePair {
    qp: Owned<sys::ibv_qp>,
    index: u16,
    /// Work for which the send queue has had no room yet.
    waiting: VecDeque<WorkRequest>,
    markers_per_send: usize,
    depth: u32,
    in_flight: u32,
    _parents: (Rc<ProtectionDomain>, Rc<CompletionQueue>),
}

impl QueuePair {
    /// The send queue and the receive queue each hold `depth` requests.
    pub(super) fn new(
        domain: &Rc<ProtectionDomain>,
        completions: &Rc<CompletionQueue>,
        index: u16,
        depth: u32,
    ) -> Result<Self, String> {
        let mut attributes = sys::ibv_qp_init_attr {
            send_cq: completions.raw,
            recv_cq: completions.raw,
            cap: sys::ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: (ASSURED_MARKERS * size_of::<Marker>()) as u32,
            },
            qp_type: sys::ibv_qp_type::IBV_QPT_RC,
            ..Default::default()
        };
        let action = format!("make a queue pair on {}", domain.device.name);
        // SAFETY: the domain and the completion queue outlive it.
        let raw = unsafe { sys::ibv_create_qp(domain.pd.raw, &mut attributes) };
        let granted = (attributes.cap.max_inline_data as usize).min(size_of::<Markers>());
        Ok(Self {
            qp: Owned::new(raw, sys::ibv_destroy_qp).map_err(explain(action))?,
            index,
            waiting: VecDeque::new(),
            markers_per_send: granted / size_of::<Marker>(),
            depth,
            in_flight: 0,
            _parents: (domain.clone(), completions.clone()),
        })
    }

    pub(super) fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.qp.raw).qp_num }
    }

    /// Connects to queue pair `number` at `there`, which gets `access` to our domain.
    pub(super) fn connect(
        &self,
        [here, there]: [&Endpoint; 2],
        number: u32,
        access: sys::ibv_access_flags,
        settings: &VerbsSettings,
    ) -> io::Result<()> {
        let path = Path::between(here, there);
        let route = sys::ibv_global_route {
            dgid: sys::ibv_gid {
                raw: there.gid.address.octets(),
            },
            flow_label: 0,
            sgid_index: here.gid.index,
            hop_limit: u8::MAX,
            traffic_class: settings.traffic_class,
        };
        let mut attributes = sys::ibv_qp_attr {
            port_num: here.port,
            pkey_index: path.partition_index,
            qp_access_flags: access.0,
            ah_attr: sys::ibv_ah_attr {
                grh: route,
                is_global: path.is_global.into(),
                dlid: path.lid,
                sl: settings.service_level,
                port_num: here.port,
                ..Default::default()
            },
            // 1 stands for 256 bytes, and each further step doubles that.
            path_mtu: (here.mtu.min(there.mtu) / 128).max(2).ilog2(),
            dest_qp_num: number,
            max_dest_rd_atomic: 1,
            min_rnr_timer: NOT_READY_DELAY,
            timeout: settings.timeout,
            retry_cnt: settings.retries,
            rnr_retry: NOT_READY_RETRIES,
            max_rd_atomic: 1,
            ..Default::default()
        };
        let to_start = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        let to_receive = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let to_send = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        for (state, fields) in [
            (ibv_qp_state::IBV_QPS_INIT, to_start),
            (ibv_qp_state::IBV_QPS_RTR, to_receive),
            (ibv_qp_state::IBV_QPS_RTS, to_send),
        ] {
            attributes.qp_state = state;
            let fields = (fields | Mask::IBV_QP_STATE).0 as c_int;
            // SAFETY: the queue pair is alive.
            check_errno(unsafe { sys::ibv_modify_qp(self.qp.raw, &mut attributes, fields) })?;
        }
        Ok(())
    }

    /// Posts a receive into `room`, whose completion will name `slot`.
    pub(super) fn receive(&self, slot: u32, mut room: sys::ibv_sge) -> io::Result<()> {
        let id = WorkId {
            pair: self.index,
            is_receive: 1,
            number: slot,
        };
        let mut request = sys::ibv_recv_wr {
            wr_id: bytemuck::cast(id),
            next: null_mut(),
            sg_list: &mut room,
            num_sge: 1,
        };
        // SAFETY: the call copies the request, and the device checks `room` against its region.
        unsafe {
            let post = (*(*self.qp.raw).context).ops.post_recv;
            let post = post.ok_or(io::ErrorKind::Unsupported)?;
            check_errno(post(self.qp.raw, &mut request, &mut null_mut()))
        }
    }

    pub(super) fn queue(&mut self, work: WorkRequest) {
        self.waiting.push_back(work);
    }

    /// Queues a marker, in the send before it if that has room.
    pub(super) fn queue_marker(&mut self, marker: Marker) {
        match self.waiting.back_mut() {
            Some(WorkRequest::Send(markers, count)) if *count < self.markers_per_send => {
                markers[*count] = marker;
                *count += 1;
            }
            _ => self.queue(WorkRequest::Send([marker; _], 1)),
        }
    }

    /// Posts as much queued work as there is room for. Returns whether that was any.
    pub(super) fn send(&mut self) -> io::Result<bool> {
        let before = self.in_flight;
        loop {
            let room = (self.depth - self.in_flight) as usize;
            match self.waiting.len().min(room).min(BATCH) {
                0 => return Ok(self.in_flight > before),
                count => self.post(count)?,
            }
        }
    }

    fn post(&mut self, count: usize) -> io::Result<()> {
        let mut sges = [sys::ibv_sge::default(); BATCH];
        let mut requests = [sys::ibv_send_wr::default(); BATCH];
        let (sges, requests) = (sges.as_mut_ptr(), requests.as_mut_ptr());
        let id = WorkId {
            pair: self.index,
            is_receive: 0,
            number: count as u32,
        };
        for (index, work) in self.waiting.iter().take(count).enumerate() {
            let mut request = sys::ibv_send_wr::default();
            let (sge, (address, key));
            (request.opcode, sge, (address, key)) = match work {
                &WorkRequest::Write(sge, to) => (ibv_wr_opcode::IBV_WR_RDMA_WRITE, sge, to),
                &WorkRequest::Read(sge, from) => (ibv_wr_opcode::IBV_WR_RDMA_READ, sge, from),
                WorkRequest::Send(markers, count) => {
                    request.send_flags = Flags::IBV_SEND_INLINE.0;
                    let sge = sys::ibv_sge {
                        addr: markers.as_ptr() as u64,
                        length: size_of_val(&markers[..*count]) as u32,
                        lkey: 0,
                    };
                    (ibv_wr_opcode::IBV_WR_SEND, sge, (0, 0))
                }
            };
            (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (address, key);
            (request.sg_list, request.num_sge) = (sges.wrapping_add(index), 1);
            request.wr_id = bytemuck::cast(id);
            match index + 1 < count {
                true => request.next = requests.wrapping_add(index + 1),
                false => request.send_flags |= Flags::IBV_SEND_SIGNALED.0,
            }
            // SAFETY: `count` is at most the arrays' length.
            unsafe { (*sges.add(index), *requests.add(index)) = (sge, request) };
        }
        // SAFETY: the call copies the requests and the markers, and the device checks other memory
        // against its regions.
        unsafe {
            let post = (*(*self.qp.raw).context).ops.post_send;
            let post = post.ok_or(io::ErrorKind::Unsupported)?;
            check_errno(post(self.qp.raw, requests, &mut null_mut()))?;
        }
        self.waiting.drain(..count);
        self.in_flight += id.number;
        Ok(())
    }

    /// Records that a batch has completed.
    pub(super) fn retire(&mut self, batch: WorkId) {
        self.in_flight -= batch.number;
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.in_flight == 0 && !self.has_backlog()
    }
}

/// A failed completion's status and vendor's code, in words.
pub(super) fn describe((status, vendor): (ibv_wc_status::Type, u32)) -> String {
    // SAFETY: every number has a static string.
    let words = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(status)) }.to_string_lossy();
    let meaning = match status {
        ibv_wc_status::IBV_WC_RETRY_EXC_ERR => {
            ": the other end does not answer, so it is gone, a link is down, there is no route \
             between these GIDs, or NCCL_IB_TIMEOUT is too short"
        }
        ibv_wc_status::IBV_WC_LOC_QP_OP_ERR | ibv_wc_status::IBV_WC_WR_FLUSH_ERR => {
            ": the queue pair has stopped, as it does when its port goes down"
        }
        ibv_wc_status::IBV_WC_REM_ACCESS_ERR => ": the other end refused access to its memory",
        _ => "",
    };
    format!("{words} (status {status}, vendor error {vendor:#x}){meaning}")
}
