//! Messages on an accepted connection: a length, then that much JSON.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_MESSAGE_BYTES: usize = 1 << 20;

fn check(length: usize) -> io::Result<usize> {
    match length <= MAX_MESSAGE_BYTES {
        true => Ok(length),
        false => Err(io::Error::new(
            io::ErrorKind::InvalidData,
            format!("a message of {length} bytes is above the limit of {MAX_MESSAGE_BYTES}"),
        )),
    }
}

pub(crate) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let text = serde_json::to_vec(message)?;
    Ok([&(check(text.len())? as u32).to_le_bytes(), &text[..]].concat())
}

pub(crate) fn send(mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&encode(message)?)
}

pub(crate) fn receive<T: DeserializeOwned>(mut stream: impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut text = vec![0; check(u32::from_le_bytes(length) as usize)?];
    stream.read_exact(&mut text)?;
    Ok(serde_json::from_slice(&text)?)
}
