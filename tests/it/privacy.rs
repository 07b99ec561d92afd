//! The values that `redact` names go to the gateway, and nowhere else.

use std::fs;

use crate::support::*;

#[test]
fn a_redacted_value_reaches_the_gateway_and_nothing_else() {
    let world = World::new(Kind::Sqlite);
    world.job_is("redact = ['msg']\nrecipient = 'phone'");
    world.set("logs", "dir = 'logs'");
    world.source.run("INSERT INTO send_request VALUES (1, '01011112222', '인증번호 481516'), (2, '01011113333', 'code 234277')");
    let mut seen = world.run("run-job pitch --dry-run", 0);
    // The second is left waiting, with the echo as its last reply.
    world.gateway.answer(|request| match request.id() {
        1 => Answer::status(400).body(&request.body),
        _ => Answer::status(503)
            .body(&request.body)
            .header("retry-after", "60"),
    });
    seen += &world.run("run-job pitch --limit 1", 0);
    seen += &world.run("run-job pitch", 1);
    assert_has(&world.gateway.requests()[0].body, &["인증번호 481516"]);
    assert_eq!(
        world.stored("payload"),
        [r#"{"id":1,"phone":"01011112222","msg":"***"}"#]
    );
    assert_has(
        &world.run("replay pitch --status rejected --yes", 0),
        &["1 left out: redacted", "nothing to replay"],
    );

    world.set("server", "token = 'open-sesame'");
    world.gateway_is("receipt_secret = 'open-sesame'");
    world
        .repository
        .run("UPDATE pitcher_result SET status = 'SENT'");
    let ((_daemon, url), id) = (world.listen(), &world.stored("message_id")[0]);
    agent()
        .get(format!(
            "{url}/receipts/main?secret=open-sesame&id={id}&status=failed&detail=481516"
        ))
        .call()
        .unwrap();
    assert_eq!(world.stored("receipt"), ["failed"]);
    let page = agent()
        .post(format!("{url}/api/messages"))
        .header("authorization", "Bearer open-sesame")
        .content_type("application/json")
        .send("{}");
    seen += &page.unwrap().body_mut().read_to_string().unwrap();
    seen += &(world.json("messages").to_string()
        + &world.json("executions").to_string()
        + &world.stored("response")[0]);
    seen.extend(
        fs::read_dir(world.path("logs"))
            .unwrap()
            .map(|file| fs::read_to_string(file.unwrap().path()).unwrap()),
    );
    assert_has(&seen, &["last_response", "it was told", "payload"]);
    assert!(
        ["481516", "234277", "인증번호"]
            .iter()
            .all(|secret| !seen.contains(secret)),
        "{seen}"
    );
}

#[test]
fn what_cannot_be_redacted_is_refused() {
    for (settings, cause) in [
        ("redact = 'mgs'", "no column `mgs`"),
        ("redact = 'id'", "a part of the key"),
        (
            "redact = 'phone'\nrecipient = 'phone'",
            "cannot be redacted",
        ),
    ] {
        let world = World::new(Kind::Sqlite);
        world.job_is(settings);
        assert_has(
            &world.run("run-job pitch", 2),
            &["jobs.pitch.redact", cause],
        );
    }
}
