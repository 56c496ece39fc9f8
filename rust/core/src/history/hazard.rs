//! Survival analysis of reuse: the reuse hazard of each class at each age, and its hit density.
//!
//! Ages fall into bins that widen geometrically. A class's *hazard* `h` in a bin is the chance that
//! a segment which reaches the bin unused is reused in it, so `h = reused / exposed`. Where a class
//! has little evidence, its hazard is shrunk toward that of all classes together.
//!
//! A block's *hit density* is its expected hits per tick in the cache, if it is evicted after the
//! bin `d` that makes this highest. That is a Gittins index. With `S(k)` as the chance of reaching
//! bin `k` unused from bin `b`:
//!
//! ```text
//!                          sum(k = b..=d) S(k) * h(k)
//! density(b) = max  ------------------------------------------
//!               d   sum(k = b..=d) S(k) * width(k) * (1 - h(k) / 2)
//! ```
//!
//! For example, nothing is reused at age 0, and half of the segments are at age 1. Both bins are
//! one tick wide. A block of age 1 has the density 0.5 / 0.75 = 0.67. One of age 0 must first
//! wait a tick, so it has 0.5 / 1.75 = 0.29.

use std::array;

use super::class::Class;
use crate::error::Result;
use crate::saved::{Reader, Writer};

/// Each doubling of age is divided into `2^FINENESS` bins.
const FINENESS: u32 = 1;
pub const NUM_BINS: usize = 24 << FINENESS;
/// The number of ticks after which evidence counts half.
const HALF_LIFE: f32 = 1000.0;

/// The least prior hazard of a bin. Bins widen with age, so density then falls with age, as in LRU.
const PRIOR_HAZARD: f32 = 0.03;
/// The age up to which the prior hazard counts towards a chance of reuse, even with no evidence.
const PRIOR_AGE: u32 = 256;
/// The number of segments that the prior hazard counts as.
const PRIOR_EXPOSURE: f32 = 20.0;
/// The number of reuses, of all conversations, that halves the trust in [`Class::prior_ratio`].
const PRIOR_TRUST_REUSES: f32 = 30.0;
/// The number of reuses that a class's prior ratio counts as, against its evidence at nearby ages.
const RATIO_REUSES: f32 = 5.0;
/// The number of reuses that the resulting guess counts as, against the evidence of a single bin.
const GUESS_REUSES: f32 = 20.0;
/// The weight of a bin's evidence in the next bin.
const FALLOFF: f32 = 0.85;

/// The bin of an age.
pub fn bin(age: u32) -> usize {
    let shift = age.max(1).ilog2().saturating_sub(FINENESS);
    (((shift << FINENESS) + (age >> shift)) as usize).min(NUM_BINS - 1)
}

/// The first age in a bin.
pub fn first_age(bin: usize) -> u32 {
    let shift = (bin as u32 >> FINENESS).saturating_sub(1);
    (bin as u32 - (shift << FINENESS)) << shift
}

fn width(bin: usize) -> f32 {
    (first_age(bin + 1) - first_age(bin)) as f32
}

/// The evidence of one class in one bin, counted in segments. A part of a segment counts in part.
#[derive(Clone, Copy, Default)]
struct Tally {
    reused: f32,
    /// A segment adds half as it enters the bin and half as it leaves, so that those which are
    /// still in the bin count fairly.
    exposed: f32,
}

type ByAge<T> = [T; NUM_BINS];

/// The evidence of each class at each age.
pub struct Hazards(Vec<ByAge<Tally>>);

/// For each class and age, a block's expected hits per tick in the cache.
pub struct HitDensity {
    densities: Vec<ByAge<f32>>,
    /// For each class, the chance that a new segment is ever reused.
    chances: Vec<f32>,
}

impl Hazards {
    pub fn new() -> Self {
        Self(vec![[Tally::default(); NUM_BINS]; Class::COUNT])
    }

    /// Counts `weight` of a segment as it enters a bin, or leaves it unused.
    pub fn expose(&mut self, class: Class, bin: usize, weight: f32) {
        self.0[class.index()][bin].exposed += weight / 2.0;
    }

    /// Counts `weight` of a segment as it leaves a bin by being reused.
    pub fn reuse(&mut self, class: Class, bin: usize, weight: f32) {
        self.expose(class, bin, weight);
        self.0[class.index()][bin].reused += weight;
    }

    /// Fades the evidence by `elapsed` ticks, so that the estimate follows the workload.
    ///
    /// Evidence of great ages comes slowly, so its half-life is at least twice that age.
    pub fn fade(&mut self, elapsed: u32) {
        for bin in 0..NUM_BINS {
            let half_life = HALF_LIFE.max(2.0 * first_age(bin) as f32);
            // For a short time, this is close to 2^(-elapsed / half_life).
            let kept = 1.0 / (1.0 + 0.7 * elapsed as f32 / half_life);
            for tally in self.0.iter_mut().map(|class| &mut class[bin]) {
                // Counts stop short of subnormal numbers, which are slow.
                let fade = |count: f32| if count < 1e-6 { 0.0 } else { count * kept };
                (tally.reused, tally.exposed) = (fade(tally.reused), fade(tally.exposed));
            }
        }
    }

    pub fn save(&self, writer: &mut Writer) {
        for tally in self.0.as_flattened() {
            writer.put(tally.reused);
            writer.put(tally.exposed);
        }
    }

    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let mut hazards = Self::new();
        for tally in hazards.0.as_flattened_mut() {
            (tally.reused, tally.exposed) = (reader.get(0.0..=1e9)?, reader.get(0.0..=1e9)?);
        }
        Ok(hazards)
    }

    /// The hit densities by the evidence so far. Until something is reused, they are the priors.
    pub fn hit_density(&self) -> HitDensity {
        let reused = |is_counted: fn(Class) -> bool| -> f32 {
            let counted = Class::all().zip(&self.0).filter(|it| is_counted(it.0));
            counted.flat_map(|it| it.1).map(|it| it.reused).sum()
        };
        match reused(|_| true) > 0.0 {
            true => self.estimate(reused(Class::is_own)),
            false => HitDensity::default(),
        }
    }

    /// Estimates each hazard in three stages, each shrunk toward the one before: that of all
    /// classes together, that scaled by how this class compares at nearby ages, and this very
    /// bin's.
    fn estimate(&self, num_own_reuses: f32) -> HitDensity {
        let mut before: f32 = 0.0;
        let overall: ByAge<f32> = array::from_fn(|bin| {
            let sum =
                |count: fn(&Tally) -> f32| self.0.iter().map(|it| count(&it[bin])).sum::<f32>();
            // Few segments outlast a high hazard, so the next bin has little but its prior. If that
            // were low, the last clients of a round would be given up just before they are back.
            let prior = PRIOR_HAZARD.max(before * before);
            before = (sum(|tally| tally.reused) + PRIOR_EXPOSURE * prior)
                / (sum(|tally| tally.exposed) + PRIOR_EXPOSURE);
            before
        });
        // At ages that nothing has reached, a hazard is only its prior.
        let is_known = |bin: &usize| self.0.iter().any(|class| class[*bin].exposed >= 1.0);
        let num_known = (0..NUM_BINS)
            .rfind(is_known)
            .unwrap_or(0)
            .max(bin(PRIOR_AGE))
            + 1;
        let trust = PRIOR_TRUST_REUSES / (PRIOR_TRUST_REUSES + num_own_reuses);
        let each = Class::all().zip(&self.0).map(|(class, tallies)| {
            let reused_nearby = blur(array::from_fn(|bin| tallies[bin].reused));
            let expected_nearby = blur(array::from_fn(|bin| tallies[bin].exposed * overall[bin]));
            let prior = class.prior_ratio(trust);
            let hazards: ByAge<f32> = array::from_fn(|bin| {
                let ratio = (reused_nearby[bin] + RATIO_REUSES * prior)
                    / (expected_nearby[bin] + RATIO_REUSES);
                let (guess, Tally { reused, exposed }) = (overall[bin] * ratio, tallies[bin]);
                (guess * (reused + GUESS_REUSES) / (exposed * guess + GUESS_REUSES)).min(0.99)
            });
            let unused: f32 = hazards[..num_known]
                .iter()
                .map(|hazard| 1.0 - hazard)
                .product();
            (gittins_indices(hazards), 1.0 - unused)
        });
        let (densities, chances) = each.unzip();
        HitDensity { densities, chances }
    }
}

/// Adds to each bin its neighbours, weighted by [`FALLOFF`] to the power of their distance.
fn blur(counts: ByAge<f32>) -> ByAge<f32> {
    let (mut blurred, mut from_below, mut from_above) = (counts, 0.0, 0.0);
    for (up, down) in (0..NUM_BINS).zip((0..NUM_BINS).rev()) {
        blurred[up] += from_below;
        blurred[down] += from_above;
        from_below = (from_below + counts[up]) * FALLOFF;
        from_above = (from_above + counts[down]) * FALLOFF;
    }
    blurred
}

/// The hit density of each bin, in linear time.
///
/// Going from old to young, a bin absorbs the spans of bins after it while they raise its density.
fn gittins_indices(hazards: ByAge<f32>) -> ByAge<f32> {
    struct Span {
        hits: f32,
        time: f32,
        survivors: f32,
    }
    let (mut densities, mut later) = ([0.0; NUM_BINS], Vec::<Span>::with_capacity(NUM_BINS));
    for (bin, &hazard) in hazards.iter().enumerate().rev() {
        let mut span = Span {
            hits: hazard,
            time: width(bin) * (1.0 - hazard / 2.0),
            survivors: 1.0 - hazard,
        };
        while let Some(next) = later.pop_if(|next| next.hits * span.time > span.hits * next.time) {
            span.hits += span.survivors * next.hits;
            span.time += span.survivors * next.time;
            span.survivors *= next.survivors;
        }
        densities[bin] = span.hits / span.time;
        later.push(span);
    }
    densities
}

impl Default for HitDensity {
    fn default() -> Self {
        Hazards::new().estimate(0.0)
    }
}

impl HitDensity {
    /// The density of a class at an age, interpolated between the bins.
    pub fn of(&self, class: Class, age: u32) -> f32 {
        let (by_age, bin) = (&self.densities[class.index()], bin(age));
        let Some(next) = by_age.get(bin + 1) else {
            return 0.0;
        };
        let part = (age - first_age(bin)) as f32 / width(bin);
        by_age[bin] + part * (next - by_age[bin])
    }

    /// The chance that a new segment of a class is ever reused.
    pub fn chance_of_reuse(&self, class: Class) -> f32 {
        self.chances[class.index()]
    }

    /// The highest density of any class at an age.
    pub fn best(&self, age: u32) -> f32 {
        let each = Class::all().map(|class| self.of(class, age));
        each.fold(0.0, f32::max)
    }
}

#[cfg(test)]
#[path = "hazard_tests.rs"]
mod tests;
