//! Which states a conversation has left behind.
//!
//! Each turn starts from the state that the one before ended with. The latest state serves the
//! next turn, and the one before serves a retry. Older ones are dead weight, unless conversations
//! have forked there.

use crate::tree::NodeId;

#[derive(Clone, Copy, Default)]
enum Turn {
    /// Not known to belong to one conversation alone.
    #[default]
    Shared,
    /// The last state of a conversation, and the state that its turn started from.
    Latest { previous: Option<NodeId> },
    /// One later turn has started from here.
    Continued,
}

/// By the node of a state's prefix. A node is [forgotten](Turns::forget) as it gets a state, so
/// a reused id carries nothing over, and `previous` is an ancestor, so it outlives its reader.
#[derive(Default)]
pub struct Turns(Vec<Turn>);

impl Turns {
    pub fn forget(&mut self, node: NodeId) {
        self.replace(node, Turn::Shared);
    }

    /// Records a turn that ran from the state at `start`, if any, to the one at `end`. Returns
    /// the state that this puts two turns behind.
    pub fn record(&mut self, start: Option<NodeId>, end: NodeId) -> Option<NodeId> {
        let started_from = start.map(|node| (node, self.replace(node, Turn::Shared)));
        let Some((start, Turn::Latest { previous })) = started_from else {
            self.replace(end, Turn::Latest { previous: None });
            return None;
        };
        self.replace(start, Turn::Continued);
        let previous_of_end = Some(start);
        self.replace(
            end,
            Turn::Latest {
                previous: previous_of_end,
            },
        );
        previous.filter(|&node| !matches!(self.replace(node, Turn::Shared), Turn::Shared))
    }

    fn replace(&mut self, node: NodeId, turn: Turn) -> Turn {
        if self.0.len() <= node as usize {
            self.0.resize(node as usize + 1, Turn::Shared);
        }
        std::mem::replace(&mut self.0[node as usize], turn)
    }
}
