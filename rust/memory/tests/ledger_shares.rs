//! Tests of the fair shares: examples first, and then properties of random devices.

use kvtide_memory::ledger::{Quota, Record, UNLIMITED, Usage, fair_shares};

/// A busy member wants 10 more than it has or needs.
fn record(min: u64, needed: u64, mapped: u64, is_busy: bool) -> Record {
    Record {
        budget: 160,
        limit: UNLIMITED,
        quota: Quota {
            min,
            ..Quota::default()
        },
        usage: Usage {
            needed,
            wanted: mapped.max(needed) + 10,
            is_busy,
            ..Usage::default()
        },
        mapped,
        ..Record::default()
    }
}

#[test]
fn minimums_come_before_needs_and_needs_before_cache() {
    assert_eq!(
        fair_shares(&[record(100, 0, 0, false), record(0, 160, 160, true)]),
        [100, 60]
    );
    assert_eq!(
        fair_shares(&[record(0, 150, 0, true), record(0, 0, 160, true)]),
        [150, 10]
    );
}

#[test]
fn needs_are_met_max_min_fairly() {
    assert_eq!(
        fair_shares(&[20, 100, 500].map(|needed| record(0, needed, 0, true))),
        [20, 70, 70]
    );
}

#[test]
fn an_idle_engine_gives_only_what_a_busy_one_wants() {
    assert_eq!(
        fair_shares(&[record(0, 0, 20, true), record(0, 0, 140, false)]),
        [30, 130]
    );
}

#[test]
fn the_engine_idle_longest_loses_first() {
    let idle = |idle_since| Record {
        idle_since,
        ..record(5, 0, 80, false)
    };
    assert_eq!(
        fair_shares(&[idle(1), idle(2), record(0, 30, 0, false)]),
        [50, 80, 30]
    );
    assert_eq!(
        fair_shares(&[idle(2), idle(1), record(0, 90, 0, false)]),
        [65, 5, 90]
    );
}

#[test]
fn what_one_pool_cannot_use_goes_to_another() {
    let quota = Quota {
        overhead: 10,
        capacity: 130,
        ..Quota::default()
    };
    let of = |pool: &str, budget| Record {
        pool: pool.into(),
        budget,
        quota,
        ..record(0, 500, 0, true)
    };
    assert_eq!(
        fair_shares(&[of("a", 20), of("a", 30), of("b", UNLIMITED)]),
        [10, 10, 80]
    );
}

#[test]
fn two_busy_engines_settle_whatever_their_extents() {
    for extents in [[1, 1], [10, 10], [3, 7], [9, 2]] {
        let mut records = [
            record(10, 10, 160 / extents[0] * extents[0], true),
            record(10, 10, 0, true),
        ];
        for poll in 0..400 {
            let (i, before) = (poll % 2, records[poll % 2].mapped);
            let allowed = fair_shares(&records)[i].min(160 - records[1 - i].mapped);
            records[i] = record(10, 10, allowed / extents[i] * extents[i], true);
            assert!(
                poll < 200 || records[i].mapped == before,
                "{extents:?} still moves"
            );
        }
        assert_eq!(
            [0, 1].map(|i| records[i].mapped),
            extents.map(|it| 80 / it * it)
        );
    }
}

#[test]
fn random_devices_keep_every_bound_waste_nothing_and_agree() {
    for seed in 0..3000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (budgets, capacity) = (
            [random.u64(60..300), random.u64(60..300)],
            random.u64(60..500),
        );
        let mut records: Vec<_> = (0..random.usize(1..7))
            .map(|index| {
                let pool = random.usize(..2);
                Record {
                    name: index.to_string(),
                    pool: pool.to_string(),
                    budget: budgets[pool],
                    limit: random.u64(..400),
                    quota: Quota {
                        min: random.u64(..10),
                        max: random.u64(10..400),
                        overhead: 0,
                        capacity,
                        longest: 0,
                    },
                    idle_since: random.u64(..3),
                    ..record(0, random.u64(..100), random.u64(..200), random.bool())
                }
            })
            .collect();
        let shares = fair_shares(&records);
        let device_left = capacity
            .checked_sub(shares.iter().sum())
            .expect("over the capacity");
        for (record, &share) in records.iter().zip(&shares) {
            let pool = records
                .iter()
                .zip(&shares)
                .filter(|(it, _)| it.pool == record.pool);
            let pool_left = record
                .budget
                .checked_sub(pool.map(|it| it.1).sum())
                .expect("over the budget");
            let effective_max = record.quota.max.min(record.limit).max(record.quota.min);
            assert!(
                (record.quota.min..=effective_max).contains(&share),
                "seed {seed}"
            );
            // An even allocation may unlock less than a byte each.
            if pool_left.min(device_left) >= records.len() as u64 {
                let wanted =
                    record.mapped.max(record.usage.needed) + u64::from(record.usage.is_busy);
                assert!(share >= wanted.min(effective_max), "seed {seed}");
            }
        }
        records.reverse();
        assert!(
            fair_shares(&records).iter().rev().eq(&shares),
            "seed {seed}"
        );
    }
}

#[test]
fn workers_of_one_engine_take_nothing_from_each_other() {
    let worker = |is_busy| {
        let mut record = record(1, 1, 40, is_busy);
        (record.engine_id, record.usage.wanted) = ("one".into(), 140);
        record
    };
    // One worker has reported that the engine is idle, and the other is about to.
    let [first, second] = fair_shares(&[worker(false), worker(true)])[..] else {
        unreachable!()
    };
    assert!(first >= 40 && first == second);

    let shares = fair_shares(&[worker(false), worker(false), record(1, 100, 0, false)]);
    assert_eq!(shares, [30, 30, 100]);
}
