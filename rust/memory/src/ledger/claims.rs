//! Claims: how requests that need more than their engine's `min` take turns on a device.
//!
//! A *claim* is the memory in which one such request could run alone, with a ticket that is the
//! request's time of arrival. It grows with the answer, and ends with the request. Every member
//! goes through all claims from the oldest, before any other memory is shared out. A claim is:
//!
//! - *granted* if it fits beside the minimums and the older grants. Its engine's share is then at
//!   least that large, whatever the neighbours need.
//! - *blocked* if it fits only once older claims have ended. A younger claim may pass it, if that
//!   would still fit when its turn comes. Until then, the memory is not kept idle for it.
//! - skipped if it does not even fit alone, as beside an engine that is stopped.
//!
//! For example, take a budget of 16 and three engines with a `min` of 1. `a` claims 9, then `b`
//! claims 10, and then `c` claims 4. `a` is granted, and `b` is blocked. `c` passes it, since both
//! 9 + 1 + 4 and 1 + 10 + 4 fit. With a claim of 6, `c` would have been blocked too.
//!
//! An engine starts a request only if its [`Turn`] covers it. An engine whose claim is no longer
//! granted gets a lower target, and preempts the request when that next needs a block. This is the
//! wound-wait rule of databases: the old never wait for the young.
//!
//! An engine also makes one claim for all its *running* long requests together, with the ticket of
//! the youngest. So a later request waits for them, and does not preempt them. This claim takes
//! what is left if it does not fit. While it keeps the engine above its fair share, the engine
//! starts no long request, so a backlog cannot hold the device for ever.
//!
//! # Why every request ends
//!
//! Take the oldest request with a claim, on any device. Its engine has one ticket for it on all its
//! devices, so it is first on each, and start-up has checked that it fits beside the minimums.
//! Neighbours whose weights are in its way are asked to sleep, as `sleep.rs` describes.
//!
//! - **No deadlock.** Its grant depends on no other request, at any length that it can reach. The
//!   neighbours' targets leave room for it, and they meet their targets without more memory: by
//!   eviction, and by preemption. So no cycle of waits passes through it.
//!   A request that waits for its turn holds no blocks, and holds up no other in its engine.
//! - **No endless preemption.** A grant is lost only to what is older, so the oldest keeps its own.
//!   With a pool in which it can run alone, it ends as it would in a fixed pool of that size.
//! - **No starvation.** A ticket is kept through preemptions, and new requests get later ones. So
//!   finitely many are ahead of any request, and each becomes the oldest or ends before that.
//!   A request with no claim fits in its engine's `min`, and waits for no neighbour.
//!
//! A killed engine's claims end with its record. A stopped one keeps what it has mapped, but its
//! claims do not count until it polls again, so it delays only requests that need that very memory.
//!
//! Claims only steer the targets. The budget is kept by the charges, so a stale or racing claim can
//! cost a preemption and nothing more. The same goes for a neighbour that knows nothing of claims.

use super::bounds::{device_room, pool_budget, total};
use super::record::{Claim, Record, UNLIMITED, are_one_engine};

/// The long requests that a member's engine may start. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Turn {
    /// The ticket of the oldest claim that is blocked, or [`UNLIMITED`].
    pub blocked_ticket: u64,
    /// The member's grant, which is the largest claim that a request up to that ticket may have.
    pub granted: u64,
    /// The largest claim that any request may have, since it would delay nobody.
    pub passing: u64,
    /// Whether running requests keep the member above its fair share, so that none may start.
    pub is_over_share: bool,
}

/// One ticket of one engine, with the claim that each of its members has made under it.
pub struct Entry {
    pub ticket: u64,
    pub is_for_running: bool,
    pub sizes: Vec<(usize, u64)>,
}

impl Entry {
    /// Returns one of the members that have made the claim.
    pub fn member(&self) -> usize {
        self.sizes[0].0
    }
}

/// Returns the claims of one device, from the oldest.
pub fn queue(records: &[Record]) -> Vec<Entry> {
    let mut claims = Vec::new();
    for (index, record) in records.iter().enumerate() {
        let alone = record.claims.alone.iter().map(|claim| (claim, false));
        let running = record.claims.running.iter().map(|claim| (claim, true));
        for (&Claim { ticket, size }, is_for_running) in alone.chain(running) {
            let place = (ticket, is_for_running, &record.engine_id, &record.name);
            claims.push((place, index, size.min(record.effective_max())));
        }
    }
    claims.sort_unstable();
    let entries = claims.chunk_by(|a, b| a.0 == b.0).map(|claims| Entry {
        ticket: claims[0].0.0,
        is_for_running: claims[0].0.1,
        sizes: (claims.iter().map(|&(_, index, size)| (index, size))).collect(),
    });
    entries.collect()
}

/// The outcome of one pass through the queue.
pub struct Grants<'a> {
    records: &'a [Record],
    /// Each member's largest grant, or else its `min`.
    pub sizes: Vec<u64>,
    /// For each blocked claim, its ticket, and what the members will have when its turn comes.
    blocked: Vec<(u64, Vec<u64>)>,
}

impl<'a> Grants<'a> {
    /// Decides every claim of one device.
    pub fn of_all(records: &'a [Record]) -> Self {
        Self::of(records, |_| true)
    }

    /// Decides the claims as if no running request had to be spared.
    pub fn without_running(records: &'a [Record]) -> Self {
        Self::of(records, |entry| !entry.is_for_running)
    }

    /// Decides the claims that are older than a ticket.
    pub fn before(records: &'a [Record], ticket: u64) -> Self {
        Self::of(records, |entry| entry.ticket < ticket)
    }

    fn of(records: &'a [Record], counts: impl Fn(&Entry) -> bool) -> Self {
        let minimums: Vec<_> = records.iter().map(|record| record.quota.min).collect();
        let mut grants = Self {
            records,
            sizes: minimums.clone(),
            blocked: Vec::new(),
        };
        for entry in queue(records).into_iter().filter(counts) {
            if entry.is_for_running {
                grants.grant_what_is_left(&entry);
            } else if let Some(alone) = grants.with(&minimums, &entry) {
                grants.grant_or_block(&entry, alone);
            }
        }
        grants
    }

    fn grant_what_is_left(&mut self, entry: &Entry) {
        let before = self.sizes.clone();
        for &(member, size) in &entry.sizes {
            self.sizes[member] = size.min(self.most(&before, member)).max(before[member]);
        }
    }

    fn grant_or_block(&mut self, entry: &Entry, alone: Vec<u64>) {
        let at_turn = |(ticket, sizes): &(u64, Vec<u64>)| Some((*ticket, self.with(sizes, entry)?));
        let later: Option<Vec<_>> = self.blocked.iter().map(at_turn).collect();
        match self.with(&self.sizes, entry).zip(later) {
            Some(granted) => (self.sizes, self.blocked) = granted,
            None => self.blocked.push((entry.ticket, alone)),
        }
    }

    /// Returns the turn of the first member, whose fair share is `share` if nothing runs.
    pub fn turn(&self, share: u64) -> Turn {
        let running = self.records[0].claims.running.map_or(0, |claim| claim.size);
        let plans = self.blocked.iter().map(|(_, sizes)| sizes);
        let now = self.most(&self.sizes, 0);
        Turn {
            blocked_ticket: self.blocked.first().map_or(UNLIMITED, |first| first.0),
            granted: self.sizes[0],
            passing: plans.map(|sizes| self.most(sizes, 0)).fold(now, u64::min),
            is_over_share: running.min(self.sizes[0]) > share,
        }
    }

    /// Returns `sizes` raised to a claim, if that fits.
    fn with(&self, sizes: &[u64], entry: &Entry) -> Option<Vec<u64>> {
        let mut raised = sizes.to_vec();
        for &(member, size) in &entry.sizes {
            raised[member] = raised[member].max(size);
        }
        self.left(&raised, entry.member()).map(|_| raised)
    }

    /// Returns the size to which a member could be raised, with all its siblings raised alike.
    fn most(&self, sizes: &[u64], member: usize) -> u64 {
        let siblings = (0..sizes.len()).filter(|&i| are_one_engine(self.records, i, member));
        let each = self.left(sizes, member).unwrap_or(0) / siblings.count() as u64;
        (sizes[member].saturating_add(each)).min(self.records[member].effective_max())
    }

    /// Returns what `sizes` leave to a member's pool, or `None` if they do not fit.
    fn left(&self, sizes: &[u64], member: usize) -> Option<u64> {
        let (records, pool) = (self.records, &self.records[member].pool);
        let in_pool = (0..sizes.len()).filter(|&i| records[i].pool == *pool);
        let in_pool = pool_budget(records, pool).checked_sub(total(in_pool.map(|i| sizes[i])))?;
        let on_device = device_room(records).checked_sub(total(sizes.iter().copied()))?;
        Some(in_pool.min(on_device))
    }
}
