//! Adaptive eviction must stay close to LRU, or above it, through every change of workload.
//!
//! The policy's constants were chosen on seeds 0 to 149, so these tests use others.

use std::ops::Range;

use fastrand::Rng;
use kvtide_core::Eviction;

use crate::engine::{Model, hit_rate, new_cache};
use crate::workloads::{BLOCK_SIZE, Generator, Workload};

const NUM_PHASES: usize = 10;
/// The most points of hit rate that adaptive eviction may lose in a phase, and over a run.
const MAX_LOSS_IN_A_PHASE: f64 = 3.0;
const MAX_LOSS_IN_A_RUN: f64 = 1.0;

struct Phase {
    workload: Workload,
    num_tokens: f64,
    /// Adaptive eviction's hit rate less LRU's, in points.
    gain: f64,
}

/// Runs random phases on a server that starts cold, under both policies.
fn run(model: Model, seed: u64) -> Vec<Phase> {
    let mut rng = Rng::with_seed(seed);
    let num_blocks = [1_000, 2_000, 4_000][rng.usize(..3)];
    let mut generator = Generator::new(rng, num_blocks * BLOCK_SIZE);
    let [mut lru, mut adaptive] = [Eviction::Lru, Eviction::Adaptive]
        .map(|it| new_cache(model, 1 + num_blocks, BLOCK_SIZE, it));
    let phase = |_| {
        let workload = Workload::ALL[generator.rng.usize(..Workload::ALL.len())];
        let requests = generator.phase(workload);
        Phase {
            workload,
            num_tokens: requests.iter().map(|it| it.num_prompt_tokens as f64).sum(),
            gain: hit_rate(&mut adaptive, &requests) - hit_rate(&mut lru, &requests),
        }
    };
    (0..NUM_PHASES).map(phase).collect()
}

fn gain_of(run: &[Phase]) -> f64 {
    let num_tokens: f64 = run.iter().map(|it| it.num_tokens).sum();
    run.iter()
        .map(|it| it.gain * it.num_tokens / num_tokens)
        .sum()
}

#[track_caller]
fn assert_never_loses(model: Model, seeds: Range<u64>) {
    for seed in seeds {
        let run = run(model, seed);
        for Phase { workload, gain, .. } in &run {
            assert!(
                *gain >= -MAX_LOSS_IN_A_PHASE,
                "seed {seed}: {gain:.1} in {workload:?}"
            );
        }
        assert!(
            gain_of(&run) >= -MAX_LOSS_IN_A_RUN,
            "seed {seed}: {:.1}",
            gain_of(&run)
        );
    }
}

#[test]
fn no_phase_loses_to_lru_on_a_dense_model() {
    assert_never_loses(Model::Dense, 1_000..1_012);
}

#[test]
fn no_phase_loses_to_lru_on_a_hybrid_model() {
    assert_never_loses(Model::Hybrid, 1_000..1_004);
}

#[test]
fn no_phase_loses_to_lru_on_a_window_model() {
    assert_never_loses(Model::Window, 1_000..1_002);
}

#[test]
#[ignore = "`make bench-eviction` prints this report, which takes minutes"]
fn report() {
    let summary = |name: &str, gains: Vec<f64>, max_loss: f64| {
        let (count, mean) = (gains.len(), gains.iter().sum::<f64>() / gains.len() as f64);
        let worst = gains.iter().copied().fold(f64::MAX, f64::min);
        let num_over = gains.iter().filter(|&&it| it < -max_loss).count();
        println!("  {name:<16}{count:>6}{mean:>+8.1}{worst:>+8.1}{num_over:>12}");
    };
    for model in [Model::Dense, Model::Hybrid, Model::Window] {
        println!(
            "{:<18} count    mean   worst  over limit",
            format!("{model:?}")
        );
        let runs: Vec<_> = (1_000..1_100).map(|seed| run(model, seed)).collect();
        for workload in Workload::ALL {
            let phases = runs.iter().flatten().filter(|it| it.workload == workload);
            let gains = phases.map(|it| it.gain).collect();
            summary(&format!("{workload:?}"), gains, MAX_LOSS_IN_A_PHASE);
        }
        summary(
            "Whole runs",
            runs.iter().map(|it| gain_of(it)).collect(),
            MAX_LOSS_IN_A_RUN,
        );
    }
}
