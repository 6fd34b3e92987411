//! Enumerations and flags, in the forms that the published crate gives them.

use std::ffi::c_uint;

pub type __be16 = u16;
pub type __be64 = u64;
pub type ibv_mtu = c_uint;
pub type ibv_gid_type = c_uint;

pub const IBV_GID_TYPE_IB: ibv_gid_type = 0;
pub const IBV_GID_TYPE_ROCE_V1: ibv_gid_type = 1;
pub const IBV_GID_TYPE_ROCE_V2: ibv_gid_type = 2;
pub const IBV_LINK_LAYER_ETHERNET: c_uint = 2;
pub const IBV_QPF_GRH_REQUIRED: c_uint = 1;

macro_rules! enumerations {
    ($($name:ident { $($constant:ident = $value:expr),* $(,)? })*) => {$(
        pub mod $name {
            pub type Type = std::ffi::c_uint;
            $(pub const $constant: Type = $value;)*
        }
    )*};
}

enumerations! {
    ibv_port_state { IBV_PORT_DOWN = 1, IBV_PORT_INIT = 2, IBV_PORT_ARMED = 3, IBV_PORT_ACTIVE = 4 }
    ibv_qp_type { IBV_QPT_RC = 2, IBV_QPT_UC = 3 }
    ibv_qp_state { IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3 }
    ibv_wr_opcode { IBV_WR_RDMA_WRITE = 0, IBV_WR_SEND = 2, IBV_WR_RDMA_READ = 4 }
    ibv_event_type {
        IBV_EVENT_CQ_ERR = 0,
        IBV_EVENT_QP_FATAL = 1,
        IBV_EVENT_QP_REQ_ERR = 2,
        IBV_EVENT_QP_ACCESS_ERR = 3,
        IBV_EVENT_DEVICE_FATAL = 8,
        IBV_EVENT_PORT_ACTIVE = 9,
        IBV_EVENT_PORT_ERR = 10,
        IBV_EVENT_LID_CHANGE = 11,
        IBV_EVENT_PKEY_CHANGE = 12,
        IBV_EVENT_GID_CHANGE = 18,
    }
    ibv_wc_opcode {}
    ibv_wc_status {
        IBV_WC_SUCCESS = 0,
        IBV_WC_LOC_QP_OP_ERR = 2,
        IBV_WC_WR_FLUSH_ERR = 5,
        IBV_WC_REM_ACCESS_ERR = 10,
        IBV_WC_RETRY_EXC_ERR = 12,
    }
}

macro_rules! flags {
    ($($name:ident { $($constant:ident = $bit:expr),* $(,)? })*) => {$(
        #[repr(transparent)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(pub c_uint);

        impl $name {
            $(pub const $constant: Self = Self(1 << $bit);)*
        }

        impl std::ops::BitOr for $name {
            type Output = Self;

            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }

        impl std::ops::BitOrAssign for $name {
            fn bitor_assign(&mut self, other: Self) {
                self.0 |= other.0;
            }
        }
    )*};
}

flags! {
    ibv_access_flags {
        IBV_ACCESS_LOCAL_WRITE = 0,
        IBV_ACCESS_REMOTE_WRITE = 1,
        IBV_ACCESS_REMOTE_READ = 2,
        IBV_ACCESS_REMOTE_ATOMIC = 3,
        IBV_ACCESS_RELAXED_ORDERING = 20,
    }
    ibv_send_flags { IBV_SEND_FENCE = 0, IBV_SEND_SIGNALED = 1, IBV_SEND_INLINE = 3 }
    ibv_qp_attr_mask {
        IBV_QP_STATE = 0,
        IBV_QP_ACCESS_FLAGS = 3,
        IBV_QP_PKEY_INDEX = 4,
        IBV_QP_PORT = 5,
        IBV_QP_AV = 7,
        IBV_QP_PATH_MTU = 8,
        IBV_QP_TIMEOUT = 9,
        IBV_QP_RETRY_CNT = 10,
        IBV_QP_RNR_RETRY = 11,
        IBV_QP_RQ_PSN = 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 13,
        IBV_QP_MIN_RNR_TIMER = 15,
        IBV_QP_SQ_PSN = 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 17,
        IBV_QP_DEST_QPN = 20,
    }
}
