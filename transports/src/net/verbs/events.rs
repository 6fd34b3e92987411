//! A device's asynchronous events. After some of them no completion ever comes.
//!
//! A port that goes down fails nothing by itself: queue pairs retry, and outlast a short outage.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use ibverbs_sys as sys;

/// Why a completion queue, or one of its queue pairs, has stopped. The queue's tag points to it.
pub(super) type Fault = OnceLock<&'static str>;

/// What a device's events have said.
#[derive(Default)]
pub(super) struct Events {
    pub(super) has_device_failed: bool,
    /// The last news of each port.
    pub(super) ports: BTreeMap<i32, &'static str>,
}

impl Events {
    /// Takes the events that have come since the last call.
    ///
    /// # Safety
    ///
    /// `context` must be open, and the tags of its completion queues must point to [`Fault`]s.
    pub(super) unsafe fn read(&mut self, context: *mut sys::ibv_context, device: &str) {
        let mut event = sys::ibv_async_event::default();
        // SAFETY: what an event names cannot be destroyed until the event is acknowledged.
        unsafe {
            while sys::ibv_get_async_event(context, &mut event) == 0 {
                self.note(&event, device);
                sys::ibv_ack_async_event(&mut event);
            }
        }
    }

    /// # Safety
    ///
    /// What `event` names must be alive.
    unsafe fn note(&mut self, event: &sys::ibv_async_event, device: &str) {
        use sys::ibv_event_type::*;
        // SAFETY: the event's type tells which field is set, and the caller keeps the object alive.
        unsafe {
            let stop = |queue: *mut sys::ibv_cq, why| {
                (*(*queue).cq_context.cast::<Fault>()).get_or_init(|| why);
            };
            let stop_pair = |why| stop((*event.element.qp).send_cq, why);
            let mut of_port = |news| {
                let port = event.element.port_num;
                log::warn!(target: "oxccl::net", "{device}:{port} {news}");
                self.ports.insert(port, news);
            };
            match event.event_type {
                IBV_EVENT_DEVICE_FATAL => self.has_device_failed = true,
                IBV_EVENT_CQ_ERR => stop(event.element.cq, "a completion queue has failed"),
                IBV_EVENT_QP_FATAL => stop_pair("a queue pair has had a fatal error"),
                IBV_EVENT_QP_REQ_ERR => stop_pair("the peer has sent an invalid request"),
                IBV_EVENT_QP_ACCESS_ERR => stop_pair("the peer was refused access to memory"),
                IBV_EVENT_PORT_ERR => of_port("has gone down"),
                IBV_EVENT_PORT_ACTIVE => of_port("has come back up"),
                IBV_EVENT_LID_CHANGE => of_port("has been given another LID"),
                IBV_EVENT_PKEY_CHANGE => of_port("has had its partition keys changed"),
                IBV_EVENT_GID_CHANGE => of_port("has had its GID table changed"),
                _ => {}
            }
        }
    }
}
