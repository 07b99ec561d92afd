//! Sets up a table, a repository, a gateway and a config that joins them, and runs the binary on
//! those.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use super::database::unique_name;
use super::{Db, Gateway, Kind, Server, until};

pub struct World {
    pub source: Db,
    pub repository: Db,
    pub gateway: Gateway,
    pub folder: tempfile::TempDir,
    config: parking_lot::Mutex<indexmap::IndexMap<String, indexmap::IndexMap<String, String>>>,
}

impl World {
    /// On a server, the table and the repository share a database.
    pub fn new(kind: Kind) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let source = Db::create(kind, folder.path());
        let repository = if kind == Kind::Sqlite {
            Db::create(kind, folder.path())
        } else {
            source.another()
        };
        Self::of(source, repository, folder)
    }

    pub fn of(source: Db, repository: Db, folder: tempfile::TempDir) -> Self {
        source.run(&format!(
            "CREATE TABLE send_request (id {} PRIMARY KEY, phone VARCHAR(20), msg {})",
            source.kind.pick("INTEGER", "BIGINT", "BIGINT"),
            source.kind.pick("TEXT", "TEXT", "MEDIUMTEXT"),
        ));
        let world = Self {
            source,
            repository,
            gateway: Gateway::start(None),
            folder,
            config: Default::default(),
        };
        world.set(
            "repository",
            &format!("url = '{}'\nlease = '3s'", world.repository.url),
        );
        world.gateway_is(&format!(
            "url = 'http://127.0.0.1:{}/send'\nconcurrency = 8",
            world.gateway.port
        ));
        world.job_is("gateway = 'main'");
        world.source_is(&format!(
            "url = '{}'\ntable = 'send_request'",
            world.source.url
        ));
        world
    }

    /// Sets each `key = value` of `lines` in a section of the config.
    pub fn set(&self, section: &str, lines: &str) {
        let mut config = self.config.lock();
        for (key, value) in lines.lines().filter_map(|line| line.split_once(" = ")) {
            config
                .entry(section.to_owned())
                .or_default()
                .insert(key.trim().to_owned(), value.to_owned());
        }
        let mut text = String::new();
        for (section, settings) in config.iter() {
            text += &format!("[{section}]\n");
            settings
                .iter()
                .for_each(|(key, value)| text += &format!("{key} = {value}\n"));
        }
        fs::write(self.path("pitcher.toml"), text).unwrap();
    }

    pub fn unset(&self, section: &str, key: &str) {
        self.config.lock()[section].shift_remove(key);
        self.set(section, "");
    }

    pub fn gateway_is(&self, lines: &str) {
        self.set("gateways.main", lines);
    }

    pub fn job_is(&self, lines: &str) {
        self.set("jobs.pitch", lines);
    }

    pub fn source_is(&self, lines: &str) {
        self.set("jobs.pitch.source", lines);
    }

    /// Starts another gateway, and adds it to the config under this name.
    pub fn add_gateway(&self, name: &str) -> Gateway {
        let gateway = Gateway::start(None);
        self.set(
            &format!("gateways.{name}"),
            &format!("url = '{}'", gateway.url()),
        );
        gateway
    }

    /// Adds the relays `job1` and so on, each with default settings and a table of the same name.
    pub fn add_relays(&self, count: usize) {
        for name in (1..=count).map(|number| format!("job{number}")) {
            self.source.run(&format!(
                "CREATE TABLE {name} (id BIGINT PRIMARY KEY, phone VARCHAR(20), msg TEXT)"
            ));
            let mut config = self.config.lock();
            let mut set = |section: String, key: &str, value: &str| {
                let section = config.entry(section).or_default();
                section.insert(key.to_owned(), format!("'{value}'"));
            };
            set(format!("jobs.{name}"), "gateway", "main");
            set(format!("jobs.{name}.source"), "url", &self.source.url);
            set(format!("jobs.{name}.source"), "table", &name);
        }
        self.job_is("");
    }

    /// Returns the values of `columns` in each result, in the order in which the rows were read.
    pub fn stored(&self, columns: &str) -> Vec<String> {
        self.repository.rows(&format!(
            "SELECT {columns} FROM pitcher_result ORDER BY message_id"
        ))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn insert(&self, ids: impl IntoIterator<Item = i64>) {
        let rows: Vec<_> = ids
            .into_iter()
            .map(|id| format!("({id}, '010{id:08}', 'code {id}')"))
            .collect();
        for piece in rows.chunks(5000) {
            self.source.run(&format!(
                "INSERT INTO send_request (id, phone, msg) VALUES {}",
                piece.join(",")
            ));
        }
    }

    pub fn waiting(&self) -> usize {
        self.source.count("send_request")
    }

    /// Waits until the table and the queue are empty.
    #[track_caller]
    pub fn await_drained(&self) {
        let is_empty = |db: &Db, table| {
            db.try_rows(&format!("SELECT 1 FROM {table} LIMIT 1"))
                .is_ok_and(|rows| rows.is_empty())
        };
        until("the table is drained", || {
            is_empty(&self.source, "send_request") && is_empty(&self.repository, "pitcher_chunk")
        });
    }

    /// Waits until a master has polled after this call. Its heartbeat is what reports that.
    #[track_caller]
    pub fn await_poll(&self) {
        let now = chrono::Utc::now().timestamp_millis();
        let polled = format!("pitcher_node WHERE role = 'master' AND polled_ms > {now}");
        until("the master has polled again", || {
            self.repository.has(&polled)
        });
    }

    /// Returns how many results have each status, as in `["REJECTED|1", "SENT|4"]`.
    pub fn results(&self) -> Vec<String> {
        self.repository
            .rows("SELECT status, COUNT(*) FROM pitcher_result GROUP BY status ORDER BY status")
    }

    /// Returns the status of each execution, oldest first.
    pub fn executions(&self) -> Vec<String> {
        self.repository
            .rows("SELECT STATUS FROM BATCH_JOB_EXECUTION ORDER BY JOB_EXECUTION_ID")
    }

    /// Spares a test the wait for a dead process's lease.
    pub fn expire_leases(&self) {
        self.repository
            .run("UPDATE pitcher_node SET expires_ms = 0");
    }

    /// Checks that the rows arrived once each, have a result each, and are gone from the table.
    #[track_caller]
    pub fn assert_delivered(&self, ids: std::ops::RangeInclusive<i64>) {
        self.gateway.assert_once(ids.clone());
        assert_eq!(
            (self.waiting(), self.results()),
            (0, vec![format!("SENT|{}", ids.count())])
        );
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pitcher"));
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .env_remove("PITCHER_CONFIG")
            .env_remove("RUST_LOG");
        command
    }

    pub fn start(&self, mut command: Command) -> Process {
        let (stdout, stderr) = (self.path(&unique_name()), self.path(&unique_name()));
        command
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap());
        Process {
            child: command.spawn().unwrap(),
            stdout,
            stderr,
        }
    }

    pub fn spawn(&self, arguments: &str) -> Process {
        self.start(self.command(arguments))
    }

    /// Starts a daemon that polls often, and returns it once it is master or standby.
    pub fn serve(&self) -> Process {
        if !self.config.lock()["jobs.pitch"]
            .keys()
            .any(|key| key == "schedule" || key == "poll_interval")
        {
            self.job_is("poll_interval = '50ms'");
        }
        let daemon = self.spawn("serve");
        daemon.await_log("master");
        daemon
    }

    /// Starts a daemon with a `[server]`, and returns it with its URL.
    pub fn listen(&self) -> (Process, String) {
        let address = format!("127.0.0.1:{}", Server::unused_port());
        self.set("server", &format!("listen = '{address}'"));
        (self.serve(), format!("http://{address}"))
    }

    /// Cancels the rows for which `condition` holds, and returns what that printed.
    #[track_caller]
    pub fn cancel(&self, condition: &str, code: i32) -> String {
        let mut command = self.command("cancel pitch --yes --where");
        command.arg(condition);
        self.start(command).exits(code)
    }

    /// Starts a worker, and returns it once it has subscribed.
    pub fn worker(&self) -> Process {
        let worker = self.spawn("worker");
        ["taking steps", "taking chunks"]
            .iter()
            .for_each(|line| worker.await_log(line));
        worker
    }

    /// Runs a command to its end, checks its exit code, and returns all that it printed.
    #[track_caller]
    pub fn run(&self, arguments: &str, code: i32) -> String {
        self.spawn(arguments).exits(code)
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> serde_json::Value {
        let mut process = self.spawn(&format!("{arguments} --json"));
        process.exits(0);
        serde_json::from_str(&process.stdout()).unwrap()
    }
}

/// Returns the most memory that a process has used, or zero once it has ended.
pub fn peak_megabytes(pid: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let kilobytes = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    });
    kilobytes.unwrap_or(0.0) / 1024.0
}

pub struct Process {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn threads(&self) -> usize {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid()));
        threads.unwrap().count()
    }

    /// Counts the connections that the process has open to `db`'s server.
    pub fn connections_to(&self, db: &Db) -> usize {
        let files = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap();
        let targets = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok());
        let own = Vec::from_iter(targets.map(|target| target.display().to_string()));
        let port = format!(":{:04X}", db.port());
        let sockets = fs::read_to_string(format!("/proc/{}/net/tcp", self.pid())).unwrap();
        // The list may show a socket twice while it changes.
        let mut found = std::collections::HashSet::new();
        for line in sockets.lines().skip(1) {
            let cells = Vec::from_iter(line.split_whitespace());
            let (peer, inode) = (cells[2], cells[9]);
            if peer.ends_with(&port) && own.contains(&format!("socket:[{inode}]")) {
                found.insert(inode);
            }
        }
        found.len()
    }

    pub fn stdout(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap_or_default()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap_or_default()
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        until(&format!("the log says `{text}`"), || {
            let log = self.log();
            assert!(
                !log.lines().any(|line| line.starts_with("error: ")),
                "it gave up"
            );
            log.contains(text)
        });
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Sends SIGSTOP, and returns once all of the process's threads have stopped.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
        waitpid(
            Pid::from_raw(self.pid() as i32),
            Some(WaitPidFlag::WUNTRACED),
        )
        .unwrap();
    }

    pub fn status(&mut self) -> Option<std::process::ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn is_running(&mut self) -> bool {
        self.status().is_none()
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    #[track_caller]
    pub fn exits(&mut self, code: i32) -> String {
        until("pitcher exits", || !self.is_running());
        assert_eq!(
            self.child.wait().unwrap().code(),
            Some(code),
            "{}",
            self.stdout()
        );
        self.stdout() + &self.log()
    }

    #[track_caller]
    pub fn stop(&mut self) -> String {
        self.signal(Signal::SIGTERM);
        self.exits(0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "-- the log of process {}:\n{}",
                self.pid(),
                lines[lines.len().saturating_sub(12)..].join("\n")
            );
        }
    }
}
