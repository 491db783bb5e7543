//! A window's contents, moved for its lifetime into memory that peers on this host can map.

use ferrofab_core::{Memory, WindowDescriptor};

use crate::{SharedWindow, Transport};

/// From this size on, the program's own pages go back to the system meanwhile. Getting them again would cost a small
/// window more than its transfers.
const LARGE: usize = 4 << 20;

pub(super) struct Moved {
    place: Box<dyn SharedWindow>,
    original: Memory,
}

impl Moved {
    /// Moves the contents if the transport can share them, and leaves `memory` standing for their new place.
    ///
    /// # Safety
    ///
    /// `memory` is one range that is owned and writable. It is not used after the result has gone.
    pub(super) unsafe fn new(
        transport: &mut impl Transport,
        memory: &mut Memory,
        descriptor: &WindowDescriptor,
    ) -> Option<Self> {
        let mut place = transport.local()?.share(descriptor)?;
        let len = memory.len();
        // SAFETY: the place has the window's length and outlasts the raw memory, and the original's bytes are ours alone.
        let original = unsafe {
            place.as_ptr().copy_from_nonoverlapping(memory.as_ptr(), len);
            if len >= LARGE {
                ferrofab_os::internal::release_pages(memory.as_ptr(), len);
            }
            std::mem::replace(memory, Memory::raw(place.as_ptr(), len, None))
        };
        place.open();
        Some(Self { place, original })
    }

    /// Keeps peers out, and gives the program's memory back, with the contents if they are `wanted`.
    pub(super) fn back(mut self, wanted: bool) -> Memory {
        self.place.close();
        if wanted {
            // SAFETY: both have that length, and the original is writable.
            unsafe {
                self.original.as_ptr().copy_from_nonoverlapping(self.place.as_ptr(), self.original.len())
            };
        }
        self.original
    }
}
