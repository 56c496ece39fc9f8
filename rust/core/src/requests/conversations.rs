//! Conversation checkpoints: which recurrent states a conversation has left behind.
//!
//! Each turn starts from the state that the turn before ended with. The latest state serves the
//! next turn, and the one before it serves a retry. Older states are of no use, unless
//! conversations have forked there. So when turn 3 ends, the state of turn 1 is the next to be
//! evicted.

use std::mem;

use crate::ids::NodeId;

/// What the state at a node is to its conversation.
#[derive(Clone, Copy)]
enum Role {
    /// The state is not known to belong to one conversation alone.
    Shared,
    /// The state ends a conversation's latest turn, which started from `previous`.
    Latest { previous: Option<NodeId> },
    /// One later turn has started from the state.
    Continued,
}

/// The role of each node's state.
///
/// A node is [forgotten](Conversations::forget) as it gets a state, so a reused id carries nothing
/// over. And `previous` is an ancestor, so it lives as long as the node that names it.
#[derive(Default)]
pub struct Conversations(Vec<Role>);

impl Conversations {
    pub fn forget(&mut self, node: NodeId) {
        self.replace(node, Role::Shared);
    }

    /// Records a turn that ran from the state at `start`, if any, to the one at `end`. Returns the
    /// state that this puts two turns behind.
    pub fn record_turn(&mut self, start: Option<NodeId>, end: NodeId) -> Option<NodeId> {
        let started_from = start.map(|node| (node, self.replace(node, Role::Shared)));
        let Some((node, Role::Latest { previous })) = started_from else {
            self.replace(end, Role::Latest { previous: None });
            return None;
        };
        self.replace(node, Role::Continued);
        self.replace(end, Role::Latest { previous: start });
        previous.filter(|&node| !matches!(self.replace(node, Role::Shared), Role::Shared))
    }

    fn replace(&mut self, node: NodeId, role: Role) -> Role {
        if self.0.len() <= node as usize {
            self.0.resize(node as usize + 1, Role::Shared);
        }
        mem::replace(&mut self.0[node as usize], role)
    }
}
