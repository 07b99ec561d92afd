//! Mistakes in a job of steps or in its parameters, found before any step runs.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::flows::{flow_is, step, touch, trace};
use crate::support::*;

on_every_database!(
    check_names_sql_that_would_fail,
    check_passes_good_sql_and_runs_none_of_it,
    a_table_that_an_earlier_step_may_create_is_a_warning,
    a_day_in_another_type_is_not_run_twice,
);

const PARAMS: &str = "params = { day = '{{ yesterday }}' }";

fn world_with_params(kind: Kind) -> World {
    let world = World::new(kind);
    world.set("jobs.flow", PARAMS);
    world
}

fn sql(world: &World, name: &str, statements: &[&str]) -> String {
    format!(
        "{{ name = '{name}', url = '{}', sql = {statements:?} }}",
        world.source.url
    )
}

fn command(name: &str, arguments: &[&str]) -> String {
    format!("{{ name = '{name}', command = {arguments:?} }}")
}

fn script(world: &World, name: &str, text: &str, mode: u32) {
    fs::write(world.path(name), text).unwrap();
    fs::set_permissions(world.path(name), fs::Permissions::from_mode(mode)).unwrap();
}

/// Runs `check`, and returns the lines that start with `mark`.
#[track_caller]
fn check(world: &World, code: i32, mark: &str) -> String {
    Vec::from_iter(
        world
            .run("check", code)
            .lines()
            .filter(|line| line.starts_with(mark)),
    )
    .join("\n")
}

fn check_names_sql_that_would_fail(kind: Kind) {
    let world = world_with_params(kind);
    let mut wrong = vec![
        ("SELEC 1", "SELEC"),
        ("CREATE TABEL t (id INT)", "TABEL"),
        ("SELECT * FROM paymnt WHERE day = :day", "paymnt"),
        ("/* Tidy up. */ DELETE FROM paymnt", "paymnt"),
        ("INSERT INTO paymnt VALUES (1)", "paymnt"),
        ("UPDATE send_request SET phnoe = :day", "phnoe"),
        (
            "DELETE FROM send_request WHERE msg = :dya",
            "no parameter `dya`. Did you mean `day`?",
        ),
    ];
    if kind != Kind::Sqlite {
        wrong.push(("TRUNCATE TABLE paymnt", "paymnt"));
    }
    if kind == Kind::Postgres {
        wrong.push((
            "DELETE FROM send_request WHERE current_date = :day",
            "date = text",
        ));
    }
    for (statement, cause) in wrong {
        flow_is(
            &world,
            &[sql(&world, "a", &["DELETE FROM send_request", statement])],
        );
        assert_has(
            &check(&world, 2, "FAIL"),
            &["flow: pitcher.toml, line", "steps.0", cause],
        );
    }
}

fn check_passes_good_sql_and_runs_none_of_it(kind: Kind) {
    let world = world_with_params(kind);
    world.insert(1..=3);
    let statements = [
        "UPDATE send_request SET msg = :day WHERE phone <> ':not?';",
        "-- Start again.\nDELETE FROM send_request",
        "INSERT INTO send_request (id, msg) VALUES (9, :day)",
        kind.pick(
            "PRAGMA user_version = 7",
            "TRUNCATE send_request",
            "TRUNCATE TABLE send_request",
        ),
        "CREATE TABLE made (id INT)",
        "COMMIT",
        "DROP TABLE send_request",
    ];
    let own = "{ name = 'own', sql = 'SELECT COUNT(*) FROM pitcher_result' }".to_owned();
    flow_is(&world, &[own, sql(&world, "a", &statements)]);
    assert_has(&check(&world, 0, "ok"), &["flow: its 2 step(s) can start"]);

    flow_is(
        &world,
        &[sql(
            &world,
            "a",
            &["SELECT 1; COMMIT; DELETE FROM send_request"],
        )],
    );
    world.run("check", kind.pick(0, 2, 2));
    assert_eq!(
        world
            .source
            .rows("SELECT msg FROM send_request ORDER BY id"),
        ["code 1", "code 2", "code 3"]
    );
    assert!(world.source.try_rows("SELECT 1 FROM made").is_err());
    assert_eq!(world.executions(), [""; 0]);
}

fn a_table_that_an_earlier_step_may_create_is_a_warning(kind: Kind) {
    let world = world_with_params(kind);
    let (create, fill) = (
        "CREATE TABLE staging (id INT)",
        "INSERT INTO staging VALUES (1)",
    );
    for (steps, excuse) in [
        (
            vec![sql(&world, "a", &[create, fill])],
            "an earlier statement",
        ),
        (
            vec![sql(&world, "a", &[create]), sql(&world, "b", &[fill])],
            "step `a`",
        ),
        (
            vec![step("a", "", ""), sql(&world, "b", &[fill])],
            "step `a`",
        ),
    ] {
        flow_is(&world, &steps);
        assert_has(&check(&world, 0, "warn"), &["staging", excuse]);
    }
    for (steps, cause) in [
        (
            [sql(&world, "a", &[fill]), sql(&world, "b", &[create])],
            "staging",
        ),
        (
            [
                sql(&world, "a", &[create]),
                sql(&world, "b", &["INSERT INTO stagign VALUES (1)"]),
            ],
            "stagign",
        ),
        ([step("a", "", ""), sql(&world, "b", &["SELEC 1"])], "SELEC"),
    ] {
        flow_is(&world, &steps);
        assert_has(&check(&world, 2, "FAIL"), &[cause]);
    }
    assert_eq!(trace(&world), "");
}

#[test]
fn check_names_a_command_that_cannot_start() {
    let world = world_with_params(Kind::Sqlite);
    script(&world, "good.sh", "#!/bin/sh\necho ran >>trace\n", 0o755);
    script(&world, "plain.sh", "#!/bin/sh\n", 0o644);
    script(&world, "windows.sh", "#!/bin/sh\r\n", 0o755);
    script(&world, "foreign.sh", "#!/no/such/shell -e\n", 0o755);
    for (arguments, cause) in [
        (
            &["./export.sh", "{{ day }}"][..],
            "`./export.sh` does not exist",
        ),
        (&["./{{ day[:2] }}.sh"], "`./20.sh` does not exist"),
        (&["sh", "export.sh"], "`export.sh` does not exist"),
        (&["./plain.sh"], "chmod +x"),
        (&["./windows.sh"], "Windows line ends"),
        (&["./foreign.sh"], "needs /no/such/shell"),
        (&["good.sh"], "Write ./good.sh"),
        (&["./good.sh", "{{ typo }}"], "no parameter `typo`"),
        (&["./good.sh", "{{ day + 1 }}"], "a template fails"),
    ] {
        flow_is(&world, &[command("a", arguments)]);
        assert_has(&check(&world, 2, "FAIL"), &[cause]);
    }
    flow_is(
        &world,
        &[
            command("a", &["./good.sh", "{{ row }}"]),
            command("b", &["sh", "plain.sh"]),
        ],
    );
    assert_has(&check(&world, 0, "ok"), &["its 2 step(s) can start"]);
    flow_is(
        &world,
        &[command("a", &["./good.sh"]), command("b", &["./built.sh"])],
    );
    assert_has(
        &check(&world, 0, "warn"),
        &["`./built.sh` does not exist", "step `a` creates it"],
    );
    assert_eq!(trace(&world), "");
}

#[test]
fn check_names_every_listener_that_cannot_start() {
    let world = World::new(Kind::Sqlite);
    flow_is(
        &world,
        &[step("a", "", "on_finish = { command = ['./step.sh'] }")],
    );
    world.set("jobs.flow", "on_failure = { command = ['./job.sh'] }");
    world.job_is("on_failure = { command = ['./relay.sh'] }");
    assert_has(
        &check(&world, 2, "FAIL"),
        &[
            "steps.0.on_finish: `./step.sh`",
            "flow.on_failure: `./job.sh`",
            "pitch.on_failure: `./relay.sh`",
        ],
    );
}

#[test]
fn check_names_a_server_that_takes_no_connection_and_sends_nothing_to_one_that_does() {
    let world = World::new(Kind::Sqlite);
    let closed = format!("127.0.0.1:{}", Server::unused_port());
    let secret = format!("whsec_{}", "A".repeat(32));
    for unreachable in [
        format!("http = {{ url = 'http://{closed}/close' }}"),
        format!("sql = 'SELECT 1', url = 'postgres://app@{closed}/app'"),
        format!("sql = 'SELECT 1', url = 'mysql://app@{closed}/app'"),
        format!(
            "job = 'pitch', on_failure = {{ webhook = 'http://{closed}', secret = '{secret}' }}"
        ),
    ] {
        flow_is(&world, &[format!("{{ name = 'a', {unreachable} }}")]);
        assert_has(&check(&world, 1, "FAIL"), &["steps.0", &closed]);
    }
    flow_is(
        &world,
        &["{ name = 'a', sql = 'SELECT 1', url = 'sqlite:gone.db' }".to_owned()],
    );
    assert_has(&check(&world, 2, "FAIL"), &["gone.db does not exist"]);
    flow_is(
        &world,
        &[format!(
            "{{ name = 'a', http = {{ url = '{}' }} }}",
            world.gateway.url()
        )],
    );
    world.run("check", 0);
    assert_eq!(
        (world.gateway.count(), world.path("gone.db").exists()),
        (0, false)
    );
}

#[test]
fn check_says_which_names_the_command_line_must_give() {
    let world = World::new(Kind::Sqlite);
    let delete = sql(
        &world,
        "b",
        &["DELETE FROM send_request WHERE id = :id AND msg = :day"],
    );
    flow_is(&world, &[command("a", &["./{{ day }}.sh"]), delete]);
    assert_has(
        &check(&world, 0, "warn"),
        &["run-job flow day=VALUE id=VALUE"],
    );
}

#[test]
fn a_sub_job_is_checked_with_the_parameters_that_it_inherits() {
    let world = world_with_params(Kind::Sqlite);
    flow_is(
        &world,
        &[
            step("a", "", ""),
            "{ name = 'b', job = 'child' }".to_owned(),
        ],
    );
    world.set("jobs.child", "params = { region = 'north' }");
    let child_uses = |text| {
        world.set(
            "jobs.child",
            &format!("steps = [{}]", command("c", &["echo", text])),
        )
    };
    child_uses("{{ day }} {{ region }} {{ parent }}");
    assert_eq!(check(&world, 0, "warn"), "");
    world.run("run-job flow region=south", 0);

    child_uses("{{ dya }}");
    assert_has(&check(&world, 2, "FAIL"), &["jobs.child.steps.0", "`dya`"]);
    assert_has(&world.run("run-job flow", 2), &["`dya`"]);
    assert_eq!(trace(&world), "a");
}

#[test]
fn serve_finds_at_start_up_what_would_fail_every_fire() {
    let world = World::new(Kind::Sqlite);
    world.insert(1..=1);
    world.set("jobs.flow", "schedule = '0 0 29 2 *'");
    flow_is(&world, &[command("a", &["echo", "{{ day }}"])]);
    assert_has(&world.run("serve", 2), &["no parameter `day`", "`params`"]);
    assert_has(&check(&world, 2, "FAIL"), &["no parameter `day`"]);
    assert_eq!(world.waiting(), 1);

    flow_is(
        &world,
        &[
            command("a", &["./export.sh", "{{ scheduled_at }}"]),
            sql(&world, "b", &["SELEC 1"]),
        ],
    );
    let mut daemon = world.serve();
    daemon.await_log("`./export.sh` does not exist");
    daemon.await_log("SELEC");
    world.await_drained();
    daemon.stop();
}

#[test]
fn a_misspelt_parameter_does_not_run_the_default_day() {
    let world = world_with_params(Kind::Sqlite);
    flow_is(&world, &[step("{{ day }}", "", "")]);
    assert_has(
        &world.run("run-job flow dya=2025-01-15", 2),
        &["no parameter `dya`. Did you mean `day`?"],
    );
    assert_has(
        &world.run("run-job flow day=2025-01-15 again=1", 2),
        &["`again`", "run.id=2"],
    );
    assert_eq!(trace(&world), "");

    world.run("run-job flow day=2025-01-15 note=first,string,false", 0);
    world.run("run-job flow day=2025-01-15 run.id=2", 0);
    assert_eq!(trace(&world), "2025-01-15 2025-01-15");

    // A request with no `body` sends every parameter, so it has a use for any name.
    flow_is(
        &world,
        &[format!(
            "{{ name = 'a', http = {{ url = '{}' }} }}",
            world.gateway.url()
        )],
    );
    world.run("run-job flow dya=2025-01-16", 2);
    world.run("run-job flow region=north", 0);
    assert_eq!(world.gateway.requests()[0].json()["region"], "north");
}

#[test]
fn an_instance_is_restarted_with_a_parameter_that_is_no_longer_used() {
    let world = world_with_params(Kind::Sqlite);
    flow_is(&world, &[step("{{ region }}", "false", "")]);
    world.run("run-job flow day=1 region=north", 1);
    flow_is(&world, &[step("all", "", "")]);
    world.run("run-job flow day=1 region=south", 2);
    world.run("run-job flow day=1 region=north", 0);
    assert_eq!(world.repository.count("BATCH_JOB_INSTANCE"), 1);
}

fn a_day_in_another_type_is_not_run_twice(kind: Kind) {
    let world = world_with_params(kind);
    flow_is(&world, &[step("a", "", ""), step("b", "[ -e go ]", "")]);
    world.run("run-job flow day=2025-01-15", 1);
    touch(&world, "go");
    world.run("run-job flow day=2025-01-15,date", 0);
    world.run("run-job flow day=2025-01-16,date", 0);
    for day in ["2025-01-15", "2025-01-15,date", "2025-01-16"] {
        world.run(&format!("run-job flow day={day}"), 3);
    }
    assert_eq!(trace(&world), "a b b a b");
}
