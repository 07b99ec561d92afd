//! Finds out whether a command could start, without starting it.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

const MISSING: &str = "does not exist. Relative paths start at the config file's folder";

/// The first argument of these programs is a script, unless it is an option.
const INTERPRETERS: [&str; 9] = [
    "sh", "bash", "dash", "python", "python3", "perl", "ruby", "node", "php",
];

/// Why a command could not start.
pub(super) enum Obstacle {
    /// Something is wrong with a file that the command names by its path.
    File(String),
    /// The program is not on the `PATH`.
    NotInstalled(String),
}

/// Returns why the command could not start. `arguments` are the command's first few, and `folder`
/// is where it would run.
pub(super) fn obstacle(arguments: &[String], folder: &Path) -> Option<Obstacle> {
    let program = arguments.first()?;
    if program.contains('/') {
        if let Some(fault) = fault_of_program(&folder.join(program)) {
            return Some(Obstacle::File(format!("`{program}` {fault}")));
        }
    } else if !is_on_path(program, folder) {
        let fix = if folder.join(program).is_file() {
            format!("Write ./{program} for the one in the config's folder")
        } else {
            "Install it, or give its path".to_owned()
        };
        return Some(Obstacle::NotInstalled(format!(
            "`{program}` is not on the PATH. {fix}"
        )));
    }
    let is_interpreter = INTERPRETERS.contains(&program.rsplit('/').next()?);
    let script = arguments.get(1)?;
    if !is_interpreter || script.starts_with('-') {
        return None;
    }
    // A bare word may be a subcommand, as in `node inspect`.
    let is_missing = script.contains(['/', '.']) && !folder.join(script).exists();
    is_missing.then(|| Obstacle::File(format!("`{script}` {MISSING}")))
}

fn is_on_path(program: &str, folder: &Path) -> bool {
    // This is the C library's default, which cron's and systemd's paths include.
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    std::env::split_paths(&path).any(|entry| is_executable(&folder.join(entry).join(program)))
}

fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

fn fault_of_program(path: &Path) -> Option<String> {
    match path.metadata() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            return Some(MISSING.to_owned());
        }
        Err(error) => return Some(format!("cannot be reached: {error}")),
        Ok(file) if !file.is_file() => return Some("is not a file".to_owned()),
        Ok(_) if !is_executable(path) => {
            return Some("is not executable. Run chmod +x on it".to_owned());
        }
        Ok(_) => {}
    }
    let mut head = Vec::new();
    File::open(path)
        .ok()?
        .take(256)
        .read_to_end(&mut head)
        .ok()?;
    let head = String::from_utf8_lossy(&head);
    let interpreter = head
        .strip_prefix("#!")?
        .trim_start_matches(' ')
        .split([' ', '\t', '\n'])
        .next()?;
    if interpreter.ends_with('\r') {
        return Some("has Windows line ends. Save it with LF".to_owned());
    }
    (interpreter.starts_with('/') && !is_executable(Path::new(interpreter))).then(|| {
        format!("needs {interpreter}, which its first line names and which is not installed")
    })
}
