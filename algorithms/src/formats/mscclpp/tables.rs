//! The lists through which an operation's ids lead to channels and buffers.

use super::json::{Field, Object};
use super::plan::{ChannelType, Counter};
use crate::ir::{Buffer, Rank, Refusal};

/// What the ids of a GPU, or of one of its blocks, stand for. The arrays go by [`ChannelType`].
#[derive(Default)]
pub struct Tables<'a> {
    /// The counter that each channel signals.
    pub channels: [Vec<Counter>; 2],
    pub switches: Vec<&'a Switch>,
    pub buffers: [Vec<(Rank, Buffer)>; 2],
}

impl Tables<'_> {
    pub fn longest(&self) -> usize {
        let lengths = (self.channels.iter().map(Vec::len)).chain(self.buffers.iter().map(Vec::len));
        lengths.fold(self.switches.len(), usize::max)
    }
}

pub struct Switch {
    pub buffer: Buffer,
    pub ranks: Vec<Rank>,
}

pub fn channel_type(field: &Field) -> Result<ChannelType, Refusal> {
    field.one_of(&ChannelType::ALL, ChannelType::name)
}

/// The channel type of something that has one peer.
pub fn peer_channel_type(field: &Field) -> Result<ChannelType, Refusal> {
    field.one_of(&ChannelType::ALL[..2], ChannelType::name)
}

pub fn block_tables<'a>(
    block: &mut Object,
    gpu: &Tables<'a>,
    buffers: &[(Rank, Buffer)],
) -> Result<Tables<'a>, Refusal> {
    let mut tables = Tables::default();
    for entry in block.get("channels")?.list()? {
        let mut entry = entry.object()?;
        let kind = channel_type(&entry.get("channel_type")?)?;
        let what = format!("the GPU's {} channels", kind.name());
        for id in entry.get("channel_ids")?.list()? {
            match gpu.channels.get(kind as usize) {
                Some(all) => tables.channels[kind as usize].push(*id.index_in(all, &what)?),
                None => tables.switches.push(*id.index_in(&gpu.switches, &what)?),
            }
        }
        entry.finish(&["buff"]);
    }
    for entry in block.items("remote_buffer_refs")? {
        let mut entry = entry.object()?;
        let kind = peer_channel_type(&entry.get("access_channel_type")?)?;
        for id in entry.get("remote_buffer_ids")?.list()? {
            tables.buffers[kind as usize].push(*id.index_in(buffers, "the GPU's remote_buffers")?);
        }
        entry.finish(&[]);
    }
    Ok(tables)
}
