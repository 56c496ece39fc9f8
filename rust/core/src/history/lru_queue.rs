//! The contents of a simulated LRU pool: pieces of prefixes, each with its size in blocks.
//!
//! The pieces form a radix tree. A request holds its last piece, and each held piece holds the one
//! before it. A piece that is let go joins the queue before its parent does, so the parent outlives
//! it.

use std::iter::successors;

use hashbrown::HashMap;

pub type PieceId = u32;

/// The empty prefix. It is also both ends of the queue, which is circular.
pub const START: PieceId = 0;

/// Past this many pieces the oldest are forgotten, which bounds the memory for tiny prompts.
const MAX_PIECES: usize = 1 << 18;

/// Sixteen bits of the hash at each position in a piece where a hit can end.
pub type Tags = [u16; MAX_TAGS];
pub const MAX_TAGS: usize = 16;

#[derive(Default, Clone, Copy)]
pub struct Piece {
    /// The name of the prefix that ends at its first tag. A copy or a `rest` has none.
    key: u64,
    pub tags: Tags,
    /// The length in tokens of the prefix that ends with it.
    pub end: usize,
    /// Whether some request has ended with it computed.
    pub is_computed: bool,
    num_blocks: u32,
    parent: PieceId,
    /// The child that a split left behind this piece. A key cannot be made from its tags.
    rest: PieceId,
    refs: u32,
    older: PieceId,
    newer: PieceId,
}

pub struct LruQueue {
    pieces: Vec<Piece>,
    vacant: Vec<PieceId>,
    by_key: HashMap<u64, PieceId>,
    /// The size of the pieces that are not held.
    num_queued_blocks: usize,
}

impl LruQueue {
    pub fn new() -> Self {
        Self {
            pieces: vec![Piece::default()],
            vacant: Vec::new(),
            by_key: HashMap::new(),
            num_queued_blocks: 0,
        }
    }

    pub fn find(&self, key: u64) -> Option<PieceId> {
        self.by_key.get(&key).copied()
    }

    pub fn piece(&self, id: PieceId) -> &Piece {
        &self.pieces[id as usize]
    }

    /// The child of `parent` with this key, or else its `rest`, whose tags the caller must compare.
    pub fn child(&self, parent: PieceId, key: u64) -> Option<PieceId> {
        (self.find(key)).or(Some(self.piece(parent).rest).filter(|&it| it != START))
    }

    /// Whether the limit on pieces, and not the pool's size, decides what is forgotten.
    pub fn is_saturated(&self) -> bool {
        self.len() >= MAX_PIECES
    }

    /// A piece and those before it, from the last.
    pub fn upwards(&self, id: PieceId) -> impl Iterator<Item = &Piece> {
        let ids = successors(Some(id), |&it| Some(self.piece(it).parent));
        ids.take_while(|&it| it != START).map(|it| self.piece(it))
    }

    /// Adds a piece with a new key. The caller's hold on `parent` moves to it.
    pub fn append(
        &mut self,
        parent: PieceId,
        (key, tags): (u64, Tags),
        end: usize,
        num_blocks: usize,
    ) -> PieceId {
        let id = self.insert(Piece {
            key,
            tags,
            end,
            num_blocks: num_blocks as u32,
            parent,
            refs: 1,
            ..Piece::default()
        });
        self.by_key.insert(key, id);
        id
    }

    /// Makes a piece of the first `num_tags` tags of another, which keeps its id and its holders.
    pub fn split(
        &mut self,
        id: PieceId,
        num_tags: usize,
        end: usize,
        num_blocks: usize,
    ) -> PieceId {
        let whole = *self.piece(id);
        let front = self.insert(Piece {
            end,
            num_blocks: num_blocks as u32,
            rest: id,
            refs: whole.refs.min(1),
            ..whole
        });
        match &mut self.pieces[whole.parent as usize].rest {
            rest if *rest == id => *rest = front,
            _ => drop(self.by_key.insert(whole.key, front)),
        }
        let rest = &mut self.pieces[id as usize];
        (rest.key, rest.parent) = (0, front);
        rest.num_blocks -= num_blocks as u32;
        rest.tags.rotate_left(num_tags);
        if whole.refs == 0 {
            self.num_queued_blocks -= num_blocks;
            self.link_before(front, whole.newer);
        }
        front
    }

    /// Queues a copy beside each queued piece up to `id` that lies after `num_tokens`. A copy has
    /// no key, so it only takes room.
    pub fn leave_copies(&mut self, mut id: PieceId, num_tokens: usize) {
        while let piece @ Piece { refs: 0, .. } = *self.piece(id)
            && piece.end > num_tokens
        {
            let copy = self.insert(Piece {
                num_blocks: piece.num_blocks,
                ..Piece::default()
            });
            self.link_before(copy, id);
            id = piece.parent;
        }
    }

    pub fn hold(&mut self, mut id: PieceId) {
        while id != START {
            self.pieces[id as usize].refs += 1;
            if self.piece(id).refs > 1 {
                return;
            }
            self.unlink(id);
            id = self.piece(id).parent;
        }
    }

    /// Notes that the pieces up to `id` are computed, as far as they lie within `num_tokens`.
    pub fn note_computed(&mut self, mut id: PieceId, num_tokens: usize) {
        while id != START && !self.piece(id).is_computed {
            let piece = &mut self.pieces[id as usize];
            (piece.is_computed, id) = (piece.end <= num_tokens, piece.parent);
        }
    }

    /// Ends a hold. A piece that was never computed is dropped.
    pub fn release(&mut self, mut id: PieceId) {
        while id != START {
            self.pieces[id as usize].refs -= 1;
            match *self.piece(id) {
                Piece { refs: 1.., .. } => return,
                Piece { is_computed, .. } if is_computed => self.link_before(id, START),
                _ => self.forget(id),
            }
            id = self.piece(id).parent;
        }
    }

    /// Makes a piece that stands alone the newest, whether or not it was there.
    pub fn touch(&mut self, key: u64, num_blocks: usize) {
        let id = match self.find(key) {
            Some(id) => {
                self.hold(id);
                id
            }
            None => self.append(START, (key, Tags::default()), 0, 0),
        };
        let piece = &mut self.pieces[id as usize];
        (piece.num_blocks, piece.is_computed) = (num_blocks as u32, true);
        self.release(id);
    }

    /// Evicts the oldest pieces until those that are not held fit in `num_blocks`.
    pub fn shrink_to(&mut self, num_blocks: usize) {
        while let oldest @ 1.. = self.piece(START).newer
            && (self.num_queued_blocks > num_blocks || self.len() > MAX_PIECES)
        {
            self.unlink(oldest);
            self.forget(oldest);
        }
    }

    fn len(&self) -> usize {
        self.pieces.len() - self.vacant.len()
    }

    fn insert(&mut self, piece: Piece) -> PieceId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.pieces.push(Piece::default());
            (self.pieces.len() - 1) as PieceId
        });
        self.pieces[id as usize] = piece;
        id
    }

    /// Queues a piece as just older than `newer`. Before [`START`], it is the newest.
    fn link_before(&mut self, id: PieceId, newer: PieceId) {
        let older = self.piece(newer).older;
        let piece = &mut self.pieces[id as usize];
        (piece.older, piece.newer) = (older, newer);
        self.num_queued_blocks += piece.num_blocks as usize;
        self.pieces[older as usize].newer = id;
        self.pieces[newer as usize].older = id;
    }

    fn unlink(&mut self, id: PieceId) {
        let piece = *self.piece(id);
        self.pieces[piece.older as usize].newer = piece.newer;
        self.pieces[piece.newer as usize].older = piece.older;
        self.num_queued_blocks -= piece.num_blocks as usize;
    }

    fn forget(&mut self, id: PieceId) {
        let piece = *self.piece(id);
        match &mut self.pieces[piece.parent as usize].rest {
            rest if *rest == id => *rest = START,
            _ => drop(self.by_key.remove(&piece.key)),
        }
        self.vacant.push(id);
    }
}
