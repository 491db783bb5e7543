//! Reads a fuzzer's bytes as choices. Past their end, every choice is zero.

pub struct Script<'a>(pub &'a [u8]);

impl<'a> Script<'a> {
    fn take(&mut self, most: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(most.min(self.0.len()));
        self.0 = rest;
        taken
    }

    pub fn byte(&mut self) -> u8 {
        self.take(1).first().copied().unwrap_or(0)
    }

    pub fn bytes(&mut self) -> &'a [u8] {
        let len = self.byte();
        self.take(len.into())
    }

    /// Mostly a small number, or else one near a limit, or any at all.
    pub fn word(&mut self) -> u64 {
        match self.byte() {
            small @ 0..224 => small.into(),
            below @ 224..240 => u64::MAX - u64::from(below - 224),
            240..248 => {
                (1_u64 << (self.byte() % 64)).wrapping_add(u64::from(self.byte() % 3)).wrapping_sub(1)
            }
            248.. => u64::from_le_bytes(std::array::from_fn(|_| self.byte())),
        }
    }

    /// An index and a generation.
    fn token(&mut self) -> u32 {
        let byte = u32::from(self.byte());
        (byte >> 6) << 24 | byte & 15
    }

    /// A `Reply`, a `Pull` or `Data` that may well be what one of the first operations waits for.
    pub fn answer(&mut self) -> Vec<u8> {
        let (kind, len) = [(14, 0), (14, 1), (14, 4), (12, 0), (13, 4)][usize::from(self.byte() % 5)];
        let (token, wanted) = (u64::from(self.byte() % 5 + 1), self.word());
        let mut frame = [kind | 1 << 8 | len << 32, token << 32, 0, wanted].map(u64::to_le_bytes).concat();
        frame.resize(frame.len() + len as usize, 9);
        frame
    }

    /// A datagram without a seal, with anything in its fields.
    pub fn packet(&mut self) -> Vec<u8> {
        let (flags, fields) = (self.byte() % 5, [self.word(), self.word()].map(u64::to_le_bytes));
        [&[0; 16][..], b"FFDG\x01", &[flags, 0, 0], fields.as_flattened(), self.bytes()].concat()
    }

    /// A frame of version 1 whose parts fit together, with anything in its fields.
    pub fn frame(&mut self) -> Vec<u8> {
        const OFFER: u8 = 11;
        const WRITE: u8 = 15;
        const READ: u8 = 18;
        const ATOMIC: u8 = 19;
        const STRIDED: u8 = 1 << 5;
        // Zero is the first kind that follows the handshake.
        let (kind, flags) = ((self.byte() % 24 + 5) % 24, self.byte());
        let (messages, bytes, token) = (self.word() as u16, self.word() as u32, self.token());
        let has_payload = matches!(kind, 1..=4 | 10 | 13..=16 | ATOMIC) || flags > 250;
        let len = if has_payload { self.word() as u32 } else { 0 };
        let mut frame = [
            &[kind, flags][..],
            &messages.to_le_bytes(),
            [len, bytes, token].map(u32::to_le_bytes).as_flattened(),
        ]
        .concat();
        let strided = matches!(kind, WRITE | READ) && flags & STRIDED != 0;
        let words = match kind {
            OFFER => 5,
            WRITE => 4,
            READ if strided => 4,
            READ => 3,
            _ => 2,
        };
        (0..words).for_each(|_| frame.extend(self.word().to_le_bytes()));
        if strided {
            frame.extend([self.word() as u32, self.word() as u32].map(u32::to_le_bytes).as_flattened());
        } else if kind == ATOMIC {
            frame.extend([self.byte() % 20, self.byte() % 11, 0, 0, 0, 0, 0, 0]);
        }
        frame.resize(frame.len() + len.min(10_000) as usize, self.byte());
        frame
    }
}
