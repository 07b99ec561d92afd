//! Divides the files that the process may open.
//!
//! The databases, the broker, the logs and the commands come first, since a message whose outcome
//! cannot be stored is sent again. The gateways' senders and the server's clients share the rest.
//! The shares are fixed, so none of them can take files that another is about to need.

use std::collections::HashMap;

use crate::config::Config;
use crate::db::{DEFAULT_CONNECTIONS, DatabaseUrl};
use crate::open_files::{self, FileShare};

/// The server takes this many clients at once, if there are files enough.
const SERVER_CONNECTIONS: usize = 512;

/// These are for the main log, signals, the runtimes of the scheduler and the server, and whatever
/// is open for a moment, such as a certificate or a name lookup.
const BASIC_FILES: usize = 48;
/// A connection to a database server has a socket, and three files for its tokio runtime. A SQLite
/// connection has no more than that.
const FILES_PER_CONNECTION: usize = 4;
/// A command has pipes to itself and to its watchdog. A webhook or an `http` step needs fewer.
const FILES_PER_COMMAND: usize = 4;
/// These are for the broker's connections, and for the 16 steps that a worker runs at once.
const BROKER_FILES: usize = 16 + 16 * FILES_PER_COMMAND;
/// Each relay opens the logs of sent messages, of failed ones and of webhooks.
const LOG_FILES_PER_RELAY: usize = 3;

pub(super) struct FileBudget {
    /// The senders of each gateway, by its name.
    pub senders: HashMap<String, FileShare>,
    pub server: FileShare,
}

impl FileBudget {
    /// Divides the files that are still free. Those that are open now may belong to a program that
    /// uses pitcher as a library.
    pub fn new(config: &Config) -> Self {
        let server_wants = config.server.as_ref().map_or(0, |_| SERVER_CONNECTIONS);
        let gateways = config.gateways.values();
        let mut wants = Vec::from_iter(gateways.map(|gateway| gateway.concurrency));
        wants.push(server_wants);

        let reserved = open_files::count() + reserved_files(config);
        let sufficient_limit = (reserved + wants.iter().sum::<usize>()).next_power_of_two();
        let largest = largest_share(wants, open_files::limit().saturating_sub(reserved));
        let share = |wanted: usize| FileShare {
            wanted,
            granted: wanted.min(largest),
            sufficient_limit,
        };
        let gateways = config.gateways.iter();
        Self {
            senders: gateways
                .map(|(name, gateway)| (name.clone(), share(gateway.concurrency)))
                .collect(),
            server: share(server_wants),
        }
    }
}

fn reserved_files(config: &Config) -> usize {
    let commands = config.flows.len()
        + config
            .relays
            .values()
            .filter(|job| job.on_failure.is_some())
            .count();
    let mut files = BASIC_FILES
        + count_connections(config) * FILES_PER_CONNECTION
        + commands * FILES_PER_COMMAND;
    if config.broker.is_some() {
        files += BROKER_FILES;
    }
    if config.logs.dir.is_some() {
        files += config.relays.len() * LOG_FILES_PER_RELAY;
    }
    files
}

/// Returns how many connections the pools of all databases may have open together.
fn count_connections(config: &Config) -> usize {
    let repository = &config.repository;
    let sources = config.relays.values().flat_map(|job| &job.source);
    let steps = config.flows.values().flat_map(|flow| &flow.steps);
    let users = sources
        .map(|source| (&source.url, source.max_connections))
        .chain(steps.flat_map(|step| &step.url).map(|url| (url, None)))
        .chain([(&repository.url, repository.max_connections)]);
    let users = Vec::from_iter(users);
    let mut counted: Vec<&DatabaseUrl> = Vec::new();
    let mut connections = 0;
    for &(url, _) in &users {
        if !counted.contains(&url) {
            counted.push(url);
            let same_database = users.iter().filter(|(other, _)| *other == url);
            let limits = same_database.filter_map(|(_, limit)| limit.map(|limit| limit.0));
            connections += limits.min().unwrap_or(DEFAULT_CONNECTIONS);
        }
    }
    connections
}

/// Returns the most that any user may have of `files`. Those who want less than an equal share get
/// all that they want, and the others divide the rest equally. Everyone gets at least one.
fn largest_share(mut wants: Vec<usize>, mut files: usize) -> usize {
    wants.sort_unstable();
    for (served, &wanted) in wants.iter().enumerate() {
        let equal_share = files / (wants.len() - served);
        if wanted > equal_share {
            return equal_share.max(1);
        }
        files -= wanted;
    }
    usize::MAX
}

#[cfg(test)]
mod tests {
    use super::largest_share;

    #[test]
    fn what_a_modest_user_leaves_is_divided_among_the_others() {
        assert_eq!(largest_share(vec![5000, 64, 512, 0], 900), 418);
        assert_eq!(largest_share(vec![64, 512], 576), usize::MAX);
        assert_eq!(largest_share(vec![64, 512], 0), 1);
    }
}
