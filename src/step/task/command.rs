//! The `command` step, which runs a program with its arguments and no shell between them.

use std::path::PathBuf;
use std::time::Instant;

use uuid::Uuid;

use super::program::run_command;
use super::run::{Step, StepRun};
use crate::error::{Error, Result};
use crate::template::{Template, Variables};

pub(crate) struct CommandStep {
    pub arguments: Vec<Template>,
    pub folder: PathBuf,
}

impl Step for CommandStep {
    fn run(&self, run: &mut StepRun<'_>) -> Result<()> {
        let variables: Variables = self
            .arguments
            .iter()
            .flat_map(Template::variables)
            .collect();
        let payload = run.payload();
        let fields = variables.over(&payload, Uuid::nil());
        let arguments: Vec<String> = self
            .arguments
            .iter()
            .map(|argument| argument.render(&fields).map_err(Error::Failed))
            .collect::<Result<_>>()?;
        let permit = run.lease.permit();
        let (result, output) = run_command(&arguments, &self.folder, &[], &run.stop, || {
            permit.deadline(Instant::now())
        });
        run.context().insert("output".to_owned(), output.into());
        // The watchdog kills the command when the lease lapses. That is reported as the lapse, and
        // not as a failure of the command.
        result.map_err(|error| run.lease.permit().require().err().unwrap_or(error))
    }
}
