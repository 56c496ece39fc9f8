//! The record that a member publishes, and its bytes on disk.
//!
//! A file is one *frame* of 1,024 bytes: `kvtide\0\0`, the format version, the fields, zeros, and
//! an FNV-1a checksum. Numbers are little-endian `u64`, and a text follows its length. One `pwrite`
//! writes the frame, so no signal leaves it half written. The file is never mapped, so its
//! truncation cannot cause a SIGBUS.

use super::names::printable;

/// A size that sets no bound.
pub const UNLIMITED: u64 = u64::MAX;

const MAGIC: &[u8; 8] = b"kvtide\0\0";
const VERSION: u64 = 1;
const FRAME_BYTES: usize = 1024;
/// The whole contents of one file.
pub type Frame = [u8; FRAME_BYTES];

/// A member's bounds on its memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quota {
    /// The KV memory that is guaranteed to the member, mapped or not.
    pub min: u64,
    /// The most KV memory that the member maps.
    pub max: u64,
    /// The member's other memory on the device, such as weights and activation headroom.
    pub overhead: u64,
    /// The memory that all members may use on the device, overheads included.
    pub capacity: u64,
    /// The smallest amount by which the member's cache can usefully grow.
    pub min_growth: u64,
}

impl Default for Quota {
    fn default() -> Self {
        Self {
            min: 0,
            max: UNLIMITED,
            overhead: 0,
            capacity: UNLIMITED,
            min_growth: 0,
        }
    }
}

/// A member's use of its KV memory, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// The memory of the blocks that requests reference.
    pub in_use: u64,
    /// The memory of the evictable blocks, which only the prefix cache keeps.
    pub cached: u64,
    /// The memory that running and blocked requests need to have mapped now.
    pub needed: u64,
    /// Whether the engine is serving requests, and so competes for more cache.
    pub is_busy: bool,
}

/// A member's entry in the queue for the device lock, whose owner stops others from growing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceLock {
    /// The place in the queue, where the lowest goes first. It is 0 while it is being drawn.
    pub ticket: u64,
    /// The time of the last renewal, in milliseconds of the monotonic clock.
    pub renewed_at: u64,
    /// Whether neighbours should unmap their caches. If not, they freeze their mappings.
    pub reclaims: bool,
}

/// All that a member publishes about itself. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// The name of the member's device.
    pub device: String,
    /// The pool whose budget the member shares.
    pub pool: String,
    /// The engine's name, which is unique on the device. It is empty until one has been chosen.
    pub name: String,
    /// The id that all workers of one engine share. It is empty if the member has no siblings.
    pub engine_id: String,
    /// The process id, in the member's own namespace.
    pub pid: u64,
    /// The inode of that namespace, which tells the processes of different containers apart.
    pub pid_namespace: u64,
    /// The budget that the member gave for its pool. The smallest in the pool applies.
    pub budget: u64,
    /// The member's own bounds.
    pub quota: Quota,
    /// The operator's limit, from `kvtide limit`.
    pub limit: u64,
    /// The memory that the member has charged and not credited.
    pub mapped: u64,
    /// The size of a charge in progress, on top of `mapped`.
    pub pending: u64,
    /// The usage that the member last reported.
    pub usage: Usage,
    /// The time when the engine last went idle, in milliseconds of the monotonic clock.
    pub idle_since: u64,
    /// The member's entry for the device lock, if it owns the lock or waits for it.
    pub device_lock: Option<DeviceLock>,
}

impl Record {
    /// Returns `max`, lowered by the operator's limit but never below `min`.
    pub(super) fn effective_max(&self) -> u64 {
        self.quota.max.min(self.limit).max(self.quota.min)
    }

    /// Returns whether both members are workers of one engine.
    pub(super) fn is_sibling_of(&self, other: &Self) -> bool {
        !self.engine_id.is_empty() && self.engine_id == other.engine_id
    }

    pub(super) fn encode(&self) -> Frame {
        let Quota {
            min,
            max,
            overhead,
            capacity,
            min_growth,
        } = self.quota;
        let Usage {
            in_use,
            cached,
            needed,
            is_busy,
        } = self.usage;
        let lock = self.device_lock.map_or([0; 4], |it| {
            [1, it.ticket, it.renewed_at, it.reclaims.into()]
        });
        let numbers = [
            [self.pid, self.pid_namespace, self.budget, self.limit],
            [min, max, overhead, capacity],
            [in_use, cached, needed, is_busy.into()],
            lock,
            [self.mapped, self.pending, self.idle_since, min_growth],
        ];
        encode_frame(
            numbers.as_flattened(),
            &[&self.device, &self.pool, &self.name, &self.engine_id],
        )
    }

    pub(super) fn decode(frame: &Frame) -> Result<Self, String> {
        let mut fields = Fields::from_frame(frame)?;
        let [pid, pid_namespace, budget, limit] = fields.numbers()?;
        let [min, max, overhead, capacity] = fields.numbers()?;
        let [in_use, cached, needed, is_busy] = fields.numbers()?;
        let [has_lock, ticket, renewed_at, reclaims] = fields.numbers()?;
        let [mapped, pending, idle_since, min_growth] = fields.numbers()?;
        Ok(Self {
            device: fields.text()?,
            pool: fields.text()?,
            name: fields.text()?,
            engine_id: fields.text()?,
            pid,
            pid_namespace,
            budget,
            quota: Quota {
                min,
                max,
                overhead,
                capacity,
                min_growth,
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
            device_lock: (has_lock != 0).then_some(DeviceLock {
                ticket,
                renewed_at,
                reclaims: reclaims != 0,
            }),
        })
    }
}

pub fn encode_limit(limit: u64) -> Frame {
    encode_frame(&[limit], &[])
}

pub fn decode_limit(frame: &Frame) -> Result<u64, String> {
    Fields::from_frame(frame)?.numbers().map(|[limit]| limit)
}

/// Returns the 64-bit FNV-1a hash.
pub fn fnv1a(bytes: &[u8]) -> u64 {
    let mix = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

fn encode_frame(numbers: &[u64], texts: &[&str]) -> Frame {
    let mut bytes = [*MAGIC, VERSION.to_le_bytes()].concat();
    bytes.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
    for text in texts {
        bytes.extend((text.len() as u64).to_le_bytes());
        bytes.extend(text.as_bytes());
    }
    let mut frame = [0; FRAME_BYTES];
    let (body, checksum) = frame.split_at_mut(FRAME_BYTES - 8);
    body[..bytes.len()].copy_from_slice(&bytes);
    checksum.copy_from_slice(&fnv1a(body).to_le_bytes());
    frame
}

const GARBLED: &str = "is garbled";

/// A cursor over a frame's unread fields.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    /// Checks the magic bytes, the version and the checksum, and starts at the first field.
    fn from_frame(frame: &'a Frame) -> Result<Self, String> {
        let (body, checksum) = frame.split_at(FRAME_BYTES - 8);
        let mut fields = Self(body.strip_prefix(MAGIC).ok_or(GARBLED)?);
        let [version] = fields.numbers()?;
        if version != VERSION {
            return Err(format!(
                "has format version {version}, and this kvtide reads {VERSION}"
            ));
        }
        if checksum != fnv1a(body).to_le_bytes() {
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
    fn version_1(fields: &[&[u8]], checksum: &[u8; 8]) -> Frame {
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
            quota: Quota {
                min: 6,
                max: 7,
                overhead: 8,
                capacity: 9,
                min_growth: 18,
            },
            usage: Usage {
                in_use: 10,
                cached: 11,
                needed: 12,
                is_busy: true,
            },
            device_lock: Some(DeviceLock {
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
