//! The `pitcher` command. Results go to standard output; logs and progress to standard error.

mod demo;
mod history;
mod run;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::LazyLock;

use clap::{Parser, Subcommand};
use indicatif::ProgressBar;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::job::Pitcher;
use crate::repository::{BatchStatus, ExecutionFilter, Parameter, Parameters};
use crate::{logs, secret};

const EXIT_CODES: &str = "\
Exit codes:
  0  done, or nothing to do
  1  a run failed or a server could not be reached; it can be restarted
  2  wrong call or config; nothing was touched
  3  this instance is already complete
  4  the job is running elsewhere";

/// Sends each row of a table through a messaging gateway, then deletes it and stores the result.
#[derive(Parser)]
#[command(name = "pitcher", version, after_help = EXIT_CODES)]
struct Arguments {
    /// The config file
    #[arg(
        long,
        short,
        global = true,
        env = "PITCHER_CONFIG",
        default_value = "pitcher.toml",
        value_name = "FILE"
    )]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a job: restart its failed cycles and send its waiting rows, or run its steps
    #[command(
        after_help = "Examples:\n  pitcher run-job pitch\n  pitcher run-job pitch day=2025-01-15,date note=rerun,string,false"
    )]
    RunJob {
        /// A job in the config
        job: String,
        /// Run exactly the instance with these parameters
        #[arg(value_name = "NAME=VALUE[,TYPE[,IDENTIFYING]]")]
        parameters: Vec<Parameter>,
        /// Follow a job of steps that is handed to the workers, until it ends
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Restart every failed, stopped or crashed instance now, the oldest first
    RestartFailed {
        /// Only this job
        job: Option<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Poll and fire schedules until stopped, or stand by while another node is master
    Serve,
    /// Take steps and messages from the broker until stopped
    Worker,
    /// List executions, the newest first
    Executions {
        /// Only this job
        job: Option<String>,
        /// Only those with this status
        #[arg(long, ignore_case = true)]
        status: Option<BatchStatus>,
        /// How many to list
        #[arg(long, default_value_t = 20)]
        limit: u32,
        #[command(flatten)]
        output: Output,
    },
    /// Show one execution with its parameters and steps
    Show {
        /// An id from `executions`
        id: i64,
        #[command(flatten)]
        output: Output,
    },
    /// Print a PostgreSQL trigger that wakes `serve` as soon as a row is committed
    Trigger {
        /// A job in the config
        job: String,
    },
    /// Try pitcher on a scratch table and gateway; needs no config and no server
    Demo {
        /// An empty or new folder to work in, instead of a temporary one
        #[arg(long, value_name = "FOLDER")]
        dir: Option<PathBuf>,
        /// Only run the gateway of the demo in this folder, until Ctrl-C
        #[arg(long, requires = "dir")]
        gateway: bool,
    },
}

#[derive(Clone, Copy, clap::Args)]
struct Output {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Output {
    fn print<T: serde::Serialize + ?Sized>(self, value: &T, text: impl FnOnce(&T) -> String) {
        say(&match self.json {
            true => serde_json::to_string_pretty(value).expect("plain data"),
            false => text(value),
        });
    }
}

/// Log lines go round the progress bar. It is hidden unless a run shows it.
static BAR: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::hidden);

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    crate::system::share_heaps();
    match execute(Arguments::parse()) {
        Ok(()) | Err(Error::Stopped) => ExitCode::SUCCESS,
        Err(error) => {
            complain(&error);
            ExitCode::from(error.exit_code())
        }
    }
}

fn execute(arguments: Arguments) -> Result<()> {
    let load = || {
        let config = Config::load(&arguments.config)?;
        logs::init(&config.logs, |line| BAR.suspend(|| _ = std::io::stderr().write_all(line)))?;
        Ok::<_, Error>(Pitcher::new(config))
    };
    match arguments.command {
        Command::RunJob { job, parameters, wait, output } => {
            run::run_job(load()?, &job, &Parameters::new(parameters)?, wait, output)
        }
        Command::RestartFailed { job, output } => run::restart_failed(load()?, job, output),
        Command::Serve => run::until_stopped(&load()?, crate::server::serve),
        Command::Worker => run::until_stopped(&load()?, Pitcher::work),
        Command::Executions { job, status, limit, output } => {
            let filter =
                ExecutionFilter { job, status, limit: Some(limit as usize), ..ExecutionFilter::default() };
            history::list(&load()?, &filter, output)
        }
        Command::Show { id, output } => history::show(&load()?, id, output),
        Command::Trigger { job } => load()?.notify_trigger(&job).map(|sql| say(sql.trim_end())),
        Command::Demo { dir: Some(folder), gateway: true } => demo::serve_gateway(&folder),
        Command::Demo { dir, .. } => demo::run(dir),
    }
}

/// A closed pipe, as after `| head`, is no reason to fail.
fn say(text: &str) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

fn complain(error: &Error) {
    let _ = writeln!(std::io::stderr(), "error: {}", logs::one_line(&secret::mask(&error.to_string())));
}
