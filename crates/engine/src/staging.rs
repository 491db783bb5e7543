//! The engine's own buffers, for unmatched payloads and for copies of injects. They are used again, so the
//! steady state allocates nothing.

const SMALLEST: usize = 64;

pub(crate) struct Staging {
    /// Spare buffers, by the logarithm of their capacity.
    spare: [Vec<Vec<u8>>; 32],
    spare_bytes: usize,
    limit: usize,
}

impl Staging {
    /// Keeps up to `limit` bytes of spare buffers.
    pub(crate) fn new(limit: usize) -> Self {
        Self { spare: Default::default(), spare_bytes: 0, limit: limit.max(1 << 20) }
    }

    /// An empty buffer with room for `len` bytes, which is at most the longest payload.
    pub(crate) fn take(&mut self, len: usize) -> Vec<u8> {
        if len == 0 {
            return Vec::new();
        }
        let capacity = len.max(SMALLEST).next_power_of_two();
        let spare = self.spare[capacity.ilog2() as usize].pop();
        spare
            .inspect(|buffer| self.spare_bytes -= buffer.capacity())
            .unwrap_or_else(|| Vec::with_capacity(capacity))
    }

    pub(crate) fn copy(&mut self, parts: &[&[u8]]) -> Vec<u8> {
        let mut buffer = self.take(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| buffer.extend_from_slice(part));
        buffer
    }

    /// Takes back a buffer from [`take`](Self::take).
    pub(crate) fn give(&mut self, mut buffer: Vec<u8>) {
        let Some(class) = buffer.capacity().checked_ilog2() else { return };
        // Make room among the other sizes, so that an old burst cannot keep today's size out for good.
        for other in (0..self.spare.len()).rev().filter(|other| *other != class as usize) {
            if self.spare_bytes + buffer.capacity() <= self.limit {
                break;
            }
            self.spare_bytes -= self.spare[other].drain(..).map(|old| old.capacity()).sum::<usize>();
        }
        if self.spare_bytes + buffer.capacity() <= self.limit {
            buffer.clear();
            self.spare_bytes += buffer.capacity();
            self.spare[class as usize].push(buffer);
        }
    }
}
