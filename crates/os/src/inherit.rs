//! A socket that the parent process left open, and named in the environment.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use rustix::io::{Errno, FdFlags};

/// A copy of descriptor `number`, if that is a socket. The original stays open, but no program that this
/// process executes inherits it.
pub fn inherited_socket(number: RawFd) -> io::Result<OwnedFd> {
    if number < 0 {
        return Err(Errno::BADF.into());
    }
    // SAFETY: the parent gave this descriptor to whoever reads the variable, so nothing in the process closes
    // it. It is borrowed for this function, whose first call fails if it is not open.
    let original = unsafe { BorrowedFd::borrow_raw(number) };
    let copy = original.try_clone_to_owned()?;
    socket2::SockRef::from(&copy).r#type()?;
    rustix::io::fcntl_setfd(original, FdFlags::CLOEXEC)?;
    Ok(copy)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn only_an_open_socket_is_taken() {
        let (socket, _other) = std::os::unix::net::UnixStream::pair().unwrap();
        rustix::io::fcntl_setfd(&socket, FdFlags::empty()).unwrap();
        assert_ne!(inherited_socket(socket.as_raw_fd()).unwrap().as_raw_fd(), socket.as_raw_fd());
        assert_eq!(rustix::io::fcntl_getfd(&socket), Ok(FdFlags::CLOEXEC));
        let file = std::fs::File::open("/dev/null").unwrap();
        for (number, errno) in
            [(file.as_raw_fd(), Errno::NOTSOCK), (-1, Errno::BADF), (RawFd::MAX, Errno::BADF)]
        {
            assert_eq!(inherited_socket(number).unwrap_err().raw_os_error(), Some(errno.raw_os_error()));
        }
    }
}
