//! The host backing: the pages of a memfd, mapped into address space that is otherwise
//! inaccessible.
//!
//! A page's offset in the file is its offset in the reservation. So the kernel merges adjacent
//! pages into one mapping, and only the gaps count against `vm.max_map_count`.

use std::fs::File;
use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};
use std::{io, process};

use nix::fcntl::{FallocateFlags, fallocate};
use nix::libc::{ENOMEM, ENOSPC, off_t};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use super::error::Error;
use super::interface::{Backing, assert_within, pages_to_reserve};
use super::ranges::PageRun;
use crate::fork::CloseOnFork;

const PAGE_SIZE: usize = HostBacking::PAGE_SIZE;
const RESERVED: MapFlags = MapFlags::MAP_PRIVATE
    .union(MapFlags::MAP_ANONYMOUS)
    .union(MapFlags::MAP_NORESERVE);
const ALLOCATE: FallocateFlags = FallocateFlags::empty();
const PUNCH_HOLE: FallocateFlags =
    FallocateFlags::FALLOC_FL_PUNCH_HOLE.union(FallocateFlags::FALLOC_FL_KEEP_SIZE);

/// A backing of shared memory, which the kernel reports as `RssShmem`. Touching an unmapped page is
/// a fault.
pub struct HostBacking {
    /// A forked child gets neither the file nor its mappings, or the memory could outlive its owner.
    file: CloseOnFork,
    space: Mapping,
    /// A mapping that is dropped to make room for an unmap. Beyond `vm.max_map_count` the kernel
    /// refuses every `mmap`, even one that would lower the count.
    spare: Option<Mapping>,
    num_pages: usize,
}

impl HostBacking {
    /// The size of a page. It is a multiple of the kernel's on x86-64 and on every ARM
    /// configuration.
    pub const PAGE_SIZE: usize = 64 << 10;

    /// Reserves `num_bytes`, rounded up to whole pages.
    pub fn reserve(num_bytes: usize) -> Result<Self, Error> {
        let num_pages = pages_to_reserve(num_bytes, PAGE_SIZE)?;
        let create = || Ok(File::from(memfd_create("kvtide", MFdFlags::MFD_CLOEXEC)?));
        let file = CloseOnFork::open(create).map_err(failed("memfd_create"))?;
        file.with(|it| it.set_len((num_pages * PAGE_SIZE) as u64))
            .map_err(failed("ftruncate"))?;
        Ok(Self {
            file,
            // The extra page leaves room to align the start.
            space: Mapping::inaccessible((num_pages + 1) * PAGE_SIZE, RESERVED)?,
            spare: None,
            num_pages,
        })
    }

    /// Allocates or frees the run's pages in the file.
    fn fallocate(&self, mode: FallocateFlags, run: &PageRun) -> Result<(), Error> {
        let offset = (run.start * PAGE_SIZE) as off_t;
        let length = (run.len() * PAGE_SIZE) as off_t;
        loop {
            match self
                .file
                .with(|it| Ok(fallocate(it, mode, offset, length)?))
            {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map_err(failed("fallocate")),
            }
        }
    }

    /// Returns the run's address and length, as `mmap` takes them.
    fn span(&self, run: &PageRun) -> (Option<NonZeroUsize>, NonZeroUsize) {
        let start = NonZeroUsize::new(self.address() + run.start * PAGE_SIZE);
        (
            start,
            NonZeroUsize::new(run.len() * PAGE_SIZE).expect("a run has pages"),
        )
    }

    /// Maps the file's pages over the run.
    fn allow_access(&self, run: &PageRun) -> Result<(), Error> {
        let (start, length) = self.span(run);
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_POPULATE | MapFlags::MAP_FIXED;
        let offset = (run.start * PAGE_SIZE) as off_t;
        // SAFETY: the run is within our own address space, to which Rust holds no reference.
        let map = |file: &File| unsafe {
            let pages = mmap(start, length, access, flags, file, offset)?;
            Ok(madvise(pages, length.get(), MmapAdvise::MADV_DONTFORK)?)
        };
        self.file.with(map).map_err(failed("mmap"))
    }

    /// Maps inaccessible pages over the run. A `munmap` would leave a gap, in which another
    /// thread's `mmap` could land.
    fn forbid_access(&mut self, run: &PageRun) -> Result<(), Error> {
        let (start, length) = self.span(run);
        let flags = RESERVED | MapFlags::MAP_FIXED;
        loop {
            // SAFETY: the run is within our own address space, to which Rust holds no reference.
            let result = unsafe { mmap_anonymous(start, length, ProtFlags::PROT_NONE, flags) };
            match result.map(drop).map_err(failed("mmap")) {
                Err(Error::OutOfMemory { .. })
                    if self.spare.is_some() && is_every_mmap_refused() =>
                {
                    self.spare = None;
                }
                // At `vm.max_map_count` the mapping cannot be split. The memory is still freed,
                // but a stray touch of these pages will not fault.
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

    fn map(&mut self, runs: &[PageRun]) -> Result<(), Error> {
        assert_within(runs, self.num_pages);
        if self.spare.is_none() {
            // The spare is shared, so that the kernel merges it with no adjacent mapping.
            let flags = MapFlags::MAP_SHARED;
            self.spare = Some(Mapping::inaccessible(1, flags)?);
        }
        for run in runs {
            // An unmap that fell short may have left bytes behind.
            self.fallocate(PUNCH_HOLE, run)?;
            // Allocating now makes a lack of memory an error. At the first touch it would be a
            // signal.
            self.fallocate(ALLOCATE, run)?;
            self.allow_access(run)?;
        }
        Ok(())
    }

    fn unmap(&mut self, runs: &[PageRun]) -> Result<(), Error> {
        assert_within(runs, self.num_pages);
        let mut outcome = Ok(());
        // The runs go in reverse, so a rollback never needs more mappings than the map had at
        // the same point.
        for run in runs.iter().rev() {
            outcome = outcome.and(self.forbid_access(run));
            outcome = outcome.and(self.fallocate(PUNCH_HOLE, run));
        }
        outcome
    }
}

impl Drop for HostBacking {
    fn drop(&mut self) {
        // Closing the file frees nothing while another process has it open.
        let _ = self.fallocate(PUNCH_HOLE, &(0..self.num_pages));
    }
}

/// A range of addresses that the kernel chose, which is unmapped on drop.
struct Mapping {
    address: usize,
    length: usize,
    /// The process that made the range. A forked child's copy has gaps that others may fill.
    owner: u32,
}

impl Mapping {
    /// Maps anonymous memory that may not be touched.
    fn inaccessible(length: usize, flags: MapFlags) -> Result<Self, Error> {
        let size = NonZeroUsize::new(length).expect("a mapping has bytes");
        // SAFETY: without MAP_FIXED this replaces nothing.
        let start = unsafe { mmap_anonymous(None, size, ProtFlags::PROT_NONE, flags) };
        let address = start.map_err(failed("mmap"))?.as_ptr().expose_provenance();
        Ok(Self {
            address,
            length,
            owner: process::id(),
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Some(start) = NonNull::new(ptr::with_exposed_provenance_mut(self.address))
            && process::id() == self.owner
        {
            // SAFETY: the addresses are ours, and Rust holds no reference to them.
            let _ = unsafe { munmap(start, self.length) };
        }
    }
}

/// Returns whether the process is beyond `vm.max_map_count`.
fn is_every_mmap_refused() -> bool {
    Mapping::inaccessible(1, RESERVED).is_err()
}

/// Returns a function for `map_err` that tells a lack of memory from the call's other errors.
fn failed<E: Into<io::Error>>(call: &'static str) -> impl FnOnce(E) -> Error {
    move |error| {
        let source = error.into();
        match source.raw_os_error() {
            Some(ENOMEM | ENOSPC) => Error::OutOfMemory { call },
            _ => Error::System { call, source },
        }
    }
}
