//! Which rows are read, and what becomes of them: `mark`, times, `select` and `on_result`.

use crate::launch::go_down_after;
use crate::support::*;

on_every_database!(
    marked_rows_are_never_polled_again,
    d3_a_mark_that_leaves_the_row_waiting_does_not_resend_it,
    t4_times_go_by_the_sources_own_clock,
    t4_a_named_zone_overrides_the_servers,
    columns_limit_the_payload_and_where_still_withdraws,
    a_select_may_join_and_its_other_tables_may_change,
    on_result_runs_once_with_the_delete_or_not_at_all,
);
on_servers!(t6_korean_bytes_in_latin1_columns_are_decoded);

fn add(world: &World, columns: &[&str]) {
    columns.iter().for_each(|column| {
        world
            .source
            .run(&format!("ALTER TABLE send_request ADD {column}"))
    });
}

fn time_type(kind: Kind) -> &'static str {
    kind.pick("DATETIME", "timestamp", "DATETIME(3)")
}

/// Returns SQL for the source's wall clock, `seconds` from now.
fn clock(kind: Kind, seconds: i64) -> String {
    kind.pick(
        format!("datetime('now', '{seconds} seconds', 'subsec')"),
        format!("localtimestamp + interval '{seconds} seconds'"),
        format!("NOW(3) + INTERVAL {seconds} SECOND"),
    )
}

fn marked_rows_are_never_polled_again(kind: Kind) {
    let world = World::new(kind);
    add(
        &world,
        &[
            "state INT",
            "answer VARCHAR(99)",
            &format!("done {}", time_type(kind)),
        ],
    );
    world.source_is(
        r#"mark = { done = "{{ now }}", state = "{{ 2 if result.status == 'SENT' else 9 }}", answer = "{{ phone }} {{ result.response }}" }"#,
    );
    world.insert(1..=3);
    world
        .source
        .run("UPDATE send_request SET state = 0 WHERE id = 3");
    world.gateway.answer(|request| {
        if request.id() == 2 {
            Answer::status(400).body("it's wrong")
        } else {
            Answer::ok().body("ok")
        }
    });
    world.run("run-job pitch", 0);
    assert_has(&world.run("run-job pitch", 0), &["nothing to do"]);
    let just_now = format!("done BETWEEN {} AND {}", clock(kind, -300), clock(kind, 1));
    let rows = world.source.rows(&format!(
        "SELECT state, answer FROM send_request WHERE {just_now} ORDER BY id"
    ));
    assert_eq!(
        rows,
        [
            "2|01000000001 ok",
            "9|01000000002 HTTP 400: it's wrong",
            "2|01000000003 ok"
        ]
    );

    // With only a time to go by, a row waits while that is NULL.
    world.source_is(r#"mark = { done = "{{ now }}" }"#);
    world.insert(4..=4);
    (0..2).for_each(|_| _ = world.run("run-job pitch", 0));
    assert_eq!(world.gateway.count(), 4);
}

fn d3_a_mark_that_leaves_the_row_waiting_does_not_resend_it(kind: Kind) {
    for (mark, code) in [("{ msg = 'done' }", 0), ("{ msg = '{{ now }}' }", 1)] {
        let world = World::new(kind);
        world.source_is(&format!("where = 'id > 0'\nmark = {mark}"));
        world.insert(1..=2);
        (0..2).for_each(|_| _ = world.run("run-job pitch", code));
        world.gateway.assert_once(1..=2);
    }
}

fn t4_times_go_by_the_sources_own_clock(kind: Kind) {
    let world = World::new(kind);
    add(
        &world,
        &[
            &format!("due {}", time_type(kind)),
            &format!("valid {}", time_type(kind)),
        ],
    );
    world.source_is("send_at = 'DUE'\nexpires_at = 'valid'");
    world.insert(1..=5);
    let set = |id: i64, column: &str, seconds| {
        world.source.run(&format!(
            "UPDATE send_request SET {column} = {} WHERE id = {id}",
            clock(kind, seconds)
        ))
    };
    set(2, "due", -60);
    set(3, "due", 600);
    set(4, "valid", -1);
    set(5, "valid", 600);
    world.run("run-job pitch", 0);
    assert_eq!(
        world.stored("source_key, status"),
        ["1|SENT", "2|SENT", "4|EXPIRED", "5|SENT"]
    );

    // Only an expiry ends the wait for a gateway that is away.
    world
        .gateway
        .answer_all(Answer::status(503).header("Retry-After", "200"));
    set(3, "valid", 4);
    set(3, "due", 1);
    let _daemon = world.serve();
    world.await_drained();
    assert_eq!(world.results(), ["EXPIRED|2", "SENT|3"]);
}

fn t4_a_named_zone_overrides_the_servers(kind: Kind) {
    let world = World::new(kind);
    add(&world, &[&format!("due {}", time_type(kind))]);
    world.source_is("send_at = 'due'\ntimezone = 'America/Lima'");
    world.insert(1..=2);
    for (id, minutes) in [(1, -5), (2, 5)] {
        let time = (chrono::Utc::now() + chrono::TimeDelta::minutes(minutes))
            .with_timezone(&chrono_tz::America::Lima);
        world.source.run(&format!(
            "UPDATE send_request SET due = '{}' WHERE id = {id}",
            time.format("%F %T")
        ));
    }
    if kind == Kind::Sqlite {
        world
            .source
            .run("INSERT INTO send_request VALUES (3, '', '', 'tomorrow')");
    }
    world.run("run-job pitch", 0);
    world.gateway.assert_once([1]);
    assert_eq!(world.waiting(), 1);
}

fn columns_limit_the_payload_and_where_still_withdraws(kind: Kind) {
    let world = World::new(kind);
    world.source_is("columns = ['id', 'phone']\nwhere = \"msg <> 'no?' -- a comment\"");
    world.insert(1..=3);
    go_down_after(&world, 0);
    world.run("run-job pitch", 1);
    world
        .source
        .run("UPDATE send_request SET msg = CASE id WHEN 1 THEN 'no?' ELSE 'edited' END");
    world.gateway.answer_all(Answer::ok());
    world.run("run-job pitch", 0);
    assert_eq!(
        (world.stored("status").join(" "), world.waiting()),
        ("CANCELLED SENT SENT".to_owned(), 1)
    );
    assert_eq!(
        world.gateway.requests().pop().unwrap().body,
        r#"{"id":3,"phone":"01000000003"}"#
    );
}

fn a_select_may_join_and_its_other_tables_may_change(kind: Kind) {
    let world = World::new(kind);
    world.source.run(
        "CREATE TABLE member (phone VARCHAR(20), name VARCHAR(9), points INT); \
         INSERT INTO member VALUES ('01000000001', '김하나', 7), ('01000000003', 'Lee', NULL)",
    );
    world.source_is("select = 'SELECT r.id, m.name, m.points + 1 AS score, r.msg FROM send_request r JOIN member m ON m.phone = r.phone;'");
    world.insert(1..=3);
    let gate = world.gateway.stall();
    let mut run = world.spawn("run-job pitch");
    world.gateway.await_count(2);
    world.source.run("UPDATE member SET points = 0");
    gate.set(1);
    run.exits(0);
    assert_eq!(world.source.rows("SELECT id FROM send_request"), ["2"]);
    let payloads = [
        r#"{"id":1,"name":"김하나","score":8,"msg":"code 1"}"#,
        r#"{"id":3,"name":"Lee","score":null,"msg":"code 3"}"#,
    ];
    assert_eq!(world.stored("payload"), payloads);
    assert_has(&world.run("run-job pitch", 0), &["nothing to do"]);
}

fn on_result_runs_once_with_the_delete_or_not_at_all(kind: Kind) {
    let world = World::new(kind);
    let zone = kind.pick(
        chrono_tz::UTC,
        chrono_tz::Asia::Seoul,
        chrono_tz::Asia::Seoul,
    );
    let log = chrono::Utc::now()
        .with_timezone(&zone)
        .format("log_%Y%m")
        .to_string();
    world.source.run(&format!(
        "CREATE TABLE {log} (id INT PRIMARY KEY, msg TEXT, status TEXT, note TEXT, at {})",
        time_type(kind)
    ));
    world.source_is(r#"on_result = "INSERT INTO log_{{ month }} SELECT id, :msg, :result_status, ':id', :now FROM send_request WHERE id = :id""#);
    world.insert(1..=3);
    world.source.run(&format!("UPDATE send_request SET msg = '''); DROP TABLE x; --' WHERE id = 1; INSERT INTO {log} (id) VALUES (2)"));
    assert_has(&world.run("run-job pitch", 1), &["row 2", "on_result"]);
    assert_eq!(world.source.rows("SELECT id FROM send_request"), ["2"]);
    world.source.run(&format!("DELETE FROM {log} WHERE id = 2"));
    world.run("restart-failed", 0);
    world.assert_delivered(1..=3);
    let logged = world.source.rows(&format!(
        "SELECT msg, status, note FROM {log} WHERE at > {} ORDER BY id",
        clock(kind, -300)
    ));
    assert_eq!(
        logged,
        [
            "'); DROP TABLE x; --|SENT|:id",
            "code 2|SENT|:id",
            "code 3|SENT|:id"
        ]
    );
}

fn t6_korean_bytes_in_latin1_columns_are_decoded(kind: Kind) {
    let world = World::new(kind);
    let mut legacy = world.source.another();
    if kind == Kind::Postgres {
        let name = format!("{}_latin", world.source.url.rsplit('/').next().unwrap());
        world.source.run(&format!(
            "CREATE DATABASE {name} ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0"
        ));
        legacy = Db::at(kind, &format!("{}_latin", world.source.url));
    }
    let bytes = |hex: &str| {
        kind.pick(
            String::new(),
            format!("convert_from('\\x{hex}', 'LATIN1')"),
            format!("x'{hex}'"),
        )
    };
    legacy.run(&format!(
        "CREATE TABLE old (id INT PRIMARY KEY, msg VARCHAR(20) {})",
        kind.pick("", "", "CHARACTER SET latin1")
    ));
    legacy.run(&format!(
        "INSERT INTO old VALUES (1, {}), (2, {})",
        bytes("c0cec1f5208c63"),
        bytes("c0cec1")
    ));
    world.source_is("encoding = 'cp949'");
    assert_has(
        &world.run("run-job pitch", 2),
        &["no text column is latin1"],
    );
    world.source_is(&format!("url = '{}'\ntable = 'old'", legacy.url));
    world.run("run-job pitch", 0);
    assert_eq!(
        world.stored("status, payload"),
        [
            r#"SENT|{"id":1,"msg":"인증 똠"}"#,
            r#"REJECTED|{"id":2,"msg":"wM7B"}"#
        ]
    );
    assert_eq!(legacy.count("old"), 0);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_value_that_breaks_the_users_sql_hurts_only_its_row_and_is_not_logged() {
    let world = World::new(Kind::Postgres);
    world.source.run("CREATE TABLE log (n int)");
    world.source_is("select = 'SELECT id, msg, phone::bigint AS n FROM send_request'");
    world.source_is("on_result = 'INSERT INTO log SELECT :msg::int WHERE :id = 3'");
    world.insert(1..=3);
    world
        .source
        .run("UPDATE send_request SET phone = 'unknown' WHERE id = 2");
    let output = world.run("run-job pitch", 1);
    assert_eq!(world.stored("status"), ["SENT", "REJECTED", "SENT"]);
    assert!(
        output.contains("invalid input syntax") && !output.contains("code "),
        "{output}"
    );
}
