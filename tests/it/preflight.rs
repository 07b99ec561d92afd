//! `check` and start-up try what a run will do with its databases, and their errors are read
//! rightly.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use crate::support::*;

on_servers!(
    a_missing_grant_is_found_before_anything_is_sent,
    the_documented_grants_are_enough_and_select_is_enough_to_look,
    a_grant_that_is_taken_away_stops_the_sending,
    a_demoted_primary_is_not_read_and_is_waited_for,
    a_lock_time_out_is_an_outage_and_errors_hide_values_in_any_language,
    a_refused_login_is_not_waited_for,
    an_altered_table_does_not_fail_a_daemon,
);
on_every_database!(
    an_error_that_only_sounds_like_an_outage_holds_one_row,
    a_triggers_own_error_does_not_quote_the_row,
    malformed_json_rejects_only_its_row,
    a_missing_table_of_the_repository_is_found,
);

/// A user of its own for the repository, which has its tables already.
struct User<'a> {
    world: &'a World,
    name: String,
}

impl<'a> User<'a> {
    fn of(world: &'a World) -> Self {
        world.run("run-job pitch", 0);
        let (url, kind) = (&world.repository.url, world.repository.kind);
        let name = url.rsplit('/').next().unwrap().to_owned();
        world.repository.run(&format!(
            "CREATE USER {name}{}",
            kind.pick("", "", "@'127.0.0.1'")
        ));
        let url = url.replace(
            kind.pick("", "//postgres@", "//root@"),
            &format!("//{name}@"),
        );
        world.set("repository", &format!("url = '{url}'\nmigrate = false"));
        Self {
            world,
            name: name + kind.pick("", "", "@'127.0.0.1'"),
        }
    }

    /// Returns the repository's tables and sequences, spelled as its scripts spell them.
    fn objects(&self) -> Vec<String> {
        let script = self
            .world
            .run(&format!("schema {}", self.world.repository.kind.name()), 0);
        let creations = script
            .lines()
            .filter(|line| line.starts_with("CREATE TABLE") || line.starts_with("CREATE SEQUENCE"));
        creations
            .map(|line| line.split_whitespace().nth(5).unwrap().to_owned())
            .collect()
    }

    fn grant(&self, privileges: &str, object: &str) {
        self.world
            .repository
            .run(&format!("GRANT {privileges} ON {object} TO {}", self.name));
    }

    fn revoke(&self, privileges: &str, object: &str) {
        self.world.repository.run(&format!(
            "REVOKE {privileges} ON {object} FROM {}",
            self.name
        ));
    }

    fn counter_privilege(&self) -> &'static str {
        match self.world.repository.kind {
            Kind::Postgres => "USAGE",
            Kind::Mariadb => "INSERT",
            _ => "UPDATE",
        }
    }

    fn with_documented_grants(self) -> Self {
        for object in self.objects() {
            let privileges = match object.as_str() {
                "pitcher_schema" => "SELECT".to_owned(),
                counter if counter.ends_with("_SEQ") => {
                    format!("SELECT, {}", self.counter_privilege())
                }
                _ => "SELECT, INSERT, UPDATE, DELETE".to_owned(),
            };
            self.grant(&privileges, &object);
        }
        self
    }
}

fn world_on(kind: Kind, server: &Server) -> World {
    let source = Db::create_on(kind, &server.url());
    let repository = source.another();
    World::of(source, repository, tempfile::tempdir().unwrap())
}

/// Checks that each command that would send exits with `code` and says `expected`, and that nothing
/// is sent.
#[track_caller]
fn assert_refused(world: &World, code: i32, expected: &[&str]) {
    for command in ["check", "run-job pitch", "serve"] {
        assert_has(&world.run(command, code), expected);
    }
    assert_eq!(world.gateway.count(), 0);
}

fn a_missing_grant_is_found_before_anything_is_sent(kind: Kind) {
    let world = World::new(kind);
    let user = User::of(&world).with_documented_grants();
    world.insert(1..=3);
    user.revoke("INSERT", "pitcher_journal");
    assert_refused(&world, 2, &["INSERT ON pitcher_journal"]);
    world.set(
        "broker",
        &format!("url = '{}'", std::env::var("PITCHER_TEST_REDIS").unwrap()),
    );
    assert_has(&world.run("worker", 2), &["INSERT ON pitcher_journal"]);
    user.grant("INSERT", "pitcher_journal");

    user.revoke("UPDATE, DELETE", "pitcher_brake");
    user.revoke(user.counter_privilege(), "BATCH_STEP_EXECUTION_SEQ");
    assert_refused(
        &world,
        2,
        &[
            "UPDATE, DELETE ON pitcher_brake",
            "ON BATCH_STEP_EXECUTION_SEQ",
        ],
    );

    // This notices a table that a later migration adds and the check leaves out.
    let mut tables = user.objects();
    tables.retain(|table| !table.ends_with("_SEQ") && table != "pitcher_schema");
    tables.iter().for_each(|table| user.revoke("INSERT", table));
    let report = world.run("check", 2);
    tables
        .iter()
        .for_each(|table| assert_has(&report, &[&format!("ON {table};")]));
}

fn the_documented_grants_are_enough_and_select_is_enough_to_look(kind: Kind) {
    let world = World::new(kind);
    let user = User::of(&world).with_documented_grants();
    world.insert(1..=3);
    world.run("check", 0);
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=3);
    for object in user
        .objects()
        .iter()
        .filter(|object| *object != "pitcher_schema")
    {
        let is_counter = object.ends_with("_SEQ");
        user.revoke(
            if is_counter {
                user.counter_privilege()
            } else {
                "INSERT, UPDATE, DELETE"
            },
            object,
        );
    }
    for command in ["status", "messages --key 1", "executions", "show 1"] {
        assert_has(&world.run(command, 0), &["pitch"]);
    }
}

fn a_grant_that_is_taken_away_stops_the_sending(kind: Kind) {
    let world = World::new(kind);
    let user = User::of(&world).with_documented_grants();
    let daemon = world.serve();
    user.revoke("INSERT", "pitcher_journal");
    world.insert(1..=1);
    daemon.await_log("Grant this user INSERT ON pitcher_journal");
    assert_eq!(world.gateway.count(), 0);
    user.grant("INSERT", "pitcher_journal");
    world.await_drained();
    world.assert_delivered(1..=1);
}

fn a_missing_table_of_the_repository_is_found(kind: Kind) {
    let world = World::new(kind);
    world.run("run-job pitch", 0);
    world.repository.run("DROP TABLE pitcher_lookup");
    world.insert(1..=1);
    assert_refused(&world, 2, &["pitcher_lookup"]);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn row_security_and_a_read_only_default_are_found() {
    let world = World::new(Kind::Postgres);
    let user = User::of(&world).with_documented_grants();
    world.insert(1..=3);
    world.repository.run(&format!(
        "ALTER USER {} SET default_transaction_read_only = on",
        user.name
    ));
    assert_refused(&world, 1, &["read-only", "default_transaction_read_only"]);
    world.run("status", 0);
    world
        .repository
        .run(&format!("ALTER USER {} RESET ALL", user.name));

    world
        .repository
        .run("ALTER TABLE pitcher_journal ENABLE ROW LEVEL SECURITY");
    assert_refused(&world, 2, &["row security", "pitcher_journal"]);
    world
        .repository
        .run("CREATE POLICY reads ON pitcher_journal FOR SELECT USING (true)");
    assert_refused(&world, 2, &["row security"]);
    world.repository.run(&format!(
        "CREATE POLICY everything ON pitcher_journal TO {} USING (true)",
        user.name
    ));
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=3);
}

#[test]
#[ignore = "needs MariaDB: run scripts/test"]
fn a_small_packet_limit_and_a_read_only_default_are_found() {
    let server = Server::database(Kind::Mariadb).started(&["--max-allowed-packet=1M"]);
    let world = world_on(Kind::Mariadb, &server);
    world.insert(1..=3);
    assert_refused(&world, 2, &["max_allowed_packet is 1048576", "16M"]);
    world
        .source
        .run("SET GLOBAL max_allowed_packet = 16777216, GLOBAL tx_read_only = 1");
    assert_has(&world.run("check", 1), &["Turn `tx_read_only` off"]);
    world.source.run("SET GLOBAL tx_read_only = 0");
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=3);
}

#[test]
fn a_sqlite_repository_that_cannot_be_written_is_found() {
    let world = World::new(Kind::Sqlite);
    world.run("run-job pitch", 0);
    world.insert(1..=1);
    let allow = |path: &std::path::Path, mode| {
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode)).unwrap();
    };
    allow(world.folder.path(), 0o777);
    allow(world.source.url["sqlite:".len()..].as_ref(), 0o666);
    allow(world.repository.url["sqlite:".len()..].as_ref(), 0o444);
    // Root may write to any file, and another user may not be able to reach the build's folder.
    let binary = world.path("pitcher");
    let copied = std::process::Command::new("cp")
        .arg(env!("CARGO_BIN_EXE_pitcher"))
        .arg(&binary)
        .status();
    assert!(copied.unwrap().success());
    let run = |arguments: &str, code| {
        let mut command = std::process::Command::new(&binary);
        command
            .args(arguments.split(' '))
            .current_dir(&world.folder)
            .env_remove("PITCHER_CONFIG");
        if nix::unistd::geteuid().is_root() {
            command.uid(65534).gid(65534);
        }
        world.start(command).exits(code)
    };
    for command in ["check", "run-job pitch"] {
        assert_has(&run(command, 2), &["Let this user write to the file"]);
    }
    run("status", 0);
    assert_eq!(world.gateway.count(), 0);
}

/// Starts a standby that applies each commit 300 ms late.
fn delayed_standby(primary: &Server) -> Server {
    Server::new("standby").started(&[
        &primary.port.to_string(),
        "--recovery_min_apply_delay=300ms",
    ])
}

#[test]
#[ignore = "needs PostgreSQL and Pgpool: run scripts/test"]
fn rows_are_read_only_from_the_primary_behind_pgpool() {
    const IGNORES_COMMENTS: &str = "allow_sql_comments = on";
    const IGNORES_WRITES: &str = "disable_load_balance_on_write = 'off'";
    let primary = Server::database(Kind::Postgres).started(&[]);
    let standby = delayed_standby(&primary);
    let behind_pgpool = |settings: &[&str]| {
        let world = world_on(Kind::Postgres, &primary);
        let replica = Db::at(Kind::Postgres, &world.source.url_at(standby.port));
        until("the standby has the table", || {
            replica.try_rows("SELECT 1 FROM send_request").is_ok()
        });
        let ports =
            [primary.port, standby.port, Server::unused_port()].map(|port| port.to_string());
        let pgpool = Server::new("pgpool")
            .started(&[&ports.each_ref().map(String::as_str), settings].concat());
        let url = world.source.url_at(pgpool.port);
        let answering_port = Db::at(Kind::Postgres, &url).rows("SELECT current_setting('port')");
        assert_eq!(answering_port, [standby.port.to_string()]);
        world.source_is(&format!("url = '{url}'"));
        world.set("repository", &format!("url = '{url}'"));
        (world, replica, pgpool)
    };
    for settings in [&[][..], &[IGNORES_COMMENTS], &[IGNORES_WRITES]] {
        let (world, replica, _pgpool) = behind_pgpool(settings);
        world.gateway_is("on_unknown = 'hold'");
        world.job_is("poll_interval = '100ms'");
        let mut daemon = world.serve();
        for round in 0..2 {
            // The rows wait at the gateway until the standby has them too.
            let release = world.gateway.stall();
            world.insert(round * 10 + 1..=round * 10 + 10);
            until("the standby has the rows", || replica.has("send_request"));
            release.set(1);
            until("the standby has lost the rows", || {
                !replica.has("send_request")
            });
        }
        world.await_drained();
        let log = daemon.stop();
        world.assert_delivered(1..=20);
        assert_no_trouble(&log);
    }
    let (world, _, _pgpool) = behind_pgpool(&[IGNORES_COMMENTS, IGNORES_WRITES]);
    assert_has(
        &world.run("run-job pitch", 1),
        &["sends reads to a standby", "allow_sql_comments"],
    );
}

#[test]
#[ignore = "needs PostgreSQL and PgBouncer: run scripts/test"]
fn a_pooler_that_is_pointed_at_a_standby_is_an_outage() {
    let primary = Server::database(Kind::Postgres).started(&[]);
    let world = world_on(Kind::Postgres, &primary);
    let standby = delayed_standby(&primary);
    let pooler = Server::new("pgbouncer").started(&[&primary.port.to_string()]);
    world.source_is(&format!("url = '{}'", world.source.url_at(pooler.port)));
    let daemon = world.serve();
    // A reload that interrupts one of PgBouncer's logins makes it pause, so the daemon connects
    // first.
    world.insert(1..=1);
    world.await_drained();
    let repoint = |from: &Server, to: &Server| {
        let file = pooler.folder.path().join("pgbouncer.ini");
        let text = std::fs::read_to_string(&file).unwrap();
        std::fs::write(
            file,
            text.replace(&format!("port={}", from.port), &format!("port={}", to.port)),
        )
        .unwrap();
        pooler.signal(Signal::SIGHUP);
    };
    repoint(&primary, &standby);
    daemon.await_log("read-only standby");
    world.insert(2..=3);
    repoint(&standby, &primary);
    world.await_drained();
    world.assert_delivered(1..=3);
}

fn a_demoted_primary_is_not_read_and_is_waited_for(kind: Kind) {
    let mut server = Server::database(kind).started(&[]);
    let source = Db::create_on(kind, &server.url());
    let folder = tempfile::tempdir().unwrap();
    let repository = Db::create_on(kind, &server.url());
    let world = World::of(source, repository, folder);
    world.insert(1..=300);
    world.gateway.delay(20);
    let mut daemon = world.serve();
    world.gateway.await_count(20);
    let signal_file = server.folder.path().join("data/standby.signal");
    match kind {
        Kind::Postgres => {
            server.crash();
            std::fs::write(&signal_file, "").unwrap();
            server.start();
        }
        Kind::Mysql => world.source.run("SET GLOBAL super_read_only = 1"),
        // MariaDB lets root write to a read-only server, so only new connections notice.
        _ => world.source.run("SET GLOBAL read_only = 1; KILL USER root"),
    }
    daemon.await_log("waiting for it");
    assert_has(
        &world.run("status", 1),
        &["repository", "must lead to the primary"],
    );
    world.set("repository", "url = 'sqlite:other.db'");
    for command in ["check", "run-job pitch"] {
        assert_has(
            &world.run(command, 1),
            &["source", "must lead to the primary"],
        );
    }
    let promote = kind.pick("", "SELECT pg_promote()", "SET GLOBAL read_only = 0");
    world.source.another().run(promote);
    world.await_drained();
    daemon.stop();
    world.assert_delivered(1..=300);
    assert!(
        world
            .executions()
            .iter()
            .all(|status| status == "COMPLETED")
    );
}

fn a_lock_time_out_is_an_outage_and_errors_hide_values_in_any_language(kind: Kind) {
    let options = kind.pick(
        &[][..],
        &["--lock_timeout=200ms"],
        &["--lc-messages=ko_KR", "--innodb-lock-wait-timeout=1"],
    );
    let server = Server::database(kind).started(options);
    let world = world_on(kind, &server);
    world
        .source
        .run("CREATE TABLE log (phone VARCHAR(20), n INT, CONSTRAINT one_for_each UNIQUE (phone))");
    world
        .source
        .run("INSERT INTO log VALUES ('01000000001', 0)");
    world.insert(1..=1);
    world.source_is("on_result = 'INSERT INTO log VALUES (:phone, 0)'");
    let duplicate = world.run("run-job pitch", 1);
    assert_has(&duplicate, &["one_for_each"]);
    let as_number = kind.pick("", "CAST(msg AS INT)", "msg");
    world.source_is(&format!(
        "on_result = 'INSERT INTO log SELECT NULL, {as_number} FROM send_request WHERE id = :id'"
    ));
    let bad_value = world.run("run-job pitch", 1);
    assert_has(
        &bad_value,
        &["bad value", "integer", kind.pick("", "", "for column")],
    );
    let stored = world
        .repository
        .rows("SELECT EXIT_MESSAGE FROM BATCH_JOB_EXECUTION")
        .concat();
    for text in [duplicate, bad_value, stored] {
        assert!(
            !text.contains("01000000001") && !text.contains("code 1"),
            "{text}"
        );
    }

    world.source_is("on_result = 'UPDATE log SET n = :id'");
    let application = world.source.another();
    application.run("BEGIN");
    application.rows("SELECT * FROM log FOR UPDATE");
    let failed = || {
        world
            .repository
            .count("BATCH_JOB_EXECUTION WHERE STATUS = 'FAILED'")
    };
    let (failed_before, daemon) = (failed(), world.spawn("serve"));
    daemon.await_log("waiting for it");
    application.run("COMMIT");
    world.await_drained();
    world.assert_delivered(1..=1);
    assert_eq!(failed(), failed_before);
}

/// Runs `action` before each row of `send_request` is deleted, where `OLD.id` is 2.
fn before_deleting_row_2(world: &World, action: &str) {
    world.source.run(&world.source.kind.pick(
        format!("CREATE TRIGGER t BEFORE DELETE ON send_request WHEN OLD.id = 2 BEGIN {action}; END"),
        format!(
            "CREATE FUNCTION t() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {action}; RETURN OLD; END $$; \
             CREATE TRIGGER t BEFORE DELETE ON send_request FOR EACH ROW WHEN (OLD.id = 2) EXECUTE FUNCTION t()"
        ),
        format!("CREATE TRIGGER t BEFORE DELETE ON send_request FOR EACH ROW IF OLD.id = 2 THEN {action}; END IF"),
    ));
}

fn an_error_that_only_sounds_like_an_outage_holds_one_row(kind: Kind) {
    let world = World::new(kind);
    world
        .source
        .run("CREATE TABLE log (id INT, connection_id INT NOT NULL)");
    before_deleting_row_2(&world, "INSERT INTO log (id) VALUES (OLD.id)");
    world.insert(1..=3);
    let log = world.run("run-job pitch", 1);
    assert_has(&log, &["row 2", "connection_id"]);
    assert!(!log.contains("waiting for it"), "{log}");
    assert_eq!(world.source.rows("SELECT id FROM send_request"), ["2"]);
    world.gateway.assert_once(1..=3);
}

fn a_triggers_own_error_does_not_quote_the_row(kind: Kind) {
    let world = World::new(kind);
    let raise = kind.pick(
        "SELECT RAISE(ABORT, 'database is locked for ' || OLD.phone || ' \"' || OLD.msg || '\"')",
        "RAISE 'database is locked for % \"%\"', OLD.phone, OLD.msg",
        "SET @text = CONCAT('database is locked for ', OLD.phone, ' \"', OLD.msg, '\"'); \
         SIGNAL SQLSTATE 'HY000' SET MESSAGE_TEXT = @text",
    );
    before_deleting_row_2(&world, raise);
    world.insert(1..=3);
    assert_has(
        &world.run("run-job pitch", 1),
        &["row 2", "database is locked for … …"],
    );
    assert_eq!(world.source.rows("SELECT id FROM send_request"), ["2"]);
}

fn malformed_json_rejects_only_its_row(kind: Kind) {
    let world = World::new(kind);
    let query = kind.pick(
        "SELECT value AS n FROM json_each(:msg)",
        "SELECT value AS n FROM json_array_elements_text(CAST(:msg AS json))",
        "SELECT n FROM JSON_TABLE(:msg, '$[*]' COLUMNS (n INT PATH '$')) AS t",
    );
    world.source_is(&format!("recipients = \"{query}\""));
    world
        .source
        .run("INSERT INTO send_request VALUES (1, '', '[1]'), (2, '', '[1, oops'), (3, '', '[3]')");
    world.run("run-job pitch", 0);
    assert_eq!(
        world.stored("source_key, status"),
        ["1|SENT", "2|REJECTED", "3|SENT"]
    );
    assert!(
        world
            .repository
            .has("pitcher_result WHERE response LIKE 'bad value%'")
    );
}

#[test]
fn a_table_that_vanishes_from_under_a_sqlite_query_rejects_no_row() {
    let world = World::new(Kind::Sqlite);
    world
        .source
        .run("CREATE TABLE device (n INT); INSERT INTO device VALUES (1)");
    world.source_is("recipients = 'SELECT n FROM device WHERE :id > 0'");
    let daemon = world.serve();
    world.insert(1..=1);
    world.await_drained();
    world.source.run("ALTER TABLE device RENAME TO away");
    world.insert(2..=2);
    daemon.await_log("no such table");
    world.source.run("ALTER TABLE away RENAME TO device");
    world.await_drained();
    world.assert_delivered(1..=2);
}

fn a_refused_login_is_not_waited_for(kind: Kind) {
    let world = World::new(kind);
    let user = User::of(&world).with_documented_grants();
    world.repository.run(&format!(
        "ALTER USER {} {}",
        user.name,
        kind.pick("", "NOLOGIN", "ACCOUNT LOCK")
    ));
    assert!(!world.run("serve", 1).contains("waiting for it"));
}

fn an_altered_table_does_not_fail_a_daemon(kind: Kind) {
    let world = World::new(kind);
    let mut daemon = world.serve();
    world.insert(1..=1);
    world.await_drained();
    world.source.run(&format!(
        "ALTER TABLE send_request {} VARCHAR(40)",
        kind.pick("", "ALTER phone TYPE", "MODIFY phone")
    ));
    world.insert(2..=2);
    world.await_drained();
    let log = daemon.stop();
    world.assert_delivered(1..=2);
    assert!(!log.contains("ERROR"), "{log}");
}
