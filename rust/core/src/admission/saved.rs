//! What admission has learned, across a restart. The queue and the paused contexts do not last.

use super::contexts::Contexts;
use super::cost::CostModel;
use super::state::AdmissionState;
use crate::error::Result;
use crate::saved::{Reader, Writer};

pub struct SavedAdmission(CostModel, Contexts);

impl SavedAdmission {
    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self(CostModel::read(reader)?, Contexts::read(reader)?))
    }
}

impl AdmissionState {
    pub fn save(&self, writer: &mut Writer) {
        self.cost.save(writer);
        self.contexts.save(writer);
    }

    pub fn restore(&mut self, SavedAdmission(cost, contexts): SavedAdmission) {
        (self.cost, self.contexts) = (cost, contexts);
    }
}

#[cfg(test)]
mod tests {
    use super::super::contexts::Context;
    use super::super::cost::Work;
    use super::*;
    use crate::admission::AdmissionSettings;

    #[test]
    fn a_restart_knows_what_a_prefill_costs_and_that_holds_pay() {
        let new = || AdmissionState::new(AdmissionSettings::default());
        let (mut warm, mut restarted) = (new(), new());
        let work = |turn: usize| Work::default().and(turn * 999, turn * 999 + 4_096);
        for turn in 0..50 {
            warm.cost.observe(work(turn), 5.0 + turn as f64 / 10.0);
            warm.contexts.add(Context {
                index: 0,
                hash: [1; 32],
                node: 1,
                num_blocks: 1,
                num_tokens: 1,
                priority: 0,
                cost: 1.0,
                expected_until: 1.0,
            });
            warm.contexts.on_arrival(&[[1; 32]], 0.0, true);
            warm.contexts.on_return(false);
        }
        assert!(restarted.cost.of(0, 9_000) < warm.cost.of(0, 9_000) / 5.0);
        assert!(!restarted.contexts.do_holds_pay());

        let mut writer = Writer::new(usize::MAX);
        warm.save(&mut writer);
        let bytes = writer.finish();
        restarted.restore(SavedAdmission::read(&mut Reader::new(&bytes).unwrap()).unwrap());
        assert!(restarted.contexts.do_holds_pay());
        for state in [&mut warm, &mut restarted] {
            state.cost.observe(work(3), 7.0);
        }
        assert_eq!(restarted.cost.of(0, 9_000), warm.cost.of(0, 9_000));
    }
}
