//! The ledger from outside: who is there, and limits on them.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::folder::{Folder, failure};
use super::record::{Record, UNLIMITED};
use super::roll::{Presence, Roll, Seat};
use super::{Error, rules};

const READ_ATTEMPTS: usize = 8;

/// A live engine on one device.
pub struct Engine {
    /// Names it to `set_limit`.
    pub seat: String,
    /// What it published, with the newest limit.
    pub record: Record,
    /// The budget in force for its pool.
    pub pool_budget: u64,
    /// What its device has for KV memory.
    pub device_room: u64,
}

/// The engines on all devices, and an error for each one whose record cannot be read.
pub fn list_engines(path: &Path) -> Result<(Vec<Engine>, Vec<Error>), Error> {
    let folder = match Folder::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Default::default()),
        folder => folder.map_err(failure(path))?,
    };
    let mapped = |engines: &[Engine]| {
        engines
            .iter()
            .map(|it| it.record.mapped)
            .collect::<Vec<_>>()
    };
    let mut listing = read_all(&folder).map_err(failure(path))?;
    // Memory that changes hands during one pass would be counted twice.
    for _ in 1..READ_ATTEMPTS {
        let previous = mapped(&listing.0);
        listing = read_all(&folder).map_err(failure(path))?;
        if listing.1.is_empty() && mapped(&listing.0) == previous {
            break;
        }
    }
    Ok(listing)
}

fn read_all(folder: &Folder) -> io::Result<(Vec<Engine>, Vec<Error>)> {
    let mut roll = Roll::default();
    roll.anchor_to(folder)?;
    let (mut engines, mut unreadable) = (Vec::new(), Vec::new());
    for device in folder
        .seats()?
        .iter()
        .map(|seat| seat.device)
        .collect::<BTreeSet<_>>()
    {
        let (mut seats, mut records) = (Vec::new(), Vec::new());
        for (seat, _) in roll
            .call(device)?
            .into_iter()
            .filter(|it| it.1 == Presence::Seated)
        {
            match folder.read_record(seat) {
                Ok(record) if record.name.is_empty() => {}
                Ok(record) => {
                    let limit = folder.read_limit(seat).unwrap_or(record.limit);
                    seats.push(seat);
                    records.push(Record { limit, ..record });
                }
                Err(error) => unreadable.push(error),
            }
        }
        engines.extend(seats.iter().zip(&records).map(|(seat, record)| Engine {
            seat: seat.to_string(),
            record: record.clone(),
            pool_budget: rules::pool_budget(&records, &record.pool),
            device_room: rules::device_room(&records),
        }));
    }
    Ok((engines, unreadable))
}

/// Limits the engine in `seat` for as long as it lives, or lifts its limit. Its floor still stands.
pub fn set_limit(path: &Path, seat: &str, limit: Option<u64>) -> Result<(), Error> {
    let seat =
        Seat::parse(seat).ok_or_else(|| Error::InvalidArgument(format!("no seat {seat:?}")))?;
    let written =
        Folder::open(path).and_then(|it| it.write_limit(seat, limit.unwrap_or(UNLIMITED)));
    written.map_err(failure(path))
}
