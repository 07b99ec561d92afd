//! What a `dispatch` step leaves in its row of Spring Batch's tables.

use crate::relay::Cycle;
use crate::repository::{Counters, StepExecution};

/// Returns how many of the messages that the step took on have neither ended nor been returned.
pub(super) fn count_unsent(counters: &Counters) -> usize {
    counters.read - counters.write - counters.skip - counters.filter
}

/// `last_response` is why the last message that had to wait did so.
pub(super) fn write(
    cycle: &mut Cycle<'_>,
    counters: Counters,
    last_response: Option<String>,
    execution: &mut StepExecution,
) {
    let counts = &mut cycle.counts;
    counts.unsent = count_unsent(&counters);
    execution.counters = counters;
    let context = &mut execution.run.context;
    context.clear();
    let gateway = cycle.context.relay.settings.gateway.as_str();
    context.insert("gateway".to_owned(), gateway.into());
    for (status, count) in &counts.outcomes {
        context.insert(status.name().to_lowercase(), (*count).into());
    }
    if counts.returned > 0 {
        context.insert("returned".to_owned(), counts.returned.into());
    }
    if counts.unsent > 0 {
        context.insert("unsent".to_owned(), counts.unsent.into());
        if let Some(response) = last_response {
            context.insert("last_response".to_owned(), response.into());
        }
    }
}
