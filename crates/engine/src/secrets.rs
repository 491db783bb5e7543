//! Bytes that no peer can predict: nonces, incarnations and window keys.

pub(crate) struct Secrets {
    seed: [u8; 32],
    drawn: u64,
}

impl Secrets {
    pub(crate) fn new(seed: [u8; 32]) -> Self {
        Self { seed, drawn: 0 }
    }

    pub(crate) fn draw<const N: usize>(&mut self) -> [u8; N] {
        self.drawn += 1;
        let mut bytes = [0; N];
        let mut hasher = blake3::Hasher::new_keyed(&self.seed);
        hasher.update(&self.drawn.to_le_bytes()).finalize_xof().fill(&mut bytes);
        bytes
    }
}
