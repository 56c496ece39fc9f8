//! Tests of the ledger under races and damage.
//!
//! `tests/library/test_ledger.py` has the faults that take real processes.

use std::fs;
use std::path::Path;
use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use kvtide_memory::ledger::Account;

fn join(folder: &Path) -> Account {
    Account::join(folder, "cpu", "pool", "engine", Some(16), None).unwrap()
}

/// Has three members each charge over half of the budget repeatedly, while `meanwhile` runs.
fn race(folder: &Path, meanwhile: impl Fn()) {
    let accounts = [(); 3].map(|()| join(folder));
    let mapped = &AtomicU64::new(0);
    thread::scope(|scope| {
        let racers = accounts.each_ref().map(|account| {
            scope.spawn(move || {
                for _ in (0..3000).filter(|_| account.charge(9)) {
                    assert_eq!(mapped.fetch_add(9, SeqCst), 0, "over the budget");
                    account.target();
                    mapped.fetch_sub(9, SeqCst);
                    account.credit(9).unwrap();
                }
            })
        });
        while !racers.iter().all(|racer| racer.is_finished()) {
            thread::sleep(std::time::Duration::from_micros(300));
            meanwhile();
        }
    });
    for account in &accounts {
        account.target();
    }
    assert!(accounts[0].charge(16), "memory is leaked");
}

#[test]
fn racing_charges_never_exceed_the_budget() {
    race(&tempfile::tempdir().unwrap().path().join("ledger"), || ());
}

#[test]
fn racing_charges_keep_the_budget_while_the_folder_is_deleted() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("ledger");
    race(&folder, || drop(fs::remove_dir_all(&folder)));
}

#[test]
fn a_change_to_any_byte_is_noticed_and_repaired() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("ledger");
    let owner = join(&folder);
    let record = fs::read_dir(&folder)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let (intact, neighbour) = (fs::read(&record).unwrap(), join(&folder));
    for index in 0..intact.len() {
        let mut garbled = intact.clone();
        garbled[index] ^= 0x80;
        fs::write(&record, garbled).unwrap();
        assert!(!neighbour.charge(0), "byte {index}");
        owner.target();
        assert!(neighbour.charge(0), "byte {index}");
    }
}

#[test]
fn ledgers_with_one_parent_are_separate() {
    let parent = tempfile::tempdir().unwrap();
    let accounts = ["one", "two"].map(|name| join(&parent.path().join(name)));
    assert!(accounts.iter().all(|account| account.charge(16)));
}

#[test]
fn engines_that_start_at_once_get_their_own_names_and_one_owns_the_lock() {
    let parent = tempfile::tempdir().unwrap();
    let (folder, barrier) = (parent.path().join("ledger"), Barrier::new(4));
    for _ in 0..30 {
        let start = || {
            barrier.wait();
            let account = join(&folder);
            account.lock_device(true).unwrap();
            (account.owns_lock(), account)
        };
        let started = thread::scope(|scope| {
            [(); 4]
                .map(|()| scope.spawn(start))
                .map(|it| it.join().unwrap())
        });
        assert!(started.iter().filter(|(was_owner, _)| *was_owner).count() <= 1);
        assert_eq!(started.iter().filter(|(_, it)| it.owns_lock()).count(), 1);
        let names: std::collections::HashSet<_> = started.iter().map(|(_, it)| it.name()).collect();
        assert_eq!(names.len(), 4);
        started.iter().for_each(|(_, account)| account.close());
    }
}
