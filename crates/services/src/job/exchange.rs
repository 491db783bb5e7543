//! A roster on the caller's own all-gather.
//!
//! A share is the version, the length of the payload, and the payload, padded to a size that all ranks know.

use ferrofab::{Address, Error, ErrorKind, Result};

use super::roster::{KEY_LEN, Roster, draw_key, hex};

const VERSION: u8 = 1;
const HEADER_LEN: usize = 3;

pub struct Exchange<F> {
    size: usize,
    all_gather: F,
    addresses: Vec<Vec<u8>>,
}

impl<F: FnMut(&[u8]) -> Result<Vec<Vec<u8>>>> Exchange<F> {
    pub fn new(size: usize, all_gather: F) -> Self {
        Self { size, all_gather, addresses: Vec::new() }
    }

    /// Every rank's payload, which has `longest` bytes at most.
    fn share(&mut self, payload: &[u8], longest: usize) -> Result<Vec<Vec<u8>>> {
        let mut own = [&[VERSION][..], &(payload.len() as u16).to_le_bytes(), payload].concat();
        own.resize(HEADER_LEN + longest, 0);
        let shares = (self.all_gather)(&own)?;
        let invalid = |why| Error::new(ErrorKind::InvalidArgument, why);
        if shares.len() != self.size {
            return Err(invalid(format!(
                "the exchange gave {} shares for {} ranks",
                shares.len(),
                self.size
            )));
        }
        let read = |(rank, share): (usize, &Vec<u8>)| {
            let payload = payload_of(share).filter(|_| share.len() == own.len());
            payload.map(<[u8]>::to_vec).ok_or_else(|| {
                invalid(format!("the exchange gave {} bytes for rank {rank} that are no share", share.len()))
                    .advise("it must return each rank's bytes unchanged, and all must run one version of ferrofab")
            })
        };
        shares.iter().enumerate().map(read).collect()
    }
}

fn payload_of(share: &[u8]) -> Option<&[u8]> {
    let [VERSION, low, high, rest @ ..] = share else { return None };
    rest.get(..u16::from_le_bytes([*low, *high]).into())
}

impl<F: FnMut(&[u8]) -> Result<Vec<Vec<u8>>>> Roster for Exchange<F> {
    fn share_key(&mut self) -> Result<String> {
        Ok(hex(&self.share(&draw_key()?, KEY_LEN)?[0]))
    }

    fn share_address(&mut self, address: Option<&Address>) -> Result<()> {
        self.addresses =
            self.share(&address.map(Address::to_bytes).unwrap_or_default(), Address::MAX_BYTES)?;
        match self.addresses.iter().position(Vec::is_empty) {
            Some(rank) => {
                Err(Error::new(ErrorKind::Unreachable, format!("rank {rank} could not open its fabric")))
            }
            None => Ok(()),
        }
    }

    fn address_of(&mut self, rank: usize) -> Result<Address> {
        Address::from_bytes(&self.addresses[rank])
    }
}
