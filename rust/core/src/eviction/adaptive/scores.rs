//! A run's score: the expected hits of one of its blocks, per tick in the cache.
//!
//! Priority multiplies a score, but only while the run is likely to be reused. Otherwise a large
//! factor would keep what is never reused in place of what often is.
//!
//! For example, LRU would hold blocks for 100 ticks. A block with a density of 0.002 can
//! expect 0.2 hits in that time, so its priority counts. One with 0.0001 can expect 0.01, so it
//! does not.

use crate::eviction::messages::Queue;
use crate::history::HitDensity;

/// The factor by which each doubling of a priority's number divides the score.
const PRIORITY_FACTOR: f32 = 8.0;
/// The fewest expected hits that make a reuse likely.
const LIKELY_HITS: f32 = 0.05;

/// No priority has a level further from 0 than this.
pub const MAX_LEVEL: i8 = i16::BITS as i8;

/// The level of a priority. A higher level is more important, and each doubling is one level.
pub fn level_of(priority: i16) -> i8 {
    let bit_length = (i16::BITS - priority.unsigned_abs().leading_zeros()) as i8;
    -bit_length * priority.signum() as i8
}

pub struct Scores {
    pub hit_density: HitDensity,
    /// The greatest age that the history remembers. Older runs score 0.
    pub horizon: u32,
    /// The greatest age that LRU would hold.
    pub lru_lifetime: u64,
}

impl Default for Scores {
    fn default() -> Self {
        Self {
            hit_density: HitDensity::default(),
            horizon: u32::MAX,
            lru_lifetime: 0,
        }
    }
}

impl Scores {
    /// Whether a block with this hit density and age is likely to be reused.
    pub fn is_likely(&self, density: f32, age: u64) -> bool {
        density * self.lru_lifetime.max(age) as f32 >= LIKELY_HITS
    }

    /// The score of a run of this age. Priorities count from the `lowest_level` that any run has.
    pub fn of(&self, queue: Queue, age: u64, lowest_level: i8) -> f32 {
        let Some(age) = u32::try_from(age).ok().filter(|&it| it <= self.horizon) else {
            return 0.0;
        };
        match queue {
            Queue::EvictFirst => 0.0,
            Queue::Scored { class, level, .. } => {
                let density = self.hit_density.of(class, age);
                match level > lowest_level && self.is_likely(density, age.into()) {
                    true => density * PRIORITY_FACTOR.powi((level - lowest_level).into()),
                    false => density,
                }
            }
            Queue::ExtraCheckpoint {
                class,
                num_halvings,
                ..
            } => self.hit_density.of(class, age) / f32::from(1_u16 << num_halvings),
            Queue::FreedMidRequest => self.hit_density.best(age),
        }
    }
}
