//! The numbers of the engine's steps, and which of them have finished on the device.
//!
//! An engine builds a step while earlier ones still run. So a block that a step reads or writes
//! may be freed or unmapped only once the workers have acknowledged that step.

/// The number of a step. Later steps have higher numbers.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepId(pub u64);

#[derive(Default)]
pub struct StepCounter {
    current: StepId,
    acked: StepId,
}

impl StepCounter {
    /// The step being built.
    pub fn current(&self) -> StepId {
        self.current
    }

    /// The latest step that has been acknowledged. Steps run in order, so all before it have run.
    pub fn acked(&self) -> StepId {
        self.acked
    }

    pub fn next_step(&mut self) -> StepId {
        self.current.0 += 1;
        self.current
    }

    pub fn ack(&mut self, step: StepId) {
        self.acked = self.acked.max(step);
    }
}
