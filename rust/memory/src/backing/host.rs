//! Host memory: the pages of a memfd, mapped into a reservation that nothing may touch.
//!
//! A page's offset in the file is its offset in the reservation, so the kernel merges neighbours
//! into one mapping, and only the gaps count against `vm.max_map_count`.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::{io, process, ptr};

use super::{Backing, Error, Run, assert_within, pages_to_reserve};

const PAGE_SIZE: usize = HostBacking::PAGE_SIZE;
const RESERVED: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
const PUNCH_HOLE: c_int = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;

/// Shared memory, which the kernel reports as `RssShmem`. Touching an unmapped page is a fault.
pub struct HostBacking {
    file: File,
    space: Mapping,
    /// Beyond `vm.max_map_count` the kernel refuses every `mmap`, even one that would lower the
    /// count. Giving this mapping up makes room to unmap.
    spare: Option<Mapping>,
    num_pages: usize,
    /// A forked child shares the file, and must not empty it as it exits.
    owner: u32,
}

impl HostBacking {
    /// A multiple of the kernel's page size on x86-64 and on every ARM configuration.
    pub const PAGE_SIZE: usize = 64 << 10;

    /// Reserves `num_bytes`, rounded up to whole pages.
    pub fn reserve(num_bytes: usize) -> Result<Self, Error> {
        let num_pages = pages_to_reserve(num_bytes, PAGE_SIZE)?;
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"kvtide".as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(last_error("memfd_create"));
        }
        // SAFETY: the descriptor is new, so nothing else owns it.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.set_len((num_pages * PAGE_SIZE) as u64)
            .map_err(|source| classify("ftruncate", source))?;
        Ok(Self {
            file,
            // One page more, to align the start.
            space: Mapping::inaccessible((num_pages + 1) * PAGE_SIZE, RESERVED)?,
            spare: None,
            num_pages,
            owner: process::id(),
        })
    }

    fn fallocate(&self, mode: c_int, run: &Run) -> Result<(), Error> {
        let offset = (run.start * PAGE_SIZE) as libc::off_t;
        let length = (run.len() * PAGE_SIZE) as libc::off_t;
        // SAFETY: the file is ours, and the call takes no pointer.
        while unsafe { libc::fallocate(self.file.as_raw_fd(), mode, offset, length) } != 0 {
            let source = io::Error::last_os_error();
            if source.kind() != io::ErrorKind::Interrupted {
                return Err(classify("fallocate", source));
            }
        }
        Ok(())
    }

    /// Replaces what is at the run in one call, so no other thread's `mmap` can land there.
    fn replace(&self, run: &Run, access: c_int, flags: c_int, file: c_int) -> Result<(), Error> {
        let (offset, length) = (run.start * PAGE_SIZE, run.len() * PAGE_SIZE);
        let start = ptr::with_exposed_provenance_mut(self.address() + offset);
        let flags = flags | libc::MAP_FIXED;
        // SAFETY: the run is within our own address space, to which Rust holds no reference.
        match unsafe { libc::mmap(start, length, access, flags, file, offset as libc::off_t) } {
            libc::MAP_FAILED => Err(last_error("mmap")),
            _ => Ok(()),
        }
    }

    fn forbid_access(&mut self, run: &Run) -> Result<(), Error> {
        loop {
            match self.replace(run, libc::PROT_NONE, RESERVED, -1) {
                Err(Error::OutOfMemory { .. })
                    if self.spare.is_some() && is_every_mmap_refused() =>
                {
                    self.spare = None;
                }
                // No mapping is left to split one in two. The memory goes back all the same,
                // and only the fault on a stray touch is lost.
                Err(Error::OutOfMemory { .. }) => return Ok(()),
                result => return result,
            }
        }
    }
}

impl Backing for HostBacking {
    fn address(&self) -> usize {
        self.space.address.next_multiple_of(PAGE_SIZE)
    }

    fn page_size(&self) -> usize {
        PAGE_SIZE
    }

    fn num_pages(&self) -> usize {
        self.num_pages
    }

    fn map(&mut self, runs: &[Run]) -> Result<(), Error> {
        assert_within(runs, self.num_pages);
        if self.spare.is_none() {
            // Shared, so that it merges with no neighbour.
            let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
            self.spare = Some(Mapping::inaccessible(1, flags)?);
        }
        for run in runs {
            // An unmap that fell short may have left bytes behind.
            self.fallocate(PUNCH_HOLE, run)?;
            // Here a lack of memory is an error. At the first touch it would be a signal.
            self.fallocate(0, run)?;
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_SHARED | libc::MAP_POPULATE;
            self.replace(run, access, flags, self.file.as_raw_fd())?;
        }
        Ok(())
    }

    fn unmap(&mut self, runs: &[Run]) -> Result<(), Error> {
        assert_within(runs, self.num_pages);
        let mut outcome = Ok(());
        // Backwards, so that a rollback passes only through counts of mappings that did fit.
        for run in runs.iter().rev() {
            outcome = outcome.and(self.forbid_access(run));
            outcome = outcome.and(self.fallocate(PUNCH_HOLE, run));
        }
        outcome
    }
}

impl Drop for HostBacking {
    fn drop(&mut self) {
        // Closing the file frees nothing while a forked child has it open.
        if process::id() == self.owner {
            let _ = self.fallocate(PUNCH_HOLE, &(0..self.num_pages));
        }
    }
}

/// Addresses that the kernel chose, given back on drop.
struct Mapping {
    address: usize,
    length: usize,
}

impl Mapping {
    fn inaccessible(length: usize, flags: c_int) -> Result<Self, Error> {
        // SAFETY: without MAP_FIXED this replaces nothing.
        match unsafe { libc::mmap(ptr::null_mut(), length, libc::PROT_NONE, flags, -1, 0) } {
            libc::MAP_FAILED => Err(last_error("mmap")),
            start => Ok(Self {
                address: start.expose_provenance(),
                length,
            }),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the addresses are ours, and Rust holds no reference to them.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.address), self.length) };
    }
}

fn is_every_mmap_refused() -> bool {
    Mapping::inaccessible(1, RESERVED).is_err()
}

fn last_error(call: &'static str) -> Error {
    classify(call, io::Error::last_os_error())
}

fn classify(call: &'static str, source: io::Error) -> Error {
    match source.raw_os_error() {
        Some(libc::ENOMEM | libc::ENOSPC) => Error::OutOfMemory { call },
        _ => Error::System { call, source },
    }
}
