//! The bytes in which what has been learned outlives a restart.
//!
//! ```text
//! "kvtide-learned"   version: u16   numbers, little-endian   SHA-256 of all before
//! ```
//!
//! Each part of the cache writes its own numbers, and reads them back in the same order. The
//! checksum finds damage. Every number is also read with the range that it may have, so that not
//! even a faulty writer can make the cache panic.

use std::ops::RangeInclusive;

use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};

use crate::error::{Error, Result, ensure};

const MAGIC: &[u8] = b"kvtide-learned";
/// Raise it whenever a number is added, or changes its meaning, as a class of tokens can.
const VERSION: u16 = 1;

pub trait Number: Copy + PartialOrd {
    fn append_to(self, bytes: &mut Vec<u8>);
    fn split_from(bytes: &[u8]) -> Option<(Self, &[u8])>;
}

macro_rules! impl_number {
    ($($kind:ty),+) => {$(
        impl Number for $kind {
            fn append_to(self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }

            fn split_from(bytes: &[u8]) -> Option<(Self, &[u8])> {
                let (first, rest) = bytes.split_first_chunk()?;
                Some((Self::from_le_bytes(*first), rest))
            }
        }
    )+};
}
impl_number!(u8, u16, u32, u64, f32, f64);

pub struct Writer {
    bytes: Vec<u8>,
    max_bytes: usize,
}

impl Writer {
    pub fn new(max_bytes: usize) -> Self {
        let mut bytes = MAGIC.to_vec();
        VERSION.append_to(&mut bytes);
        Self { bytes, max_bytes }
    }

    pub fn put(&mut self, number: impl Number) {
        number.append_to(&mut self.bytes);
    }

    pub fn put_flag(&mut self, flag: bool) {
        self.put(u8::from(flag));
    }

    /// The bytes that still fit.
    pub fn room(&self) -> usize {
        (self.max_bytes).saturating_sub(self.bytes.len() + SHA256_OUTPUT_LEN)
    }

    pub fn finish(mut self) -> Vec<u8> {
        let checksum = digest(&SHA256, &self.bytes);
        self.bytes.extend(checksum.as_ref());
        self.bytes
    }
}

pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let (checked, checksum) = bytes.split_at(bytes.len().saturating_sub(SHA256_OUTPUT_LEN));
        let foreign =
            || Error::InvalidArgument("the bytes are not what a cache has learned".into());
        let mut reader = Self(checked.strip_prefix(MAGIC).ok_or_else(foreign)?);
        let version = reader.get(0..=u16::MAX)?;
        ensure!(
            version == VERSION,
            InvalidArgument,
            "the bytes have version {version}, and this release reads only {VERSION}"
        );
        require(digest(&SHA256, checked).as_ref() == checksum)?;
        Ok(reader)
    }

    pub fn get<T: Number>(&mut self, range: RangeInclusive<T>) -> Result<T> {
        let first = T::split_from(self.0).filter(|(number, _)| range.contains(number));
        let (number, rest) = first.ok_or_else(damaged)?;
        self.0 = rest;
        Ok(number)
    }

    pub fn get_flag(&mut self) -> Result<bool> {
        Ok(self.get(0..=1_u8)? == 1)
    }

    pub fn finish(self) -> Result<()> {
        require(self.0.is_empty())
    }
}

/// Refuses the bytes unless what has been read from them is possible.
pub fn require(is_possible: bool) -> Result<()> {
    is_possible.then_some(()).ok_or_else(damaged)
}

fn damaged() -> Error {
    Error::InvalidArgument("the bytes are damaged".into())
}
