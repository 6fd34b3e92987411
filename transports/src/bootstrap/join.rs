//! Makes a [`Bootstrap`] from an id, from a job's name, or by splitting another.

use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::fs::FileExt;

use super::interrupt::Interrupt;
use super::memfd;
use super::ranks::RankInfo;
use super::rendezvous::{Client, ID_BYTES, Id, Owner};
use super::socket::{Secret, listen};
use super::tree::Bootstrap;
use crate::{Error, refused};

impl Bootstrap {
    /// Waits until all ranks have joined with `id`.
    pub fn join(id: &Id, info: RankInfo) -> Result<Self, Error> {
        Self::join_unless(id, info, Interrupt::default())
    }

    /// As [`Self::join`]. This wait and the bootstrap's gathers end at `interrupt`.
    pub fn join_unless(id: &Id, info: RankInfo, interrupt: Interrupt) -> Result<Self, Error> {
        Self::finish(Client::begin(id, info, interrupt)?)
    }

    fn finish(client: Client) -> Result<Self, Error> {
        let (info, secret, interrupt) = (client.info, client.id.secret, client.interrupt.clone());
        let (listener, neighbours) = client.finish()?;
        Self::connect(info, secret, listener, neighbours, interrupt)
    }

    /// Joins the processes of this user and node that call their job by the same name.
    pub fn join_job(job: &[u8], info: RankInfo) -> Result<Self, Error> {
        // The secret only tells jobs apart. The socket's check of the user keeps strangers out.
        let secret =
            Secret::from_token(&[&nix::unistd::geteuid().as_raw().to_le_bytes(), job].concat());
        if info.rank == 0 {
            let id = Id::serve_at(Ipv4Addr::LOCALHOST.into(), Owner::Rank0, info.timeout)?;
            // Rank 0 connects first, since the others may take all descriptors.
            let client = Client::begin(&id, info, Interrupt::default())?;
            let mut file = memfd::create(ID_BYTES as u64)?;
            (file.write_all(&id.to_bytes())).map_err(refused("store the job's id"))?;
            // If descriptors run out, the rendezvous says so.
            let _server = memfd::serve(secret, file, drop)?;
            return Self::finish(client);
        }
        let mut bytes = [0; ID_BYTES];
        let file = memfd::fetch(
            (0, secret),
            info,
            info.timeout,
            Some(ID_BYTES as u64),
            &|| false,
        )?;
        (file.read_exact_at(&mut bytes, 0)).map_err(refused("read the job's id"))?;
        Self::join(&Id::from_bytes(&bytes)?, info)
    }

    /// Joins the ranks that give the same `colour`, in order of `key` and then of rank.
    ///
    /// The wait for this bootstrap's ranks ends once it `is_aborted`, and later ones at `interrupt`.
    pub fn split(
        &self,
        colour: Option<u32>,
        key: i32,
        is_aborted: &dyn Fn() -> bool,
        interrupt: Interrupt,
    ) -> Result<Option<Self>, Error> {
        let (listener, address) = listen((self.ip, 0).into())?;
        let own = (colour, key, address, Secret::random()?);
        let all = self.gather_unless(is_aborted, "to split", &own)?;
        if colour.is_none() {
            return Ok(None);
        }
        let mut members: Vec<_> = (0..all.len())
            .filter(|&rank| all[rank].0 == colour)
            .collect();
        members.sort_by_key(|&rank| all[rank].1);
        let (info, neighbours) = self.info().among(&members, |rank| all[rank].2);
        Self::connect(info, all[members[0]].3, listener, neighbours, interrupt).map(Some)
    }
}
