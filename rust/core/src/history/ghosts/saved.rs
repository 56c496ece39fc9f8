//! The ghost cache across a restart. With its entries, a conversation's next turn is known as one.

use std::collections::VecDeque;

use super::{Entry, GhostCache, MAX_INDEX_SLOTS};
use crate::error::Result;
use crate::history::class::Class;
use crate::history::ghost_index::{GhostIndex, Serial};
use crate::history::hazard::{Hazards, first_age};
use crate::history::scan::ScanDetector;
use crate::saved::{Reader, Writer};

const ENTRY_BYTES: usize = 31;
const SLOT_BYTES: usize = 12;
/// The bytes of the three counts, and of the first entry's number.
const COUNT_BYTES: usize = 20;
/// No count comes near these, and sums of them cannot overflow.
const MAX_NUMBER: u64 = 1 << 60;
const MAX_DEPTH: u32 = 1 << 30;

impl GhostCache {
    pub fn save(&self, writer: &mut Writer) {
        writer.put(self.now);
        writer.put(self.faded_at);
        writer.put(self.answer_reuse);
        writer.put(self.tail_edit_rate);
        writer.put(self.rewinds.rate);
        self.hazards.save(writer);
        self.scans.save(writer);
        writer.put(self.hash_block_size as u64);
        writer.put_flag(self.lru_lifetime().is_some());

        let offset_of = |serial| Some(self.offset(serial)).filter(|&at| at < self.entries.len());
        let mut num_slots = vec![0; self.entries.len()];
        for offset in (self.index.slots()).filter_map(|(_, _, serial)| offset_of(serial)) {
            num_slots[offset] += 1;
        }
        let first = first_that_fits(&num_slots, writer.room().saturating_sub(COUNT_BYTES));
        writer.put(self.num_forgotten + first as u64);
        writer.put((self.entries.len() - first) as u32);
        (self.entries.range(first..)).for_each(|entry| entry.save(writer, self.now));

        writer.put(self.index.capacity() as u32);
        writer.put(num_slots[first..].iter().sum::<usize>() as u32);
        for (position, tag, serial) in self.index.slots() {
            if offset_of(serial).is_some_and(|offset| offset >= first) {
                writer.put(position as u32);
                writer.put(tag);
                writer.put(serial);
            }
        }
    }

    /// Fills a new ghost cache. After an error, it is of no use.
    pub fn restore(&mut self, reader: &mut Reader<'_>) -> Result<()> {
        self.now = reader.get(0..=MAX_NUMBER)?;
        self.faded_at = reader.get(0..=self.now)?;
        self.answer_reuse = reader.get(0.0..=1.0)?;
        self.tail_edit_rate = reader.get(0.0..=1.0)?;
        self.rewinds.rate = reader.get(0.0..=1.0)?;
        self.hazards = Hazards::read(reader)?;
        self.scans = ScanDetector::read(reader)?;
        let has_same_hashes = reader.get(1..=u64::MAX)? == self.hash_block_size as u64;
        let had_overflowed = reader.get_flag()?;

        let num_forgotten = reader.get(0..=MAX_NUMBER)?;
        let mut entries = VecDeque::<Entry>::new();
        for _ in 0..reader.get(0..=u32::MAX)? {
            let max_age = entries.back().map_or(u32::MAX, |last| last.age(self.now));
            entries.push_back(Entry::read(reader, self.now, max_age)?);
        }

        // A slot lacks the bits that would place it in an index of another size. So the old size
        // stays, unless the pool has changed too much for that.
        let capacity = reader.get(1..=MAX_INDEX_SLOTS as u32)?;
        let own = self.index.capacity();
        let fits = has_same_hashes && (own / 2..=own * 2).contains(&(capacity as usize));
        let mut index = fits.then(|| GhostIndex::new(capacity as usize));
        for _ in 0..reader.get(0..=capacity)? {
            let position = reader.get(0..=capacity - 1)? as usize;
            let (tag, serial) = (reader.get(1..=u32::MAX)?, reader.get(0..=Serial::MAX)?);
            (index.iter_mut()).for_each(|index| index.set_slot(position, tag, serial));
        }
        if let Some(index) = index {
            (self.index, self.entries, self.num_forgotten) = (index, entries, num_forgotten);
            self.settle_entries(had_overflowed);
        }
        Ok(())
    }

    /// Brings all that follows from the entries into line with them.
    fn settle_entries(&mut self, had_overflowed: bool) {
        let excess = self.entries.len().saturating_sub(self.max_entries);
        self.entries.drain(..excess);
        self.num_forgotten += excess as u64;
        for (bin, frontier) in self.frontiers.iter_mut().enumerate() {
            let is_too_old = |entry: &Entry| entry.age(self.now) >= first_age(bin + 1);
            *frontier = self.num_forgotten + self.entries.partition_point(is_too_old) as u64;
        }
        // LRU would have lost its blocks in the restart. But an empty shadow says that the pool is
        // too small, which one that has never overflowed is not.
        match had_overflowed || self.num_forgotten > 0 {
            true => (self.lru).start_at(self.num_forgotten + self.entries.len() as u64),
            false => (0..)
                .zip(&self.entries)
                .for_each(|(number, entry)| self.lru.resize(number, 0, entry.end - entry.start)),
        }
    }
}

/// The offset from which the entries fit in `room`, given the number of each one's slots.
fn first_that_fits(num_slots: &[usize], room: usize) -> usize {
    let mut size = 0;
    let last_left_out = num_slots.iter().rposition(|count| {
        size += ENTRY_BYTES + count * SLOT_BYTES;
        size > room
    });
    last_left_out.map_or(0, |offset| offset + 1)
}

impl Entry {
    fn save(&self, writer: &mut Writer, now: u64) {
        writer.put(self.age(now));
        writer.put(self.end);
        writer.put(self.length);
        writer.put(self.start);
        writer.put(self.class.index() as u8);
        writer.put(self.num_seen);
        writer.put(self.task_start);
        writer.put(self.num_repeats);
        writer.put(self.num_uses);
        writer.put(self.log_gap);
    }

    fn read(reader: &mut Reader<'_>, now: u64, max_age: u32) -> Result<Self> {
        let age = reader.get(0..=max_age)?;
        let end = reader.get(1..=MAX_DEPTH)?;
        let length = reader.get(1..=end)?;
        Ok(Self {
            time: (now as u32).wrapping_sub(age),
            end,
            length,
            start: reader.get(end - length..=end)?,
            class: Class::read(reader)?,
            num_seen: reader.get(0..=MAX_DEPTH)?,
            task_start: reader.get(0..=MAX_DEPTH)?,
            num_repeats: reader.get(0..=u8::MAX)?,
            num_uses: reader.get(0..=u8::MAX)?,
            log_gap: reader.get(0.0..=64.0)?,
        })
    }
}
