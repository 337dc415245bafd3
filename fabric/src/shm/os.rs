//! Open-file-description locks, and passing a file over a Unix socket.
//!
//! Safety argument: the one raw call hands the kernel a descriptor that is borrowed for the call, and
//! a pointer to a local that outlives it.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::fork;

/// Opens `file` anew, as a description that shares no locks with it or with a forked child.
pub fn reopen(file: &File) -> io::Result<File> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    fork::withheld(|| File::options().read(true).write(true).open(path))
}

/// Locks one byte for as long as any descriptor or mapping of this description lasts. Returns
/// false if another description has it locked.
pub fn try_lock(file: &File, byte: u64) -> io::Result<bool> {
    match lock_call(file, libc::F_OFD_SETLK, byte..byte + 1) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
            Ok(false)
        }
        locked => locked.map(|_| true),
    }
}

/// Whether another description has any of `bytes` locked.
pub fn is_locked(file: &File, bytes: Range<u64>) -> io::Result<bool> {
    Ok(i32::from(lock_call(file, libc::F_OFD_GETLK, bytes)?.l_type) != libc::F_UNLCK)
}

#[allow(unsafe_code, reason = "rustix has no open-file-description locks")]
fn lock_call(file: &File, command: libc::c_int, bytes: Range<u64>) -> io::Result<libc::flock> {
    // SAFETY: `flock` is plain integers.
    let mut lock: libc::flock = unsafe { mem::zeroed() };
    lock.l_type = libc::F_WRLCK as _;
    lock.l_start = bytes.start as _;
    lock.l_len = (bytes.end - bytes.start) as _;
    // SAFETY: both commands take a pointer to a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        0.. => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The user that this process runs as.
pub fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Room for a control message with one descriptor.
const RIGHTS_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

/// Sends one byte that carries `file`.
pub async fn send_file(socket: &UnixStream, file: &File) -> io::Result<()> {
    let send = || {
        let (files, mut room) = ([file.as_fd()], [MaybeUninit::uninit(); RIGHTS_BYTES]);
        let mut rights = SendAncillaryBuffer::new(&mut room);
        rights.push(SendAncillaryMessage::ScmRights(&files));
        Ok(sendmsg(socket, &[IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL)?)
    };
    socket.async_io(Interest::WRITABLE, send).await.map(drop)
}

/// Receives what [`send_file`] sent. No forked child gets it.
pub async fn receive_file(socket: &UnixStream) -> io::Result<File> {
    let take = || {
        let (mut byte, mut room) = ([0], [MaybeUninit::uninit(); RIGHTS_BYTES]);
        let mut rights = RecvAncillaryBuffer::new(&mut room);
        let into = &mut [IoSliceMut::new(&mut byte)];
        if recvmsg(socket, into, &mut rights, RecvFlags::CMSG_CLOEXEC)?.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let file = rights.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        file.map(File::from).ok_or_else(|| {
            io::Error::other("the pool's descriptor did not arrive; raise `ulimit -n`")
        })
    };
    socket.async_io(Interest::READABLE, || fork::withheld(take)).await
}
