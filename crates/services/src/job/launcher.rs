//! Who started this process, and the little that ranks tell each other through it.

use std::env;
use std::net::TcpStream;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferrofab::{Address, Error, ErrorKind, Result};

use super::pmi::Pmi;
use super::roster::{Roster, draw_key, hex, unhex};

/// Starts each name in the launcher's store. The number is the version of the values, and of the mesh's messages.
const PREFIX: &str = "ferrofab-1-";
/// In place of the address of a rank that has none.
const FAILED: &str = "failed";

/// Set by launchers that do not speak PMI-1, to the size of the job.
const FOREIGN_SIZES: [&str; 2] = ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"];

/// With no launcher, a job of one.
pub struct Launcher(Option<Pmi>);

impl Launcher {
    pub fn find(timeout: Duration) -> Result<Self> {
        static JOINED: AtomicBool = AtomicBool::new(false);
        let (descriptor, port) = (variable("PMI_FD")?, variable::<String>("PMI_PORT")?);
        if descriptor.is_none() && port.is_none() {
            return check_alone().map(|()| Self(None));
        }
        if JOINED.swap(true, Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::WrongState, "a process can join its launcher's job only once"));
        }
        let pmi = if let Some(descriptor) = descriptor {
            let socket = ferrofab_os::internal::inherited_socket(descriptor).map_err(|error| {
                Error::os(format_args!("PMI_FD names descriptor {descriptor}"), error)
                    .advise("whatever stands between the launcher and this program must leave it open")
            })?;
            Pmi::inherited(socket.into(), required("PMI_RANK")?, required("PMI_SIZE")?, timeout)?
        } else {
            let port = port.unwrap_or_default();
            let socket = TcpStream::connect(&port)
                .map_err(|error| Error::os(format_args!("connecting to PMI_PORT {port:?}"), error))?;
            Pmi::dialled(socket, required("PMI_ID")?, timeout)?
        };
        Ok(Self(Some(pmi)))
    }

    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |pmi| pmi.rank as usize)
    }

    pub fn size(&self) -> usize {
        self.0.as_ref().map_or(1, |pmi| pmi.size as usize)
    }

    pub fn finish(&mut self) -> Result<()> {
        self.0.as_mut().map_or(Ok(()), Pmi::finalize)
    }
}

impl Roster for Launcher {
    fn share_key(&mut self) -> Result<String> {
        let drawn = hex(&draw_key()?);
        let Some(pmi) = &mut self.0 else { return Ok(drawn) };
        let name = format!("{PREFIX}key");
        if pmi.rank == 0 {
            pmi.put(&name, &drawn)?;
        }
        pmi.barrier()?;
        pmi.get(&name)
    }

    fn share_address(&mut self, address: Option<&Address>) -> Result<()> {
        let Some(pmi) = &mut self.0 else { return Ok(()) };
        pmi.put(&format!("{PREFIX}{}", pmi.rank), &address.map_or(FAILED.into(), |it| hex(&it.to_bytes())))?;
        pmi.barrier()
    }

    fn address_of(&mut self, rank: usize) -> Result<Address> {
        let text = self.0.as_mut().map(|pmi| pmi.get(&format!("{PREFIX}{rank}"))).transpose()?;
        let bytes = text.as_deref().and_then(unhex);
        Address::from_bytes(&bytes.ok_or(Error::new(ErrorKind::Unreachable, "it could not open its fabric"))?)
    }
}

/// Under another launcher, each process would otherwise run as a job of one, and seem to succeed.
fn check_alone() -> Result<()> {
    for (name, alone) in [("PMI_SIZE", 1), ("PMI_RANK", 0)] {
        if let Some(value) = variable::<u32>(name)?.filter(|value| *value > alone) {
            let why =
                format!("{name} is {value}, but neither PMI_FD nor PMI_PORT leads to the job's launcher");
            return Err(Error::new(ErrorKind::Unsupported, why).advise(format_args!(
                "use `srun --mpi=pmi2` or MPICH's mpiexec, and pass their variables on; to run alone, unset {name}"
            )));
        }
    }
    let sizes = [variable::<u32>(FOREIGN_SIZES[0])?, variable(FOREIGN_SIZES[1])?];
    let name = match sizes.iter().position(|size| *size > Some(1)) {
        Some(index) => FOREIGN_SIZES[index],
        None if sizes == [None; 2] && variable::<u32>("PMIX_RANK")?.is_some() => "PMIX_RANK",
        None => return Ok(()),
    };
    let why = format!("{name} says that this is one rank of a job, but its launcher offers no PMI_FD");
    Err(Error::new(ErrorKind::Unsupported, why).advise("use `srun --mpi=pmi2`, or MPICH's mpiexec"))
}

/// An empty variable counts as unset.
fn variable<T: FromStr>(name: &str) -> Result<Option<T>> {
    let text = env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_owned();
    let invalid = |_| Error::new(ErrorKind::InvalidArgument, format!("{name} is {text:?}, not a number"));
    (!text.is_empty()).then(|| text.parse().map_err(invalid)).transpose()
}

fn required(name: &str) -> Result<u32> {
    variable(name)?.ok_or(Error::new(ErrorKind::InvalidArgument, format!("the launcher did not set {name}")))
}
