//! The process's limit on open files.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use rlimit::Resource;

#[derive(Clone, Copy)]
struct FileLimits {
    soft: u64,
    hard: u64,
}

/// The limits that the process was started with. It is empty unless they have been raised.
static ORIGINAL: OnceLock<FileLimits> = OnceLock::new();

/// Raises the soft limit as far as the system allows. Only the command line calls this, because a
/// library must leave the limit of its host alone.
pub(crate) fn raise_limit() {
    if let Ok((soft, hard)) = Resource::NOFILE.get()
        && rlimit::increase_nofile_limit(hard).is_ok_and(|raised| raised > soft)
    {
        ORIGINAL.get_or_init(|| FileLimits { soft, hard });
    }
}

/// Has `command` run under the limit that this process was started with. Under a high limit, a
/// program that calls `select` may fail, and one that closes every possible file is very slow.
#[allow(unsafe_code)]
pub(crate) fn pass_original_limit(command: &mut Command) {
    if let Some(&FileLimits { soft, hard }) = ORIGINAL.get() {
        let restore = move || {
            // This fails only if the hard limit has since been lowered, and the command can still
            // run.
            let _ = Resource::NOFILE.set(soft, hard);
            Ok(())
        };
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(restore) };
    }
}

/// Returns the most files that the process may have open.
pub(crate) fn limit() -> usize {
    let soft = Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
    usize::try_from(soft).unwrap_or(usize::MAX)
}

/// Returns how many files the process has open, or zero on a system that does not list them.
pub(crate) fn count() -> usize {
    std::fs::read_dir("/dev/fd").map_or(0, Iterator::count)
}

/// How many connections a gateway or the server wants, and how many the limit on open files allows.
#[derive(Debug, Clone, Copy)]
pub(crate) struct FileShare {
    pub wanted: usize,
    pub granted: usize,
    /// Under this limit on open files, every gateway and the server would get all that they want.
    pub sufficient_limit: usize,
}

impl FileShare {
    /// Logs that `what` is lowered, if it is.
    pub fn warn_if_lowered(&self, what: &str) {
        if self.granted < self.wanted {
            log::warn!(
                "{what} is lowered from {} to {}, because this process may open only {} files. \
                 Raise that limit to {}, with `ulimit -n` or with systemd's `LimitNOFILE`",
                self.wanted,
                self.granted,
                limit(),
                self.sufficient_limit
            );
        }
    }
}
