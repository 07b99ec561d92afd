//! Tables that are shared, inherited or without transactions.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use crate::support::*;

on_every_database!(
    overlapping_jobs_send_each_row_once,
    overlapping_jobs_are_found_under_any_spelling_of_the_table,
    a_row_that_an_earlier_job_marked_is_not_sent_again,
    a_later_job_may_ask_for_the_rows_that_an_earlier_one_marked,
    tables_of_one_name_in_two_databases_are_not_confused,
    jobs_that_mark_different_columns_share_rows,
    a_column_that_the_database_updates_is_no_edit,
    an_ordered_job_needs_a_key_that_follows_time,
);
on_servers!(
    a_partitioned_table_is_drained,
    a_job_starts_while_the_database_of_another_is_away
);

/// Makes a test for MariaDB and one for MySQL of each function that takes a `Kind`.
macro_rules! on_mysql_servers {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            #[ignore = "needs MariaDB: run scripts/test"]
            fn mariadb() {
                super::$test(crate::support::Kind::Mariadb);
            }
            #[test]
            #[ignore = "needs MySQL: run scripts/test"]
            fn mysql() {
                super::$test(crate::support::Kind::Mysql);
            }
        }
    )*};
}
on_mysql_servers!(
    a_merge_table_is_refused,
    without_transactions_only_the_failing_row_is_held,
    without_transactions_a_mark_that_leaves_the_row_waiting_does_not_resend_it,
);

/// Rows 1 and 2 are codes, and rows 3 and 4 are adverts.
fn world_with_kinds(kind: Kind) -> World {
    let world = World::new(kind);
    world.source.run(
        "CREATE TABLE outbox (id INT PRIMARY KEY, st INT, kind VARCHAR(9)); \
         INSERT INTO outbox VALUES (1, 0, 'OTP'), (2, 0, 'OTP'), (3, 0, 'AD'), (4, 0, 'AD')",
    );
    world.source_is("table = 'outbox'");
    world
}

/// Adds the job `later` on `outbox`, and returns its own gateway.
fn add_later_job(world: &World, source: &str) -> Gateway {
    let gateway = world.add_gateway("second");
    world.set("jobs.later", "gateway = 'second'\npoll_interval = '50ms'");
    world.set(
        "jobs.later.source",
        &format!("url = '{}'\ntable = 'outbox'\n{source}", world.source.url),
    );
    gateway
}

fn overlapping_jobs_send_each_row_once(kind: Kind) {
    let world = world_with_kinds(kind);
    world.source_is("where = \"st = 0 AND kind = 'OTP'\"");
    let second = add_later_job(&world, "where = 'st = 0'");
    let gate = world.gateway.stall();
    let _daemon = world.serve();
    world.gateway.await_count(2);
    until("the adverts are gone", || {
        !world.source.has("outbox WHERE kind = 'AD'")
    });
    gate.set(1);
    until("the codes are gone", || world.source.count("outbox") == 0);
    world.gateway.assert_once(1..=2);
    second.assert_once(3..=4);
    assert_has(
        &world.run("check", 0),
        &["warn  later: its rows overlap with those of job `pitch`"],
    );
    assert_has(&world.run("status --check", 1), &["overlap"]);

    world.set("jobs.later.source", "where = \"st = 0 AND kind <> 'OTP'\"");
    assert!(!world.run("check", 0).contains("overlap"));
}

#[test]
fn the_job_with_the_narrower_where_gets_its_rows_wherever_it_stands() {
    let world = world_with_kinds(Kind::Sqlite);
    world.source_is("where = 'st = 0'");
    let second = add_later_job(&world, "where = \"st = 0 AND kind = 'OTP'\"");
    assert_has(
        &world.run("run-job pitch", 0),
        &["WARN  pitch: its rows overlap with those of job `later`"],
    );
    world.run("run-job later", 0);
    second.assert_once(1..=2);
    world.gateway.assert_once(3..=4);
}

fn overlapping_jobs_are_found_under_any_spelling_of_the_table(kind: Kind) {
    let world = world_with_kinds(kind);
    world.source_is("where = 'id < 3'");
    let second = add_later_job(&world, "where = 'id > 1'");
    let name = world.source.url.rsplit('/').next().unwrap();
    if kind == Kind::Sqlite {
        std::os::unix::fs::symlink(world.path(name), world.path("link.db")).unwrap();
    }
    let by_name = world.source.url.replace("127.0.0.1", "localhost");
    let url = kind.pick("sqlite:link.db", &by_name, &by_name);
    let table = format!("{}.OUTBOX", kind.pick("main", "public", name));
    world.set(
        "jobs.later.source",
        &format!("url = '{url}'\ntable = '{table}'"),
    );
    assert_has(
        &world.run("check", 0),
        &["overlap with those of job `pitch`"],
    );
    world.run("run-job later", 0);
    second.assert_once(3..=4);

    world.set("jobs.later.source", "where = 'id < 3'");
    assert_has(
        &world.run("run-job later", 2),
        &["job `pitch` reads the same rows"],
    );
}

fn a_row_that_an_earlier_job_marked_is_not_sent_again(kind: Kind) {
    for filter in ["kind = 'OTP'", "st = 0 AND kind = 'OTP'"] {
        let world = world_with_kinds(kind);
        world.source_is(&format!("where = \"{filter}\"\nmark = {{ st = 1 }}"));
        let second = add_later_job(&world, "mark = { st = 2 }");
        ["pitch", "later", "pitch"]
            .iter()
            .for_each(|job| _ = world.run(&format!("run-job {job}"), 0));
        world.gateway.assert_once(1..=2);
        second.assert_once(3..=4);
    }
}

fn a_later_job_may_ask_for_the_rows_that_an_earlier_one_marked(kind: Kind) {
    let world = world_with_kinds(kind);
    world.source_is("mark = { st = 1 }");
    let second = add_later_job(&world, "where = 'st = 1'");
    assert!(!world.run("check", 0).contains("overlap"));
    ["later", "pitch", "later"]
        .iter()
        .for_each(|job| _ = world.run(&format!("run-job {job}"), 0));
    world.gateway.assert_once(1..=4);
    second.assert_once(1..=4);
}

fn tables_of_one_name_in_two_databases_are_not_confused(kind: Kind) {
    let (world, other) = (world_with_kinds(kind), world_with_kinds(kind));
    let second = add_later_job(&world, &format!("url = '{}'", other.source.url));
    world.run("run-job later", 0);
    second.assert_once(1..=4);
}

fn a_job_starts_while_the_database_of_another_is_away(kind: Kind) {
    let world = world_with_kinds(kind);
    let second = add_later_job(&world, "");
    world.source_is(&format!(
        "url = '{}'",
        world.source.url_at(Server::unused_port())
    ));
    world.run("run-job later", 0);
    second.assert_once(1..=4);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn an_overlap_is_found_once_the_other_jobs_url_answers() {
    let world = world_with_kinds(Kind::Postgres);
    let proxy = Proxy::start(world.source.port());
    proxy.set(Mode::Swallow);
    world.source_is(&format!(
        "url = '{}'\nwhere = 'id = 5'",
        world.source.url_at(proxy.port)
    ));
    let second = add_later_job(&world, "");
    let gate = world.gateway.stall();
    let daemon = world.serve();
    second.await_count(4);
    proxy.set(Mode::Pass);
    daemon.await_log("now knows which rows are job `pitch`'s");
    world.source.run("INSERT INTO outbox (id) VALUES (5), (6)");
    until("the later job is done", || {
        world.source.count("outbox WHERE id <> 5") == 0
    });
    gate.set(1);
    until("the table is drained", || world.source.count("outbox") == 0);
    world.gateway.assert_once([5]);
    second.assert_once([1, 2, 3, 4, 6]);
}

/// Gives `outbox` a time and a count that the database sets at each update, and a column made from
/// the count.
fn add_automatic_columns(world: &World) {
    let add = |column: &str| {
        world
            .source
            .run(&format!("ALTER TABLE outbox ADD {column}"))
    };
    let kind = world.source.kind;
    add(kind.pick(
        "changed TEXT",
        "changed timestamptz",
        "changed TIMESTAMP(6) NULL ON UPDATE CURRENT_TIMESTAMP(6)",
    ));
    add("edition INT DEFAULT 0");
    add(&format!(
        "twice INT GENERATED ALWAYS AS (edition * 2) {}",
        kind.pick("VIRTUAL", "STORED", "VIRTUAL")
    ));
    world.source.run(kind.pick(
        "CREATE TRIGGER stamp AFTER UPDATE ON outbox BEGIN \
         UPDATE outbox SET changed = CURRENT_TIMESTAMP, edition = edition + 1 WHERE id = NEW.id; END",
        "CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN \
         NEW.changed := now(); NEW.edition = OLD.edition + 1; NEW.kind := trim(NEW.kind); RETURN NEW; END $$; \
         CREATE TRIGGER stamp BEFORE UPDATE ON outbox FOR EACH ROW EXECUTE FUNCTION stamp()",
        "CREATE TRIGGER stamp BEFORE UPDATE ON outbox FOR EACH ROW \
         SET NEW.edition = OLD.edition + 1, NEW.kind = TRIM(NEW.kind)",
    ));
}

fn jobs_that_mark_different_columns_share_rows(kind: Kind) {
    let world = world_with_kinds(kind);
    for column in ["sms CHAR(1)", "push CHAR(1)", "last_id VARCHAR(40)"] {
        world
            .source
            .run(&format!("ALTER TABLE outbox ADD {column}"));
    }
    add_automatic_columns(&world);
    world.source_is("where = 'st = 0'\nmark = { sms = 'Y', last_id = '{{ message_id }}' }");
    let second = add_later_job(
        &world,
        "where = 'st = 0'\nmark = { push = 'Y', last_id = '{{ message_id }}' }",
    );
    let gates = [world.gateway.stall(), second.stall()];
    let _daemon = world.serve();
    world.gateway.await_count(4);
    second.await_count(4);
    gates[1].set(1);
    until("the later job has marked", || {
        world.source.count("outbox WHERE push = 'Y'") == 4
    });
    gates[0].set(1);
    until("the first job has marked", || {
        world.source.count("outbox WHERE sms = 'Y'") == 4
    });
    world.gateway.assert_once(1..=4);
    second.assert_once(1..=4);
    assert!(!world.run("check", 0).contains("overlap"));
}

fn a_column_that_the_database_updates_is_no_edit(kind: Kind) {
    let world = world_with_kinds(kind);
    add_automatic_columns(&world);
    let gate = world.gateway.stall();
    let mut run = world.spawn("run-job pitch");
    world.gateway.await_count(4);
    world
        .source
        .run("UPDATE outbox SET kind = CASE id WHEN 1 THEN 'edited' ELSE kind END");
    gate.set(1);
    run.exits(0);
    assert_eq!(world.source.rows("SELECT id FROM outbox"), ["1"]);
}

fn an_ordered_job_needs_a_key_that_follows_time(kind: Kind) {
    let world = World::new(kind);
    world.source.run(&format!(
        "CREATE TABLE event (code {} PRIMARY KEY, id INT, phone VARCHAR(9), made {} NOT NULL)",
        kind.pick("TEXT NOT NULL", "uuid", "CHAR(36)"),
        kind.pick("DATETIME", "timestamptz", "TIMESTAMP")
    ));
    for id in 1..=9 {
        let code = format!("{}0000000-0000-4000-8000-000000000000", id * 7 % 10);
        world.source.run(&format!(
            "INSERT INTO event VALUES ('{code}', {id}, '010', '2025-01-15 09:30:0{id}')"
        ));
    }
    world.job_is("ordered = 'phone'\nmax_queue_size = 4");
    world.source_is("table = 'event'\ncreated_at = 'made'");
    assert_has(
        &world.run("run-job pitch", 2),
        &["`created_at`", r#"key = ["made", "code"]"#],
    );
    world.source_is(r#"key = ["made", "code"]"#);
    world.run("run-job pitch", 0);
    assert_eq!(
        Vec::from_iter(world.gateway.requests().iter().map(Request::id)),
        Vec::from_iter(1..=9)
    );
}

const CHILDREN: &str = "CREATE TABLE parent (k INT PRIMARY KEY, id INT, done BOOLEAN); \
    CREATE TABLE a (PRIMARY KEY (k)) INHERITS (parent); CREATE TABLE b () INHERITS (a); \
    INSERT INTO parent VALUES (1, 1); INSERT INTO a VALUES (1, 2), (2, 3); INSERT INTO b VALUES (1, 4), (2, 5)";

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn inherited_rows_are_sent_once_each_when_the_key_tells_their_tables_apart() {
    for mark in ["", "mark = { done = true }"] {
        let world = World::new(Kind::Postgres);
        world.source.run(CHILDREN);
        world.job_is("max_queue_size = 2");
        world.source_is(&format!("table = 'parent'\n{mark}"));
        assert_has(
            &world.run("run-job pitch", 2),
            &["inherits from `parent`", r#"key = ["k", "tableoid"]"#],
        );
        world.source_is(r#"key = ["k", "tableoid"]"#);
        assert_has(
            &world.run("run-job pitch", 2),
            &["`b` inherits", "no unique index"],
        );
        world.source.run("ALTER TABLE b ADD PRIMARY KEY (k)");
        (0..2).for_each(|_| _ = world.run("run-job pitch", 0));
        world.gateway.assert_once(1..=5);
        assert!(!world.source.has("parent WHERE done IS NULL"));
        assert_eq!(
            world.gateway.requests()[0]
                .json()
                .as_object()
                .unwrap()
                .len(),
            3
        );
    }
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_child_table_that_appears_later_costs_no_row() {
    for mark in ["", "mark = { msg = 'done' }"] {
        let world = World::new(Kind::Postgres);
        world.source_is(mark);
        world.job_is("max_queue_size = 1");
        let daemon = world.serve();
        world.source.run(
            "CREATE TABLE child () INHERITS (send_request); \
             INSERT INTO send_request VALUES (1, 'a', ''); INSERT INTO child VALUES (1, 'b', '')",
        );
        daemon.await_log("names more than one row");
        assert_eq!(world.source.count("send_request WHERE msg = ''"), 2);
    }
}

fn a_partitioned_table_is_drained(kind: Kind) {
    let world = World::new(kind);
    let table =
        "CREATE TABLE t (k INT, part INT, id INT, PRIMARY KEY (k, part)) PARTITION BY LIST (part)";
    world.source.run(&format!(
        "{table} {}; INSERT INTO t VALUES (1, 1, 1), (1, 2, 2), (2, 2, 3)",
        kind.pick(
            "",
            "; CREATE TABLE a PARTITION OF t FOR VALUES IN (1); CREATE TABLE b PARTITION OF t FOR VALUES IN (2)",
            "(PARTITION a VALUES IN (1), PARTITION b VALUES IN (2))"
        )
    ));
    world.source_is("table = 't'");
    world.run("run-job pitch", 0);
    world.gateway.assert_once(1..=3);
    assert_eq!(world.source.count("t"), 0);
}

fn a_merge_table_is_refused(kind: Kind) {
    let world = World::new(kind);
    world.source.run(
        "CREATE TABLE a (id INT PRIMARY KEY) ENGINE = MyISAM; CREATE TABLE b LIKE a; \
         CREATE TABLE t (id INT PRIMARY KEY) ENGINE = MERGE UNION = (a, b)",
    );
    world.source_is("table = 't'");
    assert_has(
        &world.run("run-job pitch", 2),
        &["MERGE table", "a job of its own"],
    );
}

fn without_transactions_only_the_failing_row_is_held(kind: Kind) {
    let other = if kind == Kind::Mariadb {
        "Aria"
    } else {
        "MEMORY"
    };
    for (source, log) in [
        ("MyISAM", "MyISAM"),
        ("InnoDB", other),
        ("MyISAM", "InnoDB"),
    ] {
        for mark in ["", "mark = { msg = 'done', at = '{{ now }}' }"] {
            let world = World::new(kind);
            world.insert(1..=8);
            world.source.run(&format!(
                "SET sql_mode = ''; ALTER TABLE send_request ADD at DATETIME DEFAULT '0000-00-00', ENGINE = {source}; \
                 CREATE TABLE log (id INT, msg VARCHAR(9), CONSTRAINT not_five CHECK (id <> 5)) ENGINE = {log}"
            ));
            world.source_is(&format!(
                "on_result = 'INSERT INTO log SELECT id, msg FROM send_request WHERE id = :id'\n{mark}"
            ));
            let logged = || world.source.rows("SELECT id FROM log ORDER BY id").concat();
            for _ in 0..2 {
                assert_has(&world.run("run-job pitch", 1), &["1 row(s)", "row 5"]);
                assert_eq!(logged(), "1234678", "{source}, {log}, {mark}");
                assert_eq!(
                    world
                        .source
                        .rows("SELECT id FROM send_request WHERE msg <> 'done'"),
                    ["5"]
                );
            }
            world.source.run("ALTER TABLE log DROP CONSTRAINT not_five");
            world.run("run-job pitch", 0);
            assert_eq!(logged(), "12345678");
            assert_eq!(
                world.source.count("log WHERE msg = 'done'"),
                if mark.is_empty() { 0 } else { 8 }
            );
            world.gateway.assert_once(1..=8);
        }
    }
}

fn without_transactions_a_mark_that_leaves_the_row_waiting_does_not_resend_it(kind: Kind) {
    let world = World::new(kind);
    world.source.run("ALTER TABLE send_request ENGINE = MyISAM");
    world.source_is("where = 'id > 0'\nmark = { msg = '{{ now }}' }");
    world.insert(1..=2);
    (0..2).for_each(|_| assert_has(&world.run("run-job pitch", 1), &["still counts as waiting"]));
    world.gateway.assert_once(1..=2);
}

#[test]
#[ignore = "needs libfaketime: run scripts/test"]
fn next_months_missing_table_is_named_in_the_last_week() {
    let world = World::new(Kind::Sqlite);
    world.source.run("CREATE TABLE log_203012 (id INT)");
    world.source_is("on_result = 'INSERT INTO log_{{ month }} VALUES (:id)'");
    let folders = fs::read_dir("/usr/lib").unwrap();
    let mut libraries =
        folders.map(|entry| entry.unwrap().path().join("faketime/libfaketimeMT.so.1"));
    let library = libraries
        .find(|path| path.exists())
        .expect("libfaketime is installed");
    let run_on = |day: u32, arguments: &str| {
        let mut command = world.command(arguments);
        command
            .env("LD_PRELOAD", &library)
            .env("FAKETIME", format!("@2030-12-{day} 12:00:00"));
        command.envs([("FAKETIME_DONT_FAKE_MONOTONIC", "1"), ("TZ", "UTC")]);
        world.start(command).exits(0)
    };
    assert!(!run_on(24, "check").contains("log_2031"));
    assert_has(&run_on(25, "check"), &["warn", "next month's `log_203101`"]);
    assert_has(&run_on(31, "status --json"), &["next month's `log_203101`"]);
    world.source.run("CREATE TABLE log_203101 (id INT)");
    assert!(!run_on(31, "check").contains("log_2031"));
}

/// Returns a world on a MariaDB of its own, whose job logs in as a user who is no administrator.
fn world_on_own_mariadb(server: &Server) -> World {
    let folder = tempfile::tempdir().unwrap();
    let repository = Db::create(Kind::Sqlite, folder.path());
    let world = World::of(
        Db::create_on(Kind::Mariadb, &server.url()),
        repository,
        folder,
    );
    world
        .source
        .run("CREATE USER app@localhost; GRANT SELECT, INSERT, DELETE ON *.* TO app@localhost");
    world.source_is(&format!(
        "url = '{}'",
        world.source.url.replace("root@", "app@")
    ));
    world
}

#[test]
#[ignore = "needs MariaDB: run scripts/test"]
fn the_month_goes_by_the_servers_clock() {
    let server = Server::database(Kind::Mariadb).started(&[]);
    let world = world_on_own_mariadb(&server);
    world.source.run(
        "CREATE TABLE log_203002 (id INT); SET GLOBAL init_connect = 'SET timestamp = UNIX_TIMESTAMP(20300226)'",
    );
    world.source_is("on_result = 'REPLACE INTO log_{{ month }} VALUES (:id)'");
    assert_has(
        &world.run("check", 0),
        &["warn", "next month's `log_203003`"],
    );
}

#[test]
#[ignore = "needs MariaDB: run scripts/test"]
fn a_read_only_mariadb_is_named_before_anything_is_sent() {
    let server = Server::database(Kind::Mariadb).started(&["--read-only"]);
    let world = world_on_own_mariadb(&server);
    world.insert([1]);
    assert_read_only_is_named(&world);
    world.source.run("SET GLOBAL read_only = 0");
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=1);
}

fn assert_read_only_is_named(world: &World) {
    for command in ["check", "run-job pitch"] {
        assert_has(&world.run(command, 1), &["source", "is read-only"]);
    }
    assert_eq!(world.gateway.count(), 0);
}

/// Has the job log in as a new user with all grants on the table, and returns that user's name.
fn as_new_postgres_user(world: &World) -> &str {
    let user = world.source.url.rsplit('/').next().unwrap();
    world.source.run(&format!(
        "CREATE USER {user}; GRANT ALL ON send_request TO {user}"
    ));
    world.source_is(&format!(
        "url = '{}'",
        world.source.url.replace("postgres@", &format!("{user}@"))
    ));
    user
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_read_only_postgres_is_named_before_anything_is_sent() {
    let world = World::new(Kind::Postgres);
    world.insert([1]);
    let user = as_new_postgres_user(&world);
    world.source.run(&format!(
        "ALTER USER {user} SET default_transaction_read_only = on"
    ));
    assert_read_only_is_named(&world);
}

#[test]
fn a_read_only_sqlite_file_is_named_before_anything_is_sent() {
    let world = World::new(Kind::Sqlite);
    world.insert([1]);
    let set_mode = |path: &str, mode| {
        fs::set_permissions(world.path(path), fs::Permissions::from_mode(mode)).unwrap()
    };
    world.set("repository", "url = 'sqlite:pitcher.db'");
    set_mode(&world.source.url["sqlite:".len()..], 0o444);
    let mut command = world.command("run-job pitch");
    // Root may write to any file.
    if nix::unistd::geteuid().is_root() {
        set_mode(".", 0o777);
        fs::copy(command.get_program(), world.path("pitcher")).unwrap();
        command = std::process::Command::new(world.path("pitcher"));
        command
            .args(["run-job", "pitch"])
            .current_dir(&world.folder)
            .env_clear()
            .uid(65534);
    }
    assert_has(
        &world.start(command).exits(1),
        &["source.url", "is read-only"],
    );
    assert_eq!(world.gateway.count(), 0);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn row_security_that_hides_rows_is_named_before_they_are_sent() {
    for (verb, mark) in [("DELETE", ""), ("UPDATE", "mark = { msg = 'done' }")] {
        let world = World::new(Kind::Postgres);
        world.insert(1..=3);
        world.source_is(mark);
        let user = as_new_postgres_user(&world);
        let allow = |name: &str, rule: &str| {
            world
                .source
                .run(&format!("CREATE POLICY {name} ON send_request {rule}"))
        };
        world
            .source
            .run("ALTER TABLE send_request ENABLE ROW LEVEL SECURITY");
        allow("for_another", "TO postgres USING (true)");
        assert_has(&world.run("check", 2), &["no policy lets this user SELECT"]);
        allow("reads", "FOR SELECT USING (true)");
        assert_has(
            &world.run("run-job pitch", 2),
            &[&format!("no policy lets this user {verb}")],
        );
        allow("settles", &format!("FOR {verb} TO {user} USING (id > 1)"));
        allow(
            "limits",
            &format!("AS RESTRICTIVE FOR {verb} USING (id < 3)"),
        );
        let hidden = format!("hides some waiting rows from {verb}");
        assert_has(&world.run("check", 0), &["warn", &hidden]);
        assert_has(&world.run("run-job pitch", 1), &[&hidden]);
        world.gateway.assert_once([2]);
    }
}
