//! Files with several names. Each name gets a copy of its own, and removing one changes the status of the rest.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::walk::Source;
use crate::status::Status;

struct Shared {
    first: PathBuf,
    /// Whether this copy has removed one of its names.
    reduced: bool,
}

/// By device and inode.
#[derive(Default)]
pub struct HardLinks(HashMap<(u64, u64), Shared>);

impl HardLinks {
    /// Returns the name under which the same file was met before, if it was.
    pub fn meet(&mut self, source: &Source) -> Option<&Path> {
        let key = (source.status.device, source.status.inode);
        if self.0.contains_key(&key) {
            return self.0.get(&key).map(|shared| &*shared.first);
        }
        if source.status.links > 1 {
            self.0.insert(key, Shared { first: source.path(), reduced: false });
        }
        None
    }

    pub fn removed(&mut self, status: Status) {
        if let Some(shared) = self.0.get_mut(&(status.device, status.inode)) {
            shared.reduced = true;
        }
    }

    /// Whether nothing has happened to a file between `then` and `now`, but for those removals.
    pub fn is_unchanged(&self, then: Status, now: Status) -> bool {
        if self.0.get(&(now.device, now.inode)).is_some_and(|shared| shared.reduced) {
            return then == Status { changed: then.changed, links: then.links, ..now };
        }
        then == now
    }
}
