//! Fair shares: max-min fairness by water-filling, in rounds of falling priority.
//!
//! Every member computes the shares alone, and gets the same answer from the same records. Each
//! share starts at the member's `min`, or at its grant from `claims.rs`. A round then raises the
//! shares towards their demands:
//!
//! ```text
//! share = clamp(level, share so far, min(demand, effective_max))
//! ```
//!
//! The level is the highest at which the shares fit, first in each pool's budget and then in the
//! device's room. The rounds have these demands:
//!
//! 1. Requests: every member demands `needed`.
//! 2. Cache: a busy member demands `wanted`.
//! 3. Idle cache: an idle member demands `mapped`. Each engine has a round of its own, the most
//!    recently busy first, so the one that has been idle longest loses first.
//! 4. Empty blocks: a busy member demands `mapped`, which includes what it has mapped ahead.
//!
//! What is left after that is nobody's share, and goes to whoever charges it first.
//! [`fair_shares`] has a worked example.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::iter::zip;

use super::bounds::{self, pool_budget, total};
use super::claims::Grants;
use super::record::{Record, are_one_engine};

/// Returns the most that each member of one device should have mapped, in the order of `records`.
///
/// The shares are max-min fair. Minimums and grants come first, then what requests need, then busy
/// engines' caches, and last idle engines' caches. With a budget of 160, the example's rounds give:
///
/// | After | Busy engine | Idle engine |
/// |---|---|---|
/// | Minimums | 10 | 10 |
/// | Requests | 40 | 10 |
/// | Cache | 50 | 10 |
/// | Idle cache | 50 | 160 - 50 = 110 |
///
/// ```
/// use kvtide_memory::ledger::{Quota, Record, UNLIMITED, Usage, fair_shares};
///
/// let record = |mapped, needed, wanted, is_busy| Record {
///     budget: 160,
///     limit: UNLIMITED,
///     quota: Quota { min: 10, ..Quota::default() },
///     usage: Usage { needed, wanted, is_busy, ..Usage::default() },
///     mapped,
///     ..Record::default()
/// };
/// assert_eq!(fair_shares(&[record(20, 40, 50, true), record(140, 0, 0, false)]), [50, 110]);
/// ```
pub fn fair_shares(records: &[Record]) -> Vec<u64> {
    shares_above(records, Grants::of_all(records).sizes)
}

/// Returns the fair shares, if the members start with `granted`.
pub fn shares_above(records: &[Record], granted: Vec<u64>) -> Vec<u64> {
    // An engine's workers count as busy or idle together. They report one after another, and none
    // may gain memory at a sibling's cost in between.
    let same_engine = |a, b| are_one_engine(records, a, b);
    let is_busy = |a| (0..records.len()).any(|b| same_engine(a, b) && records[b].usage.is_busy);
    let mut allocation = Allocation::new(records, granted);
    allocation.raise(|_| true, |record| record.usage.needed);
    allocation.raise(is_busy, |record| record.usage.wanted);
    let mut idle: Vec<_> = (0..records.len()).filter(|&i| !is_busy(i)).collect();
    idle.sort_by_key(|&i| (Reverse(records[i].idle_since), &records[i].name));
    for member in idle {
        allocation.raise(|index| same_engine(index, member), |record| record.mapped);
    }
    allocation.raise(|_| true, |record| record.mapped);
    allocation.shares
}

/// Returns the memory that is nobody's share, of that which the first member could map.
pub fn unshared(records: &[Record], shares: &[u64]) -> u64 {
    let pool = &records[0].pool;
    let in_pool = zip(records, shares).filter(|(record, _)| record.pool == *pool);
    let in_pool = total(in_pool.map(|(_, &share)| share));
    let on_device = total(shares.iter().copied());
    (pool_budget(records, pool).saturating_sub(in_pool))
        .min(bounds::device_room(records).saturating_sub(on_device))
}

/// The shares so far, and the bounds that they must stay within.
struct Allocation<'a> {
    records: &'a [Record],
    /// Each pool's budget with its members' indices, and last the device's room with all indices.
    bounds: Vec<(u64, Vec<usize>)>,
    shares: Vec<u64>,
}

impl<'a> Allocation<'a> {
    fn new(records: &'a [Record], shares: Vec<u64>) -> Self {
        let mut pools = BTreeMap::<&str, Vec<usize>>::new();
        for (index, record) in records.iter().enumerate() {
            pools.entry(&record.pool).or_default().push(index);
        }
        let bounds = (pools.into_iter())
            .map(|(pool, members)| (pool_budget(records, pool), members))
            .chain([(bounds::device_room(records), (0..records.len()).collect())])
            .collect();
        Self {
            records,
            bounds,
            shares,
        }
    }

    /// Runs one round of water-filling for the members that take part, smallest shares first.
    fn raise(&mut self, takes_part: impl Fn(usize) -> bool, demand: fn(&Record) -> u64) {
        let mut demands: Vec<_> = (self.records.iter().enumerate())
            .map(|(index, record)| {
                let demand = if takes_part(index) { demand(record) } else { 0 };
                demand.min(record.effective_max()).max(self.shares[index])
            })
            .collect();
        for (bound, members) in &self.bounds {
            let at_level = |level: u64, i: usize| level.clamp(self.shares[i], demands[i]);
            let fits = |level| total(members.iter().map(|&i| at_level(level, i))) <= *bound;
            let level = highest_level(fits);
            for &i in members {
                demands[i] = level.clamp(self.shares[i], demands[i]);
            }
        }
        self.shares = demands;
    }
}

/// Returns the highest level that fits, or 0, by binary search.
fn highest_level(fits: impl Fn(u64) -> bool) -> u64 {
    if fits(u64::MAX) {
        return u64::MAX;
    }
    (0..64).rev().fold(0, |level, bit| {
        if fits(level | 1 << bit) {
            level | 1 << bit
        } else {
            level
        }
    })
}
