//! Jobs of steps, with no broker.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;

use crate::support::*;

on_every_database!(
    a_restart_runs_only_what_did_not_complete,
    sql_is_one_transaction_with_bound_parameters,
    a_timeout_ends_a_statement_and_a_request
);

/// Returns a step that notes its name in the trace, and then runs `script`.
pub fn step(name: &str, script: &str, more: &str) -> String {
    format!(
        "{{ name = '{name}', command = ['sh', '-c', 'echo {name} >>trace; {script}'], {more} }}"
    )
}

pub fn flow_is(world: &World, steps: &[String]) {
    world.set("jobs.flow", &format!("steps = [{}]", steps.join(", ")));
}

pub fn trace(world: &World) -> String {
    fs::read_to_string(world.path("trace"))
        .unwrap_or_default()
        .replace('\n', " ")
        .trim()
        .to_owned()
}

pub fn touch(world: &World, name: &str) {
    fs::write(world.path(name), "").unwrap();
}

/// Waits for the file `go`, with a lock that fails it if another copy is running.
pub const WAITS: &str =
    r#"flock -n lock sh -c "cp trace locked; until [ -e go ]; do sleep 0.05; done""#;

/// Waits until the copy of [`WAITS`] that started last has the lock.
#[track_caller]
pub fn await_lock(world: &World) {
    let read = |name| fs::read(world.path(name)).unwrap_or_default();
    until("the last copy has the lock", || {
        read("locked") == read("trace")
    });
}

fn a_restart_runs_only_what_did_not_complete(kind: Kind) {
    let world = World::new(kind);
    let fails = "echo the reason >&2; [ -e go ]";
    flow_is(
        &world,
        &[
            step("a", "", ""),
            step("b", fails, "mode = 'async', retries = 1"),
            step("c", "", ""),
            step("z", "", "always = true"),
        ],
    );
    assert_has(
        &world.run("run-job flow day=1", 1),
        &["b: `sh` ended with exit status: 1"],
    );
    assert_has(&world.json("show 1").to_string(), &["the reason"]);
    touch(&world, "go");
    world.run("restart-failed flow", 0);
    world.run("run-job flow day=1", 3);
    assert_eq!(trace(&world), "a b b z b c z");
    assert_eq!(world.executions(), ["FAILED", "COMPLETED"]);
}

fn sql_is_one_transaction_with_bound_parameters(kind: Kind) {
    let world = World::new(kind);
    let insert = "\"INSERT INTO send_request VALUES (:id, ':not', :text)\", 'INSERT INTO send_request (id) VALUES (1)'";
    flow_is(
        &world,
        &[format!(
            "{{ name = 'fill', url = '{}', sql = [{insert}] }}",
            world.source.url
        )],
    );
    assert_has(
        &world.run("run-job flow id=2,long txet=x", 2),
        &["no parameter `text`"],
    );
    world.run("run-job flow id=2,long text=';--", 0);
    world.run("run-job flow id=3,long text=x", 1);
    assert_eq!(
        world
            .source
            .rows("SELECT id, phone, msg FROM send_request WHERE id > 1"),
        ["2|:not|';--"]
    );
    assert!(
        world
            .repository
            .has("BATCH_STEP_EXECUTION WHERE WRITE_COUNT = 2")
    );
}

#[test]
fn a_detached_step_holds_up_only_the_end() {
    let world = World::new(Kind::Sqlite);
    flow_is(
        &world,
        &[
            step("a", &format!("{WAITS}; [ -e mended ]"), "mode = 'detached'"),
            step("b", "touch go", ""),
        ],
    );
    world.run("run-job flow", 1);
    touch(&world, "mended");
    world.run("run-job flow", 0);
    assert_eq!(
        (
            trace(&world).matches('a').count(),
            trace(&world).matches('b').count()
        ),
        (2, 1)
    );
    world.run("run-job flow", 0);
    assert_eq!(world.repository.count("BATCH_JOB_INSTANCE"), 2);
}

#[test]
fn an_argument_stays_text() {
    let world = World::new(Kind::Sqlite);
    flow_is(
        &world,
        &["{ name = 'a', command = ['touch', '{{ name }}'] }".to_owned()],
    );
    world.run("run-job flow name=$(id);*", 0);
    assert!(world.path("$(id);*").exists());
}

#[test]
fn a_timeout_ends_the_whole_group_and_start_limit_ends_the_tries() {
    let world = World::new(Kind::Sqlite);
    flow_is(
        &world,
        &[step(
            "a",
            &format!("{WAITS} & wait"),
            "timeout = '1s', start_limit = 2",
        )],
    );
    (0..2).for_each(|_| assert_has(&world.run("run-job flow", 1), &["longer than its timeout"]));
    assert_has(&world.run("run-job flow", 1), &["start_limit of 2"]);
    assert_eq!(trace(&world), "a a");

    assert_has(&world.run("abandon 1", 2), &["execution 3 came after"]);
    world.run("abandon 3", 0);
    world.run("abandon 3", 3);
    touch(&world, "go");
    world.run("run-job flow", 0);
    assert_eq!(
        world.executions(),
        ["FAILED", "FAILED", "ABANDONED", "COMPLETED"]
    );
}

#[test]
fn a_command_never_runs_beside_its_restart() {
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        let world = World::new(Kind::Sqlite);
        flow_is(&world, &[step("a", "", ""), step("b", WAITS, "")]);
        let first = world.spawn("run-job flow");
        until("it holds the lock", || world.path("lock").exists());
        world.run("run-job flow", 4);
        first.signal(signal);
        let mut second = world.spawn("run-job flow");
        until("it runs again", || trace(&world) == "a b b");
        await_lock(&world);
        touch(&world, "go");
        second.exits(0);
        assert_eq!(
            world.executions(),
            [
                if signal == Signal::SIGKILL {
                    "FAILED"
                } else {
                    "STOPPED"
                },
                "COMPLETED"
            ]
        );
    }
}

#[test]
fn a_webhook_is_signed_and_repeated_under_one_id() {
    let (world, key) = (World::new(Kind::Sqlite), [7; 32]);
    flow_is(&world, &[step("a", "false", "")]);
    let secret = BASE64_STANDARD.encode(key);
    world.set(
        "jobs.flow",
        &format!(
            "on_failure = {{ webhook = '{}', secret = 'whsec_{secret}' }}",
            world.gateway.url()
        ),
    );
    let calls = Dial::default();
    world
        .gateway
        .answer(move |_| Answer::status(if calls.add(1) == 1 { 500 } else { 200 }));
    world.run("run-job flow", 1);
    let [first, second] = &world.gateway.requests()[..] else {
        panic!("not two calls")
    };
    assert_eq!(first.headers["webhook-id"], second.headers["webhook-id"]);
    let signed = format!(
        "{}.{}.{}",
        second.headers["webhook-id"], second.headers["webhook-timestamp"], second.body
    );
    let signature = BASE64_STANDARD.encode(hmac::sign(
        &hmac::Key::new(hmac::HMAC_SHA256, &key),
        signed.as_bytes(),
    ));
    assert_eq!(
        second.headers["webhook-signature"],
        format!("v1,{signature}")
    );
    assert_eq!(second.json()["type"], "job.failed");
}

#[test]
fn serve_restarts_a_failed_job_only_when_told_to() {
    let world = World::new(Kind::Sqlite);
    flow_is(&world, &[step("a", "[ -e go ]", "")]);
    world.set(
        "jobs.flow",
        "schedule = '* * * * * *'\nparams = { day = '{{ today[:2] }}' }",
    );
    let mut daemon = world.serve();
    daemon.await_log("FAILED");
    touch(&world, "go");
    let two_fires_on = chrono::Utc::now().timestamp_millis() + 1000;
    let served = format!("pitcher_schedule WHERE served_ms > {two_fires_on}");
    until("it has fired twice more", || world.repository.has(&served));
    daemon.stop();
    assert_eq!(world.executions(), ["FAILED"]);
    world.set("jobs.flow", "restart = 'auto'");
    world.serve().await_log("COMPLETED (execution 2)");
    assert_eq!(trace(&world), "a a");
}

#[test]
fn a_job_step_waits_for_a_relay_that_a_daemon_holds() {
    let world = World::new(Kind::Sqlite);
    flow_is(&world, &["{ name = 'send', job = 'pitch' }".to_owned()]);
    let (gate, _daemon) = (world.gateway.stall(), world.serve());
    world.insert(1..=5);
    let mut run = world.spawn("run-job flow");
    until("the step has begun", || {
        world
            .repository
            .has("BATCH_STEP_EXECUTION WHERE STEP_NAME = 'send'")
    });
    world.await_poll();
    world.await_poll();
    assert!(run.is_running());
    gate.set(1);
    run.exits(0);
    world.gateway.assert_once(1..=5);
}

#[test]
fn a_restarted_sub_job_keeps_its_parameters() {
    let world = World::new(Kind::Sqlite);
    flow_is(&world, &["{ name = 'a', job = 'child' }".to_owned()]);
    world.set(
        "jobs.child",
        &format!(
            "params = {{ day = 'first' }}\nsteps = [{}]",
            step("{{ day }}", "[ -e go ]", "")
        ),
    );
    world.run("run-job flow", 1);
    world.set("jobs.child", "params = { day = 'second' }");
    touch(&world, "go");
    world.run("run-job flow", 0);
    assert_eq!(trace(&world), "first first");
}

#[test]
fn a_job_step_does_not_pass_rows_that_wait_for_their_window() {
    let world = World::new(Kind::Sqlite);
    let hour = |ahead| (chrono::Utc::now() + chrono::TimeDelta::hours(ahead)).format("%H:00");
    world.job_is(&format!(
        "window = '{}-{}'\ntimezone = 'UTC'",
        hour(3),
        hour(4)
    ));
    flow_is(
        &world,
        &[
            "{ name = 'send', job = 'pitch', timeout = '4s' }".to_owned(),
            step("purge", "", ""),
        ],
    );
    world.insert([1]);
    let _daemon = world.serve();
    assert_has(&world.run("run-job flow", 1), &["timeout"]);
    assert_eq!((trace(&world).as_str(), world.waiting()), ("", 1));
}

#[test]
fn a_step_that_loses_its_lease_fails_the_run() {
    let world = World::new(Kind::Sqlite);
    let endless = "CREATE TABLE t AS WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n";
    flow_is(&world, &[format!("{{ name = 'a', sql = '{endless}' }}")]);
    assert_has(&world.run("run-job flow", 1), &["lease"]);
}

#[test]
fn a_wrong_job_is_refused() {
    for (steps, cause) in [
        ("{ name = 'a', job = 'flow' }", "loop: flow -> flow"),
        ("{ name = 'a', job = 'pich' }", "pitch"),
        ("{ name = 'a' }", "exactly one of"),
        (
            "{ name = 'a', job = 'pitch' }, { name = 'a', job = 'pitch' }",
            "`name` of its own",
        ),
        ("{ name = 'a', sql = 'SELECT {{ day }}' }", "Write :name"),
        ("{ name = 'a', comand = ['true'] }", "command"),
    ] {
        let world = World::new(Kind::Sqlite);
        flow_is(&world, &[steps.to_owned()]);
        assert_has(
            &world.run("run-job flow", 2),
            &[cause, "pitcher.toml, line"],
        );
    }
}

#[test]
fn an_http_step_has_its_method_headers_and_rule_and_listeners_hear_of_each_end() {
    let world = World::new(Kind::Sqlite);
    let hook = r#"{ command = ['sh', '-c', 'echo "$PITCHER_STEP:$PITCHER_STATUS" >>trace'] }"#;
    let call = format!(
        r#"url = '{}', method = 'PUT', headers = {{ X-Day = '{{{{ day }}}}' }}, success = "body.code == 'yes'""#,
        world.gateway.url()
    );
    flow_is(
        &world,
        &[format!(
            "{{ name = 'a', http = {{ {call} }}, on_failure = {hook} }}"
        )],
    );
    world.set("jobs.flow", &format!("on_finish = {hook}"));
    world.run("run-job flow day=7", 1);
    world
        .gateway
        .answer_all(Answer::ok().body(r#"{"code":"yes"}"#));
    world.run("run-job flow day=7", 0);
    let request = &world.gateway.requests()[0];
    assert_eq!(
        [&request.method, &request.headers["x-day"], &trace(&world)],
        ["PUT", "7", "a:FAILED :FAILED :COMPLETED"]
    );
}

fn a_timeout_ends_a_statement_and_a_request(kind: Kind) {
    let world = World::new(kind);
    let _gate = world.gateway.stall();
    let slow = kind.pick(
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n",
        "SELECT pg_sleep(600)",
        "DO SLEEP(600)",
    );
    let (database, gateway) = (&world.source.url, world.gateway.url());
    for step in [
        format!("url = '{database}', sql = '{slow}'"),
        format!("http = {{ url = '{gateway}' }}"),
    ] {
        flow_is(
            &world,
            &[format!("{{ name = 'a', timeout = '1s', {step} }}")],
        );
        assert_has(&world.run("run-job flow", 1), &["longer than its timeout"]);
    }
}

/// A broker that loses every ticket at first.
#[derive(Clone, Default)]
struct Forgetful(std::sync::Arc<parking_lot::Mutex<Vec<String>>>);

impl pitcher::Broker for Forgetful {
    fn publish(&self, _: &str, ticket: &str) -> pitcher::Result<()> {
        self.0.lock().push(ticket.to_owned());
        Ok(())
    }

    fn subscribe(&self, kind: &str) -> pitcher::Result<Box<dyn pitcher::Subscription>> {
        Ok(Box::new(if kind == "step" {
            self.clone()
        } else {
            Self::default()
        }))
    }
}

impl pitcher::Subscription for Forgetful {
    fn next(&mut self, _: std::time::Duration) -> pitcher::Result<Option<String>> {
        sleep_ms(10);
        let mut tickets = self.0.lock();
        Ok((tickets.len() > 1)
            .then(|| tickets.drain(..).next_back())
            .flatten())
    }
}

#[test]
fn a_program_brings_its_own_broker_and_steps() {
    use pitcher::{BatchStatus, Flow, Mode, StepRun, StepSpec};
    let (world, ends) = (World::new(Kind::Sqlite), Dial::default());
    let (endless, heard) = (
        |run: &mut StepRun<'_>| loop {
            run.check()?;
            sleep_ms(5)
        },
        ends.clone(),
    );
    let flow = Flow::new("own")
        .param("day", "{{ today }}")
        .step(
            StepSpec::sql(
                "fill",
                &world.source.url,
                ["INSERT INTO send_request VALUES (1, '', :day)"],
            )
            .mode(Mode::Async),
        )
        .step(
            StepSpec::new("wait", endless)
                .timeout(std::time::Duration::from_secs(1))
                .retries(1),
        )
        .listener(move |_| _ = heard.add(1));
    let config = pitcher::Config::load(world.path("pitcher.toml")).unwrap();
    let program = pitcher::Pitcher::new(config)
        .with_broker(Forgetful::default())
        .with_flow(flow)
        .unwrap();
    let summary = std::thread::scope(|scope| {
        scope.spawn(|| program.work());
        let summary = program.run_job_to_its_end("own", &Default::default());
        program.stop().request();
        summary.unwrap()
    });
    assert_eq!(
        (summary.executions[0].1, world.waiting(), ends.get()),
        (BatchStatus::Failed, 1, 3)
    );
    assert_has(
        &summary.error.unwrap().to_string(),
        &["wait: it took longer than its timeout"],
    );
}

#[test]
fn a_process_runs_sixteen_steps_at_a_time() {
    let (world, mode) = (World::new(Kind::Sqlite), "mode = 'detached'");
    let url = world.gateway.url();
    let steps: Vec<_> = (0..20)
        .map(|n| format!("{{ name = 's{n}', {mode}, http = {{ url = '{url}' }} }}"))
        .collect();
    flow_is(&world, &steps);
    let gate = world.gateway.stall();
    let mut run = world.spawn("run-job flow");
    world.gateway.await_count(16);
    // Steps that wait show no sign of it, so a seventeenth is given time to start.
    sleep_ms(300);
    assert_eq!(world.gateway.count(), 16);
    gate.set(1);
    run.exits(0);
    assert_eq!(world.gateway.count(), 20);
}
