//! The rules by which engines take turns, when their minimums and weights do not fit together.
//!
//! A sleeping member *lends* part of its quota: it lowers its `min` and `overhead` by its [`Loan`].
//! To wake, it queues with a ticket. The queue is first come, first served, and only its head
//! claims room, by raising its quota again. Neighbours' caches then give way as they do for any
//! `min`. If the minimums themselves do not fit, neighbours that allow it are asked to sleep:
//!
//! ```text
//! order    = idle engines, the longest idle first, and then busy ones
//! sleepers = those in that order whose loans lower the shortage, until there is none,
//!            less those that a later, larger loan has made needless
//! ```
//!
//! For example, take a budget of 16. `a` and `b` are awake with a `min` of 6 each, and `c` wakes
//! with a `min` of 8. The shortage is 20 - 16 = 4, so only the longer idle of `a` and `b` sleeps.
//!
//! Nobody sends these requests: every member computes them from the same records. An engine has
//! one ticket on all its devices, so the earliest engine is the head on all of them, and no two
//! can wait for each other. A stalled member is skipped, in the queue and as a sleeper.

use super::bounds::{check_minimums, shortage};
use super::device_lock::lock_owner;
use super::error::Error;
use super::names::is_numbered_after;
use super::record::{Loan, Record, are_one_engine};

/// The reason why an engine is asked to sleep.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SleepRequest {
    /// A neighbour is about to load weights of a size that nobody knows yet.
    ForStart,
    /// A neighbour has requests, and cannot wake until this engine sleeps.
    ForWake,
}

impl Record {
    /// Lowers the quota by the loan, unless it is already lent.
    pub(super) fn lend(&mut self) {
        if !std::mem::replace(&mut self.sleep.is_lending, true) {
            self.quota.min = self.quota.min.saturating_sub(self.sleep.loan.min);
            self.quota.overhead = self.quota.overhead.saturating_sub(self.sleep.loan.overhead);
        }
    }

    /// Raises the quota by the loan, if it is lent.
    pub(super) fn claim(&mut self) {
        if std::mem::take(&mut self.sleep.is_lending) {
            self.quota.min = self.quota.min.saturating_add(self.sleep.loan.min);
            self.quota.overhead = self.quota.overhead.saturating_add(self.sleep.loan.overhead);
        }
    }

    /// Returns whether the member could lend now if it were asked.
    fn could_lend(&self, now: u64) -> bool {
        let is_willing = self.usage.may_sleep || self.sleep.ticket.is_some();
        is_willing && !self.sleep.is_lending && !self.is_stalled(now)
    }
}

/// Returns the records, with each stalled member's `min` raised to all that it has mapped.
pub fn with_stalled_pinned(records: &[Record], now: u64) -> Vec<Record> {
    let mut records = records.to_vec();
    for record in records.iter_mut().filter(|it| it.is_stalled(now)) {
        record.quota.min = record.quota.min.max(record.mapped);
    }
    records
}

/// Returns the member whose turn it is to claim room, or `None` while an engine is loading.
pub fn head_of_queue(records: &[Record], now: u64) -> Option<usize> {
    if lock_owner(records, now).is_some_and(|owner| records[owner].is_starting()) {
        return None;
    }
    (0..records.len())
        .filter(|&i| records[i].sleep.ticket.is_some() && !records[i].is_stalled(now))
        .min_by_key(|&i| {
            (
                records[i].sleep.ticket,
                &records[i].engine_id,
                &records[i].name,
            )
        })
}

/// Returns the members that must sleep before `waker` fits, or `None` if no such set is willing.
pub fn sleepers_for(records: &[Record], waker: usize, now: u64) -> Option<Vec<usize>> {
    let pool = &records[waker].pool;
    let mut plan = with_stalled_pinned(records, now);
    for_engine(&mut plan, waker, Record::claim);
    let mut candidates: Vec<_> = (0..records.len())
        .filter(|&i| records[i].could_lend(now) && !are_one_engine(records, i, waker))
        .collect();
    // A member that has claimed room out of turn goes first, since it has only to withdraw.
    candidates.sort_by_key(|&i| {
        let Record {
            usage,
            idle_since,
            name,
            ..
        } = &records[i];
        (!usage.is_asleep, usage.is_busy, idle_since, name)
    });
    let shortage_without = |sleepers: &[usize]| {
        let mut trial = plan.clone();
        (sleepers.iter()).for_each(|&it| for_engine(&mut trial, it, Record::lend));
        shortage(&trial, pool)
    };
    let mut chosen = Vec::new();
    for candidate in candidates {
        let before = shortage_without(&chosen);
        chosen.push(candidate);
        if shortage_without(&chosen) == before {
            chosen.pop();
        }
    }
    if shortage_without(&chosen) > 0 {
        return None;
    }
    for index in (0..chosen.len()).rev() {
        let spared = chosen.remove(index);
        if shortage_without(&chosen) > 0 {
            chosen.insert(index, spared);
        }
    }
    let is_chosen = |&i: &usize| chosen.iter().any(|&it| are_one_engine(records, i, it));
    Some((0..records.len()).filter(is_chosen).collect())
}

/// Returns the members that should sleep before `starter` loads its weights: all that are idle and
/// allow it. The engine that it replaces is spared, since that must serve until it has started.
pub fn sleepers_for_start(records: &[Record], starter: usize, now: u64) -> Vec<usize> {
    let should_sleep = |it: &Record| {
        let is_replaced = is_numbered_after(&records[starter].name, &it.name);
        it.could_lend(now) && !(it.usage.is_busy || it.usage.is_asleep || is_replaced)
    };
    (0..records.len())
        .filter(|&i| should_sleep(&records[i]))
        .collect()
}

/// Returns what is asked of each member.
pub fn requests(records: &[Record], now: u64) -> Vec<Option<SleepRequest>> {
    let mut requests = vec![None; records.len()];
    // A starting engine asks its neighbours to sleep by polling while it has no device lock.
    let is_asking = |it: &Record| {
        it.is_starting()
            && it.polled_at.is_some()
            && it.device_lock.is_none()
            && !it.is_stalled(now)
    };
    for starter in (0..records.len()).filter(|&i| is_asking(&records[i])) {
        for sleeper in sleepers_for_start(records, starter, now) {
            requests[sleeper] = Some(SleepRequest::ForStart);
        }
    }
    let sleepers = head_of_queue(records, now).and_then(|it| sleepers_for(records, it, now));
    for sleeper in sleepers.into_iter().flatten() {
        requests[sleeper] = Some(SleepRequest::ForWake);
    }
    requests
}

/// Checks that every member can be awake, while the others that have a loan sleep.
pub fn check_turns(records: &[Record]) -> Result<(), Error> {
    let has_loan = |it: &Record| it.sleep.loan != Loan::default();
    let mut all_asleep = records.to_vec();
    all_asleep
        .iter_mut()
        .filter(|it| has_loan(it))
        .for_each(Record::lend);
    (0..records.len())
        .filter(|&i| i == 0 || has_loan(&records[i]))
        .try_for_each(|awake| {
            let mut turn = all_asleep.clone();
            for_engine(&mut turn, awake, Record::claim);
            turn.swap(0, awake);
            check_minimums(&turn)
        })
}

/// Changes the records of all the workers of one member's engine.
fn for_engine(records: &mut [Record], member: usize, change: fn(&mut Record)) {
    for index in 0..records.len() {
        if are_one_engine(records, index, member) {
            change(&mut records[index]);
        }
    }
}
