//! The `pitcher` command.

mod arguments;
mod check;
mod choices;
mod demo;
mod dry_run;
mod history;
mod init;
mod operate;
mod report;
mod run;
mod sample;
mod terminal;

use std::io::Write;
use std::num::NonZeroUsize;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use self::arguments::{Arguments, Command};
use self::terminal::{BAR, complain, say_verbatim};
use crate::admin::Admin;
use crate::app::Pitcher;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::repository::{ExecutionFilter, Parameters};
use crate::{logs, repository};

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    main_with(Ok)
}

/// As [`main`], for a program with parts of its own. Once the config is loaded, `customise` adds them
/// with [`Pitcher::with_gateway`] and its like. Every command, the dashboard and the receipts then
/// work with those parts. Call this first in the program's `main`, before any thread starts.
pub fn main_with(customise: impl Fn(Pitcher) -> Result<Pitcher>) -> ExitCode {
    crate::system::share_heaps();
    match execute(Arguments::parse(), customise) {
        Ok(()) | Err(Error::Stopped) => ExitCode::SUCCESS,
        Err(error) => {
            complain(&error);
            ExitCode::from(error.exit_code())
        }
    }
}

fn execute(arguments: Arguments, customise: impl Fn(Pitcher) -> Result<Pitcher>) -> Result<()> {
    let load = || {
        let config = Config::load(&arguments.config)?;
        logs::init(&config.logs, |line| {
            BAR.suspend(|| _ = std::io::stderr().write_all(line))
        })?;
        customise(Pitcher::new(config))
    };
    let admin = || load().map(|pitcher| Admin::new(&pitcher.resources));
    match arguments.command {
        Command::RunJob {
            job,
            dry_run: true,
            limit,
            ..
        } => dry_run::print(&admin()?, &job, limit.map_or(10, NonZeroUsize::get)),
        Command::RunJob {
            job,
            parameters,
            wait,
            limit,
            output,
            ..
        } => {
            let parameters = Parameters::new(parameters)?;
            run::once(load()?, output, |pitcher| match limit {
                Some(rows) => sample::run(pitcher, &job, rows.get()),
                None if wait => pitcher.run_job_to_its_end(&job, &parameters),
                None => pitcher.run_job(&job, &parameters),
            })
        }
        Command::RestartFailed { job, output } => run::restart_failed(load()?, job, output),
        Command::Serve => {
            run::until_stopped(&load()?, |pitcher| crate::server::serve(&pitcher.resources))
        }
        Command::Worker => run::until_stopped(&load()?, Pitcher::work),

        Command::Status {
            job,
            check,
            max_age,
            output,
        } => report::status(&admin()?, job.as_deref(), check, max_age, output),
        Command::Messages {
            job,
            search,
            output,
        } => report::messages(&admin()?, job.as_deref(), &search, output),
        Command::Executions {
            job,
            status,
            limit,
            output,
        } => {
            let filter = ExecutionFilter {
                job,
                status,
                limit: Some(limit as usize),
                ..ExecutionFilter::default()
            };
            history::list(&admin()?, &filter, output)
        }
        Command::Show { id, output } => history::show(&admin()?, id, output),

        Command::Pause { job, except_urgent } => operate::pause(&admin()?, &job, except_urgent),
        Command::Resume { job } => operate::resume(&admin()?, &job),
        Command::Cancel {
            job,
            condition,
            consent,
        } => operate::cancel(&admin()?, &job, condition, consent),
        Command::Replay {
            job,
            filter,
            consent,
        } => operate::replay(&admin()?, &job, filter, consent),
        Command::Stop { target } => operate::stop(&admin()?, &target),
        Command::Abandon { id, consent } => operate::abandon(&admin()?, id, consent),
        Command::Prune { job, ages, consent } => {
            operate::prune(&admin()?, job.as_deref(), &ages, consent)
        }

        Command::Init {
            source,
            table,
            gateway,
        } => init::write(&arguments.config, &source, &table, &gateway),
        Command::Check => check::run(&admin()?),
        Command::Schema {
            database,
            from: None,
        } => {
            say_verbatim(&repository::ddl(database));
            Ok(())
        }
        Command::Schema {
            database,
            from: Some(version),
        } => {
            say_verbatim(&repository::upgrade_ddl(database, version)?);
            Ok(())
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "pitcher", &mut script);
            say_verbatim(&String::from_utf8_lossy(&script));
            Ok(())
        }
        Command::Trigger { job } => {
            let trigger = admin()?.table(&job)?.notify_trigger();
            let missing = || {
                Error::Usage("only PostgreSQL has NOTIFY. Lower `poll_interval` instead".to_owned())
            };
            trigger
                .map(|sql| say_verbatim(sql.trim_end()))
                .ok_or_else(missing)
        }
        Command::Demo {
            dir: Some(folder),
            gateway: true,
        } => demo::serve_gateway(&folder),
        Command::Demo { dir, .. } => demo::run(dir),
    }
}
