//! Fuzzes the disk tier's reader: a folder's files are changed, cut and deleted at will, and a
//! store then reads and writes it. No block may be wrong, and the folder must keep its size.

#![no_main]

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use arbitrary::Arbitrary;
use kvtide_disk::{Memory, Options, Outcome, Store, status};
use libfuzzer_sys::fuzz_target;

const SIZE: u64 = 4 << 20;
const BLOCK_BYTES: usize = 8192;
const NUM_BLOCKS: usize = 12;
const FILES: [&str; 3] = [
    "kvtide-v1.index",
    "kvtide-v1.index-journal",
    "kvtide-v1.data",
];
/// A job that takes this long has hung.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Arbitrary, Debug)]
enum Damage {
    Overwrite {
        file: u8,
        offset: u32,
        bytes: Vec<u8>,
    },
    /// SQLite fills a page from its end, and keeps its header at the start.
    FlipInIndex {
        page: u8,
        from_start: i8,
        bits: u8,
    },
    Cut {
        file: u8,
        length: u32,
    },
    Delete {
        file: u8,
    },
}

/// A store, and the memory that it owns.
struct User {
    store: Store,
    memory: *mut u8,
}

impl User {
    fn open(folder: &Path) -> Self {
        let mut bytes = vec![0; NUM_BLOCKS * BLOCK_BYTES];
        let memory = bytes.as_mut_ptr();
        // SAFETY: the vector's bytes stay where they are, and `block` is used only between jobs.
        let regions = unsafe { Memory::new(&[(memory, bytes.len())], NUM_BLOCKS, Box::new(bytes)) };
        let options = Options {
            size: SIZE,
            write_rate: None,
            timeout: PATIENCE,
        };
        let store = Store::open(folder, options, regions.unwrap()).unwrap();
        Self { store, memory }
    }

    fn block(&mut self, block: usize) -> &mut [u8] {
        // SAFETY: the block is in the memory, and no job is open.
        unsafe { std::slice::from_raw_parts_mut(self.memory.add(block * BLOCK_BYTES), BLOCK_BYTES) }
    }

    fn finish(&self) -> Vec<Outcome> {
        assert!(self.store.wait(PATIENCE));
        self.store.poll().remove(0).outcomes
    }

    /// A key is one byte, which fills its block and is its value.
    fn write(&mut self, first: u8) -> Vec<Outcome> {
        let keys = keys_from(first);
        for (block, key) in keys.iter().enumerate() {
            self.block(block).fill(key[0]);
        }
        let values = keys.iter().map(|key| key[0].into()).collect();
        self.store
            .write(b"model", keys, (0..NUM_BLOCKS).collect(), values)
            .unwrap();
        self.finish()
    }

    fn read(&mut self, first: u8) {
        self.store
            .read(b"model", keys_from(first), (0..NUM_BLOCKS).collect())
            .unwrap();
        for (block, outcome) in self.finish().into_iter().enumerate() {
            let is_right = *self.block(block) == [first + block as u8; BLOCK_BYTES];
            assert!(is_right || outcome != Outcome::Done);
        }
    }
}

fn keys_from(first: u8) -> Vec<Vec<u8>> {
    (first..).take(NUM_BLOCKS).map(|key| vec![key]).collect()
}

/// The folder, and its files before any damage.
static SOUND: LazyLock<(PathBuf, [Vec<u8>; 3])> = LazyLock::new(|| {
    let folder = std::env::temp_dir().join(format!("kvtide-fuzz-disk-{}", std::process::id()));
    let mut user = User::open(&folder);
    user.store
        .write_record("learned".into(), b"contents".into())
        .unwrap();
    user.finish();
    assert_eq!(user.write(1), [Outcome::Done; NUM_BLOCKS]);
    let mut files = FILES.map(|name| fs::read(folder.join(name)).unwrap());
    // The rest is zeros, which a hole gives faster.
    files[2].truncate((NUM_BLOCKS + 1) * BLOCK_BYTES);
    (folder, files)
});

fuzz_target!(|damages: Vec<Damage>| {
    let (folder, files) = &*SOUND;
    for (name, contents) in FILES.iter().zip(files) {
        fs::write(folder.join(name), contents).unwrap();
    }
    let capacity = status(folder).unwrap().unwrap().capacity;
    open(folder, 2).unwrap().set_len(capacity).unwrap();
    for damage in &damages {
        // An earlier damage may have deleted or cut the file.
        let _ = apply(damage, folder, files);
    }
    let _ = status(folder);
    let mut user = User::open(folder);
    user.read(1);
    let record = user.store.read_record("learned", PATIENCE);
    assert!(record.is_none_or(|record| record == b"contents"));
    user.write(7);
    user.read(7);
    assert!(!user.store.take_faults().concat().contains(char::is_control));
    let lengths = fs::read_dir(folder)
        .unwrap()
        .map(|file| file.unwrap().metadata().unwrap().len());
    assert!(lengths.sum::<u64>() <= SIZE);
});

fn open(folder: &Path, file: u8) -> std::io::Result<File> {
    File::options()
        .read(true)
        .write(true)
        .open(folder.join(FILES[usize::from(file) % 3]))
}

fn apply(damage: &Damage, folder: &Path, files: &[Vec<u8>; 3]) -> std::io::Result<()> {
    let within =
        |file: u8, offset: i64| offset.rem_euclid(files[usize::from(file) % 3].len() as i64) as u64;
    match *damage {
        Damage::Overwrite {
            file,
            offset,
            ref bytes,
        } => open(folder, file)?.write_all_at(bytes, within(file, offset.into())),
        Damage::FlipInIndex {
            page,
            from_start,
            bits,
        } => {
            let offset = within(0, i64::from(page) * 4096 + i64::from(from_start));
            open(folder, 0)?.write_all_at(&[files[0][offset as usize] ^ bits], offset)
        }
        Damage::Cut { file, length } => open(folder, file)?.set_len(within(file, length.into())),
        Damage::Delete { file } => fs::remove_file(folder.join(FILES[usize::from(file) % 3])),
    }
}
