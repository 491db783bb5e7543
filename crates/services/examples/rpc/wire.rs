//! A call or a reply is one message: a header, and the payload vectors that it describes.

use ferrofab::{Memory, SharedBuffer};

/// The longest message.
pub const MAX_MESSAGE: usize = 16 << 10;
const VERSION: u32 = 1;

/// The version, the call's number, the number of vectors and each one's length, all in 32 bits, and then the
/// vectors. They are gathered from where they are.
pub fn encode(call: u32, vectors: Vec<SharedBuffer>) -> Memory {
    let words =
        [VERSION, call, vectors.len() as u32].into_iter().chain(vectors.iter().map(|each| each.len() as u32));
    let header: Vec<u8> = words.flat_map(u32::to_le_bytes).collect();
    [header.into()].into_iter().chain(vectors).collect()
}

/// The call's number and its vectors, which share the message's bytes. `None` if it is malformed.
pub fn decode(message: &SharedBuffer) -> Option<(u32, Vec<SharedBuffer>)> {
    let word = |index: usize| Some(u32::from_le_bytes(*message.get(4 * index..)?.first_chunk()?));
    let count = word(2).filter(|count| *count <= 16 && word(0) == Some(VERSION))? as usize;
    let mut start = 4 * (3 + count);
    let vector = |index| {
        let range = start..start + word(3 + index)? as usize;
        start = range.end;
        (range.end <= message.len()).then(|| message.slice(range))
    };
    Some((word(1)?, (0..count).map(vector).collect::<Option<_>>()?))
}
