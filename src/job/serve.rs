//! The daemon: a thread for each job, which is its master or stands by.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use chrono_tz::Tz;

use super::flow::FlowRun;
use super::supervisor::{Goal, Supervisor};
use super::timetable::Timetable;
use super::{Pitcher, alarm, sentry, tenure};
use crate::backoff::Backoff;
use crate::config::{Restart, Retention, Schedule};
use crate::error::{Error, Result};
use crate::repository::{Lease, Parameters, Repository};
use crate::step::Relay;
use crate::stop::{Patience, Stop};

const AFTER_ERROR: Backoff = Backoff { first: Duration::from_secs(1), most: Duration::from_secs(30) };
const PRUNE_INTERVAL: Duration = Duration::from_secs(600);

pub(super) fn serve(pitcher: &Pitcher) -> Result<()> {
    let (config, stop) = (&pitcher.config, &pitcher.stop);
    let flows = config.flows.values().filter(|flow| flow.schedule.is_some() || flow.restart == Restart::Auto);
    let jobs: Vec<&str> =
        config.jobs.keys().chain(flows.map(|flow| &flow.name)).map(String::as_str).collect();
    if jobs.is_empty() {
        return Err(Error::Usage(
            "the config has no relay, and no job with a `schedule`, to serve".to_owned(),
        ));
    }
    sentry::post(pitcher);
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
            let threads: Vec<_> = jobs.into_iter().map(serve_job).collect();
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
fn serve_job(pitcher: &Pitcher, repository: &Repository, name: &str, patience: &Patience) -> Result<()> {
    let stop = &patience.stop;
    let (mut first_start, mut failures, mut last_error) = (true, 0, String::new());
    while !stop.is_requested() {
        let began = Instant::now();
        let mut started = || {
            first_start = false;
            log::info!("{name}: this node is master");
        };
        let result = match pitcher.config.flows.get(name) {
            // Only the schedule is held, so that the job can still be run and restarted by hand.
            Some(flow) => tenure::stand_by(repository, &schedule_lease(name), name, stop).and_then(|lease| {
                started();
                tenure::hold(&lease, |lease| lead_flow(&FlowRun::new(pitcher, flow, repository)?, lease))
            }),
            None => pitcher.relay(pitcher.config.job(name)?, patience).and_then(|mut relay| {
                pitcher.attach(&mut relay, repository)?;
                tenure::hold(&tenure::stand_by(repository, name, name, stop)?, |lease| {
                    relay.source.claim(&lease.owner())?;
                    started();
                    lead_relay(&relay, lease, &pitcher.config.retention)
                })
            }),
        };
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

pub(super) fn schedule_lease(job: &str) -> String {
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
    thread::spawn(move || {
        while let Err(error) = alarm::ring_on(&schedule, zone, &ring, &until) {
            log::error!("{error}");
            until.sleep(AFTER_ERROR.first);
        }
    });
}

fn lead_flow(run: &FlowRun<'_>, lease: &Lease) -> Result<()> {
    let (flow, stop, zone) = (run.flow, &run.pitcher.stop, run.flow.timezone.get());
    let ((bell, ring), deposed) = (bell(), Stop::default());
    let _deposed = deposed.on_drop();
    let mut timetable = flow
        .schedule
        .as_ref()
        .map(|schedule| Timetable::resume(lease, schedule, zone, flow.misfire))
        .transpose()?;
    if let Some(schedule) = &flow.schedule {
        set_alarm(schedule, zone, ring, &deposed);
    }
    // Taking the job's own lease is what fails an execution whose process died.
    let _ = tenure::once(run.repository, &flow.name, stop, |_| Ok(()));
    while !stop.is_requested() {
        lease.check()?;
        if let Some(timetable) = &mut timetable {
            if bell.swap(false, Ordering::SeqCst) {
                timetable.look_at_the_clock();
            }
            match timetable.due.map(|fire| (fire, run.run(&Parameters::default(), Some(fire), false))) {
                None | Some((_, Err(Error::RunningElsewhere(_)))) => {}
                Some((fire, Ok(_) | Err(Error::AlreadyComplete(_)))) => {
                    timetable.take_due();
                    lease.set_schedule_served(fire)?;
                }
                Some((_, Err(error))) => return Err(error),
            }
        }
        match (flow.restart == Restart::Auto && !stop.is_requested()).then(|| run.restart_failed(true)) {
            Some(Err(error)) if !matches!(error, Error::RunningElsewhere(_)) => return Err(error),
            _ => stop.park(Duration::from_secs(1)),
        }
    }
    Ok(())
}

fn lead_relay(relay: &Relay, lease: &Lease, retention: &Retention) -> Result<()> {
    let ((bell, ring), deposed) = (bell(), Stop::default());
    let _deposed = deposed.on_drop();
    // Neither thread is waited for: one that hangs on a server must not hold up a takeover.
    let (source, until) = (relay.source.clone(), deposed.clone());
    match &relay.settings.schedule {
        Some(schedule) => set_alarm(schedule, relay.settings.timezone.get(), ring, &deposed),
        None => _ = thread::spawn(move || source.watch(&ring, &until)),
    }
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
    match lease.repository().prune(lease.job(), retention, go_on) {
        Ok(0) => {}
        Ok(total) => log::info!("{}: pruned {total} old instance(s) and result(s)", lease.job()),
        Err(error) => log::warn!("{}: cannot prune: {error}", lease.job()),
    }
}
