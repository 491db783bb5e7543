//! Making many files or folders durable at once.
//!
//! `syncfs` does that in one pass over the disk, but it also waits for what others have written, and only some
//! file systems give it the meaning of `fsync`. So it is kept for large batches on those.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::thread;

/// Up to this many are synced one after the other.
const FEW: usize = 8;
/// How many calls of `fsync` wait at once, for more than that.
const THREADS: usize = 16;
/// The magic numbers of ext2 to ext4, XFS, Btrfs, F2FS and tmpfs.
const LOCAL: [u32; 5] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x0102_1994];

/// Before Linux 5.8, `syncfs` does not report a write that failed.
fn reports_errors(release: &str) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse::<u32>().ok());
    (numbers.next().flatten(), numbers.next().flatten()) >= (Some(5), Some(8))
}

/// Returns whether all that was written to its file system since `file` was opened is now durable.
fn sync_file_system(file: &File) -> bool {
    static TRUSTED: LazyLock<bool> =
        LazyLock::new(|| reports_errors(&rustix::system::uname().release().to_string_lossy()));
    *TRUSTED
        && rustix::fs::fstatfs(file).is_ok_and(|it| LOCAL.contains(&(it.f_type as u32)))
        && rustix::fs::syncfs(file).is_ok()
        // Without a journal, `syncfs` writes its last blocks after it has flushed the drive's cache.
        && file.sync_all().is_ok()
}

/// Syncs `files`, which come with their devices, the oldest first. `sync` does one. Returns the failures by index.
pub fn all(files: &[(u64, &File)], sync: fn(&File) -> io::Result<()>) -> BTreeMap<usize, io::Error> {
    let mut devices = BTreeMap::<u64, Vec<usize>>::new();
    for (index, (device, _)) in files.iter().enumerate() {
        devices.entry(*device).or_default().push(index);
    }
    // A failure of `syncfs` may be anyone's, so each file is then asked for its own.
    devices.retain(|_, indices| indices.len() <= FEW || !sync_file_system(files[indices[0]].1));
    let rest: Vec<usize> = devices.into_values().flatten().collect();

    let queue = Mutex::new(rest.iter());
    let failures = Mutex::new(BTreeMap::new());
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || {
        while let Some(&index) = next() {
            if let Err(error) = sync(files[index].1) {
                failures.lock().unwrap_or_else(PoisonError::into_inner).insert(index, error);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..rest.len().div_ceil(FEW).min(THREADS) {
            // The others do the share of one that does not start.
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    failures.into_inner().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_recent_kernel_is_trusted() {
        for (release, trusted) in [
            ("4.18.0-553.el8", false),
            ("5.7.19", false),
            ("5.8", true),
            ("5.14.0", true),
            ("6.1-rc2", true),
            ("", false),
        ] {
            assert_eq!(reports_errors(release), trusted, "{release}");
        }
    }

    #[test]
    fn each_failure_is_given_to_its_own_file() {
        let good = tempfile::tempfile().unwrap();
        // A pipe cannot be synced, alone or with its file system.
        let bad = File::from(std::os::fd::OwnedFd::from(io::pipe().unwrap().0));
        let files: Vec<_> =
            (0..60).map(|index| if index % 3 == 0 { (1, &bad) } else { (2, &good) }).collect();
        assert!(all(&files, File::sync_all).into_keys().eq((0..60).step_by(3)));
    }
}
