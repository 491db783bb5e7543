//! PMIx, which Open MPI's `mpirun` and Slurm's `pmix` plug-in speak: finding its library, and a limit on each wait.

use std::ffi::{CString, OsString};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, iter, thread};

use ferrofab::{Error, ErrorKind, Result};
use ferrofab_os::internal::{PmixClient, PmixLibrary};

use super::store::Store;

const FILE: &str = "libpmix.so.2";
const CHOICE: &str = "FERROFAB_PMIX_LIBRARY";

pub struct Pmix {
    client: PmixClient,
    size: u32,
    timeout: Duration,
}

impl Pmix {
    pub fn connect(timeout: Duration) -> Result<Self> {
        let (library, path) = load()?;
        let connect = move || library.init().and_then(|client| Ok((client, client.size()?)));
        let (client, size) = within(timeout, "PMIx_Init", connect).map_err(|error| {
            error.advise(format_args!(
                "the launcher may be gone, or {} may not suit it; {CHOICE} names another",
                path.display()
            ))
        })?;
        Ok(Self { client, size, timeout })
    }
}

impl Store for Pmix {
    fn rank(&self) -> u32 {
        self.client.rank()
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn put(&mut self, name: &str, value: &str) -> Result<()> {
        let (client, name, value) = (self.client, c_string(name)?, c_string(value)?);
        within(self.timeout, "PMIx_Put", move || client.put(&name, &value))
    }

    fn barrier(&mut self) -> Result<()> {
        let client = self.client;
        within(self.timeout, "PMIx_Fence", move || client.fence())
            .map_err(|error| error.advise("some rank has not joined the job"))
    }

    fn get(&mut self, rank: u32, name: &str) -> Result<String> {
        let (client, c_name) = (self.client, c_string(name)?);
        within(self.timeout, "PMIx_Get", move || client.get(rank, &c_name))
            .map_err(|error| error.advise(format_args!("rank {rank} may not have shared {name}")))
    }

    fn finalize(&mut self) -> Result<()> {
        let client = self.client;
        within(self.timeout, "PMIx_Finalize", move || client.finalize())
    }
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::new(ErrorKind::InvalidArgument, "PMIx takes no text with a NUL"))
}

/// Not every call takes a timeout, nor does every launcher honour one. So a call has a thread, which is left
/// behind if it takes too long.
fn within<T: Send + 'static>(
    timeout: Duration,
    name: &str,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, outcome) = mpsc::channel();
    let caller =
        thread::Builder::new().name("ferrofab-pmix".into()).spawn(move || sender.send(call()).is_ok());
    caller.map_err(|error| Error::os("starting a thread for PMIx", error))?;
    let late =
        |_| Error::new(ErrorKind::TimedOut, format!("the launcher did not answer {name} in {timeout:?}"));
    outcome.recv_timeout(timeout).map_err(late)?
}

fn load() -> Result<(PmixLibrary, OsString)> {
    let mut reasons = Vec::new();
    for path in candidates() {
        match PmixLibrary::load(&path) {
            Ok(library) => return Ok((library, path)),
            Err(why) => reasons.push(why),
        }
    }
    let why = format!("the launcher speaks PMIx, whose library cannot be loaded: {}", reasons.join("; "));
    Err(Error::new(ErrorKind::Unsupported, why)
        .advise(format_args!("install {FILE}, or name it with {CHOICE}")))
}

/// The launcher's own copy is sure to suit it, and is often in no place that the loader searches.
fn candidates() -> Vec<OsString> {
    if let Some(chosen) = env::var_os(CHOICE).filter(|path| !path.is_empty()) {
        return vec![chosen];
    }
    let mut lineage = iter::successors(Some(std::process::id()), |process| parent_of(*process));
    let in_use = lineage.find_map(|process| mapped_in(&fs::read(format!("/proc/{process}/maps")).ok()?));
    let of_open_mpi = env::var_os("OMPI_LIBDIR_LOC").map(|folder| Path::new(&folder).join(FILE));
    in_use.into_iter().chain(of_open_mpi).chain([FILE.into()]).map(PathBuf::into_os_string).collect()
}

fn parent_of(process: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
}

/// The library among a process's mappings.
fn mapped_in(maps: &[u8]) -> Option<PathBuf> {
    String::from_utf8_lossy(maps).lines().find_map(|line| {
        let path = Path::new(&line[line.find('/')?..]);
        path.file_name()?.to_str()?.starts_with(FILE).then(|| path.to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_is_told_from_its_plug_ins_and_folders() {
        let others = "1000-2000 rw-p 0 00:00 0 [heap]\n2000-3000 r--p 0 fe:00 7 /libpmix.so.2/mca_pmix.so\n";
        assert_eq!(mapped_in(others.as_bytes()), None);
        let maps = format!("{others}3000-4000 r--p 0 fe:00 8   /my mpi/libpmix.so.2.13.8\n");
        assert_eq!(mapped_in(maps.as_bytes()), Some("/my mpi/libpmix.so.2.13.8".into()));
    }

    #[test]
    fn a_call_that_never_returns_is_left_behind() {
        let (_held, never) = mpsc::channel::<()>();
        let error = within(Duration::from_millis(1), "it", move || Ok(never.recv())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    }
}
