//! Lets the coordinator runtime run the transaction coordinator.

use std::sync::Arc;
use std::time::Instant;

use super::{Coordinator, OperationContext, Record, TxnDecision};
use crate::config::Settings;
use crate::coordinator::state_machine::{
    ContextInputs, CoordinatorStateMachine, LogEntry, OperationOutput, Sweep,
};
use crate::metadata::TRANSACTIONS_TOPIC;
use crate::protocol::wire::DecodeError;

impl CoordinatorStateMachine for Coordinator {
    const TOPIC: &'static str = TRANSACTIONS_TOPIC;
    type Context<'a> = OperationContext<'a>;
    type Record = Record;
    type SideEffect = TxnDecision;

    fn begin_operation(inputs: ContextInputs<'_>) -> OperationContext<'_> {
        let ContextInputs {
            now,
            wall_ms,
            settings,
            used_bytes,
            ..
        } = inputs;
        OperationContext {
            now,
            wall_ms,
            settings,
            used_bytes,
            new_producer_id: None,
            records: Vec::new(),
            decisions: Vec::new(),
        }
    }

    fn finish_operation(context: OperationContext<'_>) -> OperationOutput<Self> {
        OperationOutput {
            records: context.records,
            side_effects: context.decisions,
        }
    }

    fn encode(record: &Record, key: &mut Vec<u8>, value: &mut Vec<u8>) -> bool {
        record.encode(key, value)
    }

    fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Option<Record>, DecodeError> {
        Record::decode(key, value)
    }

    fn load(&mut self, entry: LogEntry<Record>, context: &mut OperationContext<'_>) {
        if let LogEntry::Record { record, .. } = entry {
            self.replay(record, context);
        }
    }

    fn memory_bytes(&self) -> usize {
        self.bytes()
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline()
    }

    fn tick(&mut self, context: &mut OperationContext<'_>) -> bool {
        self.tick(context)
    }

    fn expiry_interval_ms(settings: &Settings) -> u64 {
        settings.transactional_id_check_ms
    }

    fn sweep(
        &mut self,
        sweep: Sweep<'_>,
        after: Option<&str>,
        context: &mut OperationContext<'_>,
    ) -> Option<Arc<str>> {
        match sweep {
            Sweep::Expired => self.sweep(after, context),
            // A transaction may keep the partitions of a deleted topic. They are skipped when its markers are written.
            Sweep::DeletedTopics | Sweep::DeletedTopic(_) => None,
        }
    }
}
