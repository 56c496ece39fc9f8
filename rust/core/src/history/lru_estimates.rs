//! What stock vLLM would have hit with this pool, and with larger ones.
//!
//! For each scale a miniature LRU cache follows the requests that start. It has no blocks, only
//! *pieces* of prefixes with their sizes. The running requests take the same room in it as in the
//! real pool, so the pieces that none of them holds must fit in
//!
//! ```text
//! room = scale * mapped blocks - 1 - blocks in use
//! ```
//!
//! In a small pool a piece is one block. In a large one it is up to 16, which are evicted together.
//! A request that leaves a piece splits it there, so hits are counted to the block in any pool.
//! Like stock vLLM, the simulation keeps both copies of a block that is computed twice.
//!
//! States and windows add a piece for each of stock vLLM's checkpoints, and a hit ends at one.

use std::cell::Cell;

use super::ghost_index::fingerprint;
use super::lru_queue::{LruQueue, MAX_TAGS, PieceId, START, Tags};
use super::recorder::Found;
use crate::blocks::Usage;
use crate::chain::{BlockHash, Chain};
use crate::config::{Group, LayerKind, Layout, Prompt, StateRetention, floor_to};
use crate::index::PrefixTree;
use crate::requests::{PerTable, Table, TableId};

/// The sizes of the simulated pools, as multiples of the device's.
pub const LRU_SCALES: [usize; 4] = [1, 2, 4, 8];

/// A pool has about this many pieces, unless they would then be longer than `MAX_TAGS` allows.
const NUM_PIECES: usize = 8192;

pub struct LruEstimates([SimulatedPool; LRU_SCALES.len()]);

struct SimulatedPool {
    scale: usize,
    /// The most tokens in a piece.
    piece_size: usize,
    queue: LruQueue,
    running: PerTable<Running>,
    hit_tokens: u64,
}

#[derive(Default)]
struct Running {
    last_piece: PieceId,
    /// The key and the position of each checkpoint that it leaves when it is freed.
    checkpoints: Vec<(u64, usize)>,
}

impl LruEstimates {
    pub fn new(layout: &Layout) -> Self {
        Self(LRU_SCALES.map(|scale| {
            let wanted = layout.tokens_in(scale * layout.num_blocks) / NUM_PIECES;
            SimulatedPool {
                scale,
                piece_size: layout.alignment * (wanted / layout.alignment).clamp(1, MAX_TAGS),
                queue: LruQueue::new(),
                running: PerTable::default(),
                hit_tokens: 0,
            }
        }))
    }

    /// The prompt tokens that would have hit so far, at each of [`LRU_SCALES`].
    pub fn hit_tokens(&self) -> [u64; LRU_SCALES.len()] {
        self.0.each_ref().map(|pool| pool.hit_tokens)
    }

    /// Counts the hit of a request that starts. `usage` does not count its blocks yet.
    pub fn on_start(
        &mut self,
        (layout, usage): (&Layout, Usage),
        table: TableId,
        chain: &(impl Chain + ?Sized),
        found: Found,
    ) {
        let hashed = chain.num_hashes() * layout.settings.hash_block_size;
        let end = layout.align_down(found.length.min(hashed));
        // `keys` lets all pools share one read of each hash. A key is odd, so 0 means unread.
        let keys = vec![Cell::new(0); end / layout.alignment + 1];
        let key_at = |position| {
            let key: &Cell<u64> = &keys[position / layout.alignment];
            if key.get() == 0 {
                // A hash that cannot be read is refused when it is published. Any key will do.
                let hash = chain.hash_at(layout.depth_of(position) - 1);
                key.set(piece_key(&hash.unwrap_or_default(), position));
            }
            key.get()
        };
        for pool in &mut self.0 {
            pool.fit(layout, usage);
            pool.start(layout, table, &key_at, end, found);
        }
    }

    /// Adds the pieces of a request's answer, as the request ends or is preempted.
    pub fn on_end(
        &mut self,
        layout: &Layout,
        tree: &PrefixTree,
        (id, table): (TableId, &Table),
        num_confirmed: usize,
    ) {
        let end = table.num_published;
        let held = |pool: &SimulatedPool| pool.running.get(id).map_or(START, |it| it.last_piece);
        let starts = self.0.iter().map(|it| it.queue.piece(held(it)).end);
        let depth = layout.depth_of(end.saturating_sub(starts.min().unwrap_or(end)));
        let nodes = tree.upwards(table.last_node).take(depth);
        let hashes: Vec<_> = nodes.map(|it| tree.hash(it)).collect();
        let key_at = |position| piece_key(hashes[layout.depth_of(end - position)], position);
        let state = answer_state(layout, num_confirmed, &table.prompt)
            .filter(|&it| it <= end && layout.depth_of(end - it) < hashes.len());
        for pool in &mut self.0 {
            let last = pool.add_answer(layout, held(pool), &key_at, layout.align_down(end));
            pool.queue.note_computed(last, end);
            let running = pool.running.entry(id);
            running.last_piece = last;
            running.checkpoints.retain(|it| it.1 <= end);
            (running.checkpoints).extend(state.map(|it| (checkpoint_key(key_at(it)), it)));
        }
    }

    /// Releases a request's pieces, just before its blocks are freed. `usage` still counts those.
    pub fn on_free(&mut self, (layout, usage): (&Layout, Usage), table: TableId) {
        for pool in &mut self.0 {
            pool.fit(layout, usage);
            let running = pool.running.entry(table);
            for (key, position) in running.checkpoints.drain(..) {
                pool.queue.touch(key, checkpoint_blocks(layout, position));
            }
            pool.queue.release(std::mem::take(&mut running.last_piece));
        }
    }

    /// Empties the simulated pools, as the device's cache has been.
    pub fn on_reset(&mut self) {
        for pool in &mut self.0 {
            (pool.queue, pool.running) = (LruQueue::new(), PerTable::default());
        }
    }
}

impl SimulatedPool {
    fn fit(&mut self, layout: &Layout, usage: Usage) {
        let num_blocks = self.scale * (layout.num_blocks - usage.unmapped);
        (self.queue).shrink_to(num_blocks.saturating_sub(1 + usage.in_use));
    }

    /// Counts the hit of a prompt whose hashes reach to `end`, and holds its pieces.
    fn start(
        &mut self,
        layout: &Layout,
        table: TableId,
        key_at: &impl Fn(usize) -> u64,
        end: usize,
        found: Found,
    ) {
        let matched = self.follow(layout, START, key_at, end);
        // A running request's pieces are there only as far as the real cache has them.
        let computed = self.queue.upwards(matched).find(|it| it.is_computed);
        let published = self.queue.piece(matched).end.min(found.cached);
        let shared = (computed.map_or(0, |it| it.end).max(published)).min(found.reusable);
        let hit = match has_checkpoints(layout) {
            true => self.use_checkpoints(layout, table, key_at, shared, (end, found.reusable)),
            false => shared,
        };
        if hit < self.queue.piece(matched).end {
            // The request recomputes the blocks after its hit, and the old ones keep their room.
            // Following it to the hit splits a piece there, so that only those blocks are copied.
            self.follow(layout, START, key_at, hit);
            self.queue.leave_copies(matched, hit);
        }
        self.queue.hold(matched);
        if found.is_counted {
            // A saturated queue forgets what LRU would keep, which must not look like a gain.
            let least = if self.queue.is_saturated() {
                found.hit
            } else {
                0
            };
            self.hit_tokens += hit.max(least) as u64;
        }
        self.running.entry(table).last_piece = self.extend(layout, matched, key_at, end);
    }

    /// Moves a request's hold from the last piece of its prompt to that of its answer.
    fn add_answer(
        &mut self,
        layout: &Layout,
        prompt: PieceId,
        key_at: &impl Fn(usize) -> u64,
        end: usize,
    ) -> PieceId {
        // An earlier request may have given the same answer.
        let known = self.follow(layout, prompt, key_at, end);
        self.queue.leave_copies(known, self.queue.piece(prompt).end);
        self.queue.hold(known);
        self.queue.release(prompt);
        self.extend(layout, known, key_at, end)
    }

    /// Walks down from `last` along a prefix of `end` tokens, and returns the last piece that
    /// matches. A piece that matches only in part is split first.
    fn follow(
        &mut self,
        layout: &Layout,
        mut last: PieceId,
        key_at: &impl Fn(usize) -> u64,
        end: usize,
    ) -> PieceId {
        let step = layout.alignment;
        while let start = self.queue.piece(last).end
            && start < end
            && let Some(next) = self.queue.child(last, key_at(start + step))
        {
            let piece = self.queue.piece(next);
            let has_tag = |&it: &usize| piece.tags[(it - start) / step - 1] == tag(key_at(it));
            match positions(start, piece.end.min(end), step).rfind(has_tag) {
                Some(shared) if shared == piece.end => last = next,
                Some(shared) => {
                    let num_blocks = blocks_between(layout, start, shared);
                    return (self.queue).split(next, (shared - start) / step, shared, num_blocks);
                }
                None => break,
            }
        }
        last
    }

    /// Adds new pieces after `last` up to `end`. The hold on `last` moves to the result.
    fn extend(
        &mut self,
        layout: &Layout,
        mut last: PieceId,
        key_at: &impl Fn(usize) -> u64,
        end: usize,
    ) -> PieceId {
        let step = layout.alignment;
        for start in (self.queue.piece(last).end..end).step_by(self.piece_size) {
            let (next, mut tags) = (end.min(start + self.piece_size), Tags::default());
            for (slot, position) in tags.iter_mut().zip(positions(start, next, step)) {
                *slot = tag(key_at(position));
            }
            let num_blocks = blocks_between(layout, start, next);
            last = (self.queue).append(last, (key_at(start + step), tags), next, num_blocks);
        }
        last
    }

    /// Returns the last checkpoint within the `shared` tokens, and adds those of the prefill.
    fn use_checkpoints(
        &mut self,
        layout: &Layout,
        table: TableId,
        key_at: &impl Fn(usize) -> u64,
        shared: usize,
        (end, reusable): (usize, usize),
    ) -> usize {
        let key_at = |position| checkpoint_key(key_at(position));
        let mut candidates = positions(0, shared, layout.alignment).rev();
        let hit = (candidates.find(|&it| self.queue.find(key_at(it)).is_some())).unwrap_or(0);
        if hit > 0 {
            // The part of its window that the prompt's own checkpoint shares is counted there.
            let num_blocks = checkpoint_blocks(layout, hit.min(end - hit).max(1));
            self.queue.touch(key_at(hit), num_blocks);
        }
        let junction = layout.last_boundary(shared, layout.state_block_size.unwrap_or(1));
        let periodic = match layout.settings.retention {
            StateRetention::Every(interval) => positions(floor_to(hit, interval), end, interval),
            _ => positions(0, 0, 1),
        };
        let mut freed: Vec<_> = periodic
            .chain((junction > hit).then_some(junction))
            .collect();
        let at_the_end = [reusable.min(end), end].into_iter().filter(|&it| it > 0);
        // A request frees a state as soon as it has the next, and a window only as that slides.
        if layout.state_block_size.is_some() {
            freed.extend(at_the_end);
        } else {
            (self.running.entry(table).checkpoints).extend(at_the_end.map(|it| (key_at(it), it)));
        }
        for position in freed {
            (self.queue).touch(key_at(position), checkpoint_blocks(layout, position));
        }
        hit
    }
}

/// The positions after `start`, every `step` tokens, up to and including `end`.
fn positions(start: usize, end: usize, step: usize) -> impl DoubleEndedIterator<Item = usize> {
    (1..=(end - start) / step).map(move |count| start + count * step)
}

/// The key of the prefix that ends at `position`. It is odd, as fingerprints are.
fn piece_key(hash: &BlockHash, position: usize) -> u64 {
    fingerprint(hash).wrapping_add(2 * position as u64)
}

fn tag(key: u64) -> u16 {
    (key >> 1) as u16
}

/// It is even, and so the key of no other piece.
fn checkpoint_key(prefix_key: u64) -> u64 {
    prefix_key ^ 1
}

fn has_checkpoints(layout: &Layout) -> bool {
    layout.checkpoint_size > 0 && layout.settings.retention != StateRetention::All
}

fn answer_state(layout: &Layout, num_confirmed: usize, prompt: &Prompt) -> Option<usize> {
    (layout.answer_boundary(num_confirmed, prompt)).filter(|_| has_checkpoints(layout))
}

/// The blocks that a prefix gains from `start` to `end`, in the groups that publish all of theirs.
fn blocks_between(layout: &Layout, start: usize, end: usize) -> usize {
    let publishes_all = |it: &Group| {
        let is_chunked = matches!(it.kind, LayerKind::ChunkedLocal { .. });
        it.is_dense() || is_chunked || layout.settings.retention == StateRetention::All
    };
    let groups = layout.cached_groups().filter(|(_, it)| publishes_all(it));
    (groups.map(|(_, it)| it.blocks_for(end) - it.blocks_for(start))).sum()
}

/// The states of a checkpoint, and its windows as far as `num_tokens` fill them.
fn checkpoint_blocks(layout: &Layout, num_tokens: usize) -> usize {
    let groups = layout.checkpoint_groups().map(|(_, it)| it);
    (groups.map(|it| it.blocks_for(it.lookback().unwrap_or(1).min(num_tokens)))).sum()
}
