//! The `command` step: a program with its arguments, and no shell between them.
//!
//! It runs in a process group led by a watchdog, which kills the group when pitcher's end of its
//! pipe closes or when the lease runs out unrenewed. So neither SIGKILL nor SIGSTOP leaves a
//! command running beside its restart.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{process, thread};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;
use uuid::Uuid;

use super::{Step, StepRun};
use crate::error::{Error, Result};
use crate::privacy;
use crate::stop::Stop;
use crate::template::{Template, Variables};

/// Each line that it reads is how many seconds the group may live without another.
const WATCHDOG: &str = r#"trap '' TERM; timer=
while read -r left; do [ -z "$timer" ] || kill -KILL "$timer"; (sleep "$left"; kill -KILL 0) & timer=$!; done
kill -KILL 0"#;
const TAIL: usize = 2000;
/// Between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);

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
        let arguments: Result<Vec<_>, _> = self
            .arguments
            .iter()
            .map(|argument| argument.render(&fields))
            .collect();
        let permit = run.lease.permit();
        let (result, output) = run_command(
            &arguments.map_err(Error::Failed)?,
            &self.folder,
            &[],
            &run.stop,
            || permit.deadline(Instant::now()),
        );
        run.context().insert("output".to_owned(), output.into());
        // A command that the watchdog killed has not failed.
        result.map_err(|error| run.lease.permit().require().err().unwrap_or(error))
    }
}

struct Group(Child);

impl Group {
    fn signal(&self, signal: Signal) {
        // Its leader is not reaped yet, so the id is still this group's.
        let _ = killpg(Pid::from_raw(self.0.id() as i32), signal);
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
        let _ = self.0.wait();
    }
}

/// Runs a program until it exits, `stop`, or the time that `deadline` last gave. Returns the tail of its output too.
pub(crate) fn run_command(
    arguments: &[String],
    folder: &Path,
    environment: &[(&str, String)],
    stop: &Stop,
    deadline: impl Fn() -> Option<Instant>,
) -> (Result<()>, String) {
    let tail = Arc::new(Mutex::new(VecDeque::new()));
    let program = &arguments[0];
    let result = (|| {
        let mut watchdog = process::Command::new("/bin/sh");
        watchdog
            .args(["-c", WATCHDOG])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let mut group = Group(watchdog.process_group(0).spawn()?);
        let (mut output, writer) = std::io::pipe()?;
        let path = if program.contains('/') {
            folder.join(program)
        } else {
            program.into()
        };
        let mut child = process::Command::new(path)
            .args(&arguments[1..])
            .current_dir(folder)
            .envs(environment.iter().cloned())
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .process_group(group.0.id() as i32)
            .spawn()
            .map_err(|error| Error::Failed(format!("cannot run `{program}`: {error}")))?;
        let (kept, drained) = (tail.clone(), Stop::default());
        let ends = drained.clone();
        thread::spawn(move || {
            let mut buffer = [0; 8192];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                let mut kept = kept.lock();
                kept.extend(&buffer[..length]);
                let excess = kept.len().saturating_sub(TAIL);
                kept.drain(..excess);
            }
            ends.request();
        });
        let result = supervise(&mut group, &mut child, stop, deadline);
        drop(group);
        let _ = (child.kill(), child.wait());
        // A process that left the group may keep the pipe open.
        drained.sleep(Duration::from_secs(1));
        match result? {
            status if status.success() => Ok(()),
            status => Err(Error::Failed(format!("`{program}` ended with {status}"))),
        }
    })();
    let output = String::from_utf8_lossy(tail.lock().make_contiguous()).replace('\0', "");
    (result, privacy::clean(output.trim_end()))
}

fn supervise(
    group: &mut Group,
    child: &mut Child,
    stop: &Stop,
    deadline: impl Fn() -> Option<Instant>,
) -> Result<process::ExitStatus> {
    let (started, mut told, mut terminated) = (Instant::now(), None, None::<Instant>);
    loop {
        let until = deadline().ok_or(Error::LeaseLapsed)?;
        if let (Some(pipe), true) = (&mut group.0.stdin, told.replace(until) != Some(until)) {
            // If the watchdog is gone, so is the command.
            let _ = writeln!(
                pipe,
                "{:.2}",
                until
                    .saturating_duration_since(Instant::now())
                    .as_secs_f64()
            );
        }
        match (child.try_wait()?, terminated) {
            (Some(status), None) => return Ok(status),
            (status, Some(at)) if status.is_some() || at.elapsed() > GRACE => {
                return Err(Error::Stopped);
            }
            (None, None) if stop.is_requested() => {
                group.signal(Signal::SIGTERM);
                terminated = Some(Instant::now());
            }
            _ => thread::sleep(
                (started.elapsed() / 10)
                    .clamp(Duration::from_micros(500), Duration::from_millis(50)),
            ),
        }
    }
}
