//! Asks the kernel how many bytes in a pipe or a socket the other end has yet to read.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use nix::libc::{FIONREAD, TIOCOUTQ, c_int};

nix::ioctl_read_bad!(ask_pipe, FIONREAD, c_int);
nix::ioctl_read_bad!(ask_socket, TIOCOUTQ, c_int);

pub fn in_pipe(pipe: BorrowedFd<'_>) -> u32 {
    ask(ask_pipe, pipe)
}

/// The count includes the kernel's overhead, so it may be too high and is never too low.
pub fn in_socket(socket: BorrowedFd<'_>) -> u32 {
    ask(ask_socket, socket)
}

fn ask(request: unsafe fn(RawFd, *mut c_int) -> nix::Result<c_int>, fd: BorrowedFd<'_>) -> u32 {
    let mut bytes = 0;
    // SAFETY: the descriptor is open, and both requests write one `int`.
    let _zero_if_unsupported = unsafe { request(fd.as_raw_fd(), &raw mut bytes) };
    bytes.unsigned_abs()
}
