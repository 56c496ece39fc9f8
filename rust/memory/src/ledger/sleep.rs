//! The rules by which engines take turns, when their minimums and weights do not fit together.
//!
//! A sleeping member *lends* part of its quota: it lowers its `min` and `overhead` by its [`Loan`].
//! To wake, it queues with a ticket. The queue is first come, first served, and only its head
//! takes its room, by raising its quota again. Neighbours' caches then give way as they do for any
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
//! Claims and wake-ups are in one order, since both have a request's time as their ticket. A waker
//! leaves room for the grants that are older than it. A claim that does not fit beside the weights
//! of those that are awake asks for sleepers as a waker does, and no younger waker goes before it.
//!
//! Nobody sends these requests: every member computes them from the same records. An engine has
//! one ticket on all its devices, so the earliest engine is the head on all of them, and no two
//! can wait for each other. A stalled member is skipped, in the queue and as a sleeper.

use super::bounds::{check_longest, check_minimums, shortage};
use super::claims::{self, Grants};
use super::device_lock::lock_owner;
use super::error::Error;
use super::names::is_numbered_after;
use super::record::{Claims, Loan, Record, Start, UNLIMITED, are_one_engine};

/// The reason why an engine is asked to sleep.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SleepRequest {
    /// A neighbour is about to load its weights.
    ForStart,
    /// A neighbour has requests, and cannot wake or start one until this engine sleeps.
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
    pub(super) fn recall(&mut self) {
        if std::mem::take(&mut self.sleep.is_lending) {
            self.quota.min = self.quota.min.saturating_add(self.sleep.loan.min);
            self.quota.overhead = self.quota.overhead.saturating_add(self.sleep.loan.overhead);
        }
    }

    /// Raises the `min` of a record in a plan to `size`, by an amount that it lends if it sleeps.
    fn keep_while_awake(&mut self, size: u64) {
        let more = size.saturating_sub(self.quota.min);
        self.quota.min += more;
        self.sleep.loan.min = self.sleep.loan.min.saturating_add(more);
    }

    /// Returns whether the member could lend now if it were asked.
    fn could_lend(&self, now: u64) -> bool {
        let is_willing = self.usage.may_sleep || self.sleep.ticket.is_some();
        is_willing && !self.sleep.is_lending && !self.is_stalled(now)
    }
}

/// Returns the records, with each stalled member's `min` raised to all that it has mapped, and its
/// claims left out.
pub fn with_stalled_pinned(records: &[Record], now: u64) -> Vec<Record> {
    let mut records = records.to_vec();
    for record in records.iter_mut().filter(|it| it.is_stalled(now)) {
        record.quota.min = record.quota.min.max(record.mapped);
        record.claims = Claims::default();
    }
    records
}

/// Returns the member whose turn it is to wake. It is `None` while a starting engine measures the
/// device, or an older claim waits for sleepers.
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
        .filter(|&head| {
            let claim = sleepers_for_claim(records, now);
            claim.is_none_or(|(ticket, _)| records[head].sleep.ticket <= Some(ticket))
        })
}

/// Returns the members that must sleep before `waker` fits beside the grants that are older than
/// `ticket`, or `None` if no such set is willing.
pub fn sleepers_for(records: &[Record], waker: usize, ticket: u64, now: u64) -> Option<Vec<usize>> {
    let mut plan = with_stalled_pinned(records, now);
    for_engine(&mut plan, waker, Record::lend);
    let granted = Grants::before(&plan, ticket).sizes;
    for_engine(&mut plan, waker, Record::recall);
    (plan.iter_mut().zip(granted)).for_each(|(record, size)| record.keep_while_awake(size));
    fewest_sleepers(&plan, waker, |record| record.could_lend(now))
}

/// Returns the ticket of the oldest claim that fits only if some members sleep, and those members.
/// One that has an older claim of its own is not asked.
fn sleepers_for_claim(records: &[Record], now: u64) -> Option<(u64, Vec<usize>)> {
    if !records.iter().any(|record| record.could_lend(now)) {
        return None;
    }
    let records = with_stalled_pinned(records, now);
    let mut queue = claims::queue(&records).into_iter();
    queue.find_map(|entry| {
        let mut plan = records.clone();
        for &(member, size) in entry.sizes.iter().filter(|_| !entry.is_for_running) {
            plan[member].keep_while_awake(size);
        }
        let may_ask = |record: &Record| {
            let oldest = record.claims.alone.first();
            record.could_lend(now) && oldest.is_none_or(|claim| claim.ticket >= entry.ticket)
        };
        let sleepers = fewest_sleepers(&plan, entry.member(), may_ask)?;
        (!sleepers.is_empty()).then_some((entry.ticket, sleepers))
    })
}

/// Returns the idle members that should sleep before `starter` loads its weights, which is all of
/// them if fewer will not do. The engine that it replaces is spared, since that must serve until it
/// has started.
pub fn sleepers_for_start(records: &[Record], starter: usize, now: u64) -> Vec<usize> {
    let may_ask = |record: &Record| {
        let is_replaced = is_numbered_after(&records[starter].name, &record.name);
        record.could_lend(now) && !(record.usage.is_busy || record.usage.is_asleep || is_replaced)
    };
    let mut plan = with_stalled_pinned(records, now);
    for index in (0..records.len()).filter(|&i| are_one_engine(records, starter, i)) {
        plan[index].quota.overhead = match records[starter].start {
            Start::Needs(bytes) => bytes,
            _ => UNLIMITED,
        };
    }
    let all = || {
        (0..records.len())
            .filter(|&i| may_ask(&records[i]))
            .collect()
    };
    fewest_sleepers(&plan, starter, may_ask).unwrap_or_else(all)
}

/// Returns the members that must sleep before the minimums of `plan` fit for `member`, or `None` if
/// those that may be asked are not enough.
fn fewest_sleepers(
    plan: &[Record],
    member: usize,
    may_ask: impl Fn(&Record) -> bool,
) -> Option<Vec<usize>> {
    let pool = &plan[member].pool;
    if shortage(plan, pool) == 0 {
        return Some(Vec::new());
    }
    let mut candidates: Vec<_> = (0..plan.len())
        .filter(|&i| may_ask(&plan[i]) && !are_one_engine(plan, i, member))
        .collect();
    // A member that has taken its room out of turn goes first, since it has only to withdraw.
    candidates.sort_by_key(|&i| {
        let Record {
            usage,
            idle_since,
            name,
            ..
        } = &plan[i];
        (!usage.is_asleep, usage.is_busy, idle_since, name)
    });
    let shortage_without = |sleepers: &[usize]| {
        let mut trial = plan.to_vec();
        (sleepers.iter()).for_each(|&sleeper| for_engine(&mut trial, sleeper, Record::lend));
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
    let is_chosen = |&i: &usize| (chosen.iter()).any(|&sleeper| are_one_engine(plan, i, sleeper));
    Some((0..plan.len()).filter(is_chosen).collect())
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
    let for_wake = |head: usize| sleepers_for(records, head, records[head].sleep.ticket?, now);
    let for_claim = || sleepers_for_claim(records, now).map(|(_, sleepers)| sleepers);
    let sleepers = head_of_queue(records, now).map_or_else(for_claim, for_wake);
    for sleeper in sleepers.into_iter().flatten() {
        requests[sleeper] = Some(SleepRequest::ForWake);
    }
    requests
}

/// Checks that every member can be awake and run its longest request, while the others that have a
/// loan sleep.
pub fn check_turns(records: &[Record]) -> Result<(), Error> {
    let has_loan = |it: &Record| it.sleep.loan != Loan::default();
    let mut all_asleep = records.to_vec();
    all_asleep
        .iter_mut()
        .filter(|it| has_loan(it))
        .for_each(Record::lend);
    (0..records.len())
        .filter(|&i| i == 0 || has_loan(&records[i]) || records[i].quota.longest > 0)
        .try_for_each(|awake| {
            let mut turn = all_asleep.clone();
            for_engine(&mut turn, awake, Record::recall);
            turn.swap(0, awake);
            check_minimums(&turn).and_then(|()| check_longest(&turn))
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
