use proptest::array::uniform;
use proptest::prelude::*;

use super::*;

fn chat() -> Class {
    Class::own(0, 1_000, 0.0)
}

/// Counts `count` segments that are reused at `age`, or that are never reused.
fn observe(hazards: &mut Hazards, class: Class, count: f32, age: Option<u32>) {
    let last = age.map_or(NUM_BINS - 1, bin);
    for bin in 0..last {
        hazards.expose(class, bin, 2.0 * count);
    }
    hazards.expose(class, last, count);
    if age.is_some() {
        hazards.reuse(class, last, count);
    }
}

#[test]
fn the_bins_cover_every_age_in_order() {
    for it in 0..NUM_BINS - 1 {
        assert_eq!((bin(first_age(it)), bin(first_age(it + 1) - 1)), (it, it));
    }
    assert_eq!((first_age(0), bin(u32::MAX)), (0, NUM_BINS - 1));
}

#[test]
fn the_worked_example() {
    let densities = gittins_indices(array::from_fn(|bin| if bin == 1 { 0.5 } else { 0.0 }));
    assert_eq!(densities[..3], [0.5 / 1.75, 0.5 / 0.75, 0.0]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_linear_algorithm_agrees_with_the_formula(hazards in uniform(0.0_f32..0.99)) {
        for (first, density) in gittins_indices(hazards).into_iter().enumerate() {
            let (mut hits, mut time, mut survivors, mut best) = (0.0, 0.0, 1.0, 0.0_f32);
            for (bin, hazard) in hazards.into_iter().enumerate().skip(first) {
                hits += survivors * hazard;
                time += survivors * width(bin) * (1.0 - hazard / 2.0);
                survivors *= 1.0 - hazard;
                best = best.max(hits / time);
            }
            prop_assert!((density - best).abs() <= 1e-4 * best);
        }
    }
}

#[test]
fn a_blur_falls_off_on_both_sides() {
    let blurred = blur(array::from_fn(|bin| f32::from(bin == 2)));
    let twice = FALLOFF * FALLOFF;
    assert_eq!(blurred[..5], [twice, FALLOFF, 1.0, FALLOFF, twice]);
}

#[test]
fn with_no_evidence_older_is_worse() {
    let density = Hazards::new().hit_density();
    let at = [4, 40, 400, 4_000].map(|age| density.of(chat(), age));
    assert!(at.is_sorted_by(|young, old| young > old), "{at:?}");
}

#[test]
fn density_peaks_at_the_age_of_reuse() {
    let mut hazards = Hazards::new();
    observe(&mut hazards, chat(), 500.0, Some(100));
    observe(&mut hazards, chat(), 500.0, None);
    let density = hazards.hit_density();
    let [young, due, overdue] = [1, 96, 400].map(|age| density.of(chat(), age));
    assert!(due > 2.0 * young && young > 10.0 * overdue);
}

#[test]
fn evidence_overturns_a_prior() {
    let (favoured, mut hazards) = (Class::shared(1), Hazards::new());
    let ratio = |it: &Hazards| it.hit_density().of(favoured, 10) / it.hit_density().of(chat(), 10);
    assert!(ratio(&hazards) > 2.0);
    observe(&mut hazards, favoured, 300.0, None);
    observe(&mut hazards, chat(), 300.0, Some(20));
    assert!(ratio(&hazards) < 0.1);
}

#[test]
fn evidence_halves_in_its_half_life_and_that_of_great_ages_more_slowly() {
    let (mut hazards, old) = (Hazards::new(), bin(8_192));
    hazards.reuse(chat(), 3, 1.0);
    hazards.reuse(chat(), old, 1.0);
    (0..100).for_each(|_| hazards.fade(10));
    let tallies = hazards.0[chat().index()];
    assert!((tallies[3].reused - 0.5).abs() < 0.01);
    assert!((tallies[old].reused - 0.5_f32.powf(1_000.0 / 16_384.0)).abs() < 0.01);
}
