//! The daemon: a thread for each job, which is its master or stands by.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use chrono_tz::Tz;
use parking_lot::Mutex;

use super::{scheduler, stuck_alert};
use crate::app::Pitcher;
use crate::backoff::Backoff;
use crate::config::{Restart, Retention, Schedule};
use crate::error::{Error, Result};
use crate::job::relay::source_change;
use crate::job::{
    Fires, FlowRun, Master, RunMode, lease, log_failures_of_fires, require_names_of_fires,
};
use crate::relay::Relay;
use crate::repository::{Lease, Parameters, Repository, prune, schedule};
use crate::stop::{OutagePolicy, Stop};

const AFTER_ERROR: Backoff = Backoff {
    first: Duration::from_secs(1),
    most: Duration::from_secs(30),
};
const WARNING_INTERVAL: Duration = Duration::from_secs(600);
const PRUNE_INTERVAL: Duration = Duration::from_secs(600);

pub(crate) fn serve(pitcher: &Pitcher) -> Result<()> {
    let (config, stop) = (&pitcher.config, &pitcher.stop);
    let flows = config
        .flows
        .values()
        .filter(|flow| flow.schedule.is_some() || flow.restart == Restart::Auto);
    let jobs: Vec<&str> = config
        .jobs
        .keys()
        .chain(flows.map(|flow| &flow.name))
        .map(String::as_str)
        .collect();
    if jobs.is_empty() {
        return Err(Error::Usage(
            "the config has no relay, and no job with a `schedule`, to serve".to_owned(),
        ));
    }
    require_names_of_fires(config)?;
    stuck_alert::post(pitcher);
    let outage_policy = OutagePolicy {
        stop: stop.clone(),
        waits_forever: true,
    };
    let unstarted = Unstarted {
        jobs: Mutex::default(),
        of: jobs.len(),
    };
    let result = Repository::open(&config.repository, &outage_policy).and_then(|repository| {
        thread::scope(|scope| {
            let serve_job = |job| {
                let (repository, outage_policy, unstarted) =
                    (&repository, &outage_policy, &unstarted);
                scope.spawn(move || {
                    let serve = AssertUnwindSafe(|| {
                        serve_job(pitcher, repository, job, outage_policy, unstarted)
                    });
                    // After a panic the job's state cannot be trusted, and a new process recovers from a crash.
                    let result = catch_unwind(serve)
                        .unwrap_or_else(|_| Err(Error::Failed(format!("job `{job}` panicked"))));
                    result.inspect_err(|_| stop.request())
                })
            };
            let threads: Vec<_> = jobs.into_iter().map(serve_job).collect();
            let results: Vec<_> = threads
                .into_iter()
                .map(|thread| thread.join().expect("it catches its panics"))
                .collect();
            results
                .into_iter()
                .filter(|result| !matches!(result, Err(Error::Unavailable(_))))
                .collect()
        })
    });
    match result {
        Err(Error::Unavailable(_)) if stop.is_requested() => Ok(()),
        result => result,
    }
}

/// The jobs that have failed to start. While any other runs, they keep trying. With none, the config must be
/// wrong, and the daemon ends so that this is seen.
struct Unstarted {
    jobs: Mutex<HashSet<String>>,
    of: usize,
}

impl Unstarted {
    /// Says whether that makes all of them.
    fn add(&self, job: &str) -> bool {
        let mut jobs = self.jobs.lock();
        jobs.insert(job.to_owned());
        jobs.len() == self.of
    }
}

/// Fails only if no job can start. Otherwise it says what is wrong, once, and tries again.
fn serve_job(
    pitcher: &Pitcher,
    repository: &Repository,
    name: &str,
    outage_policy: &OutagePolicy,
    unstarted: &Unstarted,
) -> Result<()> {
    let stop = &outage_policy.stop;
    log_failures_of_fires(pitcher, name);
    let (mut first_start, mut failures, mut last_error) = (true, 0, String::new());
    while !stop.is_requested() {
        let began = Instant::now();
        let mut started = || {
            first_start = false;
            unstarted.jobs.lock().remove(name);
            log::info!("{name}: this node is master");
        };
        let result = match pitcher.config.flows.get(name) {
            // Only the schedule is held, so that the job can still be run and restarted by hand.
            Some(flow) => {
                lease::stand_by(repository, &schedule_lease(name), name, stop).and_then(|lease| {
                    started();
                    lease::hold(&lease, |lease| {
                        lead_flow(&FlowRun::new(pitcher, flow, repository)?, lease)
                    })
                })
            }
            None => pitcher
                .relay(pitcher.config.job(name)?, outage_policy)
                .and_then(|mut relay| {
                    pitcher.attach(&mut relay, repository)?;
                    lease::hold(&lease::stand_by(repository, name, name, stop)?, |lease| {
                        relay.source.claim(&lease.owner())?;
                        source_change::check(&relay.settings, repository)?;
                        started();
                        lead_relay(&relay, lease, &pitcher.config.retention)
                    })
                }),
        };
        match result {
            Ok(()) | Err(Error::Stopped) => {}
            Err(deposed @ Error::RunningElsewhere(_)) => log::warn!("{deposed}"),
            Err(error) if first_start && unstarted.add(name) => return Err(error),
            Err(error) => {
                failures = if began.elapsed() > AFTER_ERROR.most {
                    1
                } else {
                    failures + 1
                };
                if std::mem::replace(&mut last_error, error.to_string()) != last_error
                    || failures == 1
                {
                    log::error!("{name}: {error}");
                }
                stop.sleep(AFTER_ERROR.after(failures));
            }
        }
    }
    Ok(())
}

pub(crate) fn schedule_lease(job: &str) -> String {
    format!("@schedule-{job}")
}

/// A flag, and what raises it and wakes this thread.
fn bell() -> (Arc<AtomicBool>, impl Fn() + Send) {
    let (bell, listener) = (Arc::new(AtomicBool::new(false)), thread::current());
    (bell.clone(), move || {
        bell.store(true, Ordering::SeqCst);
        listener.unpark();
    })
}

fn set_alarm(schedule: &Schedule, zone: Tz, ring: impl Fn() + Send + 'static, until: &Stop) {
    let (schedule, until) = (schedule.clone(), until.clone());
    until
        .clone()
        .spawn_until_requested(AFTER_ERROR.first, move || {
            if let Err(error) = scheduler::ring_on(&schedule, zone, &ring, &until) {
                log::error!("{error}");
            }
        });
}

fn lead_flow(run: &FlowRun<'_>, lease: &Lease) -> Result<()> {
    let (flow, stop, zone) = (run.flow, &run.pitcher.stop, run.flow.timezone.get());
    let ((bell, ring), deposed) = (bell(), Stop::default());
    let _deposed = deposed.on_drop();
    let mut fires = flow
        .schedule
        .as_ref()
        .map(|schedule| Fires::resume(lease, schedule, zone, flow.misfire))
        .transpose()?;
    if let Some(schedule) = &flow.schedule {
        set_alarm(schedule, zone, ring, &deposed);
    }
    // Taking the job's own lease is what fails an execution whose process died.
    let _ = lease::once(run.repository, &flow.name, stop, |_| Ok(()));
    while !stop.is_requested() {
        lease.check()?;
        if let Some(fires) = &mut fires {
            if bell.swap(false, Ordering::SeqCst) {
                fires.look_at_the_clock();
            }
            match fires
                .due
                .map(|fire| (fire, run.run(&Parameters::default(), Some(fire), false)))
            {
                None | Some((_, Err(Error::RunningElsewhere(_)))) => {}
                Some((fire, Ok(_) | Err(Error::AlreadyComplete(_)))) => {
                    fires.take_due();
                    schedule::set_served(lease, fire)?;
                }
                Some((_, Err(error))) => return Err(error),
            }
        }
        match (flow.restart == Restart::Auto && !stop.is_requested())
            .then(|| run.restart_failed(true))
        {
            Some(Err(error)) if !matches!(error, Error::RunningElsewhere(_)) => return Err(error),
            _ => stop.park(Duration::from_secs(1)),
        }
    }
    Ok(())
}

fn lead_relay(relay: &Relay, lease: &Lease, retention: &Retention) -> Result<()> {
    let ((bell, ring), deposed) = (bell(), Stop::default());
    let _deposed = deposed.on_drop();
    // No thread is waited for: one that hangs on a server must not hold up a takeover.
    let (source, until) = (relay.source.clone(), deposed.clone());
    match &relay.settings.schedule {
        Some(schedule) => set_alarm(schedule, relay.settings.timezone.get(), ring, &deposed),
        None => _ = thread::spawn(move || source.watch(&ring, &until)),
    }
    let (pruner, retention, until) = (lease.clone(), *retention, deposed.clone());
    deposed.spawn_until_requested(PRUNE_INTERVAL, move || {
        prune(&pruner, &retention, || {
            until.sleep(Duration::from_millis(50))
        })
    });
    let (watched, mut known) = (relay.clone(), Vec::new());
    deposed.spawn_until_requested(WARNING_INTERVAL, move || {
        // The poll reports a source that is away.
        let Ok(warnings) = watched.source.warnings() else {
            return;
        };
        warnings
            .iter()
            .filter(|warning| !known.contains(*warning))
            .for_each(|warning| log::warn!("{}: {warning}", watched.settings.name));
        known = warnings;
    });
    Master::run(relay, lease, RunMode::Serve(&bell)).map(drop)
}

/// For those who run pitcher from cron, and so have no daemon to prune for them.
pub(crate) fn prune_briefly(lease: &Lease, retention: &Retention) {
    let started = Instant::now();
    prune(lease, retention, || {
        started.elapsed() < Duration::from_secs(1)
    });
}

fn prune(lease: &Lease, retention: &Retention, go_on: impl Fn() -> bool) {
    match prune::old_history(lease.repository(), lease.job(), retention, go_on) {
        Ok(0) => {}
        Ok(total) => log::info!(
            "{}: pruned {total} old instance(s) and result(s)",
            lease.job()
        ),
        Err(error) => log::warn!("{}: cannot prune: {error}", lease.job()),
    }
}
