//! The news that a group has failed.
//!
//! A call may fail on only some ranks. Those make no more calls, so the rest would wait for them in their next. So each
//! rank that fails, or hears of it, tells the ranks 2^k below it. The loss of a rank also goes round the whole job in that way.

use ferrofab::{Error, ErrorKind};
use ferrofab_collective::Failure;

use super::directory::Members;
use super::operations::Operations;

const VERSION: u8 = 1;
pub const LEN: usize = 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notice {
    pub group: u32,
    /// The number of the first call that not every rank will see through.
    pub from_call: u64,
    pub failure: Failure,
}

pub fn culprit((Failure::Lost(rank) | Failure::Mismatch(rank)): Failure) -> usize {
    rank
}

pub fn error(failure: Failure) -> Error {
    match failure {
        Failure::Lost(rank) => Error::new(ErrorKind::PeerLost, format!("rank {rank} has failed")),
        Failure::Mismatch(rank) => Error::new(
            ErrorKind::WrongState,
            format!("rank {rank} and another differ in their collective calls, or in their arguments"),
        ),
    }
}

impl Notice {
    /// Tells the ranks 2^k below `rank`.
    pub fn pass_on(self, operations: &mut Operations, members: &Members, rank: usize) {
        let size = members.size();
        for distance in (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
            operations.tell(members.in_job((rank + size - distance) % size), None, &self.to_bytes());
        }
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let head = [VERSION, matches!(self.failure, Failure::Mismatch(_)).into()];
        let culprit = (culprit(self.failure) as u32).to_le_bytes();
        [&head[..], &self.group.to_le_bytes(), &culprit, &self.from_call.to_le_bytes()].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let ([VERSION, mismatch], rest) = bytes.split_first_chunk()? else { return None };
        let (group, rest) = rest.split_first_chunk()?;
        let (culprit, from_call) = rest.split_first_chunk()?;
        let failure = if *mismatch == 0 { Failure::Lost } else { Failure::Mismatch };
        Some(Self {
            group: u32::from_le_bytes(*group),
            from_call: u64::from_le_bytes(from_call.try_into().ok()?),
            failure: failure(u32::from_le_bytes(*culprit) as usize),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_bytes_keep_their_meaning() {
        let bytes = [1, 1, 2, 0, 0, 0, 5, 0, 0, 0, 9, 0, 0, 0, 0, 0, 0, 0];
        let notice = Notice { group: 2, from_call: 9, failure: Failure::Mismatch(5) };
        assert_eq!((notice.to_bytes(), Notice::from_bytes(&bytes)), (bytes.to_vec(), Some(notice)));
        assert!((0..LEN).all(|len| Notice::from_bytes(&bytes[..len]).is_none()));
    }
}
