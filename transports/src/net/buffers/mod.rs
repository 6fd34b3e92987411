//! A network link's memory, and the writes that keep its two ends alike.

mod call_log;
mod conn_buffers;
mod decoder;
mod mailbox;
mod write;

pub(super) use call_log::{CallLogReceiver, CallLogSender};
pub(super) use conn_buffers::ConnBuffers;
pub(super) use decoder::Decoder;
pub use mailbox::MailboxView;
pub(super) use write::{Header, RemoteWrite};
