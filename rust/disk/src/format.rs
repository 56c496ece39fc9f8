//! The names, lengths and encodings of version 1, as `docs/disk-format.md` gives them.

use std::ops::Range;

use ring::digest::{Context, SHA256};
use twox_hash::XxHash3_128;

use crate::error::{Error, Result};

pub const VERSION: u32 = 1;
pub const INDEX: &str = "kvtide-v1.index";
pub const JOURNAL: &str = "kvtide-v1.index-journal";
pub const DATA: &str = "kvtide-v1.data";

/// The unit of the data file and of the index, which suits direct I/O on any device.
pub const PAGE: u64 = 4096;
pub const MIB: u64 = 1 << 20;
pub const MIN_SIZE: u64 = 4 * MIB;
pub const MAX_RECORD_BYTES: u64 = 16 * MIB;

/// Returns the version of the format that a file belongs to, or `None` if it is not kvtide's.
pub fn version_of(file_name: &str) -> Option<u32> {
    let (version, _) = file_name.strip_prefix("kvtide-v")?.split_once('.')?;
    version.parse().ok()
}

/// The greatest lengths of the files in a folder of some size.
#[derive(Clone, Copy)]
pub struct Limits {
    pub index: u64,
    pub data: u64,
}

impl Limits {
    pub fn of(size: u64) -> Self {
        // A small folder serves a small model, whose blobs need more rows for the same bytes.
        let index = (size / 512).max((size / 32).clamp(MIB / 4, 16 * MIB)) / PAGE * PAGE;
        // At worst the journal has every page of the index, each with a header.
        let journal = index + index / 64;
        let folder_itself = 16 * PAGE;
        let data = size.saturating_sub(index + journal + folder_itself) / PAGE * PAGE;
        Self { index, data }
    }
}

/// What a blob is called: a digest of an identity and a key, or of a record's name.
#[derive(Clone, Copy)]
pub struct Name([u8; 32]);

/// The half of a name by which the index finds it. The checksum covers all of the name.
pub type ShortName = [u8; 16];
pub type Checksum = [u8; 16];

impl Name {
    pub fn of_block(identity: &[u8], key: &[u8]) -> Self {
        Self::digest(&[b"B", &(identity.len() as u64).to_le_bytes(), identity, key])
    }

    pub fn of_record(name: &str) -> Self {
        Self::digest(&[b"R", name.as_bytes()])
    }

    fn digest(parts: &[&[u8]]) -> Self {
        let mut context = Context::new(&SHA256);
        parts.iter().for_each(|part| context.update(part));
        let digest = context.finish();
        Self(digest.as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }

    pub fn short(&self) -> &ShortName {
        self.0.first_chunk().expect("a name is longer")
    }

    pub fn checksum(&self, segments: &[impl AsRef<[u8]>]) -> Checksum {
        let mut hasher = XxHash3_128::new();
        hasher.write(&self.0);
        for segment in segments {
            hasher.write(segment.as_ref());
        }
        hasher.finish_128().to_le_bytes()
    }
}

/// Where a blob lies: runs of whole pages of the data file, in bytes. Nearly always there is one.
#[derive(Clone, Default, PartialEq)]
pub struct Place(pub Vec<Range<u64>>);

impl Place {
    pub fn num_bytes(&self) -> u64 {
        let lengths = self.0.iter().map(|run| run.end - run.start);
        lengths.fold(0, u64::saturating_add)
    }

    pub fn reaches_past(&self, end: u64) -> bool {
        self.0.iter().any(|run| run.end > end)
    }

    pub fn encode(&self) -> Vec<u8> {
        let bounds = self.0.iter().flat_map(|run| [run.start, run.end]);
        bounds.flat_map(u64::to_le_bytes).collect()
    }

    /// Reads a place, which must lie before `end`.
    pub fn decode(bytes: &[u8], end: u64) -> Result<Self> {
        if bytes.is_empty() || !bytes.len().is_multiple_of(16) {
            return Err(Error::damaged_index("a place is cut short"));
        }
        let bounds: Vec<u64> = words(bytes).collect();
        let runs = bounds.chunks(2).map(|run| checked_run(run[0]..run[1], end));
        runs.collect::<Result<_>>().map(Self)
    }
}

/// Returns the run if it is whole pages before `end`. No other is ever written to.
pub fn checked_run(run: Range<u64>, end: u64) -> Result<Range<u64>> {
    if run.is_empty() || run.end > end || !(run.start | run.end).is_multiple_of(PAGE) {
        return Err(Error::damaged_index("a place is not in the data file"));
    }
    Ok(run)
}

/// The bytes of the data file that a blob of this length takes.
pub fn padded(length: u64) -> u64 {
    length.div_ceil(PAGE).max(1).saturating_mul(PAGE)
}

/// The folder's accounts. They have a checksum, since a flipped bit could raise the size.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Totals {
    pub size: u64,
    /// How far the data file has grown.
    pub end: u64,
    pub free_bytes: u64,
    pub num_blobs: u64,
    pub written_bytes: u64,
    /// The time, in nanoseconds since 1970, by which the write rate pays for what was written.
    pub paid_at: u64,
    /// Whether a blob has found no room since the data file last grew.
    pub is_full: bool,
}

impl Totals {
    pub fn encode(&self) -> Vec<u8> {
        let fields = [
            self.size,
            self.end,
            self.free_bytes,
            self.num_blobs,
            self.written_bytes,
            self.paid_at,
            self.is_full.into(),
        ];
        let mut bytes = fields.map(u64::to_le_bytes).concat();
        bytes.extend(XxHash3_128::oneshot(&bytes).to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut fields = words(bytes);
        let mut next = || fields.next().unwrap_or_default();
        let totals = Self {
            size: next(),
            end: next(),
            free_bytes: next(),
            num_blobs: next(),
            written_bytes: next(),
            paid_at: next(),
            is_full: next() != 0,
        };
        let adds_up = totals.free_bytes <= totals.end && totals.end <= Limits::of(totals.size).data;
        if totals.encode() != bytes || !adds_up {
            return Err(Error::damaged_index("its totals are wrong"));
        }
        Ok(totals)
    }
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let (words, _) = bytes.as_chunks();
    words.iter().copied().map(u64::from_le_bytes)
}
