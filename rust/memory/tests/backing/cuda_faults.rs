//! Tests of the CUDA backing when the driver fails at each call in turn, and when work is still
//! queued.

use kvtide_memory::backing::{ByteRange, CudaDevice, Error, Reservation};

use crate::cuda_rig::{CudaRig, DEVICE, OUT_OF_MEMORY, UNKNOWN};
use crate::{Rig, range};

/// Returns a reservation whose page 2 holds sevens, and ranges that need it and three more pages.
fn beside_a_live_page() -> (CudaRig, Reservation, [ByteRange; 2]) {
    let (rig, mut reservation) = CudaRig::with_pages(8);
    let page = reservation.page_size();
    reservation.map(&[range(2 * page, 1)]).unwrap();
    rig.fill(reservation.address() + 2 * page, page, 7);
    (rig, reservation, [range(1, 2 * page), range(5 * page, 1)])
}

/// Counts the driver calls that it takes to map those ranges, and to unmap them.
fn calls_to_map_and_unmap() -> (usize, usize) {
    let (rig, mut reservation, ranges) = beside_a_live_page();
    let at_start = rig.num_calls();
    reservation.map(&ranges).unwrap();
    let when_mapped = rig.num_calls();
    reservation.unmap(&ranges).unwrap();
    (when_mapped - at_start, rig.num_calls() - when_mapped)
}

fn assert_it_carries_on(rig: &CudaRig, mut reservation: Reservation, ranges: &[ByteRange]) {
    let (base, page) = (reservation.address(), reservation.page_size());
    rig.recover();
    assert_eq!(reservation.mapped_bytes(), page);
    reservation.map(ranges).unwrap();
    assert_eq!(rig.bytes_in_use(), 4 * page);
    for (index, byte) in [(0, 0), (1, 0), (2, 7), (5, 0)] {
        assert!(rig.read(base + index * page, page) == Some(vec![byte; page]));
    }
    drop(reservation);
    assert_eq!((rig.bytes_in_use(), rig.num_other_resources()), (0, 0));
}

#[test]
fn adjacent_pages_share_the_calls_that_wait_for_the_device() {
    let calls_for = |num_pages: usize| {
        let (rig, mut reservation) = CudaRig::with_pages(8);
        let page = reservation.page_size();
        let ranges: Vec<_> = (0..num_pages).map(|it| range(it * page, page)).collect();
        let at_start = rig.num_calls();
        reservation.map(&ranges).unwrap();
        reservation.unmap(&ranges).unwrap();
        assert_eq!(rig.bytes_in_use(), 0);
        rig.num_calls() - at_start
    };
    // A page has only its own create, map and release.
    assert_eq!(calls_for(8) - calls_for(1), 7 * 3);
}

#[test]
fn a_map_that_fails_at_any_call_is_rolled_back() {
    for call in 0..calls_to_map_and_unmap().0 {
        for code in [OUT_OF_MEMORY, UNKNOWN] {
            let (rig, mut reservation, ranges) = beside_a_live_page();
            rig.fail(call, 1, code);
            let error = reservation.map(&ranges).unwrap_err();
            assert_eq!(
                matches!(error, Error::OutOfMemory { .. }),
                code == OUT_OF_MEMORY
            );
            assert_eq!(rig.bytes_in_use(), reservation.page_size(), "{error}");
            assert_it_carries_on(&rig, reservation, &ranges);
        }
    }
}

#[test]
fn a_rollback_that_fails_too_loses_nothing() {
    for call in 0..calls_to_map_and_unmap().0 {
        for num_failures in [2, 3, usize::MAX] {
            let (rig, mut reservation, ranges) = beside_a_live_page();
            rig.fail(call, num_failures, UNKNOWN);
            assert!(matches!(
                reservation.map(&ranges),
                Err(Error::Driver { .. })
            ));
            assert_it_carries_on(&rig, reservation, &ranges);
        }
    }
}

#[test]
fn pages_that_an_unmap_left_behind_are_replaced_or_cleared() {
    for call in 0..calls_to_map_and_unmap().1 {
        for is_cleared in [false, true] {
            let (rig, mut reservation, ranges) = beside_a_live_page();
            reservation.map(&ranges).unwrap();
            rig.fill(reservation.address(), 2 * reservation.page_size(), 9);
            rig.fail(call, 1, UNKNOWN);
            let message = reservation.unmap(&ranges).unwrap_err().to_string();
            assert!(message.ends_with("failed with CUDA_ERROR_UNKNOWN (999)"));
            if is_cleared {
                reservation.clear().unwrap();
                assert_eq!(rig.bytes_in_use(), 0);
            } else {
                assert_it_carries_on(&rig, reservation, &ranges);
            }
        }
    }
}

#[test]
fn a_reservation_that_fails_at_any_call_leaks_nothing() {
    let num_calls = CudaRig::with_pages(1).0.num_calls();
    let rig = CudaRig::new();
    let num_failed = (0..num_calls).take_while(|&call| {
        assert_eq!(rig.num_other_resources(), 0);
        rig.fail(call, 1, UNKNOWN);
        let outcome = rig.reserve(1);
        rig.recover();
        outcome.is_err()
    });
    assert!(num_failed.count() >= 9);
}

#[test]
fn a_drop_that_fails_at_any_call_breaks_no_rule() {
    for call in 0..10 {
        let (rig, reservation, _) = beside_a_live_page();
        rig.queue_kernel(reservation.address() + 2 * reservation.page_size(), 1);
        rig.fail(call, 1, UNKNOWN);
        drop(reservation);
    }
}

#[test]
fn a_full_device_is_out_of_memory_until_it_has_room() {
    let (rig, mut reservation, ranges) = beside_a_live_page();
    let page = reservation.page_size();
    rig.set_capacity(3 * page);
    assert!(matches!(
        reservation.map(&ranges),
        Err(Error::OutOfMemory { .. })
    ));
    assert_eq!(rig.bytes_in_use(), page);
    rig.set_capacity(4 * page);
    assert_it_carries_on(&rig, reservation, &ranges);
}

#[test]
fn dropping_waits_for_queued_kernels() {
    let (rig, reservation, _) = beside_a_live_page();
    rig.queue_kernel(reservation.address() + 2 * reservation.page_size(), 1);
    drop(reservation);
    assert_eq!((rig.bytes_in_use(), rig.num_other_resources()), (0, 0));
}

#[test]
#[should_panic(expected = "a rule of the driver's was broken")]
fn the_test_driver_faults_on_an_unmap_under_queued_work() {
    let (rig, mut reservation, ranges) = beside_a_live_page();
    reservation.map(&ranges).unwrap();
    rig.queue_kernel(reservation.address(), 1);
    assert!(reservation.unmap(&ranges).is_err());
}

#[test]
fn the_threads_context_is_left_as_it_was() {
    let (rig, mut reservation, ranges) = beside_a_live_page();
    rig.set_capacity(0);
    reservation.map(&ranges).unwrap_err();
    assert_eq!(rig.context_depth(), 0);
}

#[test]
fn asking_for_the_page_size_creates_no_context() {
    let rig = CudaRig::new();
    let device = rig.open(DEVICE).unwrap();
    assert_eq!(
        (device.page_size(), rig.num_other_resources()),
        (128 << 10, 0)
    );
}

#[test]
fn a_missing_driver_or_an_unfit_device_is_an_error() {
    let rig = CudaRig::new();
    assert!(matches!(rig.open(0), Err(Error::Unavailable(_))));
    assert!(matches!(rig.open(2), Err(Error::Driver { code: 101, .. })));
    // SAFETY: there is no such library.
    let outcome = unsafe { CudaDevice::open_with("libno-such-driver.so".as_ref(), 0) };
    assert!(matches!(outcome, Err(Error::Unavailable(_))));
}
