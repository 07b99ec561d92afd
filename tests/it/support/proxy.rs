//! A TCP proxy on loopback that fails as networks do.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

use super::Dial;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Pass,
    /// Takes bytes and drops them. A connection that lost any stays silent for good.
    Swallow,
    /// Lets every nth COMMIT through, but cuts the connection before its answer.
    LoseCommitAnswers(i64),
}

#[derive(Clone)]
pub struct Proxy {
    pub port: u16,
    pub commits: Dial,
    mode: Arc<Mutex<Mode>>,
}

impl Proxy {
    pub fn start(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let proxy = Self {
            port,
            commits: Dial::default(),
            mode: Arc::new(Mutex::new(Mode::Pass)),
        };
        let accepting = proxy.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", target)) else {
                    continue;
                };
                let (silent, doomed) = (Dial::default(), Dial::default());
                for (from, to, upward) in [(&client, &server, true), (&server, &client, false)] {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let (proxy, silent, doomed) =
                        (accepting.clone(), silent.clone(), doomed.clone());
                    thread::spawn(move || proxy.pump(from, to, upward, &silent, &doomed));
                }
            }
        });
        proxy
    }

    pub fn set(&self, mode: Mode) {
        *self.mode.lock() = mode;
    }

    fn pump(
        &self,
        mut from: TcpStream,
        mut to: TcpStream,
        upward: bool,
        silent: &Dial,
        doomed: &Dial,
    ) {
        let mut buffer = vec![0; 64 << 10];
        let _ = to.set_nodelay(true);
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let (bytes, mode) = (&buffer[..length], *self.mode.lock());
            match mode {
                Mode::Swallow => silent.set(1),
                Mode::LoseCommitAnswers(every)
                    if upward && bytes.windows(6).any(|word| word == b"COMMIT") =>
                {
                    doomed.set((self.commits.add(1) % every == 0).into());
                }
                _ => {}
            }
            if !upward && doomed.get() == 1 || silent.get() == 0 && to.write_all(bytes).is_err() {
                break;
            }
        }
        if silent.get() == 0 {
            let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
        }
    }
}
