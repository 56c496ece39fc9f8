//! The bytes of a record or a size on disk.
//!
//! A file is made of *frames* of 1,024 bytes. Numbers are little-endian `u64`, and a text follows its
//! length. One `pwrite` writes the file, so no signal leaves it half written. The file is never
//! mapped, so its truncation cannot cause a SIGBUS.
//!
//! ```text
//! 0            8         16                           960           1016
//! kvtide\0\0 | version | numbers, texts, then zeros | extension   | FNV-1a checksum
//! ```
//!
//! The extension is optional in version 1: zero means "not given" there, so a number that can be
//! absent is stored plus one. No bound on memory may depend on the extension. A member that lends
//! its room says so by lowering its `min` and `overhead`.
//!
//! A record has a second frame, with its longest request, its start and its claims. That is optional
//! in the same way, and a reader may stop after the first.

use super::names::printable;
use super::record::{
    Claim, Claims, DeviceLock, Loan, MAX_CLAIMS, Quota, Record, Sleep, Start, Usage,
};

const MAGIC: &[u8; 8] = b"kvtide\0\0";
const VERSION: u64 = 1;
const FRAME_BYTES: usize = 1024;
/// The offset of the extension. Three names of the greatest length end before it.
const EXTENSION_START: usize = 960;
/// One checksummed part of a file.
pub type Frame = [u8; FRAME_BYTES];

type Extension = [u64; (FRAME_BYTES - 8 - EXTENSION_START) / 8];

impl Record {
    pub(super) fn encode(&self) -> [Frame; 2] {
        [self.first_frame(), self.second_frame()]
    }

    fn first_frame(&self) -> Frame {
        let Quota {
            min,
            max,
            overhead,
            capacity,
            ..
        } = self.quota;
        let Usage {
            in_use,
            cached,
            needed,
            is_busy,
            ..
        } = self.usage;
        let lock = self.device_lock.map_or([0; 4], |lock| {
            [1, lock.ticket, lock.renewed_at, lock.reclaims.into()]
        });
        let numbers = [
            [self.pid, self.pid_namespace, self.budget, self.limit],
            [min, max, overhead, capacity],
            [in_use, cached, needed, is_busy.into()],
            lock,
            [self.mapped, self.pending, self.idle_since, 0],
        ];
        encode_frame(
            numbers.as_flattened(),
            &[&self.device, &self.pool, &self.name, &self.engine_id],
            self.extension(),
        )
    }

    fn extension(&self) -> Extension {
        let Self { usage, sleep, .. } = self;
        let flags = [usage.is_asleep, usage.may_sleep, sleep.is_lending];
        [
            flags
                .iter()
                .rfold(0, |bits, &flag| bits << 1 | u64::from(flag)),
            encode_option(self.polled_at),
            encode_option(Some(usage.wanted)),
            sleep.loan.min,
            sleep.loan.overhead,
            encode_option(sleep.ticket),
            encode_option(sleep.wake_ms),
        ]
    }

    fn second_frame(&self) -> Frame {
        let Claims { alone, running } = &self.claims;
        let start = match self.start {
            Start::Unsaid => [0, 0],
            Start::Needs(bytes) => [1, bytes],
            Start::Loading { renewed_at } => [2, renewed_at],
        };
        let mut numbers = vec![self.quota.longest];
        numbers.extend(start);
        numbers.extend([running.is_some().into(), alone.len() as u64]);
        numbers.extend((running.iter().chain(alone)).flat_map(|claim| [claim.ticket, claim.size]));
        encode_frame(&numbers, &[], Extension::default())
    }

    pub(super) fn decode(first: &Frame, second: Option<&Frame>) -> Result<Self, String> {
        let mut record = Self::from_first_frame(first)?;
        let Some(second) = second else {
            return Ok(record);
        };
        let mut fields = Fields::from_frame(second)?;
        let [longest, stage, number, has_running, num_alone] = fields.numbers()?;
        record.quota.longest = longest;
        record.start = match stage {
            1 => Start::Needs(number),
            2 => Start::Loading { renewed_at: number },
            _ => Start::Unsaid,
        };
        let mut claim = || {
            fields
                .numbers()
                .map(|[ticket, size]| Claim { ticket, size })
        };
        record.claims.running = (has_running != 0).then(&mut claim).transpose()?;
        let alone = (0..num_alone.min(MAX_CLAIMS as u64)).map(|_| claim());
        record.claims.alone = alone.collect::<Result<_, _>>()?;
        Ok(record)
    }

    fn from_first_frame(frame: &Frame) -> Result<Self, String> {
        let mut fields = Fields::from_frame(frame)?;
        let [pid, pid_namespace, budget, limit] = fields.numbers()?;
        let [min, max, overhead, capacity] = fields.numbers()?;
        let [in_use, cached, needed, is_busy] = fields.numbers()?;
        let [has_lock, ticket, renewed_at, reclaims] = fields.numbers()?;
        let [mapped, pending, idle_since, _unused] = fields.numbers()?;
        let mut extension = Fields(&frame[EXTENSION_START..]);
        let [flags, polled_at, wanted] = extension.numbers()?;
        let [lent_min, lent_overhead, wake_ticket, wake_ms] = extension.numbers()?;
        let [is_asleep, may_sleep, is_lending] = [0, 1, 2].map(|bit| flags >> bit & 1 != 0);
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
                longest: 0,
                max,
                overhead,
                capacity,
            },
            limit,
            mapped,
            pending,
            usage: Usage {
                in_use,
                cached,
                needed,
                is_busy: is_busy != 0,
                wanted: decode_option(wanted).unwrap_or(0),
                is_asleep,
                may_sleep,
            },
            idle_since,
            device_lock: (has_lock != 0).then_some(DeviceLock {
                ticket,
                renewed_at,
                reclaims: reclaims != 0,
            }),
            polled_at: decode_option(polled_at),
            sleep: Sleep {
                loan: Loan {
                    min: lent_min,
                    overhead: lent_overhead,
                },
                is_lending,
                ticket: decode_option(wake_ticket),
                wake_ms: decode_option(wake_ms),
            },
            ..Self::default()
        })
    }
}

/// Encodes an operator's limit or budget.
pub fn encode_size(size: u64) -> Frame {
    encode_frame(&[size], &[], Extension::default())
}

pub fn decode_size(frame: &Frame) -> Result<u64, String> {
    Fields::from_frame(frame)?.numbers().map(|[size]| size)
}

fn encode_option(number: Option<u64>) -> u64 {
    number.map_or(0, |number| number.saturating_add(1))
}

fn decode_option(number: u64) -> Option<u64> {
    number.checked_sub(1)
}

/// Returns the 64-bit FNV-1a hash.
pub fn fnv1a(bytes: &[u8]) -> u64 {
    let mix = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

fn encode_frame(numbers: &[u64], texts: &[&str], extension: Extension) -> Frame {
    let mut bytes = [*MAGIC, VERSION.to_le_bytes()].concat();
    bytes.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
    for text in texts {
        bytes.extend((text.len() as u64).to_le_bytes());
        bytes.extend(text.as_bytes());
    }
    assert!(
        bytes.len() <= EXTENSION_START,
        "names have a bounded length"
    );
    bytes.resize(EXTENSION_START, 0);
    bytes.extend(extension.iter().flat_map(|number| number.to_le_bytes()));
    let mut frame = [0; FRAME_BYTES];
    let (body, checksum) = frame.split_at_mut(FRAME_BYTES - 8);
    body.copy_from_slice(&bytes);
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
                longest: 0,
                max: 7,
                overhead: 8,
                capacity: 9,
            },
            usage: Usage {
                in_use: 10,
                cached: 11,
                needed: 12,
                is_busy: true,
                ..Usage::default()
            },
            device_lock: Some(DeviceLock {
                ticket: 13,
                renewed_at: 14,
                reclaims: false,
            }),
            mapped: 15,
            pending: 16,
            idle_since: 17,
            ..Record::default()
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
        // The last number is unused, and a writer leaves it zero. It always gives `wanted`.
        let mut written = bytes;
        (written[168], written[976]) = (0, 1);
        assert_eq!(record.encode()[0][..1016], written[..1016]);
        assert_eq!(Record::decode(&bytes, None), Ok(record));
    }

    #[test]
    fn the_extension_changes_no_byte_before_it() {
        let plain = Record {
            device: "d".repeat(240),
            pool: "p".repeat(240),
            name: format!("{}-{}", "n".repeat(240), u32::MAX),
            engine_id: format!("{:x}", u64::MAX),
            ..Record::default()
        };
        let mut extended = plain.clone();
        extended.polled_at = Some(1);
        extended.usage.is_asleep = true;
        extended.sleep = Sleep {
            loan: Loan {
                min: 3,
                overhead: 4,
            },
            is_lending: true,
            ticket: Some(5),
            wake_ms: Some(6),
        };
        let [bytes, _] = extended.encode();
        assert_eq!(bytes[..960], plain.encode()[0][..960]);
        let extension = [0b101, 2, 1, 3, 4, 6, 7].map(u64::to_le_bytes);
        assert_eq!(&bytes[960..1016], extension.as_flattened());
        assert_eq!(Record::decode(&bytes, None), Ok(extended));
    }

    #[test]
    fn claims_change_no_byte_of_the_first_frame() {
        let claim = |ticket| Claim { ticket, size: 9 };
        let mut record = Record::default();
        (record.quota.longest, record.start) = (3, Start::Needs(4));
        record.claims.running = Some(claim(5));
        record.claims.alone = (6..).take(MAX_CLAIMS).map(claim).collect();
        let [first, second] = record.encode();
        assert_eq!(first, Record::default().encode()[0]);
        let numbers = [3, 1, 4, 1, 48, 5, 9, 6, 9].map(u64::to_le_bytes);
        assert_eq!(&second[16..88], numbers.as_flattened());
        assert_eq!(Record::decode(&first, Some(&second)), Ok(record));
    }

    #[test]
    fn a_limit_has_the_bytes_of_version_1() {
        let bytes = version_1(
            &[b"\x02\x01\0\0\0\0\0\0"],
            b"\x70\x2e\xdf\x75\x4f\xc3\xac\xb1",
        );
        assert_eq!(encode_size(258), bytes);
        assert_eq!(decode_size(&bytes), Ok(258));
    }
}
