//! The little that ranks must tell each other before the fabric can carry anything.

use ferrofab::{Address, Error, Result};

pub const KEY_LEN: usize = 32;

/// Every rank shares the key, and then its address.
pub trait Roster {
    /// Rank 0 draws a key, and every rank returns it.
    fn share_key(&mut self) -> Result<String>;

    /// Returns once every rank has shared its address, or said that it has none.
    fn share_address(&mut self, address: Option<&Address>) -> Result<()>;

    /// What `rank` shared.
    fn address_of(&mut self, rank: usize) -> Result<Address>;
}

pub fn draw_key() -> Result<[u8; KEY_LEN]> {
    ferrofab_os::random().map_err(|error| Error::os("drawing a job key", error))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn unhex(text: &str) -> Option<Vec<u8>> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_hex_bytes_are_read() {
        assert_eq!(hex(&[0, 0x1f, 0xff]), "001fff");
        assert_eq!(unhex("001fff"), Some(vec![0, 0x1f, 0xff]));
        for text in ["failed", "001", "0é0"] {
            assert_eq!(unhex(text), None, "{text}");
        }
    }
}
