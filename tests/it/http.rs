//! The `http` gateway: what goes on the wire, and what each reply means.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crate::support::*;

fn world_with(rows: i64, gateway: &str) -> World {
    let world = World::new(Kind::Sqlite);
    world.insert(1..=rows);
    world.gateway_is(gateway);
    world
}

#[test]
fn the_default_request_is_the_row_with_its_id_in_a_header() {
    let world = world_with(
        1,
        "headers = { Authorization = 'Bearer abc', X-Row = 'r{{ id }}' }",
    );
    world.run("run-job pitch", 0);
    let request = &world.gateway.requests()[0];
    assert_eq!((&*request.method, &*request.path), ("POST", "/send"));
    assert_eq!(
        request.body,
        r#"{"id":1,"phone":"01000000001","msg":"code 1"}"#
    );
    let header = |name: &str| request.headers[name].as_str();
    assert_eq!(
        [
            header("content-type"),
            header("authorization"),
            header("x-row")
        ],
        ["application/json", "Bearer abc", "r1"]
    );
    assert_eq!(
        header("idempotency-key")
            .parse::<uuid::Uuid>()
            .unwrap()
            .get_version_num(),
        7
    );
    let result = world
        .repository
        .rows("SELECT message_id, response FROM pitcher_result");
    assert_eq!(
        result,
        [format!(
            r#"{}|{{"code":"0000"}}"#,
            header("idempotency-key")
        )]
    );
}

#[test]
fn row_text_stays_text_in_templates_and_headers() {
    let body = "{ to = '{{ phone }}', text = '[{{ msg }}]', same = '{{ msg }}', n = '{{ id | tojson }}', \
                ref = '{{ message_id }}', more = { list = ['{{ id + 1 }}', '{{ [id, phone] | tojson }}', 2, true] } }";
    let world = world_with(
        0,
        &format!("body = {body}\nheaders = {{ X-To = '<{{{{ phone }}}}>' }}"),
    );
    let text = "\",\"to\":\"evil\" {{ 7*7 }} \\ ${HOME}\n인증 🚚";
    world.source.run(&format!(
        "INSERT INTO send_request VALUES (1, NULL, '{text}'), (2, 'a\r\nX-Evil: 1', '')"
    ));
    world.run("run-job pitch", 0);
    let [request] = &world.gateway.requests()[..] else {
        panic!("the forged header was sent")
    };
    let expected = serde_json::json!({
        "to": "", "text": format!("[{text}]"), "same": text, "n": 1, "ref": request.headers["idempotency-key"],
        "more": { "list": ["2", [1, null], 2, true] },
    });
    assert_eq!(
        (request.json(), request.headers["x-to"].as_str()),
        (expected, "<>")
    );
    assert!(world.repository.has(
        "pitcher_result WHERE status = 'REJECTED' AND response LIKE '%x-to%' AND attempts = 0"
    ));
}

#[test]
fn each_status_means_what_the_table_says() {
    let lines = [
        (&[201, 204][..], "SENT|1"),
        (&[400, 410, 413, 422], "REJECTED|1"),
        (&[301, 307, 401, 402, 403, 404, 405, 429, 503], "SENT|1"),
        (&[408, 409, 500, 502, 504], "SENT|2"),
    ];
    let cases: Vec<_> = lines
        .iter()
        .flat_map(|(statuses, result)| statuses.iter().map(move |status| (*status, *result)))
        .collect();
    let world = world_with(0, "concurrency = 1");
    for (status, result) in cases {
        let tries = Dial::default();
        world.gateway.answer(move |_| {
            if tries.add(1) == 1 {
                Answer::status(status)
            } else {
                Answer::ok()
            }
        });
        world.insert([i64::from(status)]);
        world.run("run-job pitch", 0);
        let stored = world.repository.rows(&format!(
            "SELECT status, attempts FROM pitcher_result WHERE source_key = '{status}'"
        ));
        assert_eq!(stored, [result], "{status}");
    }
}

#[test]
fn h2_rules_read_the_body_and_what_they_cannot_read_is_unknown() {
    let rules = r#"success = "body.code == '0000'"
                   pause = "body.code == 'NO_CREDIT'"
                   retry = "status == 400 and headers['X-Busy'] == 'yes'"
                   reject = "status == 500 and 'bad number' in body""#;
    let world = world_with(7, rules);
    let seen = world.gateway.clone();
    world.gateway.answer(move |request| match request.id() {
        id if seen
            .requests()
            .iter()
            .filter(|earlier| earlier.id() == id)
            .count()
            > 1 =>
        {
            Answer::ok()
        }
        1 => Answer::ok().body(r#"{"code":"1002"}"#),
        2 => Answer::ok().body("<html>Welcome</html>"),
        3 => Answer::ok().body(""),
        4 => Answer::ok().body(r#"{"error":"?"}"#),
        5 => Answer::ok().body(r#"{"code":"NO_CREDIT"}"#),
        6 => Answer::status(400).header("x-busy", "yes"),
        _ => Answer::status(500).body("a bad number"),
    });
    world.run("run-job pitch", 0);
    let results = world
        .repository
        .rows("SELECT status, attempts FROM pitcher_result ORDER BY source_key");
    assert_eq!(
        results,
        [
            "REJECTED|1",
            "UNKNOWN|1",
            "UNKNOWN|1",
            "UNKNOWN|1",
            "SENT|1",
            "SENT|2",
            "REJECTED|1"
        ]
    );
}

#[test]
fn h3_retry_after_pauses_the_whole_gateway() {
    let date = || httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3));
    let forms: [(fn() -> String, u64); 3] =
        [(|| "2".into(), 2000), (date, 1900), (|| "soon".into(), 0)];
    for (value, least) in forms {
        let world = world_with(4, "concurrency = 1");
        let tries = Dial::default();
        world.gateway.answer(move |_| match tries.add(1) {
            1 => Answer::status(429).header("Retry-After", &value()),
            _ => Answer::ok(),
        });
        world.run("run-job pitch", 0);
        let requests = world.gateway.requests();
        assert!(requests[1].arrived - requests[0].arrived >= Duration::from_millis(least));
        world.assert_delivered(1..=4);
    }
    let world = world_with(4, "concurrency = 1");
    world
        .gateway
        .answer_all(Answer::status(429).header("Retry-After", "999999"));
    world.run("run-job pitch", 1);
    assert_eq!((world.gateway.count(), world.waiting()), (1, 4));
}

#[test]
fn h4_a_redirect_is_not_followed_and_keeps_the_row() {
    let world = world_with(2, "");
    world.gateway.answer(|request| match &*request.path {
        "/login" => Answer::ok(),
        _ => Answer::status(302).header("Location", "/login"),
    });
    assert_has(&world.run("run-job pitch", 1), &["HTTP 302, a redirect"]);
    assert!(
        world
            .gateway
            .requests()
            .iter()
            .all(|request| request.path == "/send")
    );
    assert_eq!((world.waiting(), world.results().len()), (2, 0));
}

#[test]
fn h6_an_outage_uses_up_no_attempts_and_few_requests() {
    std::thread::scope(|scope| {
        for status in [401, 404, 500, 503] {
            scope.spawn(move || {
                let world = world_with(1000, "max_attempts = 2");
                let served = Dial::default();
                world.gateway.answer(move |_| {
                    if served.add(1) <= 100 {
                        Answer::ok()
                    } else {
                        Answer::status(status)
                    }
                });
                world.gateway.answer_checks(status);
                let started = Instant::now();
                world.run("run-job pitch", 1);
                assert!(
                    started.elapsed() > Duration::from_secs(5),
                    "gave up on a short outage"
                );
                assert!(
                    world.gateway.count() < 200,
                    "{} requests",
                    world.gateway.count()
                );
                assert_eq!(
                    (world.waiting(), world.results()),
                    (900, vec!["SENT|100".to_owned()]),
                    "{status}"
                );
                world.gateway.answer_all(Answer::ok());
                world.gateway.answer_checks(405);
                world.run("run-job pitch", 0);
                world.assert_delivered(1..=1000);
            });
        }
    });
}

#[test]
fn a_message_that_fails_while_others_pass_is_given_up_alone() {
    for (status, result) in [(500, "UNKNOWN|2"), (507, "FAILED|4"), (404, "REJECTED|3")] {
        let world = world_with(20, "max_attempts = 4\nretry = 'status == 507'");
        world.gateway.answer(move |request| {
            sleep_ms(20);
            if request.id() == 5 {
                Answer::status(status)
            } else {
                Answer::ok()
            }
        });
        world.run("run-job pitch", 0);
        assert_eq!(
            world
                .repository
                .rows("SELECT status, attempts FROM pitcher_result WHERE status <> 'SENT'"),
            [result]
        );
        let tries = world
            .gateway
            .requests()
            .iter()
            .filter(|request| request.id() == 5)
            .count();
        assert!(result.ends_with(&tries.to_string()) && world.waiting() == 0);
    }
}

#[test]
fn the_pool_is_bounded_and_full() {
    let world = world_with(200, "concurrency = 20");
    let gate = world.gateway.stall();
    let mut run = world.spawn("run-job pitch");
    world.gateway.await_count(20);
    // A full pool shows no sign of it, so one more request is given time to arrive.
    sleep_ms(300);
    assert_eq!(world.gateway.count(), 20);
    gate.set(1);
    run.exits(0);
}

#[test]
fn a_slow_reply_holds_up_no_later_cycle() {
    let world = world_with(500, "timeout = '60s'");
    let seen = world.gateway.clone();
    world.gateway.answer(move |request| {
        if request.id() == 1 {
            seen.await_count(500);
        }
        Answer::ok()
    });
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=500);
}

#[test]
fn an_unreachable_gateway_is_named_and_touches_no_row() {
    let port = Server::unused_port();
    let world = world_with(
        3,
        &format!("url = 'http://127.0.0.1:{port}/secret-path'\non_unknown = 'hold'"),
    );
    let output = world.run("run-job pitch", 1);
    assert_has(
        &output,
        &["Connection refused", &format!("127.0.0.1:{port}")],
    );
    assert!(!output.contains("secret-path") && world.waiting() == 3 && world.results().is_empty());
}

#[test]
fn https_checks_the_certificate() {
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let key = identity.signing_key.serialize_der().try_into().unwrap();
    #[expect(deprecated)]
    let tls = rustls::ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key);
    let gateway = Gateway::start(Some(Arc::new(tls.unwrap())));
    let world = world_with(
        50,
        &format!("url = 'https://localhost:{}/send'", gateway.port),
    );
    world.source.run(&format!(
        "UPDATE send_request SET msg = '{}' WHERE id = 1",
        "x".repeat(100_000)
    ));
    assert_has(&world.run("run-job pitch", 1), &["certificate"]);
    assert_eq!(gateway.count(), 0);
    std::fs::write(world.path("ca.pem"), identity.cert.pem()).unwrap();
    world.gateway_is("ca = 'ca.pem'");
    world.run("run-job pitch", 0);
    gateway.assert_once(1..=50);
}

#[test]
fn a_slice_sees_its_column_and_its_reply() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is(
        "body = { a = '{{ msg[:4] }}', b = '{% set phone = phone[-2:] %}{{ phone }}' }",
    );
    world.gateway_is("success = \"body.code[:1] == '2'\"");
    world
        .gateway
        .answer_all(Answer::ok().body(r#"{"code":"2000"}"#));
    world.insert([7]);
    world.run("run-job pitch", 0);
    assert_eq!(world.gateway.requests()[0].body, r#"{"a":"code","b":"07"}"#);
    assert_eq!(world.results(), ["SENT|1"]);
    world.gateway_is("body = { a = '{{ mgs[:4] }}' }");
    assert_has(&world.run("run-job pitch", 2), &["no column `mgs`"]);
}
