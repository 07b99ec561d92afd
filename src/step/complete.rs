//! `complete`: stores the results, and takes what is settled out of the queue.

use super::cycle_step::CycleStep;
use crate::error::Result;
use crate::message::Status;
use crate::queue::Event;
use crate::relay::Cycle;
use crate::repository::{StepExecution, result};

pub(crate) struct CompleteStep;

impl CycleStep for CompleteStep {
    fn name(&self) -> &'static str {
        "complete"
    }

    fn always_runs(&self) -> bool {
        true
    }

    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()> {
        let context = cycle.context;
        let settings = &context.relay.settings;
        for number in cycle.chunk_numbers()? {
            let Some(mut chunk) = cycle.take_chunk(number)? else {
                continue;
            };
            let mut ended = Vec::with_capacity(chunk.progress.len());
            let mut to_store = Vec::with_capacity(chunk.progress.len());
            for (index, progress) in chunk.progress.iter().enumerate() {
                if let Some(outcome) = &progress.outcome
                    && !progress.recorded
                {
                    ended.push(index);
                    if settings.save_results || outcome.status != Status::Sent {
                        to_store.push(index);
                    }
                }
            }
            for index in &ended {
                chunk.record(*index, Event::Recorded);
            }
            result::store(context.lease, &mut chunk, settings, &to_store)?;
            context.held_keys.release(chunk.settled_rows());

            let ended_messages = ended
                .iter()
                .filter_map(|index| chunk.ended(*index, &settings.gateway));
            if let Some(traffic) = &context.relay.traffic {
                traffic.messages(settings, chunk.instance_id, ended_messages.clone());
            }
            if let Some(observer) = &context.observer {
                ended_messages.for_each(&**observer);
            }
            let counters = &mut execution.counters;
            counters.read += ended.len();
            counters.write += to_store.len();
            counters.filter += ended.len() - to_store.len();
            counters.commit += 1;
        }
        Ok(())
    }
}
