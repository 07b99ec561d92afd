//! The `pitcher` command. Results go to standard output; logs and progress to standard error.

mod demo;
mod history;
mod operate;
mod run;
mod setup;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::LazyLock;
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};
use indicatif::ProgressBar;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::job::{Pitcher, Search};
use crate::repository::{self, BatchStatus, ExecutionFilter, Flavour, Parameter, Parameters};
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
        /// Print the first ten requests with their secrets masked, and send nothing
        #[arg(long, conflicts_with_all = ["wait", "json", "parameters"])]
        dry_run: bool,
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
    /// Show each job's master, backlog, rate and troubles
    #[command(after_help = "Example, for a monitor:\n  pitcher status --check --max-age 60s")]
    Status {
        /// Only this job
        job: Option<String>,
        /// Exit 1 if a job has a trouble
        #[arg(long)]
        check: bool,
        /// How long a message may wait, and how late a poll may be
        #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
        max_age: Duration,
        #[command(flatten)]
        output: Output,
    },
    /// Find messages in the source, the queue and the results, and say what became of them
    #[command(
        after_help = "Examples:\n  pitcher messages --to 010-0000-0001 --since 2h\n  pitcher messages --status rejected"
    )]
    Messages {
        /// Only this job
        job: Option<String>,
        #[command(flatten)]
        search: Search,
        #[command(flatten)]
        output: Output,
    },
    /// Have every node stop sending a relay's messages, until `resume`
    Pause {
        /// A relay in the config
        job: String,
    },
    /// End a pause
    Resume {
        /// A relay in the config
        job: String,
    },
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
    /// Give up a failed execution of a job of steps, so that its instance never runs again
    Abandon {
        /// An id from `executions`
        id: i64,
    },
    /// Write a first config from a real table
    #[command(
        after_help = "Example:\n  pitcher init --source postgres://app@db/legacy --table send_request --gateway https://gateway.example/send"
    )]
    Init {
        /// The database that holds the table
        #[arg(long, value_name = "URL")]
        source: String,
        /// The table whose rows are sent
        #[arg(long)]
        table: String,
        /// Where each row is posted
        #[arg(long, value_name = "URL")]
        gateway: String,
    },
    /// Try the config against the real databases, and send nothing
    Check,
    /// Print the script that makes a new repository, for `migrate = false`
    Schema {
        /// The kind of database
        database: Flavour,
    },
    /// Print a shell's completions
    Completions {
        /// The shell
        shell: clap_complete::Shell,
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
        Command::RunJob { job, dry_run: true, .. } => setup::dry_run(&load()?, &job),
        Command::RunJob { job, parameters, wait, output, .. } => {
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
        Command::Status { job, check, max_age, output } => {
            operate::status(&load()?, job, check, max_age, output)
        }
        Command::Messages { job, search, output } => operate::messages(&load()?, job, &search, output),
        Command::Pause { job } => operate::pause(&load()?, &job, true),
        Command::Resume { job } => operate::pause(&load()?, &job, false),
        Command::Init { source, table, gateway } => setup::init(&arguments.config, &source, &table, &gateway),
        Command::Abandon { id } => load()?.abandon(id).map(|()| say(&format!("execution {id} is abandoned"))),
        Command::Check => setup::check(&load()?),
        Command::Schema { database } => {
            say(&repository::ddl(database));
            Ok(())
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "pitcher", &mut script);
            say(&String::from_utf8_lossy(&script));
            Ok(())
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
