//! What goes out is what the row and the config mean, or else there is an error.

use chrono::{TimeDelta, Utc};
use serde_json::json;

use crate::support::*;

on_every_database!(
    null_is_empty_through_every_filter_and_operator,
    a_replay_leaves_out_what_has_expired,
    a_decimal_is_compared_as_a_number
);

fn null_is_empty_through_every_filter_and_operator(kind: Kind) {
    let world = World::new(kind);
    world.gateway_is(
        r#"body = { a = "Hi {{ msg | trim }}", b = "{{ 'Hi ' ~ msg }}", c = "{{ msg | default('you') }}", d = "{{ id > 0 }}", e = "{{ [msg] | tojson }}" }"#,
    );
    world
        .source
        .run("INSERT INTO send_request VALUES (1, NULL, NULL)");
    world.run("run-job pitch", 0);
    assert_eq!(
        world.gateway.requests()[0].json(),
        json!({ "a": "Hi ", "b": "Hi ", "c": "you", "d": "true", "e": [null] })
    );
}

#[test]
fn a_phone_number_is_right_or_rejected_in_the_jobs_region() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is(
        "body = { to = '{{ phone | e164 }}', dial = '{{ phone | national }}' }\nconcurrency = 1",
    );
    world.job_is("region = 'GB'\nrecipient = 'phone'");
    world.source.run(
        "INSERT INTO send_request VALUES (1, '+44 (0)7400 900123', ''), (2, '07400 900123', ''), \
         (3, '+82 10 1234 5678', ''), (4, '+44 (0)7700 900123', '')",
    );
    world.run("run-job pitch", 0);
    let british = json!({ "to": "+447400900123", "dial": "07400900123" });
    let korean = json!({ "to": "+821012345678", "dial": "+821012345678" });
    assert_eq!(
        Vec::from_iter(world.gateway.requests().iter().map(Request::json)),
        [british.clone(), british, korean]
    );
    assert_eq!(world.stored("status")[3], "REJECTED");
    assert_eq!(
        world
            .json("messages --to 07400900123")
            .as_array()
            .unwrap()
            .len(),
        2
    );
    world.job_is("region = 'Britain'");
    assert_has(
        &world.run("run-job pitch", 2),
        &["jobs.pitch.region", "two letters"],
    );
}

#[test]
fn a_column_with_one_of_pitchers_names_is_an_error_that_gives_both_spellings() {
    let world = World::new(Kind::Sqlite);
    world
        .source
        .run("ALTER TABLE send_request ADD message_id TEXT DEFAULT 'theirs'");
    world.insert([1]);
    world.gateway_is("body = { ref = '{{ message_id }}' }");
    assert_has(
        &world.run("run-job pitch", 2),
        &["`row.message_id`", "`pitcher.message_id`"],
    );
    world.gateway_is(
        "body = { theirs = '{{ row.message_id }}', ours = '{{ pitcher.message_id }}' }",
    );
    world.run("run-job pitch", 0);
    assert_eq!(
        world.gateway.requests()[0].json(),
        json!({ "theirs": "theirs", "ours": world.stored("message_id")[0] })
    );
}

#[test]
fn a_request_has_the_bytes_that_its_charset_names() {
    let world = World::new(Kind::Sqlite);
    world
        .source
        .run("INSERT INTO send_request VALUES (1, '', '인증 1&2'), (2, '', '배송 🚚')");
    world.gateway_is("format = 'form'\nbody = { text = '{{ msg }}' }");
    let label = |charset| {
        format!(
            "headers = {{ Content-Type = 'application/x-www-form-urlencoded; charset={charset}' }}"
        )
    };
    world.gateway_is(&label("UTF-16"));
    assert_has(
        &world.run("run-job pitch", 2),
        &["Content-Type", "cannot write the charset"],
    );
    world.gateway_is(&label("EUC-KR"));
    world.run("run-job pitch", 0);
    assert_eq!(
        Vec::from_iter(
            world
                .gateway
                .requests()
                .into_iter()
                .map(|request| request.body)
        ),
        ["text=%C0%CE%C1%F5+1%262"]
    );
    assert_has(
        &world.stored("status, response")[1],
        &["REJECTED", "a character that EUC-KR lacks"],
    );
}

#[test]
fn no_job_goes_by_a_zone_that_nobody_named() {
    let world = World::new(Kind::Sqlite);
    let check_in = |zone: &str, code| {
        let mut command = world.command("check");
        command.env("TZ", zone);
        world.start(command).exits(code)
    };
    check_in("KST-9", 0);
    world.job_is("window = '08:00-20:50'");
    assert_has(
        &check_in("Asia/Seoul", 2),
        &["jobs.pitch.window", "`timezone`"],
    );
    world.unset("jobs.pitch", "window");
    world.job_is("schedule = '0 9 * * *'");
    assert_has(&check_in("KST-9", 2), &["KST-9", "`timezone`"]);
    assert_has(
        &check_in(":/usr/share/zoneinfo/Asia/Seoul", 0),
        &["09:00:00 KST"],
    );
    world.job_is("timezone = 'Asia/Seoul'");
    check_in("KST-9", 0);
}

fn a_replay_leaves_out_what_has_expired(kind: Kind) {
    let world = World::new(kind);
    let in_seconds = kind.pick(
        "datetime('now', msg || ' seconds')",
        "now() + msg::int * interval '1 second'",
        "NOW() + INTERVAL msg SECOND",
    );
    world.source_is(&format!("expires_at = \"{in_seconds}\""));
    world
        .source
        .run("INSERT INTO send_request VALUES (1, '', '5'), (2, '', '3600'), (3, '', '-5')");
    world.gateway.answer_all(Answer::status(400));
    world.run("run-job pitch", 0);
    assert_eq!(world.stored("status"), ["REJECTED", "REJECTED", "EXPIRED"]);
    world.gateway.answer_all(Answer::ok());
    until("the first has expired", || {
        world
            .run("replay pitch --status rejected", 2)
            .contains("1 left out: expired")
    });
    world.run("replay pitch --status rejected --yes", 0);
    world.gateway.assert_once([2]);
    world.run("replay pitch --status expired --yes", 0);
    world.gateway.assert_once([2, 3]);
}

#[test]
fn a_closed_window_touches_only_its_own_rows() {
    let world = World::new(Kind::Sqlite);
    let window = |from, to| {
        let hour = |hours| {
            (Utc::now() + TimeDelta::hours(hours))
                .format("%H:%M")
                .to_string()
        };
        world.job_is(&format!(
            "window = '{}-{}'\ntimezone = 'UTC'\nwindow_for = 'id < 10'",
            hour(from),
            hour(to)
        ));
    };
    window(-1, 1);
    world.insert([1, 11]);
    world.gateway.answer_all(Answer::status(400));
    world.run("run-job pitch", 0);
    world.gateway.answer_all(Answer::ok());

    window(3, 4);
    assert_has(
        &world.run("replay pitch --status rejected --yes", 0),
        &["1 left out: outside the sending window"],
    );
    world.gateway.assert_once([11]);
    world.insert([2, 12]);
    let waiting = world.json("messages --status waiting");
    assert_eq!(
        [&waiting[0]["detail"], &waiting[1]["detail"]],
        ["the sending window is closed", "no node is running the job"]
    );
}

fn a_decimal_is_compared_as_a_number(kind: Kind) {
    let world = World::new(kind);
    // SQLite would store a DECIMAL as a float, so an application keeps exact amounts as text.
    let decimal = kind.pick("TEXT", "DECIMAL(30, 2)", "DECIMAL(30, 2)");
    world
        .source
        .run(&format!("ALTER TABLE send_request ADD amt {decimal}"));
    world.source.run(
        "INSERT INTO send_request (id, amt) VALUES (1, '10.00'), (2, '0.00'), (3, '-0.10'), \
         (4, '9007199254740992.01')",
    );
    world.gateway_is(
        "concurrency = 1\nbody = { is = \"{{ 'big' if amt > 5000 else 'small' }}\
         {{ ' zero' if amt == 0 }}{{ ' listed' if amt in [10, -0.1] }}\
         {{ ' between' if -1 < amt < 1 }}{{ ' beyond' if amt > 9007199254740992 }}\" }",
    );
    world.run("run-job pitch", 0);
    let requests = world.gateway.requests();
    assert_eq!(
        Vec::from_iter(requests.iter().map(|request| request.json()["is"].clone())),
        [
            "small listed",
            "small zero between",
            "small listed between",
            "big beyond"
        ]
    );
}

#[test]
fn ordering_a_number_against_other_text_rejects_the_row() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("body = { big = '{{ msg > 5000 }}' }");
    world.insert([1]);
    world.run("run-job pitch", 0);
    assert_eq!(world.gateway.count(), 0);
    assert_has(
        &world.stored("status, response")[0],
        &["REJECTED", "text that is not a number"],
    );
}

#[test]
fn an_operator_of_another_language_is_answered_with_the_word_to_write() {
    for (expression, advice) in [
        ("status == 200 && body.ok", "Write `and` in place of `&&`"),
        ("status == 200 || body.ok", "Write `or` in place of `||`"),
        ("!body.error", "Write `not` in place of `!`"),
    ] {
        for setting in [
            format!("success = '{expression}'"),
            format!("body = {{ text = 'Hi! {{{{ {expression} }}}}' }}"),
        ] {
            let world = World::new(Kind::Sqlite);
            world.gateway_is(&setting);
            assert_has(&world.run("run-job pitch", 2), &[advice]);
        }
    }
    let world = World::new(Kind::Sqlite);
    world.gateway_is(r#"body = { text = "Hi! && {{ msg != '||' + }}" }"#);
    assert!(!world.run("run-job pitch", 2).contains("in place of"));
}

#[test]
fn an_empty_phone_number_is_rejected_as_empty() {
    for filter in ["national", "e164"] {
        let world = World::new(Kind::Sqlite);
        world.gateway_is(&format!("body = {{ to = '{{{{ phone | {filter} }}}}' }}"));
        world
            .source
            .run("INSERT INTO send_request VALUES (1, NULL, ''), (2, '', ''), (3, '  ', '')");
        world.run("run-job pitch", 0);
        assert_eq!(world.results(), ["REJECTED|3"]);
        for response in world.stored("response") {
            assert_has(&response, &["the phone number is empty"]);
        }
    }
}

#[test]
fn a_condition_on_a_decimal_is_refused_since_its_zero_is_text() {
    let world = World::new(Kind::Sqlite);
    world
        .source
        .run("ALTER TABLE send_request ADD fee DECIMAL(10, 2) DEFAULT 0");
    world.insert([1]);
    world.gateway_is("body = { text = '{% if fee %}pay{% else %}free{% endif %}' }");
    assert_has(&world.run("run-job pitch", 2), &["fee != 0"]);
    world.gateway_is("body = { text = '{% if fee != 0 %}pay{% else %}free{% endif %}' }");
    world.run("run-job pitch", 0);
    assert_eq!(world.gateway.requests()[0].json()["text"], "free");
}
