//! Notices a burst of one-off prompts as it starts, long before their ages would give them away.

/// By chance, a row is this many times its usual length about once in 3,000.
const SURPRISE: f32 = 8.0;
const SHORTEST_BURST: f32 = 3.0;

/// Rows of new prompts, with no reuse between them.
#[derive(Default)]
pub struct Novelty {
    in_a_row: f32,
    /// The usual length of a row. `None` until something has been reused.
    usual: Option<f32>,
    num_rows: u8,
}

impl Novelty {
    /// Counts a prompt.
    pub fn is_burst(&mut self, is_new: bool) -> bool {
        let longest = self
            .usual
            .map_or(f32::MAX, |it| SHORTEST_BURST + SURPRISE * it);
        if is_new {
            self.in_a_row += 1.0;
            return self.in_a_row > longest;
        }
        // One burst must not hide the next. The first row only filled an empty cache.
        self.num_rows = (self.num_rows + 1).min(64);
        let towards =
            |usual| usual + (self.in_a_row.min(longest) - usual) / f32::from(self.num_rows);
        (self.usual, self.in_a_row) = (Some(self.usual.map_or(0.0, towards)), 0.0);
        false
    }
}
