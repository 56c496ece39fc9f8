//! The file names and liveness locks of format version 1, by which all versions find each other.
//!
//! The tests in `src/ledger/format.rs` pin the bytes inside the files.

use std::fs::{self, File};
use std::path::Path;

use kvtide_memory::ledger::{Account, set_limit};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

/// Returns the type, start and length of a lock on the directory.
fn lock_on(directory: &Path) -> (i32, i64, i64) {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: 0,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    fcntl(
        File::open(directory).unwrap(),
        FcntlArg::F_OFD_GETLK(&mut lock),
    )
    .unwrap();
    (lock.l_type.into(), lock.l_start, lock.l_len)
}

#[test]
fn a_member_has_the_file_names_and_locks_of_version_1() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("ledger");
    let _account = Account::join(&folder, "cpu", "pool", "chat", None, None).unwrap();

    let entry = fs::read_dir(&folder).unwrap().next().unwrap().unwrap();
    let name = entry.file_name().into_string().unwrap();
    let id = name.strip_suffix(".engine").unwrap();
    let digits = id.strip_prefix("f5a8fa190cb314c9-").unwrap();
    let number = i64::from_str_radix(digits, 16).unwrap();
    assert!(digits.len() == 8 && number < 1 << 29);

    set_limit(&folder, id, Some(1)).unwrap();
    assert!(folder.join(format!("{id}.limit")).is_file());

    let lock_from = |start: i64| (libc::F_RDLCK, start + 2 * number, 2);
    assert_eq!(lock_on(&folder), lock_from(0x14a1_266a_0000_0000));
    assert_eq!(lock_on(parent.path()), lock_from(0x3d05_3d1e_8000_0000));
}
