//! Which instance of a job of steps runs: for `run-job`, for `restart-failed` and at a fire.

use std::time::{Duration, Instant};

use chrono::{DateTime, Days, Utc};
use uuid::Uuid;

use super::{FlowRun, names};
use crate::config::FlowSettings;
use crate::error::{Error, Result};
use crate::job::launch::Launch;
use crate::job::summary::Summary;
use crate::job::{fires, launch, lease, pruning};
use crate::relay::CycleCounts;
use crate::repository::{
    BatchStatus, ExecutionFilter, Lease, Origin, Parameter, Parameters, instance, record,
};
use crate::template::{Template, Variables};

impl FlowRun<'_> {
    /// With `wait`, follows an execution that was handed to the workers until it ends.
    pub fn run(
        &self,
        given: &Parameters,
        fire: Option<DateTime<Utc>>,
        wait: bool,
    ) -> Result<Summary> {
        let (job, parameters) = (&self.flow.name, parameters(self.flow, given, fire)?);
        self.check_names(given, &parameters)?;
        let is_named = !parameters.as_slice().is_empty();
        if is_named {
            launch::refuse_if_complete(self.repository, job, &parameters)?;
        }
        let mut summary = Summary::new(job);
        // A fire never runs an instance a second time: restarting is a decision of its own.
        if fire.is_some() && instance::find(self.repository, job, &parameters)?.is_some() {
            return Ok(summary);
        }
        // Only a fire that is named by its time alone may be pruned: a finished day must stay refused.
        let origin = if fire.is_some() && self.flow.params.is_empty() {
            Origin::Schedule
        } else {
            Origin::User
        };
        self.launch(&mut summary, wait, |lease| {
            if !is_named {
                return self.last_or_next(lease);
            }
            // A sub-job's `params` keep the values of its first day.
            if is_sub_job(given)
                && let Some(instance) = instance::find(self.repository, job, &parameters)?
            {
                return Launch::restart(self.repository, instance);
            }
            Launch::named(lease, parameters, origin)
        })?;
        Ok(summary)
    }

    pub fn restart_failed(&self, only_due: bool) -> Result<Summary> {
        let mut summary = Summary::new(&self.flow.name);
        for open in instance::all_open(self.repository, &self.flow.name)?
            .into_iter()
            .filter(|open| !only_due || open.due_in_ms <= 0)
        {
            let restart =
                |lease: &Lease| match Launch::restart(self.repository, open.instance.clone()) {
                    Err(complete @ Error::AlreadyComplete(_)) => {
                        instance::forget(lease, open.instance.id).and(Err(complete))
                    }
                    launch => launch,
                };
            match self.launch(&mut summary, false, restart) {
                Err(Error::AlreadyComplete(_)) => {}
                result => result?,
            }
        }
        Ok(summary)
    }

    /// Ends a failed or stopped instance for good. `id` is its last execution.
    pub fn abandon(&self, id: i64) -> Result<()> {
        lease::with_lease(
            self.repository,
            &self.flow.name,
            self.resources.stop(),
            |lease| {
                let open = instance::open_of_execution(self.repository, &self.flow.name, id)?;
                let Launch {
                    instance,
                    mut history,
                    ..
                } = Launch::restart(self.repository, open.instance)?;
                if history[0].id != id {
                    return Err(Error::Usage(format!(
                        "execution {} came after it. Abandon that one",
                        history[0].id
                    )));
                }
                history[0].run.status = BatchStatus::Abandoned;
                record::execution(
                    lease,
                    &instance,
                    &mut history[0],
                    Default::default(),
                    Default::default(),
                )
            },
        )
    }

    fn launch(
        &self,
        summary: &mut Summary,
        wait: bool,
        choose: impl FnOnce(&Lease) -> Result<Launch>,
    ) -> Result<()> {
        let (job, stop, started) = (&self.flow.name, self.resources.stop(), Instant::now());
        let id = lease::with_lease(self.repository, job, stop, |lease| {
            // The lease does not cover an execution that was handed over.
            for open in instance::all_open(self.repository, job)? {
                if let Err(running @ Error::RunningElsewhere(_)) =
                    Launch::restart(self.repository, open.instance)
                {
                    return Err(running);
                }
            }
            let id = self.start(lease, choose(lease)?)?;
            pruning::prune_briefly(lease, &self.resources.config.retention);
            Ok(id)
        })?;
        let mut execution = self.load(id)?;
        while wait
            && execution.run.status.is_running()
            && stop.sleep(
                (started.elapsed() / 20).clamp(Duration::from_millis(10), Duration::from_secs(1)),
            )
        {
            execution = self.load(id)?;
        }
        summary.add(execution.run.status, &CycleCounts::default());
        summary.executions.push((id, execution.run.status));
        summary.seconds += started.elapsed().as_secs_f64();
        if execution.run.status == BatchStatus::Failed {
            summary.fail(Error::Failed(execution.run.exit_message));
        }
        Ok(())
    }

    /// Finds a misspelt parameter before the first step, and not at the last.
    fn check_names(&self, given: &Parameters, parameters: &Parameters) -> Result<()> {
        let config = &self.resources.config;
        if let Some(missing) = names::missing(config, self.flow, parameters).first() {
            return Err(missing.error(&format!(
                "Add it to `params`, or give {}=VALUE",
                missing.name
            )));
        }
        match names::refuse_unused(config, self.flow, given) {
            // An instance that exists can be restarted, whatever the config says of its names by now.
            Err(unused)
                if !is_sub_job(given)
                    && instance::find(self.repository, &self.flow.name, parameters)?.is_none() =>
            {
                Err(unused)
            }
            _ => Ok(()),
        }
    }

    fn last_or_next(&self, lease: &Lease) -> Result<Launch> {
        let job = &self.flow.name;
        let last = self
            .repository
            .executions(&ExecutionFilter {
                job: Some(job.clone()),
                limit: Some(1),
                ..ExecutionFilter::default()
            })?
            .pop();
        let own = instance::all_open(self.repository, job)?;
        if let Some(last) = last
            .filter(|last| matches!(last.run.status, BatchStatus::Failed | BatchStatus::Stopped))
            && own.iter().any(|open| open.instance.id == last.instance_id)
        {
            return Launch::named(lease, last.parameters, Origin::User);
        }
        let mut run_id = instance::last_run_id(self.repository, job)?;
        loop {
            run_id += 1;
            let parameters =
                Parameters::new([Parameter::new(names::RUN_ID, &run_id.to_string(), "long")?])?;
            if instance::find(self.repository, job, &parameters)?.is_none() {
                return Launch::named(lease, parameters, Origin::User);
            }
        }
    }
}

/// The job's `params` on the day of `fire`, or else today, and what was `given` over them.
pub(super) fn parameters(
    flow: &FlowSettings,
    given: &Parameters,
    fire: Option<DateTime<Utc>>,
) -> Result<Parameters> {
    let today = fire
        .unwrap_or_else(Utc::now)
        .with_timezone(&flow.timezone.get())
        .date_naive();
    let clock =
        serde_json::json!({ "today": today, "yesterday": today - Days::new(1) }).to_string();
    let variables: Variables = flow.params.values().flat_map(Template::variables).collect();
    let fields = variables.over(&clock, Uuid::nil());
    let mut all = given.as_slice().to_vec();
    // A sub-job is named by its parent alone.
    let identifying = !is_sub_job(given);
    for (name, template) in flow
        .params
        .iter()
        .filter(|(name, _)| given.as_slice().iter().all(|one| one.name != **name))
    {
        let value = template
            .render(&fields)
            .map_err(|cause| flow.location.child("params").error(cause))?;
        all.push(Parameter {
            identifying,
            ..Parameter::new(name, &value, "string")?
        });
    }
    all.extend(
        fire.filter(|_| flow.params.is_empty())
            .map(fires::parameter)
            .transpose()?,
    );
    Parameters::new(all)
}

fn is_sub_job(given: &Parameters) -> bool {
    given
        .as_slice()
        .iter()
        .any(|parameter| parameter.name == names::PARENT)
}
