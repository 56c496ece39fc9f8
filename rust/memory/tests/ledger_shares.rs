//! The fair share: examples, then properties of random devices.

use kvtide_memory::ledger::{Record, Terms, UNLIMITED, Usage, fair_shares};

fn engine(floor: u64, needed: u64, mapped: u64, is_busy: bool) -> Record {
    Record {
        budget: 160,
        limit: UNLIMITED,
        terms: Terms {
            floor,
            ..Terms::default()
        },
        usage: Usage {
            needed,
            is_busy,
            ..Usage::default()
        },
        mapped,
        ..Record::default()
    }
}

#[test]
fn floors_come_before_needs_and_needs_before_cache() {
    assert_eq!(
        fair_shares(&[engine(100, 0, 0, false), engine(0, 160, 160, true)]),
        [100, 60]
    );
    assert_eq!(
        fair_shares(&[engine(0, 150, 0, true), engine(0, 0, 160, true)]),
        [150, 10]
    );
}

#[test]
fn needs_are_met_max_min_fairly() {
    assert_eq!(
        fair_shares(&[20, 100, 500].map(|needed| engine(0, needed, 0, true))),
        [20, 70, 70]
    );
}

#[test]
fn an_idle_engine_gives_one_step_at_a_time() {
    assert_eq!(
        fair_shares(&[engine(0, 0, 20, true), engine(0, 0, 140, false)]),
        [30, 130]
    );
}

#[test]
fn the_engine_idle_longest_loses_first() {
    let idle = |idle_since| Record {
        idle_since,
        ..engine(5, 0, 80, false)
    };
    assert_eq!(
        fair_shares(&[idle(1), idle(2), engine(0, 30, 0, false)]),
        [50, 80, 30]
    );
    assert_eq!(
        fair_shares(&[idle(2), idle(1), engine(0, 90, 0, false)]),
        [65, 5, 90]
    );
}

#[test]
fn what_one_pool_cannot_use_goes_to_another() {
    let terms = Terms {
        overhead: 10,
        capacity: 130,
        ..Terms::default()
    };
    let of = |pool: &str, budget| Record {
        pool: pool.into(),
        budget,
        terms,
        ..engine(0, 500, 0, true)
    };
    assert_eq!(
        fair_shares(&[of("a", 20), of("a", 30), of("b", UNLIMITED)]),
        [10, 10, 80]
    );
}

#[test]
fn two_busy_engines_settle_whatever_their_extents() {
    for extents in [[1, 1], [10, 10], [3, 7], [9, 2]] {
        let mut engines = [
            engine(10, 10, 160 / extents[0] * extents[0], true),
            engine(10, 10, 0, true),
        ];
        for turn in 0..400 {
            let (i, before) = (turn % 2, engines[turn % 2].mapped);
            let allowed = fair_shares(&engines)[i].min(160 - engines[1 - i].mapped);
            engines[i].mapped = allowed / extents[i] * extents[i];
            assert!(
                turn < 200 || engines[i].mapped == before,
                "{extents:?} still moves"
            );
        }
        assert_eq!(
            [0, 1].map(|i| engines[i].mapped),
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
        let mut engines: Vec<_> = (0..random.usize(1..7))
            .map(|index| {
                let pool = random.usize(..2);
                Record {
                    name: index.to_string(),
                    pool: pool.to_string(),
                    budget: budgets[pool],
                    limit: random.u64(..400),
                    terms: Terms {
                        floor: random.u64(..10),
                        ceiling: random.u64(10..400),
                        overhead: 0,
                        capacity,
                        stride: random.u64(..40),
                    },
                    idle_since: random.u64(..3),
                    ..engine(0, random.u64(..100), random.u64(..200), random.bool())
                }
            })
            .collect();
        let shares = fair_shares(&engines);
        let device_left = capacity
            .checked_sub(shares.iter().sum())
            .expect("over the capacity");
        for (engine, &share) in engines.iter().zip(&shares) {
            let pool = engines
                .iter()
                .zip(&shares)
                .filter(|(it, _)| it.pool == engine.pool);
            let pool_left = engine
                .budget
                .checked_sub(pool.map(|it| it.1).sum())
                .expect("over the budget");
            let most = engine
                .terms
                .ceiling
                .min(engine.limit)
                .max(engine.terms.floor);
            assert!((engine.terms.floor..=most).contains(&share), "seed {seed}");
            // An even split may leave less than a byte each.
            if pool_left.min(device_left) >= engines.len() as u64 {
                let wanted =
                    engine.mapped.max(engine.usage.needed) + u64::from(engine.usage.is_busy);
                assert!(share >= wanted.min(most), "seed {seed}");
            }
        }
        engines.reverse();
        assert!(
            fair_shares(&engines).iter().rev().eq(&shares),
            "seed {seed}"
        );
    }
}

#[test]
fn workers_of_one_engine_take_nothing_from_each_other() {
    let worker = |is_busy| {
        let mut record = engine(1, 1, 40, is_busy);
        (record.engine_id, record.terms.stride) = ("one".into(), 100);
        record
    };
    // One has reported that the engine is idle, and the other is about to.
    let [first, second] = fair_shares(&[worker(false), worker(true)])[..] else {
        unreachable!()
    };
    assert!(first >= 40 && first == second);

    let shares = fair_shares(&[worker(false), worker(false), engine(1, 100, 0, false)]);
    assert_eq!(shares, [30, 30, 100]);
}
