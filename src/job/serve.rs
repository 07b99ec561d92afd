//! The daemon: a thread for each job, which is its master or stands by.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::supervisor::{Goal, Supervisor};
use super::{Pitcher, alarm, tenure};
use crate::backoff::Backoff;
use crate::config::{JobSettings, Retention};
use crate::error::{Error, Result};
use crate::repository::{Lease, Repository};
use crate::step::Relay;
use crate::stop::{Patience, Stop};

const AFTER_ERROR: Backoff = Backoff { first: Duration::from_secs(1), most: Duration::from_secs(30) };
const PRUNE_INTERVAL: Duration = Duration::from_secs(600);

pub(super) fn serve(pitcher: &Pitcher) -> Result<()> {
    let (config, stop) = (&pitcher.config, &pitcher.stop);
    if config.jobs.is_empty() {
        return Err(Error::Usage("the config has no [jobs.NAME] to serve".to_owned()));
    }
    let patience = Patience { stop: stop.clone(), endless: true };
    let result = Repository::open(&config.repository, &patience).and_then(|repository| {
        thread::scope(|scope| {
            let serve_job = |job| {
                let (repository, patience) = (&repository, &patience);
                // A job that cannot start takes the others down: a wrong config must be seen.
                scope.spawn(move || {
                    serve_job(pitcher, repository, job, patience).inspect_err(|_| stop.request())
                })
            };
            let threads: Vec<_> = config.jobs.values().map(serve_job).collect();
            let results: Vec<_> =
                threads.into_iter().map(|thread| thread.join().expect("a job's thread panicked")).collect();
            results.into_iter().filter(|result| !matches!(result, Err(Error::Unavailable(_)))).collect()
        })
    });
    match result {
        Err(Error::Unavailable(_)) if stop.is_requested() => Ok(()),
        result => result,
    }
}

/// Fails only for what is wrong at start-up. Later it says what is wrong, once, and tries again.
fn serve_job(
    pitcher: &Pitcher,
    repository: &Repository,
    job: &JobSettings,
    patience: &Patience,
) -> Result<()> {
    let (name, stop) = (&job.name, &patience.stop);
    let (mut first_start, mut failures, mut last_error) = (true, 0, String::new());
    while !stop.is_requested() {
        let began = Instant::now();
        let result = pitcher.relay(job, patience).and_then(|relay| {
            let lease = tenure::stand_by(repository, name, &pitcher.node, stop)?;
            tenure::hold(&lease, |lease| {
                relay.source.claim(&lease.owner())?;
                first_start = false;
                log::info!("{name}: this node is master");
                lead(&relay, lease, &pitcher.config.retention)
            })
        });
        match result {
            Ok(()) | Err(Error::Stopped) => {}
            Err(deposed @ Error::RunningElsewhere(_)) => log::warn!("{deposed}"),
            Err(error) if first_start => return Err(error),
            Err(error) => {
                failures = if began.elapsed() > AFTER_ERROR.most { 1 } else { failures + 1 };
                if std::mem::replace(&mut last_error, error.to_string()) != last_error || failures == 1 {
                    log::error!("{name}: {error}");
                }
                stop.sleep(AFTER_ERROR.after(failures));
            }
        }
    }
    Ok(())
}

fn lead(relay: &Relay, lease: &Lease, retention: &Retention) -> Result<()> {
    let (bell, deposed) = (Arc::new(AtomicBool::new(false)), Stop::default());
    let _deposed = deposed.on_drop();
    let ring = {
        let (bell, supervisor) = (bell.clone(), thread::current());
        move || {
            bell.store(true, Ordering::SeqCst);
            supervisor.unpark();
        }
    };
    // Neither thread is waited for: one that hangs on a server must not hold up a takeover.
    let (source, settings, until) = (relay.source.clone(), relay.settings.clone(), deposed.clone());
    thread::spawn(move || match &settings.schedule {
        None => source.watch(&ring, &until),
        Some(schedule) => {
            while let Err(error) = alarm::ring_on(schedule, settings.timezone.get(), &ring, &until) {
                log::error!("{}: {error}", settings.name);
                until.sleep(AFTER_ERROR.first);
            }
        }
    });
    let (pruner, retention, until) = (lease.clone(), *retention, deposed.clone());
    thread::spawn(move || {
        while !until.is_requested() {
            prune(&pruner, &retention, || until.sleep(Duration::from_millis(50)));
            until.sleep(PRUNE_INTERVAL);
        }
    });
    Supervisor::run(relay, lease, Goal::Serve(&bell)).map(drop)
}

/// For those who run pitcher from cron, and so have no daemon to prune for them.
pub(super) fn prune_briefly(lease: &Lease, retention: &Retention) {
    let started = Instant::now();
    prune(lease, retention, || started.elapsed() < Duration::from_secs(1));
}

fn prune(lease: &Lease, retention: &Retention, go_on: impl Fn() -> bool) {
    let mut total = 0;
    loop {
        match lease.prune(retention) {
            Ok(0) => break,
            Ok(removed) => total += removed,
            Err(error) => return log::warn!("{}: cannot prune: {error}", lease.job()),
        }
        if !go_on() {
            break;
        }
    }
    if total > 0 {
        log::info!("{}: pruned {total} old instance(s) and result(s)", lease.job());
    }
}
