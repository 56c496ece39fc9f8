//! The system calls that `std` lacks. None of them waits.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::time::Duration;

fn checked(result: i32) -> io::Result<i32> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

pub fn user_id() -> u32 {
    // SAFETY: it takes no arguments and cannot fail.
    unsafe { libc::geteuid() }
}

/// Milliseconds on a clock that all processes share and nobody sets.
pub fn now() -> u64 {
    // SAFETY: `timespec` is plain integers.
    let mut time: libc::timespec = unsafe { std::mem::zeroed() };
    // SAFETY: `time` is valid for the write.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32).as_millis() as u64
}

pub fn open_in(folder: &File, name: &str, flags: i32) -> io::Result<File> {
    let name = CString::new(name)?;
    let flags = flags | libc::O_CLOEXEC | libc::O_NOFOLLOW | libc::O_NONBLOCK;
    // SAFETY: the descriptor is open and `name` ends in a zero.
    let file = checked(unsafe { libc::openat(folder.as_raw_fd(), name.as_ptr(), flags, 0o600) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(file) })
}

pub fn remove_in(folder: &File, name: &str) -> io::Result<()> {
    let name = CString::new(name)?;
    // SAFETY: the descriptor is open and `name` ends in a zero.
    checked(unsafe { libc::unlinkat(folder.as_raw_fd(), name.as_ptr(), 0) }).map(drop)
}

fn lock_call(file: &File, command: i32, kind: i32, bytes: Range<u64>) -> io::Result<libc::flock> {
    // SAFETY: `flock` is plain integers.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind as _;
    lock.l_start = bytes.start as _;
    lock.l_len = (bytes.end - bytes.start) as _;
    // SAFETY: the descriptor is open, and the lock commands read and write one `flock`.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) })?;
    Ok(lock)
}

pub fn lock_shared(file: &File, bytes: Range<u64>) -> io::Result<()> {
    lock_call(file, libc::F_OFD_SETLK, libc::F_RDLCK, bytes).map(drop)
}

pub fn unlock(file: &File, bytes: Range<u64>) -> io::Result<()> {
    lock_call(file, libc::F_OFD_SETLK, libc::F_UNLCK, bytes).map(drop)
}

/// One of the locks that others hold within `bytes`, in no particular order.
pub fn find_lock(file: &File, bytes: Range<u64>) -> io::Result<Option<Range<u64>>> {
    let lock = lock_call(file, libc::F_OFD_GETLK, libc::F_WRLCK, bytes.clone())?;
    let start = lock.l_start as u64;
    let end = if lock.l_len == 0 {
        u64::MAX
    } else {
        start + lock.l_len as u64
    };
    let is_locked = i32::from(lock.l_type) != libc::F_UNLCK;
    Ok(is_locked.then(|| start.max(bytes.start)..end.min(bytes.end)))
}
