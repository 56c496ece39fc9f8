//! What a prefill costs, learned from the steps' times by least squares with forgetting.
//!
//! ```text
//! seconds = a * tokens + b * pairs,    pairs = tokens * (start + tokens / 2) / LONG_CONTEXT
//! ```
//!
//! The first term is the linear layers' and the second attention's. For example, with the priors a
//! cold prompt of 65,536 tokens costs 6.6 + 3.3 seconds.

use super::Seconds;
use crate::error::Result;
use crate::saved::{Reader, Writer, require};

/// The context at which attention is presumed to cost as much as the rest of the model.
const LONG_CONTEXT: f64 = 65_536.0;
const PRIOR_SECONDS_PER_TOKEN: f64 = 1e-4;
/// The weight that a step keeps with each later one.
const KEPT: f64 = 0.99;
/// How strongly `b` is pulled toward `a`, since short prompts say nothing of attention's cost.
const RIDGE: f64 = 0.001;
/// A step counts as at most this many times slower than predicted. The engine may have been idle.
const MAX_SURPRISE: f64 = 4.0;

/// An amount of prefill.
#[derive(Debug, Default, Clone, Copy)]
pub struct Work {
    tokens: f64,
    pairs: f64,
}

impl Work {
    /// Adds the tokens from `start` to `end` of one request.
    pub fn and(self, start: usize, end: usize) -> Self {
        let tokens = end.saturating_sub(start) as f64;
        Self {
            tokens: self.tokens + tokens,
            pairs: self.pairs + tokens * (start as f64 + tokens / 2.0) / LONG_CONTEXT,
        }
    }

    pub fn is_empty(self) -> bool {
        self.tokens == 0.0
    }
}

pub struct CostModel {
    per_token: f64,
    per_pair: f64,
    /// The sums of the normal equations: tokens², tokens·pairs, pairs², tokens·time and pairs·time.
    sums: [f64; 5],
}

impl CostModel {
    pub const fn new() -> Self {
        Self {
            per_token: PRIOR_SECONDS_PER_TOKEN,
            per_pair: PRIOR_SECONDS_PER_TOKEN,
            sums: [0.0; 5],
        }
    }

    /// The time to compute a request's tokens from `start` to `end`.
    pub fn of(&self, start: usize, end: usize) -> Seconds {
        self.predict(Work::default().and(start, end))
    }

    /// Learns from a step that did some prefill.
    pub fn observe(&mut self, work: Work, elapsed: Seconds) {
        let Work { tokens, pairs } = work;
        let predicted = self.predict(work);
        let time = elapsed.clamp(predicted / MAX_SURPRISE, predicted * MAX_SURPRISE);
        let added = [
            tokens * tokens,
            tokens * pairs,
            pairs * pairs,
            tokens * time,
            pairs * time,
        ];
        (self.sums.iter_mut().zip(added)).for_each(|(sum, it)| *sum = *sum * KEPT + it);

        let [tt, tp, pp, ty, py] = self.sums;
        let ridge = RIDGE * tt;
        let (tt, tp, pp) = (tt + ridge, tp - ridge, pp + ridge);
        let determinant = tt * pp - tp * tp;
        let (a, b) = (
            (ty * pp - py * tp) / determinant,
            (py * tt - ty * tp) / determinant,
        );
        // Noise can tilt the fit until a term is negative. The other then explains it all.
        (self.per_token, self.per_pair) = match a > 0.0 && b > 0.0 {
            true => (a, b),
            false => (ty / tt, 0.0),
        };
    }

    pub fn save(&self, writer: &mut Writer) {
        writer.put(self.per_token);
        writer.put(self.per_pair);
        self.sums.iter().for_each(|&sum| writer.put(sum));
    }

    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let mut model = Self {
            per_token: reader.get(f64::MIN_POSITIVE..=1e6)?,
            per_pair: reader.get(0.0..=1e6)?,
            sums: [0.0; 5],
        };
        for sum in &mut model.sums {
            *sum = reader.get(0.0..=1e30)?;
        }
        // Real sums obey the Cauchy-Schwarz inequality, which keeps the determinant positive.
        let [tt, tp, pp, ..] = model.sums;
        require(tp * tp <= tt * pp * (1.0 + 1e-9))?;
        Ok(model)
    }

    fn predict(&self, work: Work) -> Seconds {
        self.per_token * work.tokens + self.per_pair * work.pairs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_learns_both_terms_of_a_much_slower_engine_and_shrugs_off_an_idle_hour() {
        let truth = |it: Work| 2e-3 * it.tokens + 6e-3 * it.pairs;
        let mut model = CostModel::new();
        for step in 0..600 {
            let start = step % 16 * 8_192;
            let work = Work::default().and(start, start + 8_192);
            model.observe(work, if step == 400 { 3_600.0 } else { truth(work) });
        }
        for (start, end) in [(0, 4_000), (100_000, 104_000), (0, 200_000)] {
            let ratio = model.of(start, end) / truth(Work::default().and(start, end));
            assert!((0.9..1.1).contains(&ratio), "{ratio}");
        }
    }
}
