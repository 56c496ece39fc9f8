//! Room for blobs that are about to be written.
//!
//! A writer reserves a place, writes to it under no lock, and then turns the reservation into a
//! blob. One that was killed never returns, so a reservation expires. If its writer was only slow,
//! it may still overwrite the place's next blob, which then fails its checksum.

use std::num::NonZeroU64;
use std::time::{Duration, SystemTime};

use super::{Blob, Tables, first};
use crate::data::Data;
use crate::error::{Error, Result};
use crate::faults::Faults;
use crate::format::{MIB, Name, PAGE, Place, padded};

const LIFETIME: Duration = Duration::from_secs(60);
/// A burst may use this much of the write rate that went unused before it.
const BURST: Duration = Duration::from_secs(10);
/// A debt to the write rate is cut to this, so that a clock that is set back stops no writes.
const MAX_DEBT: Duration = Duration::from_secs(3600);
const GROWTH: u64 = 64 * MIB;
/// The data file leaves the index up to this much of a file system that is filling up.
const ROOM_FOR_INDEX: u64 = 256 * MIB;
/// Up to this many times a blob's length is evicted in search of one run for it, before it is
/// split. With blobs of several lengths, splitting at once would grind the file into single pages.
const SEARCH: u64 = 8;

/// A blob that a writer wants to add.
pub struct Wish {
    pub name: Name,
    pub length: u64,
    /// It is infinite for a record.
    pub value: f64,
}

impl Wish {
    /// A record replaces its namesake, and is never throttled.
    fn is_record(&self) -> bool {
        self.value.is_infinite()
    }
}

pub struct Reservation {
    id: i64,
    place: Place,
}

#[derive(Clone, Copy)]
pub enum Refusal {
    Declined,
    Throttled,
}

pub enum Answer {
    Reserved(Reservation),
    Present,
    Refused(Refusal),
}

impl Answer {
    pub fn place(&self) -> Option<&Place> {
        match self {
            Self::Reserved(reservation) => Some(&reservation.place),
            _ => None,
        }
    }
}

impl Tables<'_> {
    /// Answers the wishes in order. After a refusal, or with an earlier one, it refuses the rest.
    pub fn reserve(
        &mut self,
        wishes: &[Wish],
        mut refusal: Option<Refusal>,
        write_rate: Option<NonZeroU64>,
        data: &Data,
        faults: &Faults,
    ) -> Result<Vec<Answer>> {
        let now = nanos(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        self.cancel_reservations(|made_at, _| made_at.abs_diff(now) > nanos(LIFETIME))?;
        // Values rise first, so that no wish evicts a blob that a later one wants kept.
        let is_present =
            |wish: &Wish| Ok(!wish.is_record() && self.raise_value(wish.name.short(), wish.value)?);
        let are_present = wishes.iter().map(is_present).collect::<Result<Vec<_>>>()?;
        let mut answers = Vec::new();
        for (wish, is_present) in wishes.iter().zip(are_present) {
            let answer = match refusal {
                _ if is_present => Answer::Present,
                Some(refusal) => Answer::Refused(refusal),
                None if write_rate.is_some() && !wish.is_record() && self.is_in_debt(now) => {
                    Answer::Refused(Refusal::Throttled)
                }
                None => match self.find_room(padded(wish.length), wish.value, data, faults)? {
                    Some(place) => Answer::Reserved(self.hold(place, write_rate, now)?),
                    None => Answer::Refused(Refusal::Declined),
                },
            };
            if let Answer::Refused(latest) = answer {
                refusal = Some(latest);
            }
            answers.push(answer);
        }
        Ok(answers)
    }

    /// Whether more has been written than the write rate has paid for.
    fn is_in_debt(&mut self, now: u64) -> bool {
        self.totals.paid_at = self.totals.paid_at.min(now + nanos(MAX_DEBT));
        self.totals.paid_at > now
    }

    /// Reserves a place, and counts it as written.
    fn hold(
        &mut self,
        place: Place,
        write_rate: Option<NonZeroU64>,
        now: u64,
    ) -> Result<Reservation> {
        let (totals, num_bytes) = (&mut self.totals, place.num_bytes());
        totals.written_bytes = totals.written_bytes.saturating_add(num_bytes);
        if let Some(rate) = write_rate {
            let cost = (num_bytes as f64 / rate.get() as f64 * 1e9) as u64;
            let start = totals.paid_at.max(now.saturating_sub(nanos(BURST)));
            totals.paid_at = start.saturating_add(cost);
        }
        // The id is random, so that a writer cannot find its own in an index that is newer.
        let statement = "INSERT INTO reservations VALUES (random(), ?, ?)";
        self.execute(statement, (now, place.encode()))?;
        let id = self.sql.last_insert_rowid();
        Ok(Reservation { id, place })
    }

    /// Turns a reservation into its blob, or frees its place if it has none. Returns whether the
    /// folder now has the blob, which it has not if the reservation has lapsed.
    pub fn redeem(
        &mut self,
        reservation: &Reservation,
        wish: &Wish,
        blob: Option<&Blob>,
    ) -> Result<bool> {
        if self.execute("DELETE FROM reservations WHERE id = ?", [reservation.id])? == 0 {
            return Ok(false);
        }
        match blob {
            None => self.release(&reservation.place)?,
            Some(blob) if wish.is_record() => self.add_record(wish.name.short(), blob)?,
            Some(blob) => self.add_block(wish.name.short(), wish.value, blob)?,
        }
        Ok(blob.is_some())
    }

    /// Frees the places of the reservations that `is_void` picks by their time and place.
    pub(super) fn cancel_reservations(
        &mut self,
        is_void: impl Fn(u64, &Place) -> bool,
    ) -> Result<()> {
        let query = "SELECT id, made_at, place FROM reservations";
        for (id, made_at, place) in self.rows::<(i64, u64, Vec<u8>)>(query, |row| row.try_into())? {
            let place = Place::decode(&place, self.totals.end)?;
            if is_void(made_at, &place) {
                self.change_one("DELETE FROM reservations WHERE id = ?", [id])?;
                self.release(&place)?;
            }
        }
        Ok(())
    }

    /// Takes free bytes, or else grows the data file, or else evicts what is worth less.
    fn find_room(
        &mut self,
        num_bytes: u64,
        value: f64,
        data: &Data,
        faults: &Faults,
    ) -> Result<Option<Place>> {
        // Two rows go for each that comes, until the index has room again.
        if self.is_crowded()? && !(self.evict_below(value)? | self.evict_below(value)?) {
            return Ok(None);
        }
        if let Some(place) = self.take_whole(num_bytes)? {
            return Ok(Some(place));
        }
        match self.grow(num_bytes, data) {
            Err(fault @ Error::Full) => faults.report(&fault),
            grown => grown?,
        }
        if num_bytes > self.totals.end {
            return Ok(None);
        }
        let enough = num_bytes + (SEARCH * num_bytes).min(self.totals.end / 64);
        loop {
            if let Some(place) = self.take_whole(num_bytes)? {
                return Ok(Some(place));
            }
            if self.totals.free_bytes >= enough || !self.evict_below(value)? {
                break;
            }
        }
        if self.totals.free_bytes >= num_bytes {
            return self.take_pieces(num_bytes).map(Some);
        }
        // With nothing in any table, the pages that are not free have leaked.
        let query = "SELECT 1 FROM blobs UNION ALL SELECT 1 FROM reservations LIMIT 1";
        match self.row::<u8>(query, [], first)? {
            Some(_) => Ok(None),
            None => Err(Error::damaged_index("it has lost rows")),
        }
    }

    fn grow(&mut self, num_bytes: u64, data: &Data) -> Result<()> {
        let (end, limits) = (self.totals.end, self.limits());
        let wanted = GROWTH.max(num_bytes).min(limits.data - end);
        if wanted == 0 {
            return Ok(());
        }
        let room = data
            .room()?
            .saturating_sub(limits.index.min(ROOM_FOR_INDEX));
        let growth = wanted.min(room / PAGE * PAGE);
        if growth == 0 {
            return Err(Error::Full);
        }
        data.grow(end, growth)?;
        self.totals.end += growth;
        self.totals.is_full = false;
        self.release(&Place(std::iter::once(end..end + growth).collect()))
    }
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}
