//! `complete`: writes the results, and frees the queue of what is settled.

use super::CycleStep;
use crate::error::Result;
use crate::message::Status;
use crate::queue::Event;
use crate::relay::Cycle;
use crate::repository::{StepExecution, result};

pub(super) struct Complete;

impl CycleStep<Cycle<'_>> for Complete {
    fn name(&self) -> &str {
        "complete"
    }

    fn always(&self) -> bool {
        true
    }

    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()> {
        let (settings, counters) = (&cycle.relay.settings, &mut execution.counters);
        for number in cycle.chunk_numbers()? {
            let Some(mut chunk) = cycle.take(number)? else {
                continue;
            };
            let outcome = |index: &usize| {
                chunk.progress[*index]
                    .outcome
                    .as_ref()
                    .filter(|_| !chunk.progress[*index].recorded)
            };
            let is_kept = |index: &usize| {
                settings.save_results
                    || outcome(index).is_some_and(|outcome| outcome.status != Status::Sent)
            };
            let ended: Vec<usize> = (0..chunk.messages.len())
                .filter(|index| outcome(index).is_some())
                .collect();
            let kept: Vec<usize> = ended.iter().copied().filter(is_kept).collect();
            ended
                .iter()
                .for_each(|index| chunk.record(*index, Event::Recorded));
            result::store(cycle.lease, &mut chunk, settings, &kept)?;

            cycle.reader.free(chunk.settled_rows());
            let endings = || {
                ended
                    .iter()
                    .filter_map(|index| chunk.ended(*index, &settings.gateway))
            };
            if let Some(traffic) = &cycle.relay.traffic {
                traffic.messages(settings, chunk.instance_id, endings());
            }
            if let Some(observer) = &cycle.relay.observer {
                endings().for_each(&**observer);
            }
            counters.read += ended.len();
            counters.write += kept.len();
            counters.filter += ended.len() - kept.len();
            counters.commit += 1;
        }
        Ok(())
    }
}
