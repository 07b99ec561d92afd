//! No recipient, redacted value or secret leaves in a log, an error, a command's output or a page.

use std::fs;

use crate::flows::{flow_is, step};
use crate::support::*;

/// All that an operator can see of the world's jobs.
fn all_that_shows(world: &World) -> String {
    world.run("pause pitch", 0);
    let (daemon, url) = world.listen();
    let mut seen = String::new();
    for page in ["executions", "overview?minutes=5"] {
        seen += &agent()
            .get(format!("{url}/api/{page}"))
            .call()
            .unwrap()
            .body_mut()
            .read_to_string()
            .unwrap();
    }
    let messages = agent()
        .post(format!("{url}/api/messages"))
        .content_type("application/json")
        .send("{}");
    seen += &messages.unwrap().body_mut().read_to_string().unwrap();
    for command in ["messages", "executions", "show 1", "status"] {
        seen += &(world.run(command, 0) + &world.json(command).to_string());
    }
    seen.extend(
        world
            .repository
            .rows("SELECT SHORT_CONTEXT FROM BATCH_STEP_EXECUTION_CONTEXT"),
    );
    seen.extend(
        world
            .repository
            .rows("SELECT EXIT_MESSAGE FROM BATCH_JOB_EXECUTION"),
    );
    let files = fs::read_dir(world.path("logs")).into_iter().flatten();
    seen.extend(files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()));
    seen + &daemon.log()
}

#[track_caller]
fn assert_lacks(text: &str, parts: &[&str]) {
    for part in parts {
        let at = text.find(part);
        assert!(
            at.is_none(),
            "`{part}` shows in: {}",
            &text[text.floor_char_boundary(at.unwrap_or(0).saturating_sub(150))..]
        );
    }
}

#[test]
fn a_recipient_that_is_a_part_of_the_key_is_masked() {
    for recipient in [
        "01073330002",
        "kim.minsu@example.com",
        "device-token-7f3a9c",
    ] {
        let world = World::new(Kind::Sqlite);
        world.source.run(&format!(
            "CREATE TABLE outbox (day TEXT NOT NULL, dest TEXT NOT NULL, PRIMARY KEY (day, dest)); \
             INSERT INTO outbox VALUES ('2025-01-15', '{recipient}'); \
             CREATE TRIGGER keep BEFORE DELETE ON outbox BEGIN SELECT RAISE(ABORT, 'kept'); END"
        ));
        world.source_is("table = 'outbox'");
        world.job_is("recipient = 'dest'");
        world.set("logs", "dir = 'logs'");
        let seen = world.run("check", 0) + &world.run("run-job pitch", 1) + &all_that_shows(&world);
        assert_has(&seen, &["cannot be removed", "2025-01-15", "****"]);
        assert_lacks(&seen, &[recipient]);
    }
}

#[test]
fn a_phone_number_is_masked_in_any_spelling_and_times_are_not() {
    const NUMBERS: &str =
        r"010 7333 0002, 010.7333.0003, +82 10 7111 0003, %2B821071110007, \n01071110009";
    const TIMES: &str = "1736901000 2025-01-15T09:30:00.021234567";
    let world = World::new(Kind::Sqlite);
    world.job_is("recipient = 'phone'");
    fs::write(world.path("text"), format!("{NUMBERS} {TIMES}")).unwrap();
    flow_is(&world, &[step("print", "cat text", "")]);
    world.run("run-job flow", 0);
    world.source.run(&format!(
        "INSERT INTO send_request VALUES (1, '01000000001', 'Call' || char(10) || '01071110009 {NUMBERS}')"
    ));
    world
        .gateway
        .answer_all(Answer::status(400).body(&format!("{NUMBERS} {TIMES}")));
    world.run("run-job pitch", 0);
    let seen = all_that_shows(&world);
    assert_has(&seen, &[TIMES, "010****0002"]);
    assert_lacks(
        &seen,
        &[
            "7333 0002",
            "7333.0003",
            "7111 0003",
            "71110007",
            "71110009",
        ],
    );
}

#[test]
fn a_reply_that_quotes_the_recipient_is_masked_in_any_spelling() {
    for (recipient, echo) in [
        (
            "Kim.Minsu@Example.com",
            "Kim.Minsu@Example.com kim.minsu@example.com Kim.Minsu%40Example.com",
        ),
        (
            "U:Kim/Minsu+7f3a",
            r"u:kim/minsu+7f3a U%3AKim%2FMinsu%2B7f3a U:Kim\/Minsu\u002b7f3a",
        ),
    ] {
        let world = World::new(Kind::Sqlite);
        world.job_is("recipient = 'msg'");
        world.source.run(&format!(
            "INSERT INTO send_request VALUES (1, '', '{recipient}')"
        ));
        world
            .gateway
            .answer_all(Answer::status(503).body(echo).header("retry-after", "60"));
        let seen = world.run("run-job pitch", 1) + &all_that_shows(&world);
        assert_has(&seen, &["last_response", "it was told"]);
        assert_lacks(&seen.to_lowercase(), &["minsu"]);
    }
}

#[test]
fn a_redacted_value_is_taken_out_of_other_columns_and_of_escaped_replies() {
    for redacted in ["code", "msg"] {
        let world = World::new(Kind::Sqlite);
        world.source.run("ALTER TABLE send_request ADD code TEXT");
        world
            .source
            .run("INSERT INTO send_request VALUES (1, '01000000001', '인증번호 K7Q2ZP 입니다', 'K7Q2ZP')");
        world.job_is(&format!("redact = '{redacted}'\nrecipient = 'phone'"));
        world
            .gateway
            .answer_all(Answer::ok().body(r#"{"text":"\ubc88\ud638 K7Q2ZP \uc785"}"#));
        let mut seen =
            world.run("run-job pitch --dry-run", 0) + &world.run("run-job pitch --limit 1", 0);
        seen += &(all_that_shows(&world) + &world.stored("payload, response")[0]);
        assert_has(&world.gateway.requests()[0].body, &["K7Q2ZP"]);
        assert_lacks(&seen, &["K7Q2ZP"]);
    }
}

#[test]
fn a_token_in_a_urls_path_is_a_secret() {
    for (path, token) in [
        (
            "services/T0A1B2C3D/B0A1B2C3D/",
            "madeUpTokenOfTwentyFourLetters",
        ),
        ("bot", "123456:made-up-token-for-a-test"),
    ] {
        let world = World::new(Kind::Sqlite);
        world.gateway_is(&format!(
            "url = '{}/{path}{token}/send'",
            world.gateway.url()
        ));
        world.gateway_is("headers = { X-Account = 'made-up-account' }");
        world
            .gateway
            .answer(|request| Answer::status(400).body(&request.path));
        world.insert([1]);
        let mut seen = world.run("run-job pitch --dry-run", 0) + &world.run("run-job pitch", 0);
        seen += &world.stored("response")[0];
        seen += &format!(
            "{:?}",
            pitcher::Config::load(world.path("pitcher.toml")).unwrap()
        )
        .replace("made-up-account", token);
        assert_has(&seen, &["***/send"]);
        assert_lacks(&seen, &[token]);
    }
}

#[test]
fn a_redacted_value_does_not_stay_in_the_freed_pages_of_a_sqlite_repository() {
    let world = World::new(Kind::Sqlite);
    // The queue compresses its rows. Random padding makes this one fill pages of its own.
    let padding = || String::from_iter(std::iter::repeat_with(fastrand::alphabetic).take(20_000));
    world.source.run(&format!(
        "INSERT INTO send_request VALUES (1, '01000000001', '{} #7%2#4%9 {}')",
        padding(),
        padding()
    ));
    world.job_is("redact = 'msg'");
    world.run("run-job pitch", 0);
    assert_has(&world.gateway.requests()[0].body, &["#7%2#4%9"]);
    world.repository.rows("PRAGMA wal_checkpoint(TRUNCATE)");
    let file = fs::read(world.repository.url.trim_start_matches("sqlite:")).unwrap();
    assert!(!String::from_utf8_lossy(&file).contains("#7%2#4%9"));
}

#[test]
fn a_cancel_that_is_done_keeps_no_phone_number_in_the_audit() {
    let world = World::new(Kind::Sqlite);
    world.source.run(
        "INSERT INTO send_request VALUES (1, '010-2345-0001', 'a'), (2, '010-2345-0002', 'b')",
    );
    world.cancel("phone='010-2345-0002'", 0);
    assert_eq!(world.source.rows("SELECT id FROM send_request"), ["1"]);
    let audit = world.repository.rows("SELECT detail FROM pitcher_audit");
    assert_has(&audit[0], &["cancel", "phone=", "****"]);
    assert_lacks(&audit[0], &["010-2345-0002"]);
}
