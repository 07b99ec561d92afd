//! A job of steps under `serve`: it is launched at its fires, and restarted if `restart = "auto"`.

use std::sync::mpsc;
use std::time::Duration;

use super::scheduler::Scheduler;
use crate::config::{FlowSettings, Restart};
use crate::error::{Error, Result};
use crate::job::flow::{FlowRun, RestartScope, WaitUntil};
use crate::job::{Fires, Resources, flow, lease};
use crate::repository::{Lease, Parameters, schedule};
use crate::stop::Stop;

/// Failed instances, and a fire that found the job running, are looked at again this often.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// Stands by until this node can have the schedule, and serves it until a stop or a takeover.
pub(super) fn serve(
    resources: &Resources,
    scheduler: &Scheduler,
    flow: &FlowSettings,
    on_master: impl FnOnce(),
) -> Result<()> {
    let repository = resources.repository()?;
    let name = lease::of_schedule(&flow.name);
    let lease = lease::stand_by(&repository, &name, &flow.name, resources.stop())?;
    on_master();
    lease::hold(&lease, |lease| {
        lead(
            &FlowRun::new(resources, flow, &repository)?,
            scheduler,
            lease,
        )
    })
}

fn lead(run: &FlowRun<'_>, scheduler: &Scheduler, lease: &Lease) -> Result<()> {
    let flow = run.flow;
    let stop = run.resources.stop();
    let (wake, woken) = mpsc::sync_channel(1);
    let wake = move || _ = wake.try_send(());
    let _stop_wakes = stop.subscribe(wake.clone());
    let tasks = Stop::default();
    let _tasks = tasks.on_drop();
    let mut fires = None;
    if let Some(schedule) = &flow.schedule {
        let zone = flow.timezone.get();
        fires = Some(Fires::resume(lease, schedule, zone, flow.misfire)?);
        scheduler.add(schedule, zone, wake, &tasks)?;
    }
    // Taking the job's own lease is what marks an execution as failed whose process has died.
    let _ = lease::with_lease(run.repository, &flow.name, stop, |_| Ok(()));
    while !stop.is_requested() {
        lease.check()?;
        if let Some(fires) = &mut fires {
            serve_due_fire(run, fires, lease)?;
        }
        if flow.restart == Restart::Auto && !stop.is_requested() {
            match flow::restart_failed(run, RestartScope::Due) {
                Ok(_) | Err(Error::RunningElsewhere(_)) => {}
                Err(error) => return Err(error),
            }
        }
        if woken.recv_timeout(LOOK_INTERVAL).is_ok()
            && let Some(fires) = &mut fires
        {
            fires.update_due();
        }
    }
    Ok(())
}

fn serve_due_fire(run: &FlowRun<'_>, fires: &mut Fires, lease: &Lease) -> Result<()> {
    let Some(fire) = fires.due else { return Ok(()) };
    match flow::run_job(
        run,
        &Parameters::default(),
        Some(fire),
        WaitUntil::HandedOver,
    ) {
        Ok(_) | Err(Error::AlreadyComplete(_)) => {
            fires.take_due();
            schedule::set_served(lease, fire)
        }
        // The fire stays due until the earlier run has ended.
        Err(Error::RunningElsewhere(_)) => Ok(()),
        Err(error) => Err(error),
    }
}
