//! What stock vLLM would have hit with this pool, and with larger ones.
//!
//! For each scale a miniature LRU cache follows the admitted requests. It has no blocks, only
//! *pieces* of prefixes with their sizes. The running requests take the same room in it as in the
//! real pool, so the pieces that none of them holds must fit in
//!
//! ```text
//! room = scale * mapped blocks - 1 - blocks in use
//! ```
//!
//! In a small pool a piece is one block, and the simulation is exact. In a large one a piece ends
//! only every few blocks, and wherever a later request is likely to leave it: at the end of a hit,
//! of a prompt and of an answer. For example, with a spacing of 512 tokens, a prompt of 1,200 that
//! hit 300 has pieces that end at 288, 512, 1,024, 1,184 and 1,200. A request that branches off
//! elsewhere is credited only with the pieces before that.
//!
//! States and windows add a piece for each of stock vLLM's checkpoints, and a hit ends at one.

use super::ghost_index::fingerprint;
use super::lru_queue::{LruQueue, PieceId, START};
use super::recorder::Found;
use crate::blocks::Usage;
use crate::chain::{BlockHash, Chain};
use crate::config::{Group, LayerKind, Layout, Prompt, StateRetention, floor_to};
use crate::index::PrefixTree;
use crate::requests::{PerTable, Table, TableId};

/// The sizes of the simulated pools, as multiples of the device's.
pub const LRU_SCALES: [usize; 4] = [1, 2, 4, 8];

/// A pool has about this many pieces, unless they would then be longer than `MAX_SPACING` tokens.
const NUM_PIECES: usize = 8192;
const MAX_SPACING: usize = 512;

pub struct LruEstimates([SimulatedPool; LRU_SCALES.len()]);

struct SimulatedPool {
    scale: usize,
    /// The most tokens in a piece. Every prefix has a piece that ends at each multiple of it.
    spacing: usize,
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
            let wanted =
                (layout.tokens_in(scale * layout.num_blocks) / NUM_PIECES).min(MAX_SPACING);
            SimulatedPool {
                scale,
                spacing: layout.alignment << (wanted / layout.alignment).max(1).ilog2(),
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

    /// Hears that a request is admitted. `usage` does not count its blocks yet.
    pub fn on_admit(
        &mut self,
        (layout, usage): (&Layout, Usage),
        table: TableId,
        chain: &(impl Chain + ?Sized),
        found: Found,
    ) {
        let hashed = chain.num_hashes() * layout.settings.hash_block_size;
        let end = layout.align_down(found.length.min(hashed));
        // A hash that cannot be read is refused when it is published. Until then any key will do.
        let key_at = |position| {
            let hash = chain.hash_at(layout.depth_of(position) - 1);
            piece_key(&hash.unwrap_or_default(), position)
        };
        for pool in &mut self.0 {
            pool.fit(layout, usage);
            pool.admit(layout, table, &key_at, end, found);
        }
    }

    /// Hears that a request has ended or is preempted, and adds the pieces of its answer.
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
            let last = held(pool);
            let last = pool.extend(layout, last, &key_at, end, &[state.unwrap_or(0)]);
            pool.queue.note_computed(last, end);
            let running = pool.running.entry(id);
            running.last_piece = last;
            running.checkpoints.retain(|it| it.1 <= end);
            (running.checkpoints).extend(state.map(|it| (checkpoint_key(key_at(it)), it)));
        }
    }

    /// Hears that a request's blocks are about to be freed. `usage` still counts them.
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

    /// Hears that the device's cache has been emptied. No request is running.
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
    fn admit(
        &mut self,
        layout: &Layout,
        table: TableId,
        key_at: &impl Fn(usize) -> u64,
        end: usize,
        found: Found,
    ) {
        let matched = self.last_match(layout, key_at, end);
        // A running request's pieces are there only as far as the real cache has them.
        let computed = self.queue.upwards(matched).find(|it| it.is_computed);
        let published = self.queue.piece(matched).end.min(found.cached);
        let shared = (computed.map_or(0, |it| it.end).max(published)).min(found.reusable);
        let hit = match has_checkpoints(layout) {
            true => self.use_checkpoints(layout, table, key_at, shared, (end, found.reusable)),
            false => shared,
        };
        if hit < shared {
            // For want of a checkpoint it computes new blocks, and the old ones keep their room.
            self.queue.leave_copies(matched, hit);
        }
        self.queue.hold(matched);
        if found.is_counted {
            self.hit_tokens += hit as u64;
        }
        // A chat template may rewrite a prompt's last tokens.
        let stops = [found.cached, end.saturating_sub(layout.alignment)];
        self.running.entry(table).last_piece = self.extend(layout, matched, key_at, end, &stops);
    }

    /// The last piece that a prefix of `end` tokens contains.
    fn last_match(&self, layout: &Layout, key_at: &impl Fn(usize) -> u64, end: usize) -> PieceId {
        let find = |position| self.queue.find(key_at(position));
        // A piece outlives those after it, so the multiples of the spacing can be bisected.
        let (mut low, mut high, mut piece) = (0, end / self.spacing, START);
        while low < high {
            let middle = (low + high).div_ceil(2);
            match find(middle * self.spacing) {
                Some(found) => (low, piece) = (middle, found),
                None => high = middle - 1,
            }
        }
        let start = low * self.spacing;
        let between = positions(start, end.min(start + self.spacing - 1), layout.alignment);
        between.rev().find_map(find).unwrap_or(piece)
    }

    /// Adds the pieces after `last` up to `end`, which also end at `stops`. The hold on `last` moves
    /// to the result.
    fn extend(
        &mut self,
        layout: &Layout,
        mut last: PieceId,
        key_at: &impl Fn(usize) -> u64,
        end: usize,
        stops: &[usize],
    ) -> PieceId {
        let mut start = self.queue.piece(last).end;
        while start < end {
            let regular = floor_to(start, self.spacing) + self.spacing;
            let later = stops.iter().copied().filter(|&it| it > start);
            let next = later.fold(regular.min(end), usize::min);
            let key = key_at(next);
            last = match self.queue.find(key) {
                // An earlier request gave the same answer.
                Some(known) => {
                    self.queue.hold(known);
                    self.queue.release(last);
                    known
                }
                None => {
                    let num_blocks = prefix_blocks(layout, next) - prefix_blocks(layout, start);
                    self.queue.append(last, key, next, num_blocks)
                }
            };
            start = next;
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

/// The key of the piece that ends at `position`. It is odd, as fingerprints are.
fn piece_key(hash: &BlockHash, position: usize) -> u64 {
    fingerprint(hash).wrapping_add(2 * position as u64)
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

/// The blocks of a prefix, in the groups that publish all of theirs.
fn prefix_blocks(layout: &Layout, num_tokens: usize) -> usize {
    let publishes_all = |it: &Group| {
        let is_chunked = matches!(it.kind, LayerKind::ChunkedLocal { .. });
        it.is_dense() || is_chunked || layout.settings.retention == StateRetention::All
    };
    let groups = layout.cached_groups().filter(|(_, it)| publishes_all(it));
    groups.map(|(_, it)| it.blocks_for(num_tokens)).sum()
}

/// The states of a checkpoint, and its windows as far as `num_tokens` fill them.
fn checkpoint_blocks(layout: &Layout, num_tokens: usize) -> usize {
    let groups = layout.checkpoint_groups().map(|(_, it)| it);
    (groups.map(|it| it.blocks_for(it.lookback().unwrap_or(1).min(num_tokens)))).sum()
}
