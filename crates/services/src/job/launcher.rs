//! Who started this process, and the little that ranks tell each other through it.

use std::env;
use std::net::TcpStream;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferrofab::{Address, Error, ErrorKind, Result};

use super::pmi::Pmi;
use super::pmix::Pmix;
use super::roster::{Roster, draw_key, hex, unhex};
use super::store::Store;

/// Starts each name in the launcher's store. The number is the version of the values, and of the mesh's messages.
const PREFIX: &str = "ferrofab-1-";
/// In place of the address of a rank that has none.
const FAILED: &str = "failed";

/// Set to the size of the job, whether or not the launcher can be reached.
const SLURM_SIZE: &str = "SLURM_STEP_NUM_TASKS";
const OPEN_MPI_SIZE: &str = "OMPI_COMM_WORLD_SIZE";

const ADVICE: &str =
    "use `srun --mpi=pmi2`, `srun --mpi=pmix` or an MPI's mpiexec, and pass their variables on";

/// With no launcher, a job of one.
pub struct Launcher(Option<Box<dyn Store>>);

/// How the launcher is reached.
enum Way {
    Descriptor(i32),
    Port(String),
    Pmix,
}

impl Way {
    /// There is none for a job of one.
    fn find() -> Result<Option<Self>> {
        if let Some(descriptor) = variable("PMI_FD")? {
            return Ok(Some(Self::Descriptor(descriptor)));
        }
        if let Some(port) = variable("PMI_PORT")? {
            return Ok(Some(Self::Port(port)));
        }
        let Some(namespace) = variable::<String>("PMIX_NAMESPACE")? else {
            return check_alone().map(|()| None);
        };
        // One rank needs no library. Either launcher may have been started by the other, whose variables remain.
        let size = variable::<u32>(if namespace.starts_with("slurm.") { SLURM_SIZE } else { OPEN_MPI_SIZE })?;
        Ok((size != Some(1)).then_some(Self::Pmix))
    }

    fn connect(self, timeout: Duration) -> Result<Box<dyn Store>> {
        Ok(match self {
            Self::Descriptor(descriptor) => {
                let socket = ferrofab_os::internal::inherited_socket(descriptor).map_err(|error| {
                    Error::os(format_args!("PMI_FD names descriptor {descriptor}"), error)
                        .advise("whatever stands between the launcher and this program must leave it open")
                })?;
                Box::new(Pmi::inherited(
                    socket.into(),
                    required("PMI_RANK")?,
                    required("PMI_SIZE")?,
                    timeout,
                )?)
            }
            Self::Port(port) => {
                let socket = TcpStream::connect(&port)
                    .map_err(|error| Error::os(format_args!("connecting to PMI_PORT {port:?}"), error))?;
                Box::new(Pmi::dialled(socket, required("PMI_ID")?, timeout)?)
            }
            Self::Pmix => Box::new(Pmix::connect(timeout)?),
        })
    }
}

impl Launcher {
    pub fn find(timeout: Duration) -> Result<Self> {
        static JOINED: AtomicBool = AtomicBool::new(false);
        let Some(way) = Way::find()? else { return Ok(Self(None)) };
        if JOINED.swap(true, Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::WrongState, "a process can join its launcher's job only once"));
        }
        let store = way.connect(timeout)?;
        if store.rank() >= store.size() {
            let why = format!("the launcher made this rank {} of {}", store.rank(), store.size());
            return Err(Error::new(ErrorKind::InvalidArgument, why));
        }
        Ok(Self(Some(store)))
    }

    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |store| store.rank() as usize)
    }

    pub fn size(&self) -> usize {
        self.0.as_ref().map_or(1, |store| store.size() as usize)
    }

    pub fn finish(&mut self) -> Result<()> {
        self.0.as_mut().map_or(Ok(()), |store| store.finalize())
    }
}

impl Roster for Launcher {
    fn share_key(&mut self) -> Result<String> {
        let drawn = hex(&draw_key()?);
        let Some(store) = &mut self.0 else { return Ok(drawn) };
        let name = format!("{PREFIX}key");
        if store.rank() == 0 {
            store.put(&name, &drawn)?;
        }
        store.barrier()?;
        store.get(0, &name)
    }

    fn share_address(&mut self, address: Option<&Address>) -> Result<()> {
        let Some(store) = &mut self.0 else { return Ok(()) };
        store.put(
            &format!("{PREFIX}{}", store.rank()),
            &address.map_or(FAILED.into(), |it| hex(&it.to_bytes())),
        )?;
        store.barrier()
    }

    fn address_of(&mut self, rank: usize) -> Result<Address> {
        let text =
            self.0.as_mut().map(|store| store.get(rank as u32, &format!("{PREFIX}{rank}"))).transpose()?;
        let bytes = text.as_deref().and_then(unhex);
        Address::from_bytes(&bytes.ok_or(Error::new(ErrorKind::Unreachable, "it could not open its fabric"))?)
    }
}

/// Under a launcher that cannot be reached, each process would otherwise run as a job of one, and seem to succeed.
fn check_alone() -> Result<()> {
    for (name, alone) in [("PMI_SIZE", 1), ("PMI_RANK", 0)] {
        if let Some(value) = variable::<u32>(name)?.filter(|value| *value > alone) {
            let why =
                format!("{name} is {value}, but neither PMI_FD nor PMI_PORT leads to the job's launcher");
            return Err(Error::new(ErrorKind::Unsupported, why)
                .advise(format_args!("{ADVICE}; to run alone, unset {name}")));
        }
    }
    let sizes = [variable::<u32>(SLURM_SIZE)?, variable(OPEN_MPI_SIZE)?];
    let name = match sizes.iter().position(|size| *size > Some(1)) {
        Some(index) => [SLURM_SIZE, OPEN_MPI_SIZE][index],
        None if sizes == [None; 2] && variable::<u32>("PMIX_RANK")?.is_some() => "PMIX_RANK",
        None => return Ok(()),
    };
    let why =
        format!("{name} says that this is one rank of a job, but its launcher offers neither PMI nor PMIx");
    Err(Error::new(ErrorKind::Unsupported, why).advise(ADVICE))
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
