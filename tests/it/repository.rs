//! The tables, and sharing them.

use std::os::unix::fs::PermissionsExt;

use crate::support::*;

on_every_database!(
    the_tables_are_spring_batchs,
    r2_an_empty_poll_writes_no_history,
    r3_jobs_that_start_together_on_a_new_repository_all_succeed,
    the_tables_of_spring_batch_5_keep_their_keys_and_counter,
    only_old_finished_cycles_are_pruned_by_default,
    a_source_may_be_in_any_other_database,
    making_a_new_repository_is_logged_once,
);

fn the_tables_are_spring_batchs(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=2);
    world.run("run-job pitch", 0);
    let columns = |table: &str| {
        let query = kind.pick(
            format!("SELECT name FROM pragma_table_info('{table}')"),
            format!("SELECT upper(column_name) FROM information_schema.columns WHERE table_name = lower('{table}') ORDER BY ordinal_position"),
            format!("SELECT column_name FROM information_schema.columns WHERE table_name = '{table}' AND table_schema = DATABASE() ORDER BY ordinal_position"),
        );
        world.repository.rows(&query).join(" ")
    };
    let times = "CREATE_TIME START_TIME END_TIME STATUS";
    let exit = "EXIT_CODE EXIT_MESSAGE LAST_UPDATED";
    let counts = "COMMIT_COUNT READ_COUNT FILTER_COUNT WRITE_COUNT READ_SKIP_COUNT WRITE_SKIP_COUNT PROCESS_SKIP_COUNT ROLLBACK_COUNT";
    assert_eq!(
        columns("BATCH_JOB_INSTANCE"),
        "JOB_INSTANCE_ID VERSION JOB_NAME JOB_KEY"
    );
    assert_eq!(
        columns("BATCH_JOB_EXECUTION"),
        format!("JOB_EXECUTION_ID VERSION JOB_INSTANCE_ID {times} {exit}")
    );
    assert_eq!(
        columns("BATCH_JOB_EXECUTION_PARAMS"),
        "JOB_EXECUTION_ID PARAMETER_NAME PARAMETER_TYPE PARAMETER_VALUE IDENTIFYING"
    );
    assert_eq!(
        columns("BATCH_STEP_EXECUTION"),
        format!("STEP_EXECUTION_ID VERSION STEP_NAME JOB_EXECUTION_ID {times} {counts} {exit}")
    );
    assert_eq!(
        columns("BATCH_JOB_EXECUTION_CONTEXT"),
        "JOB_EXECUTION_ID SHORT_CONTEXT SERIALIZED_CONTEXT"
    );
    assert_eq!(
        columns("BATCH_STEP_EXECUTION_CONTEXT"),
        "STEP_EXECUTION_ID SHORT_CONTEXT SERIALIZED_CONTEXT"
    );
    let contexts = world
        .repository
        .rows("SELECT * FROM BATCH_STEP_EXECUTION_CONTEXT ORDER BY 1");
    assert_eq!(
        contexts,
        [
            r#"1|{"first_key":"1","last_key":"2"}|NULL"#,
            r#"2|{"gateway":"main","sent":2}|NULL"#
        ]
    );

    // Spring Batch takes an id like this, and the next cycle must not take the same.
    world.repository.run(kind.pick(
        "INSERT INTO BATCH_JOB_INSTANCE_SEQ VALUES (NULL)",
        "SELECT nextval('BATCH_JOB_INSTANCE_SEQ')",
        if kind == Kind::Mysql {
            "UPDATE BATCH_JOB_INSTANCE_SEQ SET ID = ID + 1"
        } else {
            "SELECT NEXT VALUE FOR BATCH_JOB_INSTANCE_SEQ"
        },
    ));
    let mut in_seoul = world.command("run-job pitch n=1");
    in_seoul.env("TZ", "Asia/Seoul");
    world.start(in_seoul).exits(0);
    let is_now = kind.pick(
        "typeof(START_TIME) = 'integer' AND abs(START_TIME / 1000 - unixepoch()) < 600",
        "abs(extract(epoch FROM START_TIME - (now() AT TIME ZONE 'Asia/Seoul'))) < 600",
        "abs(TIMESTAMPDIFF(SECOND, START_TIME, UTC_TIMESTAMP() + INTERVAL 9 HOUR)) < 600",
    );
    assert!(world.repository.has(&format!(
        "BATCH_JOB_EXECUTION WHERE JOB_INSTANCE_ID = 3 AND {is_now}"
    )));

    world
        .repository
        .run("UPDATE pitcher_schema SET version = 99");
    assert_has(&world.run("run-job pitch", 2), &["Upgrade pitcher"]);
}

#[test]
#[ignore = "needs MariaDB: run scripts/test"]
fn counters_may_be_tables_as_on_mysql() {
    let world = World::new(Kind::Mariadb);
    world
        .repository
        .run(include_str!("../../migrations/mysql/spring_batch.sql"));
    world
        .repository
        .run(include_str!("../../migrations/mysql/counters_mysql.sql"));
    world
        .repository
        .run("UPDATE BATCH_JOB_EXECUTION_SEQ SET ID = 41");
    world.insert(1..=2);
    world.run("run-job pitch", 0);
    assert_eq!(
        world
            .repository
            .rows("SELECT JOB_EXECUTION_ID, ID FROM BATCH_JOB_EXECUTION, BATCH_JOB_EXECUTION_SEQ"),
        ["42|42"]
    );
}

fn r2_an_empty_poll_writes_no_history(kind: Kind) {
    let world = World::new(kind);
    assert_has(&world.run("run-job pitch", 0), &["nothing to do"]);
    world.job_is("poll_interval = '10ms'");
    let mut daemon = world.serve();
    world.await_poll();
    world.await_poll();
    assert_eq!(world.repository.count("pitcher_node"), 1);
    assert_eq!(daemon.log().lines().count(), 1);
    daemon.stop();
    assert_eq!(
        world.repository.count("BATCH_JOB_INSTANCE") + world.repository.count("pitcher_node"),
        0
    );
}

fn r3_jobs_that_start_together_on_a_new_repository_all_succeed(kind: Kind) {
    let world = World::new(kind);
    world.set("repository", "lease = '20s'");
    world.insert(1..=200);
    for job in 0..20 {
        world.set(&format!("jobs.j{job}"), "gateway = 'main'");
        let source = format!(
            "url = '{}'\ntable = 'send_request'\nwhere = 'id % 20 = {job}'",
            world.source.url
        );
        world.set(&format!("jobs.j{job}.source"), &source);
    }
    let mut runs: Vec<_> = (0..20)
        .map(|job| world.spawn(&format!("run-job j{job}")))
        .collect();
    runs.iter_mut().for_each(|run| _ = run.exits(0));
    world.assert_delivered(1..=200);
}

#[test]
fn r3_a_locked_sqlite_file_is_waited_for() {
    let world = World::new(Kind::Sqlite);
    world.run("run-job pitch", 0);
    world.insert(1..=5);
    world.source.run("BEGIN EXCLUSIVE");
    world.repository.run("BEGIN EXCLUSIVE");
    let mut run = world.spawn("run-job pitch");
    sleep_ms(3000);
    world.source.run("COMMIT");
    sleep_ms(3000);
    world.repository.run("COMMIT");
    run.exits(0);
    world.assert_delivered(1..=5);
    assert_eq!(world.source.rows("PRAGMA journal_mode"), ["delete"]);
}

#[test]
#[ignore = "needs PostgreSQL and PgBouncer: run scripts/test"]
fn r5_two_nodes_work_behind_a_transaction_pooler() {
    let world = World::new(Kind::Postgres);
    let pooler = Server::new("pgbouncer").started(&[&world.source.port().to_string()]);
    let url = format!("url = '{}'", world.source.url_at(pooler.port));
    world.set("repository", &url);
    world.source_is(&url);
    world.job_is("max_queue_size = 200");
    let (mut first, mut second) = (world.serve(), world.serve());
    world.insert(1..=2000);
    world.gateway.await_count(500);
    let mut log = first.stop();
    world.await_drained();
    log += &second.stop();
    world.assert_delivered(1..=2000);
    assert_no_trouble(&log);
}

fn the_tables_of_spring_batch_5_keep_their_keys_and_counter(kind: Kind) {
    let world = World::new(kind);
    let script = world.run(&format!("schema {}", kind.name()), 0);
    let six = script.split_once("-- pitcher's own tables").unwrap().0;
    world
        .repository
        .run(&six.replace("BATCH_JOB_INSTANCE_SEQ", "BATCH_JOB_SEQ"));
    world.run("run-job pitch name=foo", 0);
    assert_eq!(
        world
            .repository
            .rows("SELECT JOB_KEY FROM BATCH_JOB_INSTANCE"),
        ["385a02d61e05bd4eb9fc2963fd2d1c05"]
    );
    assert!(
        world
            .repository
            .try_rows("SELECT * FROM BATCH_JOB_INSTANCE_SEQ")
            .is_err()
    );
}

fn only_old_finished_cycles_are_pruned_by_default(kind: Kind) {
    let world = World::new(kind);
    for (id, parameters) in [(1, ""), (2, "n=1"), (3, "")] {
        world.insert(id..=id);
        world.run(&format!("run-job pitch {parameters}"), 0);
    }
    world.insert(4..=4);
    crate::launch::go_down_after(&world, 0);
    world.run("run-job pitch", 1);
    world
        .repository
        .run("INSERT INTO BATCH_JOB_INSTANCE VALUES (900, 0, 'pitch', 'of another program')");
    let age = |days: i64, id: i64| {
        let millis = days * 86_400_000;
        world.repository.run(&format!(
            "UPDATE pitcher_instance SET finished_ms = finished_ms - {millis} WHERE job_instance_id = {id}"
        ));
    };
    [(31, 1), (31, 2), (29, 3), (31, 4)]
        .into_iter()
        .for_each(|(days, id)| age(days, id));
    let instances = || {
        world
            .repository
            .rows("SELECT JOB_INSTANCE_ID FROM BATCH_JOB_INSTANCE ORDER BY 1")
    };

    let mut daemon = world.serve();
    daemon.await_log("pruned 1 ");
    daemon.stop();
    assert_eq!(
        (
            instances().join(" "),
            world.repository.count("pitcher_result")
        ),
        ("2 3 4 900".to_owned(), 3)
    );

    world.set(
        "retention",
        "cycles = 'forever'\ninstances = '30d'\nresults = '1s'",
    );
    age(31, 3);
    // The results must grow older than their retention.
    sleep_ms(1100);
    world.gateway.answer_all(Answer::ok());
    world.run("run-job pitch", 0);
    assert_eq!(instances(), ["3", "4", "900"]);
    assert_eq!(
        world
            .repository
            .count("pitcher_result WHERE source_key <> '4'"),
        0
    );
}

fn a_source_may_be_in_any_other_database(kind: Kind) {
    let folder = tempfile::tempdir().unwrap();
    let source = Db::create(kind, folder.path());
    let repository = match kind {
        Kind::Sqlite => source.another(),
        _ => Db::create(
            kind.pick(kind, Kind::Mariadb, Kind::Postgres),
            folder.path(),
        ),
    };
    let world = World::of(source, repository, folder);
    world.insert(1..=1500);
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=1500);
}

fn making_a_new_repository_is_logged_once(kind: Kind) {
    let world = World::new(kind);
    assert_has(
        &world.run("run-job pitch", 0),
        &["made a new repository", "under new ids", "volume"],
    );
    assert!(!world.run("run-job pitch", 0).contains("new repository"));
}

#[test]
fn a_new_sqlite_repository_is_private_and_an_old_one_keeps_its_mode() {
    let world = World::new(Kind::Sqlite);
    world.unset("repository", "url");
    // The container image links the default path to a volume like this.
    std::fs::create_dir(world.path("volume")).unwrap();
    std::os::unix::fs::symlink(world.path("volume/pitcher.db"), world.path("pitcher.db")).unwrap();
    let mode = |suffix: &str| {
        world
            .path(&format!("volume/pitcher.db{suffix}"))
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777
    };
    let mut daemon = world.serve();
    assert_eq!(["", "-wal", "-shm"].map(mode), [0o600; 3]);
    daemon.stop();
    std::fs::set_permissions(
        world.path("pitcher.db"),
        std::fs::Permissions::from_mode(0o660),
    )
    .unwrap();
    world.run("run-job pitch", 0);
    assert_eq!(mode(""), 0o660);
}
