//! Lets the coordinator runtime run the group coordinator.

use std::sync::Arc;
use std::time::Instant;

use super::{Coordinator, OperationContext, Record, SideEffect};
use crate::config::Settings;
use crate::coordinator::state_machine::{
    ContextInputs, CoordinatorStateMachine, LogEntry, OperationOutput, Sweep,
};
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::wire::DecodeError;

impl CoordinatorStateMachine for Coordinator {
    const TOPIC: &'static str = OFFSETS_TOPIC;
    type Context<'a> = OperationContext<'a>;
    type Record = Record;
    type SideEffect = SideEffect;

    fn begin_operation(inputs: ContextInputs<'_>) -> OperationContext<'_> {
        OperationContext::new(inputs)
    }

    fn finish_operation(context: OperationContext<'_>) -> OperationOutput<Self> {
        let responses =
            (context.responses.into_iter()).map(|(waiter, response)| SideEffect::Respond(waiter, response));
        let syncs = context.groups_to_sync.into_iter().map(SideEffect::SyncShareState);
        OperationOutput {
            records: context.records,
            side_effects: responses.chain(syncs).collect(),
        }
    }

    fn encode(record: &Record, key: &mut Vec<u8>, value: &mut Vec<u8>) -> bool {
        record.encode(key, value)
    }

    fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Option<Record>, DecodeError> {
        Record::decode(key, value)
    }

    fn load(&mut self, entry: LogEntry<Record>, context: &mut OperationContext<'_>) {
        match entry {
            LogEntry::Record { record, timestamp_ms } => self.replay(&record, timestamp_ms, context),
            LogEntry::Marker { producer_id, marker } => {
                self.end_transaction(producer_id, marker.commits, context)
            }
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
        settings.offsets_retention_check_ms
    }

    fn has_state_for_topic(&self, name: &str) -> bool {
        self.groups_by_topic.contains_key(name)
    }

    fn sweep(
        &mut self,
        sweep: Sweep<'_>,
        after: Option<&str>,
        context: &mut OperationContext<'_>,
    ) -> Option<Arc<str>> {
        self.sweep(sweep, after, context)
    }
}
