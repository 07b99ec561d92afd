//! The requests that the waiting rows would make.

use ureq::http::Request;

use crate::error::Result;
use crate::gateway::Unbuilt;
use crate::job::Pitcher;
use crate::message::Key;
use crate::step::Waiting;

type Built = Result<Request<Vec<u8>>, String>;

pub(crate) struct Preview {
    pub columns: Vec<String>,
    pub backlog: u64,
    /// For each of the first messages, its request or why it would be rejected.
    pub requests: Vec<(Key, Built)>,
}

impl Pitcher {
    pub(crate) fn preview(&self, job: &str, limit: usize) -> Result<Preview> {
        let relay = self.relay(self.config.job(job)?, &self.one_shot())?;
        let mut requests = Vec::new();
        for message in Waiting::new(&relay).take(limit) {
            let message = message?;
            let outlet = message
                .row
                .defect
                .as_deref()
                .map_or_else(|| relay.outlets.route(&message), |defect| Err(defect.to_owned()));
            let request = outlet.and_then(|outlet| {
                relay.outlets.all[outlet]
                    .gateway
                    .request(&[&message])
                    .map_err(|(Unbuilt::Wrong(cause) | Unbuilt::NotNow(cause))| cause)
            });
            requests.push((message.row.key, request));
        }
        Ok(Preview { columns: relay.source.columns(), backlog: relay.source.count()?, requests })
    }
}
