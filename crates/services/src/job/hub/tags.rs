//! The tags on the job's own endpoint. They take 60 bits, for the libfabric providers that have no more. Notices have none.
//!
//! | bits | meaning |
//! |---|---|
//! | 33 to 59 | The group. In group 0, the tag is [`MESH`]. |
//! | 32 | Set for a collective call. |
//! | 0 to 31 | The program's tag, or the call's stamp. |

/// The tag of the mesh's messages. The first release also keeps 1 for itself.
pub const MESH: u64 = 0;

/// In a notice, in place of a group: it reports that a rank of the job is lost.
pub const JOB: u32 = 0;
pub const WORLD: u32 = 1;
pub const LAST_GROUP: u32 = (1 << 26) - 1;

/// The group in which ranks agree on the number of a new one, whose list has this digest. So a founding that has failed
/// leaves nothing that one of other ranks could take. In a notice it also stands for the subgroups with that list.
pub fn founding(digest: u64) -> u32 {
    (digest >> 38) as u32 | (LAST_GROUP + 1)
}

pub fn is_founding(group: u32) -> bool {
    group > LAST_GROUP
}

/// The bits of the program's tag, or of a stamp.
pub const LOW: u64 = u32::MAX as u64;

#[inline]
pub fn message(group: u32, tag: u32) -> u64 {
    u64::from(group) << 33 | u64::from(tag)
}

#[inline]
pub fn collective(group: u32, stamp: u32) -> u64 {
    message(group, stamp) | 1 << 32
}
