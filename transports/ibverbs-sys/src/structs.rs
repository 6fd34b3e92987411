//! The structs of verbs.h. Those that the library allocates stop at the last field in use.

use std::ffi::{c_int, c_uint, c_void};

use crate::constants::*;

macro_rules! opaque {
    ($($name:ident),*) => {$(
        #[repr(C)]
        pub struct $name([u8; 0]);
    )*};
}

opaque!(ibv_device, ibv_pd, ibv_srq, _compat_ibv_port_attr);

/// Structs that C code would start with all bytes zero.
macro_rules! plain {
    ($($kind:ident $name:ident { $($visibility:vis $field:ident: $type:ty),* $(,)? })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub $kind $name { $($visibility $field: $type),* }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: every field is a number, a raw pointer or an optional function.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}

type Post<Request> = unsafe extern "C" fn(*mut ibv_qp, *mut Request, *mut *mut Request) -> c_int;

plain! {
    struct ibv_context { pub device: *mut ibv_device, pub ops: ibv_context_ops, pub cmd_fd: c_int, pub async_fd: c_int }
    struct ibv_context_ops {
        _before: [usize; 11],
        pub poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        pub req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _between: [usize; 12],
        pub post_send: Option<Post<ibv_send_wr>>,
        pub post_recv: Option<Post<ibv_recv_wr>>,
        _after: [usize; 5],
    }
    struct ibv_comp_channel { pub context: *mut ibv_context, pub fd: c_int }
    struct ibv_cq { pub context: *mut ibv_context, _channel: usize, pub cq_context: *mut c_void }
    struct ibv_qp {
        pub context: *mut ibv_context,
        _before: [usize; 2],
        pub send_cq: *mut ibv_cq,
        _after: [usize; 2],
        _handle: u32,
        pub qp_num: u32,
    }
    struct ibv_mr { _before: [usize; 4], _handle: u32, pub lkey: u32, pub rkey: u32 }

    union Element { pub cq: *mut ibv_cq, pub qp: *mut ibv_qp, pub port_num: c_int }
    struct ibv_async_event { pub element: Element, pub event_type: ibv_event_type::Type }

    union ibv_gid { pub raw: [u8; 16], _aligned: [u64; 2] }
    struct ibv_gid_entry {
        pub gid: ibv_gid,
        pub gid_index: u32,
        pub port_num: u32,
        pub gid_type: u32,
        pub ndev_ifindex: u32,
    }
    struct ibv_port_attr {
        pub state: ibv_port_state::Type,
        pub max_mtu: ibv_mtu,
        pub active_mtu: ibv_mtu,
        pub gid_tbl_len: c_int,
        _capabilities_and_counters: [u32; 4],
        pub pkey_tbl_len: u16,
        pub lid: u16,
        pub sm_lid: u16,
        _subnet: [u8; 5],
        pub active_width: u8,
        pub active_speed: u8,
        pub phys_state: u8,
        pub link_layer: u8,
        pub flags: u8,
        pub port_cap_flags2: u16,
        pub active_speed_ex: u32,
    }

    struct ibv_qp_cap {
        pub max_send_wr: u32,
        pub max_recv_wr: u32,
        pub max_send_sge: u32,
        pub max_recv_sge: u32,
        pub max_inline_data: u32,
    }
    struct ibv_qp_init_attr {
        pub qp_context: *mut c_void,
        pub send_cq: *mut ibv_cq,
        pub recv_cq: *mut ibv_cq,
        pub srq: *mut ibv_srq,
        pub cap: ibv_qp_cap,
        pub qp_type: ibv_qp_type::Type,
        pub sq_sig_all: c_int,
    }
    struct ibv_global_route {
        pub dgid: ibv_gid,
        pub flow_label: u32,
        pub sgid_index: u8,
        pub hop_limit: u8,
        pub traffic_class: u8,
    }
    struct ibv_ah_attr {
        pub grh: ibv_global_route,
        pub dlid: u16,
        pub sl: u8,
        pub src_path_bits: u8,
        pub static_rate: u8,
        pub is_global: u8,
        pub port_num: u8,
    }
    struct ibv_qp_attr {
        pub qp_state: ibv_qp_state::Type,
        pub cur_qp_state: ibv_qp_state::Type,
        pub path_mtu: ibv_mtu,
        pub path_mig_state: c_uint,
        pub qkey: u32,
        pub rq_psn: u32,
        pub sq_psn: u32,
        pub dest_qp_num: u32,
        pub qp_access_flags: c_uint,
        pub cap: ibv_qp_cap,
        pub ah_attr: ibv_ah_attr,
        pub alt_ah_attr: ibv_ah_attr,
        pub pkey_index: u16,
        pub alt_pkey_index: u16,
        pub en_sqd_async_notify: u8,
        pub sq_draining: u8,
        pub max_rd_atomic: u8,
        pub max_dest_rd_atomic: u8,
        pub min_rnr_timer: u8,
        pub port_num: u8,
        pub timeout: u8,
        pub retry_cnt: u8,
        pub rnr_retry: u8,
        pub alt_port_num: u8,
        pub alt_timeout: u8,
        pub rate_limit: u32,
    }

    struct ibv_sge { pub addr: u64, pub length: u32, pub lkey: u32 }
    struct ibv_recv_wr {
        pub wr_id: u64,
        pub next: *mut ibv_recv_wr,
        pub sg_list: *mut ibv_sge,
        pub num_sge: c_int,
    }
    struct Rdma { pub remote_addr: u64, pub rkey: u32 }
    union Target { pub rdma: Rdma, _others: [u64; 4] }
    struct ibv_send_wr {
        pub wr_id: u64,
        pub next: *mut ibv_send_wr,
        pub sg_list: *mut ibv_sge,
        pub num_sge: c_int,
        pub opcode: ibv_wr_opcode::Type,
        pub send_flags: c_uint,
        pub __bindgen_anon_1: u32,
        pub wr: Target,
        pub qp_type: u32,
        pub __bindgen_anon_2: [u64; 6],
    }
    struct ibv_wc {
        wr_id: u64,
        status: ibv_wc_status::Type,
        _opcode: ibv_wc_opcode::Type,
        vendor_err: u32,
        byte_len: u32,
        _after: [u32; 6],
    }
}

#[allow(clippy::len_without_is_empty)]
impl ibv_wc {
    pub fn wr_id(&self) -> u64 {
        self.wr_id
    }

    pub fn len(&self) -> usize {
        self.byte_len as usize
    }

    /// The status and the vendor's code, unless the work succeeded.
    pub fn error(&self) -> Option<(ibv_wc_status::Type, u32)> {
        (self.status != ibv_wc_status::IBV_WC_SUCCESS).then_some((self.status, self.vendor_err))
    }
}

// The sizes in verbs.h, of the structs that the caller allocates.
#[cfg(target_pointer_width = "64")]
const _: () = {
    assert!(size_of::<ibv_gid_entry>() == 32 && size_of::<ibv_port_attr>() == 56);
    assert!(size_of::<ibv_qp_init_attr>() == 64 && size_of::<ibv_qp_attr>() == 144);
    assert!(size_of::<ibv_send_wr>() == 128 && size_of::<ibv_recv_wr>() == 32);
    assert!(size_of::<ibv_wc>() == 48 && size_of::<ibv_async_event>() == 16);
};
