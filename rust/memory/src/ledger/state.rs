//! A member's own record, and its snapshots of its neighbours' records.

use std::thread;
use std::time::Duration;

use super::device_lock::{lock_owner, neighbours_lock};
use super::error::Error;
use super::fair_share::fair_shares;
use super::handle::LedgerHandle;
use super::member_id::MemberId;
use super::record::{DeviceLock, LEASE_MS, Loan, Record, UNLIMITED, are_one_engine};
use super::{bounds, names, sleep, sys};

/// What an [`Account`](super::Account) keeps behind its mutex.
pub struct State {
    pub handle: LedgerHandle,
    /// The member's own record. Its file is only a copy, which can be written again.
    pub own: Record,
    /// The neighbours, from the last time that all their records could be read.
    pub neighbours: Vec<(MemberId, Record)>,
    /// Whether a thread should renew the device lock, and whether one is running.
    pub should_renew: bool,
    pub is_renewing: bool,
    /// What `room.rs` has added to the member's quota for now.
    pub aside: Loan,
    /// The name that the member asked for. It has a numbered one while that is taken.
    given_name: String,
    /// The operator's limit on the engine that has `given_name`. It passes on with the name.
    namesakes_limit: u64,
}

impl State {
    /// Finishes joining. The record's name is `name`, or has a suffix if that is taken.
    pub fn settle(handle: LedgerHandle, own: Record, name: String) -> Result<Self, Error> {
        let given_budget = own.budget;
        let mut state = Self {
            handle,
            neighbours: Vec::new(),
            should_renew: false,
            is_renewing: false,
            aside: Loan::default(),
            given_name: name,
            namesakes_limit: UNLIMITED,
            own,
        };
        state.snapshot_with_retries()?;
        if !(state.neighbours.iter()).any(|(_, it)| it.pool == state.own.pool) {
            // The operator's budget was for engines that have all ended.
            state.handle.folder().remove_budget(&state.own);
            state.own.budget = given_budget;
        }
        // A name is settled once it has been published and no other engine is then seen with it.
        while state.own.name.is_empty() || state.engine_named(&state.own.name).is_some() {
            let is_taken = |name: &str| state.engine_named(name).is_some();
            state.own.name = names::first_free(&state.given_name, is_taken);
            state.snapshot_with_retries()?;
        }
        state.take_name_back();
        Ok(state)
    }

    /// Takes the given name once it is free, with the limit of the engine that had it. So the new
    /// engine of a rolling deploy takes the old one's place. Call it after a snapshot.
    pub fn take_name_back(&mut self) {
        if self.own.name == self.given_name {
            return;
        }
        if let Some(namesake) = self.engine_named(&self.given_name) {
            self.namesakes_limit = namesake.limit;
            return;
        }
        // Names break ties in the queue for the device lock, so they must not change there.
        if self.own.device_lock.is_some() {
            return;
        }
        let numbered = std::mem::replace(&mut self.own.name, self.given_name.clone());
        if self.snapshot().is_ok() && self.engine_named(&self.given_name).is_none() {
            if self.handle.folder().read_limit(self.handle.id()).is_none() {
                self.own.limit = self.own.limit.min(self.namesakes_limit);
            }
        } else if self.engine_named(&numbered).is_none() {
            self.own.name = numbered;
        } else {
            let is_taken = |name: &str| self.engine_named(name).is_some();
            self.own.name = names::first_free(&self.given_name, is_taken);
        }
        self.publish();
    }

    fn engine_named(&self, name: &str) -> Option<&Record> {
        let mut records = self.neighbours.iter().map(|(_, it)| it);
        records.find(|it| it.name == name && !it.is_sibling_of(&self.own))
    }

    /// Records the time of a poll. It moves in coarse steps, so most polls need no write.
    pub fn note_poll(&mut self) {
        let now = sys::now();
        if (self.own.polled_at).is_none_or(|it| now.abs_diff(it) >= LEASE_MS / 4) {
            self.own.polled_at = Some(now);
        }
    }

    /// Publishes a change that is safe to lose for a while. The next snapshot retries a failure.
    pub fn publish(&mut self) {
        let _ = self.handle.publish(&self.own);
    }

    /// Publishes the member's record, and only then reads the others. Its own is first in the
    /// result.
    pub fn snapshot(&mut self) -> Result<Vec<Record>, Error> {
        // The operator's bounds stay if their files are lost. `UNLIMITED` lifts a limit.
        let folder = self.handle.folder();
        self.own.limit = (folder.read_limit(self.handle.id())).unwrap_or(self.own.limit);
        self.own.budget = folder.read_budget(&self.own).unwrap_or(self.own.budget);
        self.handle.repair(&self.own)?;
        self.neighbours = self.handle.neighbours()?;
        Ok(self.records())
    }

    /// Takes a snapshot, but gives neighbours 200 ms to repair their records. It sleeps, so it is
    /// for start-up only.
    pub fn snapshot_with_retries(&mut self) -> Result<Vec<Record>, Error> {
        (0..20).fold(self.snapshot(), |result, _| match result {
            Err(Error::UnreadableRecord { .. }) => {
                thread::sleep(Duration::from_millis(10));
                self.snapshot()
            }
            result => result,
        })
    }

    /// Takes a snapshot, or falls back on the last records that could be read.
    pub fn latest_snapshot(&mut self) -> Vec<Record> {
        self.snapshot().unwrap_or_else(|_| self.records())
    }

    pub fn records(&self) -> Vec<Record> {
        let neighbours = self.neighbours.iter().map(|(_, it)| it);
        [&self.own].into_iter().chain(neighbours).cloned().collect()
    }

    /// Nudges the neighbours that should unmap memory or go to sleep. `records` is the latest
    /// snapshot, and `targets` has its [`targets`].
    pub fn nudge_neighbours(&self, records: &[Record], targets: &[u64]) {
        let now = sys::now();
        let requests = sleep::requests(records, now);
        let is_frozen = records
            .iter()
            .any(|it| it.device_lock.is_some_and(|it| !it.reclaims));
        for (index, (id, record)) in (1..).zip(&self.neighbours) {
            // A busy engine polls often enough by itself.
            let should_act = record.mapped > targets[index] || requests[index].is_some();
            let can_act = !(is_frozen || record.usage.is_busy || record.is_stalled(now));
            if should_act && can_act && !are_one_engine(records, 0, index) {
                self.handle.folder().nudge(*id);
            }
        }
    }

    /// Renews the lease on the device lock, and first draws a ticket if there is no valid one.
    pub fn renew_lock(&mut self, reclaims: bool) {
        let renewed_at = sys::now();
        // A member whose lease has expired goes to the back of the queue.
        let current = self
            .own
            .device_lock
            .filter(|it| renewed_at - it.renewed_at < LEASE_MS);
        let ticket = current.map(|lock| lock.ticket).unwrap_or_else(|| {
            self.own.device_lock = Some(DeviceLock {
                ticket: 0,
                renewed_at,
                reclaims,
            });
            let tickets = self
                .latest_snapshot()
                .into_iter()
                .filter_map(|it| Some(it.device_lock?.ticket));
            // The clock keeps the order when a neighbour's ticket cannot be read.
            tickets.fold(renewed_at, u64::max).saturating_add(1)
        });
        self.own.device_lock = Some(DeviceLock {
            ticket,
            renewed_at,
            reclaims,
        });
        self.publish();
    }
}

/// Returns the most that the first member may have mapped, or `None` if it may not charge at all.
pub fn max_mapped(records: &[Record]) -> Option<u64> {
    bounds::max_mapped(records).filter(|_| neighbours_lock(records, sys::now()).is_none())
}

/// Returns the most that each member should have mapped now, which is normally its fair share.
///
/// A target leaves out the cache while another engine's device lock reclaims it.
pub fn targets(records: &[Record]) -> Vec<u64> {
    let now = sys::now();
    let reclaims = |&owner: &usize| records[owner].device_lock.is_some_and(|it| it.reclaims);
    let reclaimer = lock_owner(records, now).filter(reclaims);
    let shares = fair_shares(&sleep::with_stalled_pinned(records, now));
    let target = |(index, (record, share)): (usize, (&Record, u64))| {
        let is_reclaimed = reclaimer.is_some_and(|it| !are_one_engine(records, it, index));
        let most = if is_reclaimed {
            record.usage.needed
        } else {
            UNLIMITED
        };
        share.min(most).max(record.quota.min)
    };
    records.iter().zip(shares).enumerate().map(target).collect()
}
