//! The choice of the next run to evict from.
//!
//! Each queue holds its runs in order of age. Hit density tends to rise with age and then fall, so
//! outside the recency window only a queue's oldest and youngest runs are compared.

use super::recency::RecencyWindow;
use super::runs::{ByAge, RunId, Runs};
use super::scores::{MAX_LEVEL, Scores};
use crate::eviction::messages::Queue;
use crate::ids::BlockId;

/// The number of reuses from which the learned scores can outweigh a priority.
const FEW_REUSES: u64 = 8;
/// The number of ticks after which a lack of reuse counts as evidence too.
const FEW_TICKS: u64 = 256;
/// The factor on the score of a run that the disk has. To evict that one costs a read, which is
/// quicker than a prefill and holds up no other request.
const LOSS_ON_DISK: f32 = 1.0 / 8.0;

/// What the choice depends on besides the runs. It changes only with a tick.
#[derive(Default)]
pub struct Ranking {
    pub scores: Scores,
    pub window: RecencyWindow,
    /// The number of blocks that have memory.
    pub pool_blocks: usize,
    /// The number of requests that have reused another.
    pub num_reuses: u64,
}

/// A run's sort key. Of two with one score, the older comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    /// The score's bits. Floats that are not negative sort as their bits do.
    score: u32,
    since: u64,
    id: RunId,
}

/// The first run to go among some queues, outside the window and inside it.
#[derive(Default, Clone, Copy)]
struct Candidates {
    outside: Option<Rank>,
    inside: Option<Rank>,
}

impl Ranking {
    /// The run to evict from next, of those that are not blocked.
    pub fn choose(&self, runs: &Runs) -> Option<RunId> {
        if let Some(&(_, id)) = runs.queues().get(&Queue::EvictFirst).and_then(ByAge::last) {
            return Some(id);
        }
        let [ordinary, prefixes, checkpoints] = self.candidates(runs);
        let lowest_ordinary = ordinary.outside.or_else(|| {
            // LRU would hold this run, so an extra checkpoint outlasts it only if it is of no use.
            let oldest = ordinary.inside?;
            let checkpoint = checkpoints
                .outside
                .filter(|_| self.is_likely(runs, oldest.id));
            checkpoint.or(Some(oldest))
        });
        let is_spared = |it: &Rank| lowest_ordinary.is_some() && self.outlasts_burst(runs, it.id);
        let prefix = prefixes.outside.filter(|it| !is_spared(it));
        let outside = [lowest_ordinary, prefix, checkpoints.outside];
        let lowest = outside.into_iter().flatten().min();
        lowest.or(prefixes.inside).map(|it| it.id)
    }

    /// The candidates among the ordinary runs, the reserved prefixes and the reserved checkpoints.
    fn candidates(&self, runs: &Runs) -> [Candidates; 3] {
        let lowest_level = self.lowest_level(runs);
        let rank = |&(_, id): &(u64, RunId)| self.rank(runs, id, lowest_level);
        let [mut ordinary, mut prefixes, mut checkpoints] = [Candidates::default(); 3];
        for (&queue, by_age) in runs.queues() {
            let first = match queue {
                _ if !self.is_reserved(runs, queue, lowest_level) => &mut ordinary,
                Queue::ExtraCheckpoint { .. } => &mut checkpoints,
                _ => &mut prefixes,
            };
            let edge = (self.window_start(runs, queue), 0);
            let mut outside = by_age.range(..edge);
            let ends = [outside.next(), outside.next_back()].into_iter().flatten();
            first.outside = ends.map(rank).chain(first.outside).min();
            let inside = by_age.range(edge..).take(1).map(rank);
            first.inside = inside.chain(first.inside).min_by_key(|it| it.since);
        }
        [ordinary, prefixes, checkpoints]
    }

    /// Whether a reserved run must stay for now, whatever its score. In a burst nothing else is
    /// being asked, so even a hot prefix ages until its score is low.
    fn outlasts_burst(&self, runs: &Runs, id: RunId) -> bool {
        let is_proven = runs.queue_and_time(id).0.reserve().is_some();
        self.window.is_burst
            && (is_proven || self.trusts_priority(runs) || self.is_likely(runs, id))
    }

    /// Every block, from the least valued: by score outside the window, then by age inside it, and
    /// then the reserved prefixes.
    pub fn order(&self, runs: &Runs) -> Vec<BlockId> {
        let (lowest_level, mut ranked) = (self.lowest_level(runs), Vec::new());
        for (&queue, by_age) in runs.queues() {
            let is_prefix = matches!(queue, Queue::Scored { .. });
            let is_reserved = is_prefix && self.is_reserved(runs, queue, lowest_level);
            let start = self.window_start(runs, queue);
            ranked.extend(by_age.iter().map(|&(since, id)| match since < start {
                true => (is_reserved, self.rank(runs, id, lowest_level)),
                false => (
                    is_reserved,
                    Rank {
                        score: u32::MAX,
                        since,
                        id,
                    },
                ),
            }));
        }
        ranked.sort_unstable();
        let ids = ranked.into_iter().map(|(_, rank)| rank.id);
        ids.chain(runs.blocked())
            .flat_map(|id| runs.blocks(id))
            .collect()
    }

    fn rank(&self, runs: &Runs, id: RunId, lowest_level: i8) -> Rank {
        let (queue, since) = runs.queue_and_time(id);
        let loss = if queue.is_on_disk() {
            LOSS_ON_DISK
        } else {
            1.0
        };
        let score = loss * self.scores.of(queue, runs.now() - since, lowest_level);
        Rank {
            score: score.to_bits(),
            since,
            id,
        }
    }

    /// Whether so little has been reused yet that priority is all there is to go by.
    fn trusts_priority(&self, runs: &Runs) -> bool {
        self.num_reuses < FEW_REUSES && self.is_young(runs)
    }

    /// Whether too few requests have come for a lack of reuse to mean anything.
    pub fn is_young(&self, runs: &Runs) -> bool {
        runs.now() < FEW_TICKS
    }

    /// Whether the traffic has had no reuse at all, so that the scores are still only the priors.
    pub fn is_never_reused(&self, runs: &Runs) -> bool {
        self.num_reuses == 0 && !self.is_young(runs)
    }

    /// The lowest level of priority outside the reserves, from which the others count.
    fn lowest_level(&self, runs: &Runs) -> i8 {
        let unreserved = runs.queues().keys().filter(|it| it.reserve().is_none());
        let lowest = unreserved.filter_map(|it| it.level()).min().unwrap_or(0);
        if self.is_never_reused(runs) {
            MAX_LEVEL
        } else {
            lowest
        }
    }

    fn is_likely(&self, runs: &Runs, id: RunId) -> bool {
        let (queue, since) = runs.queue_and_time(id);
        let age = runs.now() - since;
        !self.is_never_reused(runs)
            && self
                .scores
                .is_likely(self.scores.of(queue, age, MAX_LEVEL), age)
    }

    /// The time from which a queue's runs are in the window. It covers only what LRU would hold.
    fn window_start(&self, runs: &Runs, queue: Queue) -> u64 {
        match queue {
            Queue::EvictFirst | Queue::ExtraCheckpoint { .. } => u64::MAX,
            _ => runs.now().saturating_sub(self.window.age),
        }
    }

    /// Whether a queue's runs are in a reserve, or have a priority that puts them in one.
    fn is_reserved(&self, runs: &Runs, queue: Queue, lowest_level: i8) -> bool {
        let holds = |reserve| runs.reserves().holds(reserve, self.pool_blocks);
        // A burst that asks for less than the default priority displaces nothing more important.
        let has_no_limit = (self.window.is_burst && lowest_level < 0) || self.trusts_priority(runs);
        let holds_level =
            |level| has_no_limit || runs.reserves().holds_level(level, self.pool_blocks);
        let is_important = |level| level > lowest_level && holds_level(level);
        let has_priority = queue.level().is_some_and(is_important);
        !self.window.is_losing && (has_priority || queue.reserve().is_some_and(holds))
    }
}
