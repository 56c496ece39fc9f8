//! How likely each class is to be reused at each age, and what that makes a block worth.

use std::array;

use super::Class;

/// Ages are binned, with `2^FINENESS` bins to a doubling.
const FINENESS: u32 = 1;
pub const NUM_BINS: usize = 24 << FINENESS;
/// Admissions after which evidence counts half.
const HALF_LIFE: f32 = 1000.0;
/// With no evidence: the chance of reuse in each bin, and how many visits that counts for. Bins
/// widen with age, so worth then falls with age, as under LRU.
const PRESUMED_CHANCE: f32 = 0.03;
const PRESUMED_VISITS: f32 = 20.0;
/// How many reuses it takes to halve the trust in a presumption about any class, in one about how
/// this class compares with the rest, and in that comparison at a single age.
const REUSES_TO_DOUBT: f32 = 30.0;
const REUSES_TO_COMPARE: f32 = 5.0;
const REUSES_TO_DIFFER: f32 = 20.0;
/// What a bin's evidence counts for in the next.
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

/// Counts in visits. Part of a visit counts in part.
#[derive(Clone, Copy, Default)]
struct Tally {
    reused: f32,
    /// Half as it enters the bin and half as it leaves, so that those still in it count fairly.
    exposed: f32,
}

type ByAge<T> = [T; NUM_BINS];

pub struct Odds(Vec<ByAge<Tally>>);

/// By class and age: the hits to expect for each admission that a block stays.
pub struct Worth(Vec<ByAge<f32>>);

impl Odds {
    pub fn new() -> Self {
        Self(vec![[Tally::default(); NUM_BINS]; Class::COUNT])
    }

    /// `weight` of a visit has come into this bin, or has outlived it.
    pub fn cross(&mut self, class: Class, bin: usize, weight: f32) {
        self.0[class.index()][bin].exposed += weight / 2.0;
    }

    pub fn reuse(&mut self, class: Class, bin: usize, weight: f32) {
        self.cross(class, bin, weight);
        self.0[class.index()][bin].reused += weight;
    }

    /// Lets `elapsed` admissions pass. What is known of great ages comes slowly, and fades slowly.
    pub fn fade(&mut self, elapsed: u32) {
        for bin in 0..NUM_BINS {
            let half_life = HALF_LIFE.max(2.0 * first_age(bin) as f32);
            let kept = 1.0 / (1.0 + 0.7 * elapsed as f32 / half_life);
            for tally in self.0.iter_mut().map(|class| &mut class[bin]) {
                // Stop short of subnormal numbers, which are slow.
                let fade = |count: f32| if count < 1e-6 { 0.0 } else { count * kept };
                (tally.reused, tally.exposed) = (fade(tally.reused), fade(tally.exposed));
            }
        }
    }

    /// Until something is reused, no age is known to be better than another.
    pub fn worth(&self) -> Worth {
        let reused = |is_counted: fn(Class) -> bool| -> f32 {
            let counted = Class::all().zip(&self.0).filter(|it| is_counted(it.0));
            counted.flat_map(|it| it.1).map(|it| it.reused).sum()
        };
        match reused(|_| true) > 0.0 {
            true => self.estimate(reused(Class::is_own)),
            false => Worth::default(),
        }
    }

    /// Where a class has little evidence it is taken to be like all classes together, scaled by how
    /// it compares with them at nearby ages. Where they have little too, worth falls with age.
    fn estimate(&self, num_reused: f32) -> Worth {
        let overall: ByAge<f32> = array::from_fn(|bin| {
            let sum =
                |count: fn(&Tally) -> f32| self.0.iter().map(|it| count(&it[bin])).sum::<f32>();
            (sum(|it| it.reused) + PRESUMED_VISITS * PRESUMED_CHANCE)
                / (sum(|it| it.exposed) + PRESUMED_VISITS)
        });
        let trust = REUSES_TO_DOUBT / (REUSES_TO_DOUBT + num_reused);
        let each = Class::all().zip(&self.0).map(|(class, tallies)| {
            let reused_nearby = blur(array::from_fn(|bin| tallies[bin].reused));
            let expected_nearby = blur(array::from_fn(|bin| tallies[bin].exposed * overall[bin]));
            let presumed = class.presumed_odds(trust);
            worth_by_age(array::from_fn(|bin| {
                let odds = (reused_nearby[bin] + REUSES_TO_COMPARE * presumed)
                    / (expected_nearby[bin] + REUSES_TO_COMPARE);
                let (guess, Tally { reused, exposed }) = (overall[bin] * odds, tallies[bin]);
                (guess * (reused + REUSES_TO_DIFFER) / (exposed * guess + REUSES_TO_DIFFER))
                    .min(0.99)
            }))
        });
        Worth(each.collect())
    }
}

/// Adds to each bin its neighbours, the less the further they are.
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

/// The most hits for the time held, over every age at which one could give up: a Gittins index.
///
/// Going from old to young, a bin takes in the spans after it for as long as they raise its rate.
fn worth_by_age(chances: ByAge<f32>) -> ByAge<f32> {
    struct Span {
        hits: f32,
        time: f32,
        survivors: f32,
    }
    let (mut worth, mut later) = ([0.0; NUM_BINS], Vec::<Span>::with_capacity(NUM_BINS));
    for (bin, &chance) in chances.iter().enumerate().rev() {
        let mut span = Span {
            hits: chance,
            time: width(bin) * (1.0 - chance / 2.0),
            survivors: 1.0 - chance,
        };
        while let Some(next) = later.pop_if(|next| next.hits * span.time > span.hits * next.time) {
            span.hits += span.survivors * next.hits;
            span.time += span.survivors * next.time;
            span.survivors *= next.survivors;
        }
        worth[bin] = span.hits / span.time;
        later.push(span);
    }
    worth
}

impl Default for Worth {
    fn default() -> Self {
        Odds::new().estimate(0.0)
    }
}

impl Worth {
    /// The most that any class is worth at this age.
    pub fn best(&self, age: u32) -> f32 {
        Class::all()
            .map(|class| self.of(class, age))
            .fold(0.0, f32::max)
    }

    pub fn of(&self, class: Class, age: u32) -> f32 {
        let (by_age, bin) = (&self.0[class.index()], bin(age));
        let Some(next) = by_age.get(bin + 1) else {
            return 0.0;
        };
        let part = (age - first_age(bin)) as f32 / width(bin);
        by_age[bin] + part * (next - by_age[bin])
    }
}
