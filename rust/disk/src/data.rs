//! The data file, which is read and written past the page cache.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{IoSlice, IoSliceMut};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, fallocate, fcntl};
use nix::sys::statvfs::fstatvfs;
use nix::sys::uio::{preadv, pwritev};

use crate::error::{Error, Result};
use crate::format::{PAGE, Place};

/// Linux's limit on the segments of one call.
const IOV_MAX: usize = 1024;

pub struct Data(File);

impl Data {
    pub fn new(file: File) -> Self {
        // A file system with no direct I/O refuses this, and then works through its cache.
        let _ = fcntl(&file, FcntlArg::F_SETFL(OFlag::O_DIRECT));
        Self(file)
    }

    /// The bytes that the file system has left.
    pub fn room(&self) -> Result<u64> {
        let stat = fstatvfs(&self.0)?;
        // A file system with no limit, such as ramfs, has no figures.
        Ok(match stat.blocks() {
            0 => u64::MAX,
            _ => stat.blocks_available().saturating_mul(stat.fragment_size()),
        })
    }

    /// Allocates the bytes after `end`. Writes to them then neither lack room nor wait for each
    /// other, as writes that extend a file do.
    pub fn grow(&self, end: u64, num_bytes: u64) -> Result<()> {
        match fallocate(
            &self.0,
            FallocateFlags::empty(),
            end as i64,
            num_bytes as i64,
        ) {
            Err(Errno::EOPNOTSUPP) => self.set_length(end + num_bytes),
            grown => Ok(grown?),
        }
    }

    pub fn set_length(&self, length: u64) -> Result<()> {
        Ok(self.0.set_len(length)?)
    }

    /// Fills the segments, which are whole pages and as long as the place.
    pub fn read(&self, place: &Place, segments: &mut [&mut [u8]]) -> Result<()> {
        let mut rest: VecDeque<_> = segments.iter_mut().map(|segment| &mut **segment).collect();
        for run in &place.0 {
            let parts = take(&mut rest, run.end - run.start, <[u8]>::split_at_mut);
            let mut slices: Vec<_> = parts.into_iter().map(IoSliceMut::new).collect();
            let (mut unread, mut offset) = (&mut slices[..], run.start);
            while !unread.is_empty() {
                let count = unread.len().min(IOV_MAX);
                let moved = progress(preadv(&self.0, &mut unread[..count], offset as i64))?;
                IoSliceMut::advance_slices(&mut unread, moved);
                offset += moved as u64;
            }
        }
        Ok(())
    }

    /// Writes the segments, which are whole pages and as long as the place.
    pub fn write(&self, place: &Place, segments: &[&[u8]]) -> Result<()> {
        let mut rest: VecDeque<_> = segments.iter().copied().collect();
        for run in &place.0 {
            let parts = take(&mut rest, run.end - run.start, <[u8]>::split_at);
            let mut slices: Vec<_> = parts.into_iter().map(IoSlice::new).collect();
            let (mut unwritten, mut offset) = (&mut slices[..], run.start);
            while !unwritten.is_empty() {
                let count = unwritten.len().min(IOV_MAX);
                let moved = progress(pwritev(&self.0, &unwritten[..count], offset as i64))?;
                IoSlice::advance_slices(&mut unwritten, moved);
                offset += moved as u64;
            }
        }
        Ok(())
    }
}

/// Takes this many bytes from the front of the segments.
fn take<S: AsRef<[u8]>>(
    segments: &mut VecDeque<S>,
    num_bytes: u64,
    split_at: impl Fn(S, usize) -> (S, S),
) -> Vec<S> {
    let (mut taken, mut missing) = (Vec::new(), num_bytes as usize);
    while missing > 0 {
        let segment = segments.pop_front().expect("the place is no longer");
        let length = segment.as_ref().len().min(missing);
        let (head, tail) = split_at(segment, length);
        if !tail.as_ref().is_empty() {
            segments.push_front(tail);
        }
        taken.push(head);
        missing -= length;
    }
    taken
}

/// The bytes that a call has moved. They are whole pages, unless the file ends there.
fn progress(result: nix::Result<usize>) -> Result<usize> {
    match result {
        Ok(moved) if moved > 0 && (moved as u64).is_multiple_of(PAGE) => Ok(moved),
        Ok(_) => Err(Error::DamagedData("its data file was cut short")),
        Err(Errno::EINTR) => Ok(0),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::staging::Staging;

    #[test]
    fn runs_and_segments_need_not_end_together() {
        let data = Data::new(tempfile::tempfile().unwrap());
        let place = Place(vec![3000 * PAGE..5201 * PAGE, PAGE..200 * PAGE]);
        let (mut source, mut destination) = (Staging::default(), Staging::default());
        let source = source.get(place.num_bytes()).unwrap();
        let destination = destination.get(place.num_bytes()).unwrap();
        for (number, page) in source.chunks_mut(PAGE as usize).enumerate() {
            page[..8].copy_from_slice(&number.to_le_bytes());
        }
        // The first run has more segments than one call takes.
        let segments: Vec<_> = source.chunks(2 * PAGE as usize).collect();
        data.write(&place, &segments).unwrap();
        let mut segments: Vec<_> = destination.chunks_mut(PAGE as usize).collect();
        data.read(&place, &mut segments).unwrap();
        data.set_length(4000 * PAGE + 1).unwrap();
        assert!(source == destination);
        let cut = data.read(&place, &mut [destination]);
        assert!(matches!(cut, Err(Error::DamagedData(_))));
    }
}
