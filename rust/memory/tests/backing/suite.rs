//! The tests that every backing must pass.

use std::collections::BTreeSet;
use std::thread;

use kvtide_memory::backing::{ByteRange, Error, Footprint};

use crate::{Rig, range};

macro_rules! on_both_backings {
    ($($test:ident),* $(,)?) => {
        mod host {
            $(#[test] fn $test() { super::$test::<crate::host_rig::HostRig>() })*
        }
        mod cuda {
            $(#[test] fn $test() { super::$test::<crate::cuda_rig::CudaRig>() })*
        }
    };
}

on_both_backings!(
    a_shared_page_stays_until_its_last_range_goes,
    memory_passed_on_carries_no_old_contents,
    bad_ranges_change_nothing,
    clearing_and_dropping_give_everything_back,
    random_blocks_match_a_plain_model,
);

fn a_shared_page_stays_until_its_last_range_goes<R: Rig>() {
    let (rig, mut reservation) = R::with_pages(4);
    let (base, page) = (reservation.address(), reservation.page_size());
    assert_eq!(base % page, 0);
    let block = page * 3 / 2;
    reservation.map(&[range(0, block)]).unwrap();
    rig.fill(base + page, page, 7);
    reservation.map(&[range(block, block)]).unwrap();
    assert_eq!(rig.bytes_in_use(), 3 * page);

    reservation.unmap(&[range(0, block)]).unwrap();
    assert_eq!(rig.bytes_in_use(), 2 * page);
    assert!(rig.read(base, 1).is_none());
    assert!(rig.read(base + page, page) == Some(vec![7; page]));
}

fn memory_passed_on_carries_no_old_contents<R: Rig>() {
    let (rig, mut reservation) = R::with_pages(4);
    let (base, length) = (reservation.address(), 2 * reservation.page_size());
    for offset in [0, 0, length, length / 2] {
        reservation.map(&[range(offset, length)]).unwrap();
        assert!(rig.read(base + offset, length) == Some(vec![0; length]));
        rig.fill(base + offset, length, 0xFF);
        reservation.unmap(&[range(offset, length)]).unwrap();
    }
}

fn bad_ranges_change_nothing<R: Rig>() {
    let (rig, mut reservation) = R::with_pages(4);
    let page = reservation.page_size();
    let (mapped, other) = (range(0, 100), range(page, 100));
    reservation.map(&[mapped, range(2 * page, 0)]).unwrap();
    for outside in [range(4 * page - 1, 2), range(usize::MAX, 2)] {
        let outcome = reservation.map(&[other, outside]);
        assert!(matches!(outcome, Err(Error::InvalidArgument(_))));
    }
    // In an unmapped page; in the mapped one; once too often; nowhere.
    for stray in [other, range(100, 100), mapped, range(usize::MAX, 2)] {
        let outcome = reservation.unmap(&[mapped, stray]);
        assert!(matches!(outcome, Err(Error::NotMapped(range)) if range == stray));
    }
    assert_eq!(
        (reservation.mapped_bytes(), rig.bytes_in_use()),
        (page, page)
    );
    reservation.unmap(&[mapped]).unwrap();
    assert_eq!(rig.bytes_in_use(), 0);
}

fn clearing_and_dropping_give_everything_back<R: Rig>() {
    let (rig, mut reservation) = R::with_pages(8);
    let (base, page) = (reservation.address(), reservation.page_size());
    let ranges = [range(1, page), range(1, page), range(7 * page, page)];
    reservation.map(&ranges).unwrap();
    reservation.clear().unwrap();
    assert_eq!((reservation.mapped_bytes(), rig.bytes_in_use()), (0, 0));
    assert!(rig.read(base, 1).is_none());
    assert!(reservation.unmap(&ranges).is_err());

    reservation.map(&ranges).unwrap();
    assert_eq!(
        (reservation.address(), rig.bytes_in_use()),
        (base, 3 * page)
    );
    thread::spawn(move || drop(reservation)).join().unwrap();
    assert_eq!(rig.bytes_in_use(), 0);
}

fn random_blocks_match_a_plain_model<R: Rig>() {
    const NUM_PAGES: usize = 12;
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (rig, mut reservation) = R::with_pages(NUM_PAGES);
        let (base, page) = (reservation.address(), reservation.page_size());
        let mut footprint = Footprint::new(page).unwrap();
        // The last is a hybrid model's block of 3.06 MiB, against pages of 2 MiB.
        let block = [page / 3, page, 2 * page, page * 153 / 100][seed as usize % 4];
        let mut live: Vec<ByteRange> = Vec::new();
        let mut contents = vec![0; NUM_PAGES * page];
        for _ in 0..60 {
            let before = reservation.mapped_bytes();
            if live.len() < random.usize(1..8) {
                let new: Vec<ByteRange> = (0..random.usize(1..4))
                    .map(|_| {
                        let length = random.usize(1..3) * block;
                        range(
                            random.usize(0..=(contents.len() - length) / block) * block,
                            length,
                        )
                    })
                    .collect();
                let cost = footprint.cost(&new).unwrap();
                footprint.add(&new).unwrap();
                reservation.map(&new).unwrap();
                assert_eq!(reservation.mapped_bytes(), before + cost, "seed {seed}");
                let (ByteRange { offset, length }, byte) = (new[0], random.u8(1..));
                rig.fill(base + offset, length, byte);
                contents[offset..offset + length].fill(byte);
                live.extend(new);
            } else {
                random.shuffle(&mut live);
                let gone = live.split_off(random.usize(0..live.len()));
                footprint.remove(&gone).unwrap();
                reservation.unmap(&gone).unwrap();
            }

            let pages_of = |r: &ByteRange| r.offset / page..=(r.offset + r.length - 1) / page;
            let needed: BTreeSet<usize> = live.iter().flat_map(pages_of).collect();
            let accounts = [
                reservation.mapped_bytes(),
                footprint.mapped_bytes(),
                rig.bytes_in_use(),
            ];
            assert_eq!(accounts, [needed.len() * page; 3], "seed {seed}");
            for (index, expected) in contents.chunks_mut(page).enumerate() {
                let found = rig.read(base + index * page, page);
                if needed.contains(&index) {
                    assert!(
                        found.as_deref() == Some(expected),
                        "seed {seed}, page {index}"
                    );
                } else {
                    assert!(found.is_none(), "seed {seed}, page {index}");
                    expected.fill(0);
                }
            }
        }
    }
}
