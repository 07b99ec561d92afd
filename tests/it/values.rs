//! A value means the same in every column type and database.

use chrono::{DateTime, FixedOffset, TimeDelta, Timelike, Utc};

use crate::support::*;

on_every_database!(
    every_spelling_of_a_time_is_obeyed,
    a_time_may_be_an_expression,
    created_at_is_read_in_every_spelling,
    a_closed_window_does_not_count_as_waiting,
    a_mark_means_the_same_in_every_column_type,
    a_mark_that_is_only_sometimes_null_still_shows_which_rows_are_done,
    a_condition_never_takes_false_as_true,
    an_empty_mark_is_null_where_the_column_is_not_text,
    a_bound_value_keeps_its_meaning,
    a_column_named_like_one_of_pitchers_names_must_be_told_apart,
);
on_servers!(
    a_mark_that_its_column_cannot_hold_is_refused,
    a_real_time_column_keeps_its_index,
    a_time_of_day_with_no_date_is_refused,
);

/// The zone that these tests give their sources. It is neither UTC nor the servers' own.
const ZONE: &str = "timezone = 'America/Lima'";

fn in_zone(time: DateTime<Utc>, minutes_east: i32) -> DateTime<FixedOffset> {
    time.with_timezone(&FixedOffset::east_opt(minutes_east * 60).unwrap())
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Meaning {
    Past,
    Future,
    Empty,
    Unreadable,
}

/// A column's type, and SQL values for it.
struct Column {
    sql_type: &'static str,
    values: Vec<(String, Meaning)>,
}

/// Returns a past and a future time in each of `formats`. Those with a time of day are near enough
/// to the present that a wrong zone turns one into the other.
fn spelt(formats: &[&str], minutes_east: i32) -> Vec<(String, Meaning)> {
    let both = |format: &&str| {
        let has_clock = ["%s", "H", "%T", "%R"]
            .iter()
            .any(|part| format.contains(part));
        let distance = if has_clock {
            TimeDelta::minutes(20)
        } else {
            TimeDelta::days(2)
        };
        [
            (Utc::now() - distance, Meaning::Past),
            (Utc::now() + distance, Meaning::Future),
        ]
        .map(|(time, meaning)| {
            (
                format!("'{}'", in_zone(time, minutes_east).format(format)),
                meaning,
            )
        })
    };
    formats.iter().flat_map(both).collect()
}

fn all(values: &[&str], meaning: Meaning) -> Vec<(String, Meaning)> {
    values
        .iter()
        .map(|value| ((*value).to_owned(), meaning))
        .collect()
}

fn time_columns(kind: Kind) -> Vec<Column> {
    let local = |formats: &[&str]| spelt(formats, -300);
    let julian = |days: f64| {
        format!(
            "{:.5}",
            Utc::now().timestamp() as f64 / 86_400.0 + 2_440_587.5 + days
        )
    };
    let numbers = [
        local(&[
            "%s",
            "%s%3f",
            "%s%6f",
            "%Y%m%d%H%M%S",
            "%Y%m%d%H%M",
            "%Y%m%d",
            "%Y%m%d%H%M%S%3f",
        ]),
        all(&["99991231"], Meaning::Future),
        all(&["NULL", "0"], Meaning::Empty),
        all(
            &[
                "1",
                "-1",
                "12345",
                "20250230",
                "20251301",
                "20250115256000",
                "250115093000",
            ],
            Meaning::Unreadable,
        ),
    ]
    .concat();
    let fractions = [
        local(&["%s.250"]),
        vec![
            (julian(-0.02), Meaning::Past),
            (julian(0.02), Meaning::Future),
        ],
    ]
    .concat();
    let text = [
        local(&[
            "%F %T",
            "%FT%T",
            "%F %R",
            "%F %T%.3f",
            "%FT%T%.9f",
            "%F",
            " %F %T ",
            "%Y/%m/%d %T",
            "%Y.%m.%d %T%.3f",
        ]),
        local(&[
            "%Y/%m/%d",
            "%Y.%m.%d",
            "%Y-%-m-%-d %-H:%M",
            "%Y.%-m.%-d",
            "%FT%T%:z",
        ]),
        spelt(&["%FT%TZ", "%FT%T%.3fZ", "%F %T+00"], 0),
        spelt(&["%FT%T%:z", "%F %T %z", "%FT%R%z"], 330),
        spelt(&["%F %T%:z"], -210),
        spelt(&["%F %T%.6f-11"], -660),
        all(
            &["'2024-02-29'", "'2000-2-29 9:05'", "'0001-01-01 00:00:00'"],
            Meaning::Past,
        ),
        all(&["'9999-12-31 23:59:59'"], Meaning::Future),
        all(
            &[
                "''",
                "' '",
                "'0000-00-00'",
                "'0000-00-00 00:00:00'",
                "'00000000000000'",
            ],
            Meaning::Empty,
        ),
        all(
            &[
                "'tomorrow'",
                "'now'",
                "'-'",
                "'09:30'",
                "'15/01/2025'",
                "'01012345678'",
                "'내일'",
            ],
            Meaning::Unreadable,
        ),
        all(
            &[
                "'2025-02-29'",
                "'2025-04-31'",
                "'2025-00-00'",
                "'2025-01-15 25:00'",
            ],
            Meaning::Unreadable,
        ),
        all(
            &[
                "'2025-01-15 09:30 KST'",
                "'2025-01-15 09:30+99'",
                "'2025-01-15 soon'",
            ],
            Meaning::Unreadable,
        ),
    ]
    .concat();
    let null = all(&["NULL"], Meaning::Empty);
    let special = kind.pick(
        Vec::new(),
        [
            all(&["'-infinity'"], Meaning::Past),
            all(&["'infinity'"], Meaning::Future),
        ]
        .concat(),
        [
            all(&["'0000-00-00'"], Meaning::Empty),
            all(&["'2020-00-00'"], Meaning::Unreadable),
        ]
        .concat(),
    );
    let column = |sql_type, values: &[&Vec<(String, Meaning)>]| Column {
        sql_type,
        values: values.iter().copied().flatten().cloned().collect(),
    };
    vec![
        column(
            kind.pick("INT", "int", "INT UNSIGNED"),
            &[&local(&["%s", "%Y%m%d"]), &null],
        ),
        column("BIGINT", &[&numbers]),
        column("DECIMAL(25, 5)", &[&numbers, &fractions]),
        column(
            "DOUBLE PRECISION",
            &[&local(&["%s", "%s%3f", "%Y%m%d%H%M%S"]), &fractions],
        ),
        column(
            "CHAR(14)",
            &[
                &local(&["%s", "%Y%m%d%H%M%S", "%Y%m%d"]),
                &all(&["''"], Meaning::Empty),
            ],
        ),
        column("VARCHAR(40)", &[&numbers, &fractions, &text]),
        column(
            kind.pick("DATETIME", "timestamp", "DATETIME"),
            &[&local(&["%F %T"]), &null, &special],
        ),
        column("DATE", &[&local(&["%F"]), &null, &special]),
    ]
}

/// Makes a table of `column`'s values in a column `at`, and has the job read it.
fn fill(world: &World, table: &str, column: &Column) {
    let rows: Vec<_> = column
        .values
        .iter()
        .enumerate()
        .map(|(id, (value, _))| format!("({id}, {value})"))
        .collect();
    world.source.run(&format!(
        "{} CREATE TABLE {table} (id INT PRIMARY KEY, at {}); INSERT INTO {table} VALUES {}",
        world.source.kind.pick("", "", "SET sql_mode = '';"),
        column.sql_type,
        rows.join(", ")
    ));
    world.source_is(&format!("table = '{table}'\n{ZONE}"));
}

/// Runs a job for each column type, with `sql` as its `send_at` and then as its `expires_at`.
fn assert_times_are_obeyed(kind: Kind, sql: &str) {
    let world = World::new(kind);
    let mut wrong = Vec::new();
    for setting in ["send_at", "expires_at"] {
        for (number, column) in time_columns(kind).iter().enumerate() {
            fill(&world, &format!("{setting}{number}"), column);
            world.source_is(&format!("{setting} = '{sql}'"));
            world.run("run-job pitch", 0);
            let results = world.stored("source_key, status");
            for (id, (value, meaning)) in column.values.iter().enumerate() {
                let expected = match (setting, meaning) {
                    (_, Meaning::Unreadable) => Some("REJECTED"),
                    ("send_at", Meaning::Future) => None,
                    ("expires_at", Meaning::Past) => Some("EXPIRED"),
                    _ => Some("SENT"),
                };
                let status = results
                    .iter()
                    .find_map(|result| result.strip_prefix(&format!("{id}|")));
                if status != expected {
                    wrong.push(format!(
                        "{setting} {value} in {}: {status:?}, not {expected:?}",
                        column.sql_type
                    ));
                }
            }
            world.repository.run("DELETE FROM pitcher_result");
        }
        world.unset("jobs.pitch.source", setting);
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

fn every_spelling_of_a_time_is_obeyed(kind: Kind) {
    assert_times_are_obeyed(kind, "at");
}

fn a_time_may_be_an_expression(kind: Kind) {
    assert_times_are_obeyed(kind, "CASE WHEN id >= 0 THEN at END -- a comment");
}

fn created_at_is_read_in_every_spelling(kind: Kind) {
    let world = World::new(kind);
    let made = in_zone(Utc::now() - TimeDelta::minutes(150), -300);
    let cases = [
        ("INT", "%s"),
        ("BIGINT", "%s000"),
        ("DECIMAL(14)", "%Y%m%d%H%M%S"),
        ("VARCHAR(30)", "%Y/%m/%d %R"),
    ];
    for (number, (sql_type, format)) in cases.into_iter().enumerate() {
        let values = vec![
            (format!("'{}'", made.format(format)), Meaning::Past),
            ("0".to_owned(), Meaning::Empty),
        ];
        let table = format!("made{number}");
        fill(&world, &table, &Column { sql_type, values });
        world.source_is(["created_at = 'at'", "created_at = 'COALESCE(at, at)'"][number % 2]);
        let status = &world.json("status")[0];
        assert_eq!(
            status["oldest_wait_ms"].as_i64().unwrap() / 3_600_000,
            2,
            "{sql_type}"
        );
        assert!(
            !status["troubles"].to_string().contains("created_at"),
            "{status}"
        );
        world
            .source
            .run(&format!("INSERT INTO {table} VALUES (9, '17')"));
        assert_has(
            &world.json("status")[0]["troubles"].to_string(),
            &["`created_at` is not a time"],
        );
    }
}

fn a_closed_window_does_not_count_as_waiting(kind: Kind) {
    let world = World::new(kind);
    let ago = |minutes: i64| {
        (Utc::now() - TimeDelta::minutes(minutes))
            .with_second(0)
            .unwrap()
    };
    let values = [600, 10].map(|minutes| (ago(minutes).timestamp().to_string(), Meaning::Past));
    fill(
        &world,
        "notice",
        &Column {
            sql_type: "BIGINT",
            values: values.into(),
        },
    );
    world.source_is("created_at = 'at'");
    let oldest_wait_in_minutes = |opens: i64, closes: i64| {
        let window = format!("{}-{}", ago(opens).format("%R"), ago(closes).format("%R"));
        world.job_is(&format!(
            "window = '{window}'\nwindow_for = 'id = 0'\ntimezone = 'UTC'"
        ));
        world.json("status")[0]["oldest_wait_ms"].as_i64().unwrap() / 600_000 * 10
    };
    assert_eq!(oldest_wait_in_minutes(120, 60), 10);
    assert_eq!(oldest_wait_in_minutes(120, -60), 120);
    assert_eq!(oldest_wait_in_minutes(900, -60), 600);
}

fn a_mark_means_the_same_in_every_column_type(kind: Kind) {
    // Each is a column type, with how it spells false and true.
    let mut types = vec![
        ("BOOLEAN", "false", "true"),
        ("SMALLINT", "0", "1"),
        ("DECIMAL(3, 1)", "0", "1"),
        ("DOUBLE PRECISION", "0", "1"),
    ];
    let world = World::new(kind);
    if kind == Kind::Postgres {
        world.source.run(
            "CREATE TYPE word AS ENUM ('false', 'true'); CREATE TYPE letter AS ENUM ('Y', 'N')",
        );
    }
    types.extend(kind.pick(
        vec![("TINYINT(1)", "0", "1")],
        vec![
            ("word", "'false'", "'true'"),
            ("letter", "'N'", "'Y'"),
            ("bit(1)", "B'0'", "B'1'"),
        ],
        vec![
            ("BIT(1)", "0", "1"),
            ("ENUM('false','true')", "'false'", "'true'"),
            ("ENUM('N','Y')", "'N'", "'Y'"),
            ("ENUM('0','1')", "'0'", "'1'"),
        ],
    ));
    let marks = ["true", "'true'", "1", r#""{{ result.status != 'x' }}""#];
    let mut cases: Vec<_> = types
        .iter()
        .flat_map(|column| marks.map(|mark| (*column, mark)))
        .collect();
    cases.extend([
        (("VARCHAR(5)", "'false'", "'true'"), "true"),
        (("CHAR(1)", "'0'", "'1'"), "1"),
    ]);
    for (number, ((sql_type, no, yes), mark)) in (0..).zip(&cases) {
        let (table, id) = (format!("flag{number}"), number * 2);
        world.source.run(&format!(
            "CREATE TABLE {table} (id INT PRIMARY KEY, done {sql_type}); \
             INSERT INTO {table} VALUES ({id}, {no}), ({id} + 1, {yes})"
        ));
        world.source_is(&format!("table = '{table}'\nmark = {{ done = {mark} }}"));
        world.run("run-job pitch", 0);
        assert_eq!(
            world.source.count(&format!("{table} WHERE done = {yes}")),
            2,
            "{mark} in {sql_type}"
        );
    }
    world
        .gateway
        .assert_once((0..cases.len() as i64).map(|number| number * 2));
}

#[test]
fn a_sqlite_boolean_that_the_application_spelt_out_counts_as_marked() {
    let world = World::new(Kind::Sqlite);
    world.source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, done BOOLEAN); \
         INSERT INTO t VALUES (1, 'false'), (2, 'true'), (3, 'f'), (4, 't'), (5, 'True')",
    );
    world.source_is("table = 't'\nmark = { done = true }");
    world.run("run-job pitch", 0);
    world.gateway.assert_once([1, 3]);
}

fn a_condition_never_takes_false_as_true(kind: Kind) {
    let world = World::new(kind);
    world.source.run(&format!(
        "{} CREATE TABLE t (id INT PRIMARY KEY, flag BOOLEAN, word {}); INSERT INTO t VALUES (1, false, 'false')",
        kind.pick("", "CREATE TYPE word AS ENUM ('false', 'true');", ""),
        kind.pick("BOOLEAN", "word", "ENUM('false', 'true')")
    ));
    world.source_is("table = 't'");
    let body_is = |text: &str| world.gateway_is(&format!("body = {{ text = \"{text}\" }}"));
    for text in [
        "{% if word %}a{% endif %}",
        "{{ 'a' if not row.word }}",
        "{{ 'a' if word or flag }}",
    ] {
        body_is(text);
        assert_has(&world.run("run-job pitch", 2), &["word != 'false'"]);
    }
    body_is("{{ 'yes' if flag or word != 'false' else 'no' }} {{ word or 'unset' }}");
    world.run("run-job pitch", 0);
    assert_eq!(world.gateway.requests()[0].body, r#"{"text":"no false"}"#);
}

fn an_empty_mark_is_null_where_the_column_is_not_text(kind: Kind) {
    let world = World::new(kind);
    world.source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, state CHAR(1), error INT, note VARCHAR(9)); \
         INSERT INTO t VALUES (1, 'N', 5, 'x'), (2, 'N', NULL, NULL)",
    );
    world.source_is("table = 't'\nwhere = 'id > 0'\nmark = { error = '', state = 'Y', note = '' }");
    (0..2).for_each(|_| _ = world.run("run-job pitch", 0));
    assert_eq!(
        world.source.rows("SELECT state, error, note FROM t"),
        ["Y|NULL|", "Y|NULL|"]
    );

    world.source.run("INSERT INTO t VALUES (3, 'N', 5, '')");
    world.unset("jobs.pitch.source", "where");
    world.source_is("mark = { error = '' }");
    (0..2).for_each(|_| _ = world.run("run-job pitch", 0));
    world.gateway.assert_once(1..=3);
}

fn a_mark_that_is_only_sometimes_null_still_shows_which_rows_are_done(kind: Kind) {
    for filter in ["", "where = 'id > 0'"] {
        let world = World::new(kind);
        world.source.run(
            "CREATE TABLE t (id INT PRIMARY KEY, done INT); INSERT INTO t VALUES (1, 0), (2, NULL), (3, 1)",
        );
        world.source_is(&format!("table = 't'\n{filter}"));
        world.source_is(r#"mark = { done = "{{ 1 if result.status == 'SENT' else '' }}" }"#);
        world.run("run-job pitch", 0);
        world.gateway.assert_once(1..=2);
    }
}

fn a_mark_that_its_column_cannot_hold_is_refused(kind: Kind) {
    let world = World::new(kind);
    world.source.run(&format!(
        "{} CREATE TABLE t (id INT PRIMARY KEY, letter CHAR(1), small SMALLINT, price DECIMAL(3, 1), flag BOOLEAN, \
         choice {}, day DATE, needed INT NOT NULL); INSERT INTO t (id, needed) VALUES (1, 0)",
        kind.pick("", "CREATE TYPE choice AS ENUM ('new', 'it''s done');", ""),
        kind.pick("", "choice", "ENUM('new', 'it''s done')")
    ));
    for (column, value, hint) in [
        ("letter", "true", "at most 1 character"),
        ("letter", "'{{ result.status }}'", "at most 1 character"),
        ("small", "'done'", "whole numbers"),
        ("small", "40000", "to 32767"),
        ("small", "1.5", "whole numbers"),
        ("small", "'{{ now }}'", "whole numbers"),
        ("price", "100", "2 digit(s)"),
        ("flag", "'done'", ""),
        ("choice", "2", "one of 'new', 'it's done'"),
        ("choice", "true", "one of"),
        ("day", "'done'", ""),
        ("needed", "''", "no NULL"),
    ] {
        world.source_is(&format!(
            "table = 't'\nwhere = 'id = 1'\nmark = {{ {column} = {value} }}"
        ));
        assert_has(
            &world.run("run-job pitch", 2),
            &[&format!("`{column}` cannot hold"), hint],
        );
    }
    assert_eq!(world.gateway.count(), 0);
}

fn a_bound_value_keeps_its_meaning(kind: Kind) {
    let world = World::new(kind);
    let columns = format!(
        "id INT PRIMARY KEY, flag BOOLEAN, one_bit BIT(1), choice {}, price DECIMAL(5, 2), share REAL, note CHAR(3)",
        kind.pick("TEXT", "choice", "ENUM('1', '0')")
    );
    world.source.run(&format!(
        "{} CREATE TABLE t ({columns}); CREATE TABLE log ({columns}); \
         INSERT INTO t VALUES (1, false, {}, '0', 0.25, 0.5, '')",
        kind.pick("", "CREATE TYPE choice AS ENUM ('1', '0');", ""),
        kind.pick("0", "B'0'", "0")
    ));
    world.source_is(
        "table = 't'\non_result = \"INSERT INTO log SELECT :id, :flag, :one_bit, :choice, :price, :share, :note \
         WHERE NOT :flag AND :price < 1 AND :share < 1\"",
    );
    world.run("run-job pitch", 0);
    let same = "NOT flag AND choice = '0' AND price = 0.25 AND share = 0.5 AND note = ''";
    assert!(world.source.has(&format!(
        "log WHERE {same} AND one_bit = {}",
        kind.pick("0", "B'0'", "0")
    )));
}

fn a_real_time_column_keeps_its_index(kind: Kind) {
    let world = World::new(kind);
    world.source.run(&format!(
        "ALTER TABLE send_request ADD due {}",
        kind.pick("", "timestamp", "DATETIME")
    ));
    world
        .source
        .run("CREATE INDEX by_due ON send_request (due)");
    world.insert(1..=20_000);
    world
        .source
        .run("UPDATE send_request SET due = CASE WHEN id = 7 THEN NULL ELSE DATE '2099-01-01' END");
    world
        .source
        .run(kind.pick("", "ANALYZE send_request", "ANALYZE TABLE send_request"));
    // Only a scan of the table reaches this, which fails for any row that is not due.
    let fails = "(SELECT 1 UNION SELECT 1 + id - 7) = 1";
    world.source_is(&format!("send_at = 'due'\nwhere = '{fails}'"));
    assert_eq!(world.json("status")[0]["backlog"], 1);
}

fn a_time_of_day_with_no_date_is_refused(kind: Kind) {
    let world = World::new(kind);
    world.source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, on_day DATE, at_time TIME, at_micros TIME(6)); \
         INSERT INTO t VALUES (1, '2020-01-15', '00:00:00', '00:00:00')",
    );
    world.source_is("table = 't'");
    for setting in ["send_at", "expires_at", "created_at"] {
        for value in ["at_time", "at_micros", "COALESCE(at_time, at_micros)"] {
            world.source_is(&format!("{setting} = '{value}'"));
            assert_has(
                &world.run("run-job pitch", 2),
                &[setting, "its type holds no date"],
            );
        }
        world.unset("jobs.pitch.source", setting);
    }
    assert_eq!(world.source.count("t"), 1);

    let with_date = kind.pick("", "on_day + at_time", "TIMESTAMP(on_day, at_time)");
    world.source_is(&format!("send_at = '{with_date}'\ncreated_at = 'on_day'"));
    world.run("run-job pitch", 0);
    world.gateway.assert_once([1]);
}

fn a_column_named_like_one_of_pitchers_names_must_be_told_apart(kind: Kind) {
    let world = World::new(kind);
    world.source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, message_id VARCHAR(40), result VARCHAR(20), result_status VARCHAR(9)); \
         INSERT INTO t VALUES (1, 'own id', 'new', 'own'); CREATE TABLE log (a TEXT, b TEXT, c TEXT, d TEXT)",
    );
    world.source_is("table = 't'\nmark = { result = '{{ result.status }}' }");
    assert_has(
        &world.run("run-job pitch", 2),
        &["`row.result`", "`pitcher.result`"],
    );
    world.source_is("mark = { result = 'x', message_id = '{{ message_id }}' }");
    assert_has(
        &world.run("run-job pitch", 2),
        &["`row.message_id`", "`pitcher.message_id`"],
    );
    world.source_is(
        "mark = { result = '{{ pitcher.result.status }}', message_id = '{{ pitcher.message_id }}', \
         result_status = '{{ row.result }}' }\non_result = 'INSERT INTO log (a) VALUES (:result_status)'",
    );
    assert_has(
        &world.run("run-job pitch", 2),
        &["`:row_result_status`", "`:pitcher_result_status`"],
    );
    world.source_is(
        "on_result = 'INSERT INTO log VALUES (:row_result_status, :pitcher_result_status, :row_message_id, :pitcher_message_id)'",
    );
    (0..2).for_each(|_| _ = world.run("run-job pitch", 0));
    world.gateway.assert_once([1]);
    let id = &world.stored("message_id")[0];
    assert_eq!(
        world.source.rows("SELECT * FROM t"),
        [format!("1|{id}|SENT|new")]
    );
    assert_eq!(
        world.source.rows("SELECT * FROM log"),
        [format!("own|SENT|own id|{id}")]
    );
}
