//! Seeded workloads. Each draws its own sizes and gaps, in proportion to the pool.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use fastrand::Rng;
use kvtide_core::BlockHash;

use crate::engine::Request;

pub const BLOCK_SIZE: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Workload {
    Chat,
    Agents,
    Documents,
    Rollouts,
    Scan,
    QuickFollowUps,
    MixedPriorities,
}

impl Workload {
    pub const ALL: [Self; 7] = [
        Self::Chat,
        Self::Agents,
        Self::Documents,
        Self::Rollouts,
        Self::Scan,
        Self::QuickFollowUps,
        Self::MixedPriorities,
    ];
}

/// A sequence of tokens. Only its length and the hashes of its full blocks matter.
#[derive(Clone, Default)]
pub struct Text {
    pub chain: Vec<BlockHash>,
    pub length: usize,
}

impl Text {
    pub fn extended(&self, rng: &mut Rng, num_added: usize) -> Self {
        let (mut chain, length) = (self.chain.clone(), self.length + num_added);
        chain.resize(length / BLOCK_SIZE, BlockHash::default());
        rng.fill(chain[self.chain.len()..].as_flattened_mut());
        Self { chain, length }
    }

    /// The request whose answer is the last of these tokens.
    pub fn request(&self, num_answer_tokens: usize) -> Request {
        Request {
            chain: self.chain.clone(),
            num_prompt_tokens: self.length - num_answer_tokens,
            num_answer_tokens,
            priority: 0,
        }
    }
}

pub struct Generator {
    pub rng: Rng,
    pool_tokens: usize,
    /// The start of every prompt of the current phase. Phases often keep it, or have none.
    system_prompt: Text,
    requests: Vec<Request>,
}

/// The shape of conversations that take turns.
struct Conversations {
    first_tokens: f64,
    added_tokens: f64,
    /// The median number of other requests between two turns.
    gap: f64,
    chance_to_continue: f64,
    num_requests: usize,
}

impl Generator {
    pub fn new(rng: Rng, pool_tokens: usize) -> Self {
        Self {
            rng,
            pool_tokens,
            system_prompt: Text::default(),
            requests: Vec::new(),
        }
    }

    /// The requests of one phase.
    pub fn phase(&mut self, workload: Workload) -> Vec<Request> {
        if self.rng.bool() {
            let length = self.rng.usize(..2) * self.rng.usize(64..400);
            self.system_prompt = self.extend(&Text::default(), length);
        }
        let pool = self.pool_tokens as f64;
        match workload {
            Workload::Chat => {
                let shape = self.chat();
                self.converse(&shape, |_| (0, true));
            }
            Workload::Agents => {
                let first_tokens = pool * self.between(0.02..0.08);
                let shape = Conversations {
                    first_tokens,
                    added_tokens: first_tokens / 12.0,
                    gap: self.between(3.0..24.0),
                    chance_to_continue: 0.96,
                    num_requests: self.rng.usize(300..800),
                };
                self.converse(&shape, |_| (0, true));
            }
            Workload::QuickFollowUps => {
                let shape = Conversations {
                    gap: self.between(1.0..6.0),
                    chance_to_continue: self.between(0.3..0.6),
                    ..self.chat()
                };
                self.converse(&shape, |_| (0, true));
            }
            Workload::MixedPriorities => {
                let (shape, has_one_offs) = (self.chat(), self.rng.bool());
                self.converse(&shape, |rng| match has_one_offs {
                    true if rng.f64() < 0.3 => (0, false),
                    true => (10, true),
                    false => ([-1, 0, 10, 100][rng.usize(..4)], true),
                });
            }
            Workload::Documents => {
                let (share, num_passes) = (self.rng.f64() * 0.88 + 0.02, self.rng.usize(2..=5));
                let count = self.between(2.0..150.0);
                self.read_documents(pool * share, count, num_passes);
            }
            Workload::Rollouts => {
                let (share, count) = (self.between(0.1..0.8), self.between(8.0..64.0));
                let num_passes = self.rng.usize(2..=8);
                for _ in 0..self.rng.usize(3..8) {
                    self.read_documents(pool * share, count, num_passes);
                }
            }
            Workload::Scan => {
                let (share, count) = (self.between(0.3..4.0), self.between(30.0..300.0));
                self.read_documents(pool * share, count * share, 1);
            }
        }
        std::mem::take(&mut self.requests)
    }

    /// Chat whose live conversations take from a third of the pool to several pools.
    fn chat(&mut self) -> Conversations {
        let num_that_fit = self.between(40.0..300.0);
        let tokens = self.pool_tokens as f64 / num_that_fit;
        let gap = num_that_fit * self.between(0.3..4.0);
        Conversations {
            first_tokens: tokens / 2.0,
            added_tokens: tokens * self.between(0.04..0.2),
            gap,
            chance_to_continue: self.between(0.4..0.9),
            num_requests: (gap * self.between(3.0..8.0)) as usize + 400,
        }
    }

    /// Whenever no turn is due, a conversation starts. `client` gives its priority, and whether it
    /// ever comes back.
    fn converse(&mut self, shape: &Conversations, client: impl Fn(&mut Rng) -> (i16, bool)) {
        let (mut due, mut paused) = (BinaryHeap::new(), Vec::<(Text, i16)>::new());
        for now in 0..shape.num_requests {
            let (history, added, (priority, returns)) = match due.peek() {
                Some(&Reverse((time, index))) if time <= now => {
                    due.pop();
                    let (history, priority) = std::mem::take::<(Text, i16)>(&mut paused[index]);
                    (history, shape.added_tokens, (priority, true))
                }
                _ => {
                    let start = self.system_prompt.clone();
                    (start, shape.first_tokens, client(&mut self.rng))
                }
            };
            let (added, answer) = (self.around(added), self.around(shape.added_tokens / 2.0));
            let history = self.ask(&history, added, answer, priority);
            let has_room = history.length < self.pool_tokens / 4;
            if returns && has_room && self.rng.f64() < shape.chance_to_continue {
                due.push(Reverse((now + self.around(shape.gap), paused.len())));
                paused.push((history, priority));
            }
        }
    }

    /// Asks a short question about each of some documents, in one or more passes. The questions of
    /// one pass are part of `num_tokens`.
    fn read_documents(&mut self, num_tokens: f64, count: f64, num_passes: usize) {
        let count = count.min(num_tokens / 512.0).max(2.0) as usize;
        let spread = if self.rng.bool() { 1.0 } else { 4.0 };
        let weights: Vec<_> = (0..count).map(|_| self.between(1.0..spread)).collect();
        let (start, total) = (self.system_prompt.clone(), weights.iter().sum::<f64>());
        let length = |weight| ((num_tokens * weight / total) as usize).saturating_sub(32);
        let documents = weights.iter().map(|it| self.extend(&start, length(it)));
        let (mut documents, is_shuffled) = (documents.collect::<Vec<_>>(), self.rng.bool());
        for _ in 0..num_passes {
            for document in &documents {
                self.ask(document, 24, 8, 0);
            }
            if is_shuffled {
                self.rng.shuffle(&mut documents);
            }
        }
    }

    /// Sends `history` and some new tokens, and returns all that with its answer.
    fn ask(&mut self, history: &Text, num_added: usize, num_answer: usize, priority: i16) -> Text {
        let whole = self.extend(history, num_added + num_answer);
        self.requests.push(Request {
            priority,
            ..whole.request(num_answer)
        });
        whole
    }

    fn extend(&mut self, start: &Text, num_added: usize) -> Text {
        start.extended(&mut self.rng, num_added)
    }

    /// A number that is log-uniform in a range.
    fn between(&mut self, range: Range<f64>) -> f64 {
        range.start * (range.end / range.start).powf(self.rng.f64())
    }

    /// A positive number that is roughly log-normal about a median.
    fn around(&mut self, median: f64) -> usize {
        (median * self.between(0.4..2.5) * self.between(0.4..2.5)) as usize + 1
    }
}
