//! The kernel's view of a host reservation.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::ptr;
use std::sync::Mutex;

use kvtide_memory::backing::{HostBacking, Reservation};
use nix::libc;

use crate::Rig;

/// The backing's memfd, kept open as a forked child would keep it.
pub struct HostRig(File);

impl Rig for HostRig {
    fn with_pages(num_pages: usize) -> (Self, Reservation) {
        // Inodes count up, so while no other test makes one, the newest memfd is ours.
        static CREATION: Mutex<()> = Mutex::new(());
        let _guard = CREATION.lock().unwrap();
        let backing = HostBacking::reserve(num_pages * HostBacking::PAGE_SIZE).unwrap();
        let memfds = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| {
            let path = entry
                .ok()
                .map(|entry| entry.path())
                .filter(|path| is_memfd(path))?;
            let file = File::open(path).ok()?;
            // Another test may have reused the descriptor in between.
            is_memfd(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref()).then_some(file)
        });
        let newest = memfds.max_by_key(|file| file.metadata().unwrap().ino());
        (Self(newest.unwrap()), Reservation::new(backing))
    }

    fn read(&self, address: usize, length: usize) -> Option<Vec<u8>> {
        // The kernel answers EFAULT where we would get a signal.
        let (mut reader, writer) = io::pipe().unwrap();
        let mut bytes = vec![0; length];
        for (index, chunk) in bytes.chunks_mut(4096).enumerate() {
            let start = ptr::with_exposed_provenance(address + index * 4096);
            // SAFETY: the kernel checks the address.
            let num_written = unsafe { libc::write(writer.as_raw_fd(), start, chunk.len()) };
            (num_written == chunk.len() as isize).then(|| reader.read_exact(chunk).unwrap())?;
        }
        Some(bytes)
    }

    fn fill(&self, address: usize, length: usize, byte: u8) {
        // SAFETY: tests fill only what they have mapped.
        unsafe { ptr::with_exposed_provenance_mut::<u8>(address).write_bytes(byte, length) };
    }

    fn bytes_in_use(&self) -> usize {
        self.0.metadata().unwrap().blocks() as usize * 512
    }
}

fn is_memfd(descriptor: &Path) -> bool {
    fs::read_link(descriptor)
        .is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:kvtide"))
}
