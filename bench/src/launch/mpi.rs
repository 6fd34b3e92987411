//! Carries the unique id by MPI, whose launchers name no rendezvous address.
//!
//! The launcher's own library is loaded at run time, so one binary serves Open MPI and MPICH, and
//! the build needs neither.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::launcher::{Launched, Mpi};

/// MPICH's handles are numbers, which Intel's MPI and MVAPICH share.
const MPICH_COMM_WORLD: c_int = 0x4400_0000;
const MPICH_BYTE: c_int = 0x4c00_010d;

/// Gives all processes rank 0's `bytes`. A process can do this once.
pub fn broadcast(mpi: Mpi, launched: &Launched, bytes: &mut [u8; 128]) -> Result<()> {
    let names = match mpi {
        Mpi::Open => &["libmpi.so.40"][..],
        Mpi::Mpich => &["libmpi.so.12", "libmpich.so.12"],
    };
    // SAFETY: MPI's initialisers are sound. Open MPI's components need its symbols to be global.
    let open = |name: &&str| unsafe { Library::open(Some(*name), RTLD_NOW | RTLD_GLOBAL) }.ok();
    let library = names.iter().find_map(open).with_context(|| {
        let names = names.join(" or ");
        format!("cannot load {names}: add its folder to LD_LIBRARY_PATH, or set NCCL_COMM_ID")
    })?;
    // MPI leaves threads and exit handlers behind.
    let library = Box::leak(Box::new(library));
    // SAFETY: these are each implementation's handles of MPI_COMM_WORLD and MPI_BYTE.
    unsafe {
        match mpi {
            Mpi::Open => {
                let world = *library.get::<*mut c_void>("ompi_mpi_comm_world")?;
                let byte = *library.get::<*mut c_void>("ompi_mpi_byte")?;
                run(library, [world, byte], launched, bytes)
            }
            Mpi::Mpich => run(library, [MPICH_COMM_WORLD, MPICH_BYTE], launched, bytes),
        }
    }
}

/// # Safety
///
/// `library` must be MPI, and the handles its own.
unsafe fn run<H: Copy>(
    library: &Library,
    [world, byte]: [H; 2],
    launched: &Launched,
    bytes: &mut [u8; 128],
) -> Result<()> {
    type Init = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;
    type Size<H> = unsafe extern "C" fn(H, *mut c_int) -> c_int;
    type Broadcast<H> = unsafe extern "C" fn(*mut u8, c_int, H, c_int, H) -> c_int;
    type Finalize = unsafe extern "C" fn() -> c_int;

    let mut size = 0;
    // SAFETY: the types are those of the MPI standard, and each pointer is to as much as it says.
    // Until told otherwise MPI ends the job on any error, so only MPI_Init can return one.
    unsafe {
        let status = library.get::<Init>("MPI_Init")?(null_mut(), null_mut());
        ensure!(status == 0, "MPI_Init has failed with error {status}");
        library.get::<Size<H>>("MPI_Comm_size")?(world, &mut size);
        let broadcast = library.get::<Broadcast<H>>("MPI_Bcast")?;
        broadcast(bytes.as_mut_ptr(), bytes.len() as c_int, byte, 0, world);
        library.get::<Finalize>("MPI_Finalize")?();
    }
    ensure!(
        size as usize == launched.ranks,
        "MPI counts {size} processes and the launcher {}: LD_LIBRARY_PATH must lead to the \
         launcher's own MPI",
        launched.ranks
    );
    Ok(())
}
