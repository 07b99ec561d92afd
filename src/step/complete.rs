//! `complete`: writes the results, and frees the queue of what is settled.

use super::{Cycle, Step};
use crate::error::Result;
use crate::message::{Event, Status};
use crate::repository::StepExecution;

pub(super) struct Complete;

impl Step<Cycle<'_>> for Complete {
    fn name(&self) -> &str {
        "complete"
    }

    fn always(&self) -> bool {
        true
    }

    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()> {
        let (settings, counters) = (&cycle.relay.settings, &mut execution.counters);
        for number in cycle.chunk_numbers()? {
            let Some(mut chunk) = cycle.take(number)? else { continue };
            let ended = chunk.ended_but_not(|progress| progress.recorded);
            ended.iter().for_each(|index| chunk.note(*index, Event::Recorded));
            let is_kept =
                |index: &usize| settings.save_results || chunk.ended(*index).1.status != Status::Sent;
            let kept: Vec<usize> = ended.iter().copied().filter(is_kept).collect();
            cycle.lease.complete(&mut chunk, &settings.gateway, &kept)?;

            let settled =
                chunk.messages.iter().zip(&chunk.progress).filter(|(_, progress)| progress.is_settled());
            cycle.reader.free(settled.map(|(message, _)| message));
            if let Some(traffic) = &cycle.relay.traffic {
                traffic.messages(settings, chunk.instance_id, ended.iter().map(|index| chunk.ended(*index)));
            }
            counters.read += ended.len();
            counters.write += kept.len();
            counters.filter += ended.len() - kept.len();
            counters.commit += 1;
        }
        Ok(())
    }
}
