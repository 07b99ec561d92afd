//! Tables as legacy applications have them, and their values on the wire.

use serde_json::json;

use crate::support::*;

on_every_database!(
    t10_keys_of_every_type_find_their_own_row,
    an_oversized_row_hurts_only_itself
);

#[test]
#[ignore = "needs MariaDB and MySQL: run scripts/test"]
fn a_mysql_row_that_its_key_does_not_find_is_reported_and_never_sent() {
    for kind in [Kind::Mariadb, Kind::Mysql] {
        let world = World::new(kind);
        // The second has no Unicode character, and reads as `?`.
        world
            .source
            .run("CREATE TABLE t (id INT, k VARCHAR(9) CHARACTER SET euckr PRIMARY KEY)");
        world
            .source
            .run("INSERT INTO t VALUES (1, _euckr x'b0a1'), (2, _euckr x'c9a1')");
        world.source_is("table = 't'");
        assert_has(&world.run("run-job pitch", 1), &["not found by its key"]);
        world.gateway.assert_once([1]);
    }
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_row_that_a_policy_keeps_from_its_mark_is_sent_once() {
    let world = World::new(Kind::Postgres);
    let user = world.source.url.rsplit('/').next().unwrap();
    world.source.run(&format!(
        "CREATE USER {user}; GRANT SELECT, UPDATE ON send_request TO {user}; \
         ALTER TABLE send_request ENABLE ROW LEVEL SECURITY; CREATE POLICY reads ON send_request FOR SELECT USING (true); \
         CREATE POLICY marks ON send_request FOR UPDATE USING (true)"
    ));
    world.source_is(&format!(
        "url = '{}'\nmark = {{ msg = 'done' }}",
        world.source.url.replace("postgres@", &format!("{user}@"))
    ));
    world.insert([1]);
    let gate = world.gateway.stall();
    let mut run = world.spawn("run-job pitch");
    world.gateway.await_count(1);
    world
        .source
        .run("ALTER POLICY marks ON send_request USING (false)");
    gate.set(1);
    assert_has(&run.exits(1), &["row-level security"]);
    assert_has(&world.run("run-job pitch", 1), &["row-level security"]);
    world.gateway.assert_once([1]);
}

#[test]
#[ignore = "needs MariaDB: run scripts/test"]
fn a_server_that_does_not_autocommit_changes_nothing() {
    let server =
        Server::database(Kind::Mariadb).started(&["--autocommit=0", "--sql-safe-updates=1"]);
    let source = Db::create_on(Kind::Mariadb, &server.url());
    let repository = source.another();
    [&source, &repository]
        .iter()
        .for_each(|db| db.run("SET autocommit = 1"));
    let world = World::of(source, repository, tempfile::tempdir().unwrap());
    let daemon = world.serve();
    world.await_poll();
    world.insert([1]);
    world.await_drained();
    world.run("pause pitch", 0);
    daemon.await_log("paused");
}

/// Drains `table` with a default config, and returns the bodies in key order.
fn drain(kind: Kind, table: &str, sql: &str) -> (World, Vec<String>) {
    let world = World::new(kind);
    world.source.run(sql);
    world.source_is(&format!("table = '{table}'"));
    world.gateway_is("concurrency = 1");
    world.run("run-job pitch", 0);
    assert_eq!(world.source.count(table), 0);
    let bodies = world
        .gateway
        .requests()
        .into_iter()
        .map(|request| request.body)
        .collect();
    (world, bodies)
}

#[test]
fn the_alert_table_drains() {
    let (_, bodies) = drain(
        Kind::Sqlite,
        "alert",
        include_str!("../tables/alerts.sqlite.sql"),
    );
    assert_eq!(
        bodies[0],
        r#"{"id":1,"ward":"w1","emergency":1,"title":"긴급","body":"안심 구역을 벗어났습니다"}"#
    );
    assert_eq!(bodies.len(), 2);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn the_biz_msg_table_drains() {
    let (_, bodies) = drain(
        Kind::Postgres,
        "BIZ_MSG",
        include_str!("../tables/biz_msg.postgres.sql"),
    );
    let tail = r##""dest_phone":"01000000001","template_code":"ORDER_01","msg_body":"#{name}님, 주문이 접수되었습니다 ","vars":{"name":"김하나"},"amount":"12345678901234567890.10","order_no":9007199254740993}"##;
    assert!(bodies.len() == 3 && bodies[2].ends_with(tail), "{bodies:?}");
}

#[test]
#[ignore = "needs MariaDB: run scripts/test"]
fn the_sc_tran_table_drains() {
    let (_, bodies) = drain(
        Kind::Mariadb,
        "SC_TRAN",
        include_str!("../tables/sc_tran.mariadb.sql"),
    );
    assert_has(
        &bodies[1],
        &[
            r#""TR_SENDDATE":null"#,
            r#""TR_RSLTDATE":null,"TR_MSG":"인증번호 \"482913\"\n3분 안에 입력하세요"}"#,
        ],
    );
    assert_eq!(bodies.len(), 6);
}

/// Checks that each `(type, SQL value, JSON)` goes out as that JSON.
fn assert_values(kind: Kind, setup: &str, cases: &[(&str, &str, &str)]) {
    type Case<'a> = (&'a str, &'a str, &'a str);
    let list = |part: &dyn Fn(usize, &Case<'_>) -> String| {
        cases
            .iter()
            .enumerate()
            .map(|(place, case)| part(place, case))
            .collect::<Vec<_>>()
            .join(",")
    };
    let (columns, values) = (
        list(&|place, case| format!("c{place} {}", case.0)),
        list(&|_, case| case.1.to_owned()),
    );
    let sql = format!(
        "{setup} CREATE TABLE t (id INT PRIMARY KEY, {columns}); INSERT INTO t VALUES (1, {values})"
    );
    let expected = format!(
        r#"{{"id":1,{}}}"#,
        list(&|place, case| format!(r#""c{place}":{}"#, case.2))
    );
    assert_eq!(drain(kind, "t", &sql).1, [expected]);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn t2_t5_postgres_values_are_exact() {
    let setup = "CREATE TYPE mood AS ENUM ('ok'); CREATE DOMAIN small AS int2;";
    assert_values(
        Kind::Postgres,
        setup,
        &[
            ("small", "-3", "-3"),
            ("bigint", "-9223372036854775808", "-9223372036854775808"),
            (
                "numeric(30,4)",
                "12345678901234567890.12",
                r#""12345678901234567890.1200""#,
            ),
            ("numeric", "'NaN'", r#""NaN""#),
            ("real", "0.1", "0.1"),
            ("float8", "'-Infinity'", r#""-Infinity""#),
            ("boolean", "true", "true"),
            ("char(5)", "'N'", r#""N""#),
            ("varchar(5)", "'a '", r#""a ""#),
            ("bytea", r"'\xff00'", r#""/wA=""#),
            ("date", "'1999-12-31'", r#""1999-12-31""#),
            ("time", "'09:30'", r#""09:30:00""#),
            (
                "timestamp",
                "'2024-01-15 09:30:00.123456'",
                r#""2024-01-15T09:30:00.123456""#,
            ),
            (
                "timestamptz",
                "'2024-01-15 09:30+09'",
                r#""2024-01-15T00:30:00Z""#,
            ),
            ("timestamp", "'infinity'", r#""infinity""#),
            (
                "json",
                r#"'{ "a b": [1.10, 12345678901234567890123, "\" \\"] }'"#,
                r#"{"a b":[1.10,12345678901234567890123,"\" \\"]}"#,
            ),
            ("text[]", "'{a,b}'", r#"["a","b"]"#),
            ("mood", "'ok'", r#""ok""#),
            ("point", "'(1,2)'", r#""(1,2)""#),
            ("int", "NULL", "null"),
        ],
    );
}

#[test]
#[ignore = "needs MariaDB: run scripts/test"]
fn t1_t3_t8_mariadb_values_are_exact() {
    assert_values(
        Kind::Mariadb,
        "SET sql_mode = '';",
        &[
            (
                "BIGINT UNSIGNED",
                "18446744073709551615",
                "18446744073709551615",
            ),
            ("INT UNSIGNED", "4000000000", "4000000000"),
            ("TINYINT(1)", "3", "3"),
            ("MEDIUMINT", "-5", "-5"),
            ("BIT(9)", "257", "257"),
            ("YEAR", "2024", "2024"),
            (
                "DECIMAL(30,4)",
                "12345678901234567890.12",
                r#""12345678901234567890.1200""#,
            ),
            ("FLOAT", "0.1", "0.1"),
            ("DOUBLE", "0.25", "0.25"),
            ("DATETIME", "'0000-00-00 00:00:00'", "null"),
            ("DATE", "'2024-00-00'", r#""2024-00-00""#),
            (
                "DATETIME(6)",
                "'2024-01-15 09:30:00.000001'",
                r#""2024-01-15T09:30:00.000001""#,
            ),
            (
                "TIMESTAMP NULL",
                "'2024-01-15 09:30:00'",
                r#""2024-01-15T09:30:00""#,
            ),
            ("TIME", "'-100:00:00'", r#""-100:00:00""#),
            ("CHAR(5)", "'N '", r#""N""#),
            ("VARCHAR(5) COLLATE utf8mb4_bin", "'가 '", r#""가 ""#),
            ("VARCHAR(5) CHARACTER SET latin1", "x'80'", r#""€""#),
            ("BLOB", "x'6869'", r#""aGk=""#),
            ("JSON", r#"'{"a": [1, 2]}'"#, r#"{"a":[1,2]}"#),
            ("LONGTEXT", "'[1]'", r#""[1]""#),
            ("ENUM('a','b')", "'b'", r#""b""#),
            ("POINT", "POINT(1, 2)", r#""POINT(1 2)""#),
        ],
    );
}

#[test]
fn t8_sqlite_values_go_by_what_is_stored() {
    assert_values(
        Kind::Sqlite,
        "",
        &[
            ("INTEGER", "9007199254740993", "9007199254740993"),
            ("INTEGER", "'abc'", r#""abc""#),
            ("DECIMAL(10,2)", "1.5", r#""1.5""#),
            (
                "DATETIME",
                "'2024-01-15 09:30:00'",
                r#""2024-01-15T09:30:00""#,
            ),
            ("DATETIME", "1705311000", "1705311000"),
            ("TEXT", "x'ff00'", r#""/wA=""#),
            ("CHAR(5)", "'N  '", r#""N""#),
            ("JSON", "'[1, 2]'", "[1,2]"),
            ("JSON", "'not json'", r#""not json""#),
            ("TEXT", "'a' || char(0, 65533)", "\"a\\u0000\u{FFFD}\""),
        ],
    );
}

#[test]
fn t6_text_that_cannot_be_decoded_is_rejected_with_its_bytes() {
    let sql = "CREATE TABLE t (id INTEGER PRIMARY KEY, msg TEXT); INSERT INTO t VALUES (1, CAST(x'b0a1' AS TEXT)), (2, 'ok')";
    let (world, bodies) = drain(Kind::Sqlite, "t", sql);
    assert_eq!(bodies.len(), 1);
    let rejected = world
        .repository
        .rows("SELECT payload, response FROM pitcher_result WHERE status = 'REJECTED'");
    assert_has(
        &rejected[0],
        &[
            &json!({ "id": 1, "msg": "sKE=" }).to_string(),
            "`msg` is not valid text",
        ],
    );
}

fn t10_keys_of_every_type_find_their_own_row(kind: Kind) {
    let mut keys = vec![
        (
            "BIGINT",
            ["9007199254740992", "9007199254740993", "9007199254740994"],
        ),
        (
            "VARCHAR(20)",
            ["'9007199254740992'", "'9007199254740993'", "'A''?\\ 가'"],
        ),
        ("CHAR(8)", ["'a'", "'ab'", "'b '"]),
        (
            "DECIMAL(30,1)",
            ["9", "9007199254740992", "9007199254740993"],
        ),
        (
            kind.pick("DATETIME", "timestamptz", "DATETIME(6)"),
            [
                "'2024-01-15 09:30:00.000001'",
                "'2024-01-15 09:30:00.000002'",
                "'2024-01-16'",
            ],
        ),
    ];
    let uuids = [
        "'00000000-0000-4000-8000-000000000001'",
        "'00000000-0000-4000-8000-000000000002'",
        "'ffffffff-0000-4000-8000-000000000000'",
    ];
    keys.extend(kind.pick(
        vec![
            ("BLOB", ["1.5", "'1.5'", "x'ff'"]),
            ("TEXT", ["'a'", "CAST(x'b0a1' AS TEXT)", "'b' || char(0)"]),
        ],
        vec![
            ("uuid", uuids),
            ("bytea", [r"'\x00'", r"'\x41'", r"'\xff'"]),
            ("float8", ["0.1", "0.2", "1e300"]),
        ],
        vec![
            (
                "BIGINT UNSIGNED",
                ["1", "18446744073709551614", "18446744073709551615"],
            ),
            ("BINARY(2)", ["x'0001'", "x'4142'", "x'ff00'"]),
            (
                if kind == Kind::Mysql {
                    "CHAR(36)"
                } else {
                    "UUID"
                },
                uuids,
            ),
            (
                "BIT(64)",
                ["1", "18446744073709551614", "18446744073709551615"],
            ),
            ("DECIMAL(40)", ["1", "1e37", "2e37"]),
            ("FLOAT", ["0.1", "0.2", "0.3"]),
            ("VARCHAR(9) CHARACTER SET euckr", ["'가'", "'나'", "'다'"]),
            ("ENUM('c','b','a')", ["'a'", "'b'", "'c'"]),
        ],
    ));
    let world = World::new(kind);
    world.job_is("max_queue_size = 4");
    let mut sent = Vec::new();
    for (number, (sql_type, [a, b, c])) in (0..).zip(keys) {
        let (table, first) = (format!("k{number}"), number * 10);
        world.source.run(&format!(
            "CREATE TABLE {table} (id INT, k {sql_type} NOT NULL UNIQUE)"
        ));
        world.source.run(&format!(
            "INSERT INTO {table} VALUES ({first}, {a}), ({first} + 1, {b}), ({first} + 2, {c})"
        ));
        world.source_is(&format!("table = '{table}'\nwhere = 'id <> {first}'"));
        world.run("run-job pitch", 0);
        assert_eq!(
            world.source.rows(&format!("SELECT id FROM {table}")),
            [first.to_string()],
            "{sql_type}"
        );
        sent.extend([first + 1, first + 2]);
    }
    // SQLite's key that is not text makes its row a rejected one.
    world.gateway.assert_once(
        sent.into_iter()
            .filter(|id| (kind, *id) != (Kind::Sqlite, 61)),
    );
}

fn an_oversized_row_hurts_only_itself(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=4);
    for (id, length) in [(1, 2_000_000), (2, 9_000_000), (3, 900_000)] {
        let text = kind.pick(
            format!("printf('%.{length}c', 'x')"),
            format!("repeat('x', {length})"),
            format!("repeat('x', {length})"),
        );
        world.source.run(&format!(
            "UPDATE send_request SET msg = {text} WHERE id = {id}"
        ));
    }
    assert_has(&world.run("run-job pitch", 1), &["row 2 is over 8 MiB"]);
    world.gateway.assert_once(3..=4);
    assert!(
        world
            .repository
            .has("pitcher_result WHERE status = 'REJECTED' AND length(payload) > 2000000")
    );
    assert_eq!(world.source.rows("SELECT id FROM send_request"), ["2"]);
}
