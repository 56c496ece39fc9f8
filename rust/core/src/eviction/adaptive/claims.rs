//! Whose a TTL pin is. Conversations that pin the same prefix each have a claim on that pin, and
//! can end only their own.
//!
//! Session ids decide, if both requests have one. Otherwise a request belongs to the conversation
//! that made a claim if it repeats that prompt, or continues it beyond what other prompts share.
//! For example, a client sends a system prompt and a question, and pins the system prompt. Its next
//! turn starts with both, and so can release the pin. A request with another question cannot.

use crate::chain::BlockHash;
use crate::ids::NodeId;
use crate::index::PrefixTree;

/// The most claims that a pin tells apart. Any further one lasts until its deadline.
const MAX_CLAIMS: usize = 16;

/// The request that made a claim.
#[derive(Clone, Copy)]
pub struct Owner {
    session: Option<i64>,
    num_prompt_tokens: usize,
    /// The number of its prompt's hashes, and the last of them.
    depth: usize,
    hash: BlockHash,
    /// Whether it pinned a prefix by length, and has no hash beyond that. Every prompt with that
    /// prefix then seems to continue it.
    is_ambiguous: bool,
}

/// A request that has ended with a hint.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub session: Option<i64>,
    pub num_prompt_tokens: usize,
    /// The nodes of its prompt.
    pub prompt: &'a [NodeId],
    /// The number of its first hashes that other prompts have shared.
    pub shared_depth: usize,
    /// The number of hashes that it pins, if its hint gives a length.
    pub prefix_depth: Option<usize>,
}

impl Turn<'_> {
    /// The turn as the owner of a claim. Its prompt has at least one node.
    pub fn as_owner(&self, tree: &PrefixTree) -> Owner {
        let depth = self.prompt.len();
        Owner {
            session: self.session,
            num_prompt_tokens: self.num_prompt_tokens,
            depth,
            hash: *tree.hash(self.prompt[depth - 1]),
            is_ambiguous: self.prefix_depth.is_some_and(|pinned| pinned >= depth),
        }
    }

    pub fn continues(&self, owner: &Owner, tree: &PrefixTree) -> bool {
        if let (Some(session), Some(owners_session)) = (self.session, owner.session) {
            return session == owners_session;
        }
        let has_prompt =
            (self.prompt.get(owner.depth - 1)).is_some_and(|&node| *tree.hash(node) == owner.hash);
        let repeats_prompt = self.num_prompt_tokens == owner.num_prompt_tokens;
        // A conversation that gives the length of its history pins more of it with each turn.
        let pins_more = self.prefix_depth.is_some_and(|depth| depth > owner.depth);
        let goes_on = owner.depth > self.shared_depth && (!owner.is_ambiguous || pins_more);
        has_prompt && (repeats_prompt || goes_on)
    }
}

/// The claims on one pin, each with its deadline.
#[derive(Default)]
pub struct Claims {
    owned: Vec<(u64, Owner)>,
    /// The latest deadline among the claims whose owners have been forgotten.
    unowned: Option<u64>,
}

impl Claims {
    /// The time at which the pin ends, or `None` if nobody claims it.
    pub fn deadline(&self) -> Option<u64> {
        let owned = self.owned.iter().map(|&(deadline, _)| deadline);
        owned.chain(self.unowned).max()
    }

    pub fn add(&mut self, owner: Owner, deadline: u64) {
        if self.owned.len() == MAX_CLAIMS {
            self.unowned = self.unowned.max(Some(self.owned.remove(0).0));
        }
        self.owned.push((deadline, owner));
    }

    /// Removes the claims of some owners, and returns the latest of their deadlines.
    pub fn remove(&mut self, is_ended: impl Fn(&Owner) -> bool) -> Option<u64> {
        let ended = self.owned.extract_if(.., |(_, owner)| is_ended(owner));
        ended.map(|(deadline, _)| deadline).max()
    }
}
