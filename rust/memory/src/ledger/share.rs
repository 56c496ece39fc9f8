//! The fair share. Every engine works it out alone, and from the same records gets the same answer.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::record::Record;
use super::rules::{device_room, pool_budget, total};

/// A busy engine wants this fraction of what its pool may map, or its stride, on top of what it has.
const STEPS_PER_POOL: u64 = 16;

/// The most that each engine of one device should have mapped.
///
/// Floors come first; then what requests need, max-min fair; then cache for busy engines, max-min
/// fair; then idle engines keep what they have, the one that has been idle longest losing first.
pub fn fair_shares(engines: &[Record]) -> Vec<u64> {
    // An engine's workers report one after another, and none may gain by what another loses.
    let together = |a: usize, b: usize| a == b || engines[a].is_sibling_of(&engines[b]);
    let is_busy = |a| (0..engines.len()).any(|b| together(a, b) && engines[b].usage.is_busy);
    let mut split = Split::of_floors(engines);
    split.raise(|_, engine| engine.usage.needed);
    let room = split.room;
    split.raise(|index, engine| {
        let step = pool_budget(engines, &engine.pool)
            .min(room)
            .div_ceil(STEPS_PER_POOL);
        let has = engine.mapped.max(engine.usage.needed);
        if is_busy(index) {
            has.saturating_add(step.max(engine.terms.stride))
        } else {
            0
        }
    });
    let mut idle: Vec<_> = (0..engines.len()).filter(|&i| !is_busy(i)).collect();
    idle.sort_by_key(|&i| (Reverse(engines[i].idle_since), &engines[i].name));
    for keeper in idle {
        split.raise(|index, engine| {
            if together(index, keeper) {
                engine.mapped
            } else {
                0
            }
        });
    }
    split.shares
}

struct Split<'a> {
    engines: &'a [Record],
    /// Each pool's budget and members, and last the device's room and everyone.
    bounds: Vec<(u64, Vec<usize>)>,
    room: u64,
    shares: Vec<u64>,
}

impl<'a> Split<'a> {
    fn of_floors(engines: &'a [Record]) -> Self {
        let mut pools = BTreeMap::<&str, Vec<usize>>::new();
        for (index, engine) in engines.iter().enumerate() {
            pools.entry(&engine.pool).or_default().push(index);
        }
        let room = device_room(engines);
        let bounds = (pools.into_iter())
            .map(|(pool, members)| (pool_budget(engines, pool), members))
            .chain([(room, (0..engines.len()).collect())])
            .collect();
        Self {
            engines,
            bounds,
            room,
            shares: engines.iter().map(|it| it.terms.floor).collect(),
        }
    }

    /// Raises the shares towards what each wants, the smallest first.
    fn raise(&mut self, want: impl Fn(usize, &Record) -> u64) {
        let mut wants: Vec<_> = (self.engines.iter().enumerate())
            .map(|(index, engine)| {
                want(index, engine)
                    .min(engine.most())
                    .max(self.shares[index])
            })
            .collect();
        for (bound, members) in &self.bounds {
            let at_level = |level: u64, i: usize| level.clamp(self.shares[i], wants[i]);
            let fits = |level| total(members.iter().map(|&i| at_level(level, i))) <= *bound;
            let level = highest(fits);
            for &i in members {
                wants[i] = level.clamp(self.shares[i], wants[i]);
            }
        }
        self.shares = wants;
    }
}

/// The highest level that fits, or 0.
fn highest(fits: impl Fn(u64) -> bool) -> u64 {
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
