//! Views of many blocks, and strides at the target.

use ferrofab_core::{ErrorKind, Layout, Memory, Operation};

use super::rma::{READ_WRITE, window_kinds};
use super::support::{every_path, share};
use crate::{Failure, Outcome, Side};

const GAP: u8 = 0xa5;

/// Where each of `size` bytes lies, in blocks that are `stride` apart and in order or not.
#[derive(Clone, Copy)]
struct Shape {
    block: usize,
    stride: usize,
    reversed: bool,
}

const SHAPES: [Shape; 3] = [
    Shape { block: 8, stride: 24, reversed: false },
    Shape { block: 3, stride: 4, reversed: true },
    Shape { block: 4096, stride: 5000, reversed: true },
];

impl Shape {
    fn starts(self, size: usize) -> impl Iterator<Item = usize> {
        let count = size.div_ceil(self.block);
        (0..count).map(move |nth| self.stride * if self.reversed { count - 1 - nth } else { nth })
    }

    /// `bytes` in their places, among gaps.
    fn spread(self, bytes: &[u8]) -> Vec<u8> {
        let mut whole = vec![GAP; bytes.len().div_ceil(self.block) * self.stride];
        for (start, block) in self.starts(bytes.len()).zip(bytes.chunks(self.block)) {
            whole[start..][..block.len()].copy_from_slice(block);
        }
        whole
    }

    /// A view of the blocks that `bytes` need, with them in it.
    fn view(self, bytes: &[u8]) -> Outcome<Memory> {
        let layout = match self.reversed {
            true => Layout::blocks(self.block, self.starts(bytes.len())),
            false => Layout::strided(bytes.len().div_ceil(self.block), self.block, self.stride),
        };
        Ok(Memory::from(self.spread(bytes)).with_layout(&layout).map_err(|refused| refused.fault)?)
    }

    fn check(self, view: Memory, bytes: &[u8]) -> Outcome {
        let whole =
            view.into_whole().into_vec::<u8>().or(Err(Failure::new("the whole did not come back")))?;
        ensure!(whole == self.spread(bytes), "blocks of {} differ, or their gaps do", self.block);
        Ok(())
    }
}

pub fn messages(side: &Side) -> Outcome {
    let link = side.link()?;
    every_path(&link, |size, first| {
        for (id, from) in (0..).zip(SHAPES) {
            let into = SHAPES[(id as usize + 1) % SHAPES.len()];
            let bytes = side.pattern(id).bytes(size / from.block * from.block);
            let send = || link.send(from.view(&bytes)?, &link.to().context(id));
            first.post(&link, send, || {
                link.recv(into.view(&vec![GAP; bytes.len()])?, &link.any().context(id))
            })?;
            let done = link.queue.success()?;
            ensure_eq!((done.context, done.len), (id, bytes.len()));
            if side.is_client() { from } else { into }.check(done.memory, &bytes)?;
        }
        Ok(())
    })
}

/// Each side writes a view into a column of the other's window, and reads that back into another view.
pub fn read_write(side: &Side) -> Outcome {
    let link = side.link()?;
    let column = Shape { block: 40, stride: 56, reversed: false };
    for config in window_kinds(READ_WRITE) {
        for (id, size) in (0..).zip([24, 3 * 4096]) {
            let [from, into] = if id == 0 { [SHAPES[0], SHAPES[1]] } else { [SHAPES[2], SHAPES[0]] };
            let (window, theirs) = share(side, column.spread(&vec![GAP; size]), &config)?;
            let (bytes, at) = (side.outgoing(id).bytes(size), link.at(&theirs, 0).stride(40, 56));
            link.write(from.view(&bytes)?, &at.context(1))?;
            ensure_eq!(link.queue.ended(Operation::Write, 1)?.len, size);
            link.inject_write(&bytes[..size.min(100)], &at)?;
            link.read(into.view(&vec![GAP; size])?, size, &at.context(2))?;
            into.check(link.queue.ended(Operation::Read, 2)?.memory, &bytes)?;
            ensure_err!(link.endpoint.write(bytes.clone().into(), &at.stride(8, 56)), ErrorKind::OutOfRange);
            ensure_err!(link.endpoint.write(bytes.into(), &at.stride(57, 56)), ErrorKind::InvalidArgument);
            side.barrier()?;
            column.check(window.close()?, &side.incoming(id).bytes(size))?;
        }
    }
    link.carries_on()
}
