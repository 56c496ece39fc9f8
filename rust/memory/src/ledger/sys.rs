//! The system calls that `std` lacks. None of them blocks.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl, openat};
use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK, SEEK_SET, flock};
use nix::sys::stat::{Mode, UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_gettime};
use nix::unistd::{UnlinkatFlags, geteuid, unlinkat};

/// Returns the effective user id.
pub fn user_id() -> u32 {
    geteuid().as_raw()
}

/// Returns milliseconds of the monotonic clock. Unlike an `Instant`, they can go into a file.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    Duration::from(time).as_millis() as u64
}

/// Opens a file in `folder`. It follows no link, and does not wait if the file is a FIFO.
pub fn open_in(folder: &File, name: &str, flags: OFlag) -> io::Result<File> {
    let flags = flags | OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    Ok(openat(folder, name, flags, Mode::S_IRUSR | Mode::S_IWUSR)?.into())
}

/// Removes a file from `folder`.
pub fn remove_in(folder: &File, name: &str) -> io::Result<()> {
    Ok(unlinkat(folder, name, UnlinkatFlags::NoRemoveDir)?)
}

/// Sets the times of a file in `folder` to now. It follows no link.
pub fn touch_in(folder: &File, name: &str) -> io::Result<()> {
    let now = &TimeSpec::UTIME_NOW;
    Ok(utimensat(
        folder,
        name,
        now,
        now,
        UtimensatFlags::NoFollowSymlink,
    )?)
}

/// Takes a shared OFD lock on `bytes`.
pub fn lock_shared(file: &File, bytes: Range<u64>) -> io::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&lock_request(F_RDLCK, &bytes)))?;
    Ok(())
}

/// Drops this file description's OFD lock on `bytes`.
pub fn unlock(file: &File, bytes: Range<u64>) -> io::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&lock_request(F_UNLCK, &bytes)))?;
    Ok(())
}

/// Finds any one lock that another file description has within `bytes`, and clips it to them.
pub fn find_lock(file: &File, bytes: Range<u64>) -> io::Result<Option<Range<u64>>> {
    let mut lock = lock_request(F_WRLCK, &bytes);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock))?;
    let start = lock.l_start as u64;
    let end = match lock.l_len {
        0 => u64::MAX,
        length => start + length as u64,
    };
    let is_locked = i32::from(lock.l_type) != F_UNLCK;
    Ok(is_locked.then(|| start.max(bytes.start)..end.min(bytes.end)))
}

fn lock_request(kind: i32, bytes: &Range<u64>) -> flock {
    flock {
        l_type: kind as _,
        l_whence: SEEK_SET as _,
        l_start: bytes.start as _,
        l_len: (bytes.end - bytes.start) as _,
        l_pid: 0,
    }
}
