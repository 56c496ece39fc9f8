//! What an engine publishes, and its bytes on disk.
//!
//! A file is one page of 1,024 bytes: `kvtide\0\0`, the version, the fields, zeros, and an FNV-1a
//! checksum. Numbers are little-endian `u64`, and a text follows its length. One `pwrite` writes
//! the page, so no signal leaves it half done. It is never mapped, so truncation is no SIGBUS.

use super::names::printable;

/// A size that sets no bound.
pub const UNLIMITED: u64 = u64::MAX;

const MAGIC: &[u8; 8] = b"kvtide\0\0";
const VERSION: u64 = 1;
const PAGE_BYTES: usize = 1024;
pub type Page = [u8; PAGE_BYTES];

/// What an engine asks of the device, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Terms {
    /// KV memory that is reserved for it, mapped or not.
    pub floor: u64,
    /// The most KV memory that it maps.
    pub ceiling: u64,
    /// Its weights and activation headroom.
    pub overhead: u64,
    /// What all engines may use of the device, overheads included.
    pub capacity: u64,
    /// The least by which its cache can usefully grow.
    pub stride: u64,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            floor: 0,
            ceiling: UNLIMITED,
            overhead: 0,
            capacity: UNLIMITED,
            stride: 0,
        }
    }
}

/// What an engine does with its memory, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// Held by requests.
    pub in_use: u64,
    /// Held by cached prefixes alone.
    pub cached: u64,
    /// What its running and blocked requests need mapped now.
    pub needed: u64,
    /// Whether it would also like more cache.
    pub is_busy: bool,
}

/// An engine's place in the queue to hold the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hold {
    /// The lowest goes first. It is 0 while being drawn, as in Lamport's bakery.
    pub ticket: u64,
    /// In milliseconds of the monotonic clock.
    pub renewed_at: u64,
    /// Whether neighbours should give their cache back, rather than keep still.
    pub reclaims: bool,
}

/// One of an engine's workers, on its device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// The device that it is on.
    pub device: String,
    /// The pool whose budget it shares.
    pub pool: String,
    /// No other engine on the device has it.
    pub name: String,
    /// The same in all the accounts of an engine's workers. Empty if it has no others.
    pub engine_id: String,
    /// Its process id, as it sees it.
    pub pid: u64,
    /// With `pid`, tells the processes of different containers apart.
    pub pid_namespace: u64,
    /// The budget that it gave for its pool.
    pub budget: u64,
    /// What it asks of the device.
    pub terms: Terms,
    /// The operator's limit.
    pub limit: u64,
    /// What it has charged.
    pub mapped: u64,
    /// What it is trying to charge on top of that.
    pub pending: u64,
    /// What it last reported.
    pub usage: Usage,
    /// When it last went idle, in milliseconds of the monotonic clock.
    pub idle_since: u64,
    /// Whether it holds the device, or waits to.
    pub hold: Option<Hold>,
}

impl Record {
    /// The most that it may map, whatever its neighbours do.
    pub(super) fn most(&self) -> u64 {
        self.terms.ceiling.min(self.limit).max(self.terms.floor)
    }

    /// Whether both are workers of one engine.
    pub(super) fn is_sibling_of(&self, other: &Self) -> bool {
        !self.engine_id.is_empty() && self.engine_id == other.engine_id
    }

    pub(super) fn encode(&self) -> Page {
        let Terms {
            floor,
            ceiling,
            overhead,
            capacity,
            stride,
        } = self.terms;
        let Usage {
            in_use,
            cached,
            needed,
            is_busy,
        } = self.usage;
        let hold = self.hold.map_or([0; 4], |it| {
            [1, it.ticket, it.renewed_at, it.reclaims.into()]
        });
        let numbers = [
            [self.pid, self.pid_namespace, self.budget, self.limit],
            [floor, ceiling, overhead, capacity],
            [in_use, cached, needed, is_busy.into()],
            hold,
            [self.mapped, self.pending, self.idle_since, stride],
        ];
        seal(
            numbers.as_flattened(),
            &[&self.device, &self.pool, &self.name, &self.engine_id],
        )
    }

    pub(super) fn decode(page: &Page) -> Result<Self, String> {
        let mut fields = Fields::unseal(page)?;
        let [pid, pid_namespace, budget, limit] = fields.numbers()?;
        let [floor, ceiling, overhead, capacity] = fields.numbers()?;
        let [in_use, cached, needed, is_busy] = fields.numbers()?;
        let [holds, ticket, renewed_at, reclaims] = fields.numbers()?;
        let [mapped, pending, idle_since, stride] = fields.numbers()?;
        Ok(Self {
            device: fields.text()?,
            pool: fields.text()?,
            name: fields.text()?,
            engine_id: fields.text()?,
            pid,
            pid_namespace,
            budget,
            terms: Terms {
                floor,
                ceiling,
                overhead,
                capacity,
                stride,
            },
            limit,
            mapped,
            pending,
            usage: Usage {
                in_use,
                cached,
                needed,
                is_busy: is_busy != 0,
            },
            idle_since,
            hold: (holds != 0).then_some(Hold {
                ticket,
                renewed_at,
                reclaims: reclaims != 0,
            }),
        })
    }
}

pub fn encode_limit(limit: u64) -> Page {
    seal(&[limit], &[])
}

pub fn decode_limit(page: &Page) -> Result<u64, String> {
    Fields::unseal(page)?.numbers().map(|[limit]| limit)
}

pub fn fnv(bytes: &[u8]) -> u64 {
    let mix = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

fn seal(numbers: &[u64], texts: &[&str]) -> Page {
    let mut bytes = [*MAGIC, VERSION.to_le_bytes()].concat();
    bytes.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
    for text in texts {
        bytes.extend((text.len() as u64).to_le_bytes());
        bytes.extend(text.as_bytes());
    }
    let mut page = [0; PAGE_BYTES];
    let (body, checksum) = page.split_at_mut(PAGE_BYTES - 8);
    body[..bytes.len()].copy_from_slice(&bytes);
    checksum.copy_from_slice(&fnv(body).to_le_bytes());
    page
}

const GARBLED: &str = "is garbled";

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn unseal(page: &'a Page) -> Result<Self, String> {
        let (body, checksum) = page.split_at(PAGE_BYTES - 8);
        let mut fields = Self(body.strip_prefix(MAGIC).ok_or(GARBLED)?);
        let [version] = fields.numbers()?;
        if version != VERSION {
            return Err(format!(
                "has format version {version}, and this kvtide reads {VERSION}"
            ));
        }
        if checksum != fnv(body).to_le_bytes() {
            return Err(GARBLED.into());
        }
        Ok(fields)
    }

    fn numbers<const N: usize>(&mut self) -> Result<[u64; N], String> {
        let mut numbers = [0; N];
        for number in &mut numbers {
            let (bytes, rest) = self.0.split_first_chunk().ok_or(GARBLED)?;
            (*number, self.0) = (u64::from_le_bytes(*bytes), rest);
        }
        Ok(numbers)
    }

    fn text(&mut self) -> Result<String, String> {
        let [length] = self.numbers()?;
        let bytes = self.0.split_off(..length as usize).ok_or(GARBLED)?;
        Ok(printable(&String::from_utf8_lossy(bytes)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds a file of version 1, which is released: these tests' bytes must never change.
    fn version_1(fields: &[&[u8]], checksum: &[u8; 8]) -> Page {
        let mut bytes = b"kvtide\0\0\x01\0\0\0\0\0\0\0".to_vec();
        bytes.extend(fields.concat());
        bytes.resize(1016, 0);
        bytes.extend(checksum);
        bytes.try_into().unwrap()
    }

    #[test]
    fn a_record_has_the_bytes_of_version_1() {
        let record = Record {
            device: "cpu".into(),
            pool: "pool".into(),
            name: "chat".into(),
            engine_id: "a1".into(),
            pid: 2,
            pid_namespace: 3,
            budget: 4,
            limit: 5,
            terms: Terms {
                floor: 6,
                ceiling: 7,
                overhead: 8,
                capacity: 9,
                stride: 18,
            },
            usage: Usage {
                in_use: 10,
                cached: 11,
                needed: 12,
                is_busy: true,
            },
            hold: Some(Hold {
                ticket: 13,
                renewed_at: 14,
                reclaims: false,
            }),
            mapped: 15,
            pending: 16,
            idle_since: 17,
        };
        let fields: [&[u8]; 9] = [
            b"\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0",
            b"\x06\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\x08\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0",
            b"\x0a\0\0\0\0\0\0\0\x0b\0\0\0\0\0\0\0\x0c\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0",
            b"\x01\0\0\0\0\0\0\0\x0d\0\0\0\0\0\0\0\x0e\0\0\0\0\0\0\0\x00\0\0\0\0\0\0\0",
            b"\x0f\0\0\0\0\0\0\0\x10\0\0\0\0\0\0\0\x11\0\0\0\0\0\0\0\x12\0\0\0\0\0\0\0",
            b"\x03\0\0\0\0\0\0\0cpu",
            b"\x04\0\0\0\0\0\0\0pool",
            b"\x04\0\0\0\0\0\0\0chat",
            b"\x02\0\0\0\0\0\0\0a1",
        ];
        let bytes = version_1(&fields, b"\x06\x96\xeb\xfe\x15\xbf\x08\xcf");
        assert_eq!(record.encode(), bytes);
        assert_eq!(Record::decode(&bytes), Ok(record));
    }

    #[test]
    fn a_limit_has_the_bytes_of_version_1() {
        let bytes = version_1(
            &[b"\x02\x01\0\0\0\0\0\0"],
            b"\x70\x2e\xdf\x75\x4f\xc3\xac\xb1",
        );
        assert_eq!(encode_limit(258), bytes);
        assert_eq!(decode_limit(&bytes), Ok(258));
    }
}
