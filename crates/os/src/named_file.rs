//! A file in memory that one user's processes find by a name, and that goes with the last of them, however they end.
//!
//! Each holder binds an abstract socket whose name says where in `/proc` it has the file. Another such socket is the lock
//! under which the first holder makes it.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, Mode, OFlags, fchmod, fcntl_setfl, memfd_create};
use rustix::process::geteuid;

use crate::fork::CloseOnFork;

/// How long the others may keep the lock, and how long a holder may take to go.
const PATIENCE: Duration = Duration::from_secs(60);
const GOING: Duration = Duration::from_secs(1);
/// The kernel's list skips a line when a socket closes while it is read, so one look does not prove that there is no holder.
const LOOKS: usize = 4;

/// One holder of such a file. Writes append, each in one piece.
pub struct NamedFile {
    /// Declared first, so that nobody is sent to a descriptor that has closed.
    _notice: CloseOnFork<UnixDatagram>,
    /// The file.
    pub file: File,
}

fn bind(name: &str) -> io::Result<CloseOnFork<UnixDatagram>> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?).map(CloseOnFork::new)
}

fn lock(name: &str) -> io::Result<CloseOnFork<UnixDatagram>> {
    let start = Instant::now();
    loop {
        match bind(name) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && start.elapsed() < PATIENCE => {
                std::thread::sleep(Duration::from_millis(1));
            }
            outcome => return outcome,
        }
    }
}

impl NamedFile {
    /// `name` is at most 64 letters, digits and dashes. Without `create`, a file that nobody holds is `NotFound`.
    pub fn open(name: &str, create: bool) -> io::Result<Self> {
        let name = format!("ferrofab/{}/{name}", geteuid().as_raw());
        let _lock = lock(&name)?;
        let start = Instant::now();
        loop {
            match Self::try_open(&name, create) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && start.elapsed() < GOING => {
                    std::thread::yield_now();
                }
                outcome => return outcome?.ok_or(io::ErrorKind::NotFound.into()),
            }
        }
    }

    fn try_open(name: &str, create: bool) -> io::Result<Option<Self>> {
        let file = match (0..LOOKS).find_map(|_| find(name).transpose()).transpose()? {
            Some(file) => file,
            None if create => {
                let file = memfd_create(name, MemfdFlags::CLOEXEC)?;
                fchmod(&file, Mode::RUSR | Mode::WUSR)?;
                fcntl_setfl(&file, OFlags::APPEND)?;
                file.into()
            }
            None => return Ok(None),
        };
        let _notice = bind(&format!("{name}/{}/fd/{}", std::process::id(), file.as_raw_fd()))?;
        Ok(Some(Self { _notice, file }))
    }
}

/// The file as a holder has it. It fails if there are holders, and none can be reached.
fn find(name: &str) -> io::Result<Option<File>> {
    let (sockets, prefix) = (fs::read("/proc/thread-self/net/unix")?, format!(" @{name}/"));
    let mut outcome = Ok(None);
    for (_, place) in String::from_utf8_lossy(&sockets).lines().filter_map(|line| line.split_once(&prefix)) {
        outcome = open_at(name, place).map(Some);
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

/// Anybody can bind a name, so this takes nothing on its word.
fn open_at(name: &str, place: &str) -> io::Result<File> {
    let foreign = || io::Error::other("its holders are another user's, or in another PID namespace");
    let path = File::from(rustix::fs::open(
        format!("/proc/{place}"),
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
    )?);
    let own = format!("/proc/self/fd/{}", path.as_raw_fd());
    let is_it = fs::read_link(&own)?.as_os_str() == format!("/memfd:{name} (deleted)").as_str();
    if !is_it || path.metadata()?.uid() != geteuid().as_raw() {
        return Err(foreign());
    }
    OpenOptions::new().read(true).append(true).open(own)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn the_file_outlives_its_maker_and_goes_with_its_last_holder() {
        let name = format!("test-{}", std::process::id());
        let missing = || NamedFile::open(&name, false).err().map(|error| error.kind());
        assert_eq!(missing(), Some(io::ErrorKind::NotFound));
        let [mut first, mut second] = [true, false].map(|create| NamedFile::open(&name, create).unwrap());
        first.file.write_all(b"a").unwrap();
        second.file.write_all(b"b").unwrap();
        drop(first);
        let mut bytes = [0; 2];
        NamedFile::open(&name, true).unwrap().file.read_exact_at(&mut bytes, 0).unwrap();
        assert_eq!(&bytes, b"ab");
        drop(second);
        assert_eq!(missing(), Some(io::ErrorKind::NotFound));
    }
}
