//! The server's clients and the gateways' senders cannot take the files or memory that a relay needs.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use crate::channels::{SOLAPI, TWILIO, UMS};
use crate::support::*;

on_every_database!(a_concurrency_beyond_the_open_files_is_lowered);

const PITCHER: &str = env!("CARGO_BIN_EXE_pitcher");
const SECRET: &str = "receipt_secret = 'open-sesame'";
const RECEIPT: &str = "secret=open-sesame&id=0198c0de-0000-7000-8000-000000000001&status=1";
const MEGABYTE: usize = 1 << 20;

/// Starts pitcher under the limit that `ulimit` sets with these options.
fn spawn_under(world: &World, ulimit: &str, arguments: &str) -> Process {
    spawn_program_under(world, Path::new(PITCHER), ulimit, arguments)
}

fn spawn_program_under(world: &World, program: &Path, ulimit: &str, arguments: &str) -> Process {
    let mut command = Command::new("/bin/sh");
    command
        .arg("-c")
        .arg(format!("ulimit {ulimit} && exec \"$0\" {arguments}"))
        .arg(program)
        .current_dir(&world.folder)
        .env_remove("PITCHER_CONFIG")
        .env_remove("RUST_LOG");
    world.start(command)
}

/// Leaves each request unanswered until the returned gate is called. Its waiting threads sleep,
/// because hundreds that poll would starve pitcher.
fn stall(world: &World) -> Arc<Once> {
    world.set("repository", "lease = '30s'");
    world.gateway_is("timeout = '100s'");
    let gate = Arc::new(Once::new());
    let awaited = gate.clone();
    world.gateway.answer(move |_| {
        awaited.wait();
        Answer::ok()
    });
    gate
}

/// A daemon with a `[server]`, which may open 1,024 files.
struct Listening {
    daemon: Process,
    address: String,
}

impl Listening {
    fn start(world: &World) -> Self {
        rlimit::increase_nofile_limit(8192).unwrap();
        world.set("server", "listen = '127.0.0.1:0'\ntoken = 'let-me-in'");
        world.job_is("poll_interval = '50ms'");
        let daemon = spawn_under(world, "-n 1024", "serve");
        daemon.await_log("master");
        let log = daemon.log();
        let (_, rest) = log.split_once("listening on http://").unwrap();
        let address = rest.lines().next().unwrap().to_owned();
        Self { daemon, address }
    }

    /// Opens a connection, and sends `text` on it.
    fn send(&self, text: &str) -> TcpStream {
        let mut client = TcpStream::connect(&self.address).unwrap();
        let patience = Some(Duration::from_secs(60));
        client.set_read_timeout(patience).unwrap();
        client.set_write_timeout(patience).unwrap();
        client.write_all(text.as_bytes()).unwrap();
        client
    }

    /// Sends the head of a request whose body is to have `length` bytes.
    fn start_upload(&self, target: &str, headers: &str, length: usize) -> TcpStream {
        self.send(&format!(
            "POST {target} HTTP/1.1\r\nhost: localhost\r\n{headers}content-length: {length}\r\n\r\n"
        ))
    }

    fn post(&self, target: &str, body: &str) -> u16 {
        let mut client = self.start_upload(target, "", body.len());
        client.write_all(body.as_bytes()).unwrap();
        status_on(client)
    }

    #[track_caller]
    fn assert_unharmed(&self, world: &World) {
        assert_eq!(status_on(self.send("GET /healthz HTTP/1.1\r\n\r\n")), 200);
        assert_eq!(self.post("/receipts/main", RECEIPT), 200);
        world.insert(1..=200);
        world.await_drained();
        world.assert_delivered(1..=200);
        let log = self.daemon.log();
        assert!(!log.contains("Too many open files"), "{log}");
    }
}

#[track_caller]
fn status_on(mut client: TcpStream) -> u16 {
    let mut start = [0; "HTTP/1.1 200".len()];
    client.read_exact(&mut start).unwrap();
    str::from_utf8(&start[9..]).unwrap().parse().unwrap()
}

fn is_open(mut client: &TcpStream) -> bool {
    client.set_nonblocking(true).unwrap();
    let read = client.read(&mut [0; 4096]);
    read.map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |n| n > 0)
}

#[test]
fn silent_clients_give_way_to_real_ones_and_leave_the_relay_its_files() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is(SECRET);
    let server = Listening::start(&world);
    let silent = Vec::from_iter((0..1100).map(|_| server.send("")));
    server.assert_unharmed(&world);
    assert!(silent.iter().filter(|client| is_open(client)).count() <= 512);
}

#[test]
fn stalled_uploads_take_little_memory_and_keep_no_receipt_out() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is(SECRET);
    let server = Listening::start(&world);
    let before = peak_megabytes(server.daemon.pid());
    // The secret might be in the form, so the server has to read these.
    let upload = |_| {
        let mut client = server.start_upload("/receipts/main", "", 2 * MEGABYTE);
        client.set_nonblocking(true).unwrap();
        let _ = client.write_all(&vec![b'x'; MEGABYTE / 2]);
        client
    };
    let _stalled = Vec::from_iter((0..500).map(upload));
    let large = "x".repeat(MEGABYTE);
    assert_eq!(
        server.post(&format!("/receipts/main?{RECEIPT}"), &large),
        200
    );
    server.assert_unharmed(&world);
    let growth = peak_megabytes(server.daemon.pid()) - before;
    assert!(growth < 130.0, "it grew by {growth} MB");
}

#[test]
fn a_stranger_is_refused_before_the_body_is_read() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is(&format!("{SECRET}\nsuccess = 'status == 200'"));
    let kinds = [
        ("plain", String::new()),
        ("ums", format!("{UMS}\n{SECRET}")),
        ("solapi", format!("{SOLAPI}\n{SECRET}")),
        ("twilio", TWILIO.to_owned()),
    ];
    for (name, settings) in kinds {
        let url = world.gateway.url();
        world.set(
            &format!("gateways.{name}"),
            &format!("url = '{url}'\n{settings}"),
        );
    }
    let server = Listening::start(&world);
    for (target, status) in [
        ("/api/orders", 401),
        ("/receipts/nowhere", 404),
        ("/receipts/main?secret=wrong", 403),
        ("/receipts/plain", 403),
        ("/receipts/ums", 403),
        ("/receipts/solapi", 403),
        ("/receipts/twilio", 403),
    ] {
        let unsent = server.start_upload(target, "", 1000);
        assert_eq!(status_on(unsent), status, "{target}");
        // A client that reads only once it has sent everything gets the answer too.
        assert_eq!(
            server.post(target, &"x".repeat(MEGABYTE)),
            status,
            "{target}"
        );
    }
    assert_eq!(
        server.post("/receipts/main", &"x".repeat(2 * MEGABYTE + 1)),
        413
    );
}

#[test]
fn every_wait_for_a_client_has_an_end() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is(SECRET);
    let server = Listening::start(&world);
    let silent = server.send("");
    let half_a_head = server.send("GET /healthz HTTP/1.1\r\nhost: local");
    let idle = server.send("GET /healthz HTTP/1.1\r\n\r\n");
    let receipt = server.start_upload("/receipts/main", "", 1000);
    let order = server.start_upload("/api/orders", "authorization: Bearer let-me-in\r\n", 1000);

    let mut never_reads = server.send("");
    let requests = "GET / HTTP/1.1\r\n\r\n".repeat(1000);
    let error = loop {
        if let Err(error) = never_reads.write_all(requests.as_bytes()) {
            break error.kind();
        }
    };
    assert!(
        [ErrorKind::ConnectionReset, ErrorKind::BrokenPipe].contains(&error),
        "{error}"
    );
    assert_eq!([receipt, order].map(status_on), [408, 408]);
    for mut client in [silent, half_a_head, idle] {
        client.read_to_end(&mut Vec::new()).unwrap();
    }
}

fn a_concurrency_beyond_the_open_files_is_lowered(kind: Kind) {
    rlimit::increase_nofile_limit(8192).unwrap();
    let world = World::new(kind);
    world.gateway_is("concurrency = 5000");
    let gate = stall(&world);
    world.insert(1..=2500);
    let mut run = spawn_under(&world, "-n 1024", "run-job pitch");
    world.gateway.await_count(granted_to("main", &run));
    gate.call_once(|| ());
    let output = run.exits(0);
    world.assert_delivered(1..=2500);
    assert_eq!(output.matches("is lowered").count(), 1, "{output}");
    assert_has(&output, &["only 1024 files", "to 8192", "LimitNOFILE"]);
    assert!(!output.contains("Too many open files"), "{output}");
}

/// Returns the `concurrency` that the log says a gateway's 5,000 was lowered to.
fn granted_to(gateway: &str, process: &Process) -> usize {
    let words = format!("gateways.{gateway}.concurrency is lowered from 5000 to ");
    process.await_log(&words);
    let log = process.log();
    let (_, rest) = log.split_once(&words).unwrap();
    rest.split(',').next().unwrap().parse().unwrap()
}

#[test]
fn a_stalled_gateway_leaves_another_its_files() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("concurrency = 5000");
    let other = world.add_gateway("other");
    world.set("gateways.other", "concurrency = 5000\ntimeout = '100s'");
    world
        .source
        .run("CREATE TABLE alert (id INTEGER PRIMARY KEY, msg TEXT)");
    world.set("jobs.alert", "gateway = 'other'\npoll_interval = '50ms'");
    let source = format!("url = '{}'\ntable = 'alert'", world.source.url);
    world.set("jobs.alert.source", &source);
    let gate = stall(&world);
    world.insert(1..=1500);
    let server = Listening::start(&world);
    let granted = granted_to("main", &server.daemon);
    assert_eq!(granted, granted_to("other", &server.daemon));
    world.gateway.await_count(granted);

    world
        .source
        .run("INSERT INTO alert (id, msg) SELECT id, msg FROM send_request WHERE id <= 500");
    other.await_count(500);
    assert_eq!(world.gateway.count(), granted);
    gate.call_once(|| ());
    world.await_drained();
    world.gateway.assert_once(1..=1500);
    other.assert_once(1..=500);
}

#[test]
fn the_soft_limit_is_raised_for_pitcher_and_not_for_its_commands() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("concurrency = 300");
    world.set(
        "jobs.look",
        "on_finish = { command = ['sh', '-c', 'ulimit -Sn > of-listener'] }",
    );
    let step = "steps = [{ name = 'look', command = ['sh', '-c', 'ulimit -Sn > of-step'] }]";
    world.set("jobs.look", step);
    let gate = stall(&world);
    world.insert(1..=300);
    let mut run = spawn_under(&world, "-Sn 200", "run-job pitch");
    world.gateway.await_count(300);
    gate.call_once(|| ());
    run.exits(0);
    world.assert_delivered(1..=300);
    spawn_under(&world, "-Sn 200", "run-job look").exits(0);
    for file in ["of-listener", "of-step"] {
        assert_eq!(fs::read_to_string(world.path(file)).unwrap(), "200\n");
    }
}

#[test]
fn the_library_keeps_within_the_soft_limit_of_its_host() {
    let world = World::new(Kind::Sqlite);
    let config = format!(
        "gateways.main = {{ url = '{}', concurrency = 5000 }}\njobs.pitch.gateway = 'main'",
        world.gateway.url()
    );
    fs::write(world.path("own.toml"), config).unwrap();
    fs::create_dir(world.path("spool")).unwrap();
    for id in 1..=200 {
        let file = world.path(&format!("spool/{id}.json"));
        fs::write(file, format!("{{\"id\":{id}}}")).unwrap();
    }
    let (in_flight, most) = (Dial::default(), Arc::new(AtomicI64::new(0)));
    let seen = most.clone();
    world.gateway.answer(move |_| {
        seen.fetch_max(in_flight.add(1), Ordering::SeqCst);
        sleep_ms(500);
        in_flight.add(-1);
        Answer::ok()
    });
    let host = Path::new(PITCHER).with_file_name("examples/own_source");
    spawn_program_under(&world, &host, "-Sn 128", "own.toml spool").exits(0);
    world.gateway.assert_once(1..=200);
    assert!(most.load(Ordering::SeqCst) < 64, "{most:?} were in flight");
}
