//! A network link's memory, and the writes that keep its two ends alike.

mod call_log;
mod conn_buffers;
mod mailbox;
mod stream;
mod write;

pub(super) use call_log::{CallLogReceiver, CallLogSender};
pub(super) use conn_buffers::ConnBuffers;
pub use mailbox::MailboxView;
pub(super) use stream::{Decoder, Encoder};
pub(super) use write::RemoteWrite;
