//! Runs another program, for a `command` step or a hook.
//!
//! The program runs in a process group led by a watchdog, which kills the group when pitcher's end
//! of its pipe closes or when the lease runs out unrenewed. So neither SIGKILL nor SIGSTOP of
//! pitcher leaves a command running beside its restart.

use std::collections::VecDeque;
use std::io::{PipeReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::open_files;
use crate::privacy;
use crate::stop::Stop;

/// Each line that this script reads says how many seconds the group may live without another line.
const WATCHDOG: &str = r#"trap '' TERM; timer=
while read -r left; do [ -z "$timer" ] || kill -KILL "$timer"; (sleep "$left"; kill -KILL 0) & timer=$!; done
kill -KILL 0"#;
/// This many bytes are kept from the end of a program's output.
const TAIL_BYTES: usize = 2000;
/// A program has this long to exit after SIGTERM, and then gets SIGKILL.
const GRACE: Duration = Duration::from_secs(5);

/// Runs a program until it exits, until `stop` is requested, or until the time that `deadline` last
/// gave. Returns how it ended, and the end of its output.
pub(crate) fn run_command(
    arguments: &[String],
    folder: &Path,
    environment: &[(&str, String)],
    stop: &Stop,
    deadline: impl Fn() -> Option<Instant>,
) -> (Result<()>, String) {
    let program = &arguments[0];
    let path = if program.contains('/') {
        folder.join(program)
    } else {
        program.into()
    };
    let mut command = Command::new(path);
    command
        .args(&arguments[1..])
        .current_dir(folder)
        .envs(environment.iter().cloned());
    open_files::pass_original_limit(&mut command);
    let tail = OutputTail::default();
    let result = run_in_group(program, command, &tail, stop, deadline);
    (result, privacy::clean(tail.text().trim_end()))
}

fn run_in_group(
    program: &str,
    mut command: Command,
    tail: &OutputTail,
    stop: &Stop,
    deadline: impl Fn() -> Option<Instant>,
) -> Result<()> {
    let mut group = ProcessGroup::start()?;
    let (output, writer) = std::io::pipe()?;
    let mut child = command
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .process_group(group.id())
        .spawn()
        .map_err(|error| Error::Failed(format!("cannot run `{program}`: {error}")))?;
    // `command` still has the pipe's writing end open, which would keep the output from ending.
    drop(command);
    let output_ended = tail.follow(output);
    let status = supervise(&mut group, &mut child, stop, deadline);
    drop(group);
    let _ = child.kill();
    let _ = child.wait();
    // The wait has a limit, because a process that left the group may keep the pipe open.
    output_ended.sleep(Duration::from_secs(1));
    let status = status?;
    if status.success() {
        Ok(())
    } else {
        Err(Error::Failed(format!("`{program}` ended with {status}")))
    }
}

/// Waits for `child` to exit. Meanwhile it passes each new deadline to the watchdog, and sends
/// SIGTERM when a stop is requested.
fn supervise(
    group: &mut ProcessGroup,
    child: &mut Child,
    stop: &Stop,
    deadline: impl Fn() -> Option<Instant>,
) -> Result<ExitStatus> {
    let started = Instant::now();
    let mut last_deadline = None;
    let mut terminated_at: Option<Instant> = None;
    loop {
        let until = deadline().ok_or(Error::LeaseLapsed)?;
        if last_deadline != Some(until) {
            group.allow_until(until);
            last_deadline = Some(until);
        }
        let status = child.try_wait()?;
        if let Some(at) = terminated_at {
            if status.is_some() || at.elapsed() > GRACE {
                return Err(Error::Stopped);
            }
        } else if let Some(status) = status {
            return Ok(status);
        } else if stop.is_requested() {
            group.signal(Signal::SIGTERM);
            terminated_at = Some(Instant::now());
            continue;
        }
        // The end of a short command is noticed at once, and a long one is checked less often.
        let pause = started.elapsed() / 10;
        thread::sleep(pause.clamp(Duration::from_micros(500), Duration::from_millis(50)));
    }
}

/// A process group whose leader is the watchdog. Dropping it kills every process in it.
struct ProcessGroup {
    watchdog: Child,
}

impl ProcessGroup {
    fn start() -> Result<Self> {
        let watchdog = Command::new("/bin/sh")
            .args(["-c", WATCHDOG])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        Ok(Self { watchdog })
    }

    fn id(&self) -> i32 {
        self.watchdog.id() as i32
    }

    /// Tells the watchdog to kill the group at `deadline`, unless it is given another by then.
    fn allow_until(&mut self, deadline: Instant) {
        if let Some(pipe) = &mut self.watchdog.stdin {
            let left = deadline.saturating_duration_since(Instant::now());
            // A failure means that the watchdog is gone, and then so is the command.
            let _ = writeln!(pipe, "{:.2}", left.as_secs_f64());
        }
    }

    fn signal(&self, signal: Signal) {
        // The leader is not reaped yet, so no other group can have been given this id.
        let _ = killpg(Pid::from_raw(self.id()), signal);
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
        let _ = self.watchdog.wait();
    }
}

/// The last [`TAIL_BYTES`] that a program wrote.
#[derive(Default)]
struct OutputTail(Arc<Mutex<VecDeque<u8>>>);

impl OutputTail {
    /// Starts a thread that reads `output`. Returns a stop that is requested when the output ends.
    fn follow(&self, mut output: PipeReader) -> Stop {
        let bytes = self.0.clone();
        let ended = Stop::default();
        let notifier = ended.clone();
        thread::spawn(move || {
            let mut buffer = [0; 8192];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                let mut bytes = bytes.lock();
                bytes.extend(&buffer[..length]);
                let excess = bytes.len().saturating_sub(TAIL_BYTES);
                bytes.drain(..excess);
            }
            notifier.request();
        });
        ended
    }

    /// Returns the bytes as text without NUL, which PostgreSQL cannot store.
    fn text(&self) -> String {
        String::from_utf8_lossy(self.0.lock().make_contiguous()).replace('\0', "")
    }
}
