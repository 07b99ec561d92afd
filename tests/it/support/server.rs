//! A server of a test's own, which it may stop and start.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU16, Ordering};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Db, Kind, until};

pub struct Server {
    pub port: u16,
    pub folder: tempfile::TempDir,
    program: &'static str,
    options: Vec<String>,
    child: Option<Child>,
}

impl Server {
    /// Returns a server that has not been started.
    pub fn new(program: &'static str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&folder, std::fs::Permissions::from_mode(0o755)).unwrap();
        Self {
            port: Self::unused_port(),
            folder,
            program,
            options: Vec::new(),
            child: None,
        }
    }

    pub fn database(kind: Kind) -> Self {
        Self::new(kind.name())
    }

    /// Starts a `rabbitmq` or a `redis`.
    pub fn broker(program: &'static str) -> Self {
        let ports = [
            Self::unused_port().to_string(),
            Self::unused_port().to_string(),
        ];
        Self::new(program)
            .started(&[ports[0].as_str(), &ports[1]][..if program == "rabbitmq" { 2 } else { 0 }])
    }

    /// Returns a port below the range that the kernel hands out, so that it stays free while its
    /// server is down.
    pub fn unused_port() -> u16 {
        static NEXT: AtomicU16 = AtomicU16::new(0);
        let candidate = || {
            20_000 + (std::process::id() % 100) as u16 * 100 + NEXT.fetch_add(1, Ordering::SeqCst)
        };
        std::iter::repeat_with(candidate)
            .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
            .unwrap()
    }

    pub fn started(mut self, options: &[&str]) -> Self {
        self.options = options.iter().map(|option| (*option).to_owned()).collect();
        self.start();
        self
    }

    pub fn url(&self) -> String {
        match self.program {
            "mariadb" | "mysql" => format!("mysql://root@127.0.0.1:{}", self.port),
            "rabbitmq" => format!("amqp://guest:guest@127.0.0.1:{}", self.port),
            "redis" => format!("redis://127.0.0.1:{}", self.port),
            _ => format!("postgres://postgres@127.0.0.1:{}", self.port),
        }
    }

    pub fn start(&mut self) {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/server"));
        command
            .arg(self.program)
            .arg(self.folder.path())
            .arg(self.port.to_string())
            .args(&self.options);
        self.child = Some(command.spawn().unwrap());
        let admin = match self.program {
            "mariadb" | "mysql" => Db::at(Kind::Mariadb, &format!("{}/mysql", self.url())),
            "postgres" | "standby" | "pgbouncer" | "pgpool" => {
                Db::at(Kind::Postgres, &format!("{}/postgres", self.url()))
            }
            _ => {
                return until("the server listens", || {
                    std::net::TcpStream::connect(("127.0.0.1", self.port)).is_ok()
                });
            }
        };
        until("the server answers", || admin.try_rows("SELECT 1").is_ok());
    }

    pub fn signal(&self, signal: Signal) {
        kill(
            Pid::from_raw(self.child.as_ref().unwrap().id() as i32),
            signal,
        )
        .unwrap();
    }

    /// Ends it with no clean shutdown, so that it recovers from its log at the next start.
    pub fn crash(&mut self) {
        if let Some(mut child) = self.child.take() {
            let signal = match self.program {
                // These have children, which the first process must take with it.
                "postgres" | "standby" | "pgpool" => Signal::SIGQUIT,
                "nginx" | "postfix" => Signal::SIGTERM,
                _ => Signal::SIGKILL,
            };
            kill(Pid::from_raw(child.id() as i32), signal).unwrap();
            child.wait().unwrap();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.crash();
    }
}
