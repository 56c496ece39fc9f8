//! The host backing at `vm.max_map_count`. The limit is the process's, so this test runs alone.

use std::{fs, ptr};

use kvtide_memory::backing::{ByteRange, Error, HostBacking, Reservation};
use nix::libc;

const PAGE: usize = HostBacking::PAGE_SIZE;

/// Uses up all but `num_left` of the process's mappings while `test` runs.
fn with_mappings_left(num_left: usize, limit: usize, test: impl FnOnce()) {
    let (length, flags) = ((limit + 2) * PAGE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: all of these calls stay within a mapping that is made here.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), length, libc::PROT_NONE, flags, -1, 0);
        assert_ne!(start, libc::MAP_FAILED);
        let page = |index: usize| start.byte_add(index * PAGE);
        // Each call cuts one page off the front, unlike the one before it.
        let access =
            |index: usize| [libc::PROT_READ, libc::PROT_READ | libc::PROT_WRITE][index % 2];
        let is_refused = |&index: &usize| libc::mprotect(page(index), PAGE, access(index)) != 0;
        let num_cut = (0..=limit).find(is_refused).expect("the limit is reached");
        libc::munmap(page(num_cut - num_left), num_left * PAGE);
        test();
        libc::munmap(start, length);
    }
}

fn pages(first: usize, count: usize) -> ByteRange {
    ByteRange {
        offset: first * PAGE,
        length: count * PAGE,
    }
}

fn num_accessible_mappings() -> usize {
    fs::read_to_string("/proc/self/maps")
        .unwrap()
        .matches("/memfd:kvtide")
        .count()
}

#[test]
fn running_out_of_mappings_fails_a_map_but_not_an_unmap() {
    let limit = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    let limit: usize = limit.trim().parse().unwrap();
    if limit > 1 << 20 {
        eprintln!("skipped: vm.max_map_count is {limit}, too many to use up");
        return;
    }
    let scattered: Vec<ByteRange> = (0..16).map(|index| pages(8 + 2 * index, 1)).collect();
    // A map takes two mappings, so it matters whether an odd or an even number is left.
    for num_left in [6, 7] {
        let mut reservation = Reservation::new(HostBacking::reserve(64 * PAGE).unwrap());
        reservation
            .map(&[pages(1, 1), pages(2, 1), pages(3, 1)])
            .unwrap();
        with_mappings_left(num_left, limit, || {
            let outcome = reservation.map(&scattered);
            assert!(matches!(outcome, Err(Error::OutOfMemory { .. })));
        });
        assert_eq!(reservation.mapped_bytes(), 3 * PAGE);
        assert_eq!(num_accessible_mappings(), 1);

        // To unmap the middle page would split a mapping, so it stays open to a stray write.
        let middle = ptr::with_exposed_provenance_mut::<u8>(reservation.address() + 2 * PAGE);
        reservation.map(&scattered).unwrap();
        with_mappings_left(0, limit, || reservation.unmap(&[pages(2, 1)]).unwrap());
        if num_accessible_mappings() == 1 + scattered.len() {
            // SAFETY: the page is still accessible.
            unsafe { middle.write_volatile(7) };
        }
        reservation.map(&[pages(2, 1)]).unwrap();
        // SAFETY: the page is mapped.
        assert_eq!(unsafe { middle.read_volatile() }, 0);
    }
}
