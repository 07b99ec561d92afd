//! A reply that says a message was accepted, or seems to, never leads to a second copy.

use crate::channels::{SOLAPI, world_of};
use crate::support::*;

/// `{"code":"0000"}`
const GZIPPED: &[u8] = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x02\x03\xab\x56\x4a\xce\x4f\x49\x55\xb2\
    \x52\x32\x00\x02\xa5\x5a\x00\x39\x88\x78\x05\x0f\x00\x00\x00";

/// Sends one row, checks that it went out once, and returns its status and response.
#[track_caller]
fn result_of(gateway: &str, answer: Answer) -> String {
    let world = World::new(Kind::Sqlite);
    world.gateway_is(gateway);
    world.gateway.answer_all(answer);
    world.insert([1]);
    world.run("run-job pitch", 0);
    assert_eq!(world.gateway.count(), 1);
    world.stored("status, response").remove(0)
}

#[test]
fn a_missing_field_is_false() {
    for (rule, body, status) in [
        ("not body.error", r#"{"id":"a1"}"#, "SENT"),
        ("not body.error", r#"{"error":"no"}"#, "REJECTED"),
        ("not body.error.code", r#"{"id":"a1"}"#, "SENT"),
        ("body.code != 'E'", r#"{"id":"a1"}"#, "SENT"),
        ("body.id", r#"{"error":"no"}"#, "REJECTED"),
        // The name may be misspelt, and the message accepted.
        ("body.cdoe == '0000'", r#"{"code":"0000"}"#, "UNKNOWN"),
        ("body.sucess", r#"{"success":true}"#, "UNKNOWN"),
        ("body.error is undefined", "<html>Sign in</html>", "UNKNOWN"),
    ] {
        let result = result_of(&format!("success = \"{rule}\""), Answer::ok().body(body));
        assert!(result.starts_with(status), "{rule} on {body}: {result}");
    }
}

#[test]
fn a_misspelt_field_in_any_rule_sends_no_second_copy() {
    for key in ["retry", "pause", "reject"] {
        let result = result_of(
            &format!("{key} = 'not body.okay'"),
            Answer::ok().body(r#"{"ok":true}"#),
        );
        assert_has(&result, &["UNKNOWN|HTTP 200, but its body lacks"]);
    }
    assert_has(
        &result_of("reject = 'body.id is undefined'", Answer::ok()),
        &["REJECTED"],
    );
    assert_has(&result_of("retry = 'body.busy'", Answer::ok()), &["SENT"]);
}

#[test]
fn a_rule_that_fails_on_a_field_does_not_take_the_message_as_accepted() {
    let result = |body| result_of("reject = 'body.code >= 4000'", Answer::ok().body(body));
    assert_has(&result(r#"{"code":"E1"}"#), &["UNKNOWN"]);
    assert_has(&result(r#"{"code":"4001"}"#), &["REJECTED"]);
    assert_has(&result(r#"{"id":"a1"}"#), &["SENT"]);
}

#[test]
fn a_batch_that_reports_one_failure_has_its_other_messages_sent_once() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("batch = 3\nreject = 'not body.results[index].ok'");
    world.gateway.answer_all(
        Answer::ok().body(r#"{"success":false,"results":[{"ok":false},{"ok":true},{"ok":true}]}"#),
    );
    world.insert(1..=3);
    world.run("run-job pitch", 0);
    assert_eq!(world.gateway.count(), 1);
    assert_eq!(world.stored("status"), ["REJECTED", "SENT", "SENT"]);
}

#[test]
fn a_2xx_that_a_rule_cannot_read_is_not_repeated_and_says_why() {
    let rule = "success = \"body.code == '0000'\"\non_unknown = 'retry'";
    let encoded = |name| Answer::ok().bytes(GZIPPED).header("Content-Encoding", name);
    assert_eq!(result_of(rule, encoded("gzip")), r#"SENT|{"code":"0000"}"#);
    for (answer, why) in [
        (Answer::ok().body("OK"), "its body is not JSON: OK"),
        (Answer::ok().body(""), "its body is empty"),
        (encoded("br"), "Content-Encoding \"br\""),
        (
            Answer::ok().header("X-Note", "folded\r\n over two lines"),
            "its headers cannot be read",
        ),
    ] {
        assert_has(&result_of(rule, answer), &["UNKNOWN|HTTP 200, but", why]);
    }
    assert_eq!(
        result_of(
            "",
            Answer::ok().header("X-Note", "folded\r\n over two lines")
        ),
        "SENT|"
    );
}

#[test]
fn a_rule_that_names_the_status_is_asked_about_every_reply() {
    let rule = "success = 'status in [200, 302]'\non_unknown = 'hold'";
    assert_eq!(result_of(rule, Answer::status(302)), "SENT|");
    assert_eq!(result_of(rule, Answer::status(400)), "REJECTED|HTTP 400");
    assert_eq!(
        result_of("success = 'not body.error'", Answer::status(400).body("{}")),
        "REJECTED|HTTP 400: {}"
    );
}

#[test]
fn with_no_rule_a_200_that_is_plainly_no_success_ends_as_unknown() {
    for (body, status) in [
        (
            "<!DOCTYPE html><title>Sign in</title>",
            "UNKNOWN|HTTP 200, but its body is an HTML page",
        ),
        (
            r#"{"success":false}"#,
            "UNKNOWN|HTTP 200, but its body reports a failure",
        ),
        (r#"{"ok":false,"description":"no chat"}"#, "UNKNOWN"),
        (r#"{"error":{"code":7}}"#, "UNKNOWN"),
        (
            r#"{"success":true,"error":null,"errors":[],"retry":false}"#,
            "SENT",
        ),
        ("<?xml version=\"1.0\"?><result>0</result>", "SENT"),
    ] {
        assert_has(&result_of("", Answer::ok().body(body)), &[status]);
    }
    assert_has(
        &result_of(
            "success = 'status == 200'",
            Answer::ok().body("<html>OK</html>"),
        ),
        &["SENT"],
    );
}

#[test]
fn a_reply_is_decoded_under_any_name_of_its_charset() {
    let body = encoding_rs::EUC_KR.encode(r#"{"result":"성공"}"#).0;
    let rule = "success = \"body.result == '성공'\"";
    for label in [
        "charset=MS949",
        "charset=\"cp949\"; version=1",
        "Charset=euc-kr",
    ] {
        let answer = Answer::ok()
            .bytes(&body)
            .header("Content-Type", &format!("application/json; {label}"));
        assert_eq!(result_of(rule, answer), r#"SENT|{"result":"성공"}"#);
    }
    assert_has(
        &result_of(rule, Answer::ok().bytes(&body)),
        &["UNKNOWN", "charset"],
    );
}

#[test]
fn a_sample_shows_each_reply_and_how_it_was_judged() {
    let world = World::new(Kind::Sqlite);
    world.gateway.answer(|request| {
        if request.id() == 1 {
            Answer::ok()
        } else {
            Answer::status(400).body("no")
        }
    });
    world.insert(1..=5);
    assert_has(
        &world.run("run-job pitch --limit 2", 0),
        &[
            r#"row 1: SENT at gateway main, by its 2xx status alone, as it has no `success` rule: {"code":"0000"}"#,
            "row 2: REJECTED at gateway main: HTTP 400: no",
        ],
    );
}

#[test]
fn a_sample_names_the_rule_that_rejected_a_2xx() {
    for (rule, name) in [
        ("success = \"body.code == 'OK'\"", "success"),
        ("reject = \"body.code == 'E1'\"", "reject"),
    ] {
        let world = World::new(Kind::Sqlite);
        world.gateway_is(rule);
        world
            .gateway
            .answer_all(Answer::ok().body(r#"{"code":"E1"}"#));
        world.insert(1..=1);
        let line = format!("row 1: REJECTED at gateway main, by its `{name}` rule: HTTP 200");
        assert_has(&world.run("run-job pitch --limit 1", 0), &[&line]);
    }
}

#[test]
fn messages_that_only_seemed_accepted_are_replayed_by_their_response() {
    let world = World::new(Kind::Sqlite);
    world.gateway.answer(|request| {
        Answer::ok().body(if request.id() == 2 {
            "maintenance"
        } else {
            "queued"
        })
    });
    world.insert(1..=3);
    world.run("run-job pitch", 0);
    world.gateway.answer_all(Answer::ok().body("queued"));
    assert_has(
        &world.run("replay pitch --status sent --yes", 2),
        &["--since"],
    );
    for _ in 0..2 {
        world.run(
            "replay pitch --status sent --since 1h --response maintenance --yes",
            0,
        );
    }
    assert_eq!(
        (
            world.gateway.repeats(1..=3),
            world.gateway.taken()[&2].len()
        ),
        (1, 2)
    );
    assert_eq!(world.stored("status, response"), ["SENT|queued"; 3]);
}

#[test]
fn a_request_that_cannot_be_built_is_rejected_and_not_in_doubt() {
    let world = world_of(&SOLAPI.replace("subject = ''", "customFields = '{{ msg }}'"));
    world.insert([1]);
    assert!(!world.run("run-job pitch", 0).contains("panicked"));
    assert_has(
        &world.stored("status, response")[0],
        &["REJECTED", "customFields is not an object"],
    );
}

#[test]
fn a_rule_compares_text_with_the_number_or_boolean_that_it_spells() {
    let mut wrong = Vec::new();
    for (rule, body, status) in [
        ("body.code == 0", r#"{"code":"0000"}"#, "SENT"),
        ("body.code == 0000", r#"{"code":"0000"}"#, "SENT"),
        ("body.code != 0", r#"{"code":"0000"}"#, "REJECTED"),
        ("body.n == '0'", r#"{"n":0}"#, "SENT"),
        ("body.ok == 'true'", r#"{"ok":true}"#, "SENT"),
        ("status == '200'", "{}", "SENT"),
        ("status in ['200']", "{}", "SENT"),
        ("status not in ['200']", "{}", "REJECTED"),
        ("body.n < '1'", r#"{"n":5}"#, "REJECTED"),
        ("1000 <= body.code < 2000", r#"{"code":"1500"}"#, "SENT"),
        ("1000 <= body.code < 2000", r#"{"code":"0500"}"#, "REJECTED"),
        ("body.code < 1", r#"{"code":"E1"}"#, "UNKNOWN"),
        // Text is compared with text as it is written, and a code is not read as an exponent.
        ("body.code == '0'", r#"{"code":"0000"}"#, "REJECTED"),
        ("body.code == 0", r#"{"code":"0E01"}"#, "REJECTED"),
        // The name may be misspelt, and the message accepted.
        ("body.cdoe == 0", r#"{"code":"0000"}"#, "UNKNOWN"),
        ("body.cdoe in [0]", r#"{"code":"0000"}"#, "UNKNOWN"),
    ] {
        let result = result_of(&format!("success = \"{rule}\""), Answer::ok().body(body));
        if !result.starts_with(status) {
            wrong.push(format!("{rule} on {body}: {result}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_missing_field_is_none() {
    for (rule, body, status) in [
        ("success = 'body.error is none'", r#"{"id":1}"#, "SENT"),
        (
            "success = 'body.error is none'",
            r#"{"error":null}"#,
            "SENT",
        ),
        (
            "success = 'body.error is none'",
            r#"{"error":7}"#,
            "REJECTED",
        ),
        ("success = 'body.error is none'", "<html>", "UNKNOWN"),
        ("reject = 'body.error is not none'", r#"{"id":1}"#, "SENT"),
        // The name may be misspelt, and the message accepted.
        ("retry = 'body.di is none'", r#"{"id":1}"#, "UNKNOWN"),
    ] {
        let result = result_of(rule, Answer::ok().body(body));
        assert!(result.starts_with(status), "{rule} on {body}: {result}");
    }
}
