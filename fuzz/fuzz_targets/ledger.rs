//! Fuzzes the ledger's reader: a live neighbour's record and limit hold arbitrary bytes, and both
//! an engine and an operator read them.

#![no_main]

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use kvtide_memory::ledger::{Account, Quota, Usage, list_engines};
use libfuzzer_sys::fuzz_target;

const FRAME_BYTES: usize = 1024;
const HEADER_BYTES: usize = 16;
const BUDGET: u64 = 1 << 20;
const MIN: u64 = 16;

struct Ledger {
    folder: PathBuf,
    /// The member whose files are overwritten. Its account keeps it alive.
    _neighbour: Account,
    record: PathBuf,
    header: Vec<u8>,
    engine: Account,
}

static LEDGER: LazyLock<Ledger> = LazyLock::new(|| {
    let folder = std::env::temp_dir().join(format!("kvtide-fuzz-{}", std::process::id()));
    let join = |name| Account::join(&folder, "d", "p", name, Some(BUDGET), Some(1)).unwrap();
    let neighbour = join("neighbour");
    let record = fs::read_dir(&folder)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let engine = join("engine");
    let quota = Quota {
        min: MIN,
        ..Quota::default()
    };
    engine.set_quota(quota).unwrap();
    Ledger {
        header: fs::read(&record).unwrap()[..HEADER_BYTES].to_vec(),
        folder,
        _neighbour: neighbour,
        record,
        engine,
    }
});

fuzz_target!(|input: &[u8]| {
    let Some((&[mode, charge], fields)) = input.split_first_chunk() else {
        return;
    };
    let ledger = &*LEDGER;
    // No fuzzer guesses a checksum, so most inputs are given the right one.
    let file = match mode % 4 {
        0 => fields.to_vec(),
        _ => frame_with_checksum(&ledger.header, fields),
    };
    fs::write(&ledger.record, &file).unwrap();
    fs::write(ledger.record.with_extension("limit"), &file).unwrap();
    check(ledger, u64::from(charge) << 12, mode & 4 != 0);
});

fn check(Ledger { folder, engine, .. }: &Ledger, charge: u64, is_busy: bool) {
    let (members, unreadable) = list_engines(folder).unwrap();
    for record in members.iter().map(|it| &it.record) {
        let texts = [&record.name, &record.pool, &record.device];
        assert!(!texts.iter().any(|it| it.contains(char::is_control)));
    }
    engine.poll(Usage {
        needed: charge,
        wanted: 2 * charge,
        is_busy,
        ..Usage::default()
    });
    assert!((MIN..=BUDGET).contains(&engine.target()));
    assert!(engine.max_charge() <= BUDGET);
    engine.neighbours_spare_bytes();
    engine.device_capacity();
    if engine.charge(charge) {
        assert!(unreadable.is_empty(), "it grew beside an unreadable record");
        let in_pool = members.iter().filter(|it| it.record.pool == "p");
        let mapped: u128 = in_pool.map(|it| u128::from(it.record.mapped)).sum();
        assert!(mapped + u128::from(charge) <= BUDGET.into());
        engine.credit(charge).unwrap();
    }
    engine.lock_device(false).unwrap();
    engine.owns_lock();
    engine.unlock_device();
}

fn frame_with_checksum(header: &[u8], fields: &[u8]) -> Vec<u8> {
    let mut frame = [header, fields].concat();
    frame.resize(FRAME_BYTES - 8, 0);
    let mix = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    frame.extend(frame.iter().fold(0xcbf2_9ce4_8422_2325, mix).to_le_bytes());
    frame
}
