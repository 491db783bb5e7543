//! What the processes that share an address vector have inserted, in one order for all.
//!
//! It is a file that only grows, by whole records. Each process inserts those into a vector of its own, where an address
//! that comes twice keeps its first index. So no lock is needed, and a process that is killed leaves nothing half done.

use std::io::{ErrorKind as Io, Write};
use std::os::unix::fs::FileExt;

use ferrofab_core::{Address, Error, ErrorKind, Result};
use ferrofab_os::internal::NamedFile;

/// A length and the bytes of an address. It divides a page, so that a write is never cut.
const RECORD: usize = 64;

pub(crate) struct Roster {
    shared: NamedFile,
    /// How much of it has been read.
    position: u64,
}

impl Roster {
    pub(crate) fn open(name: &str, create: bool) -> Result<Self> {
        // Another layout takes another version here.
        let file = format!("vector1-{}", &blake3::hash(name.as_bytes()).to_hex()[..32]);
        let shared = NamedFile::open(&file, create).map_err(|error| match error.kind() {
            Io::NotFound if error.raw_os_error().is_none() => Error::new(
                ErrorKind::InvalidArgument,
                format!("no process has an address vector named {name:?}"),
            ),
            _ => Error::os(format_args!("opening the shared address vector {name:?}"), error),
        })?;
        Ok(Self { shared, position: 0 })
    }

    pub(crate) fn append(&mut self, address: &Address) -> Result<()> {
        let (bytes, mut record) = (address.to_bytes(), [0; RECORD]);
        let too_long = || Error::new(ErrorKind::TooLarge, format!("{address} is too long to be shared"));
        record.get_mut(1..=bytes.len()).ok_or_else(too_long)?.copy_from_slice(&bytes);
        record[0] = bytes.len() as u8;
        self.shared.file.write_all(&record).map_err(|error| Error::os("sharing an address", error))
    }

    /// The addresses that have come since the last call.
    pub(crate) fn news(&mut self) -> Vec<Address> {
        let (mut news, mut page) = (Vec::new(), [0; 4096]);
        while let Ok(len @ RECORD..) = self.shared.file.read_at(&mut page, self.position) {
            for record in page[..len].chunks_exact(RECORD) {
                news.extend(
                    record.get(1..=record[0].into()).and_then(|bytes| Address::from_bytes(bytes).ok()),
                );
                self.position += RECORD as u64;
            }
        }
        news
    }
}
