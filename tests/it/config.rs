//! Bad input: each error names the cause and the fix, and no row is touched.

use std::fs;

use crate::support::*;

on_every_database!(a_missing_table_or_column_lists_what_exists);
on_servers!(an_unreachable_server_is_named_without_its_password);

#[test]
fn a_character_that_only_looks_right_is_named() {
    for (line, code) in [
        ("url =\u{A0}'http://a'", "U+00A0"),
        ("url\u{3000}= 'http://a'", "U+3000"),
        ("\u{A0}url = 'http://a'", "U+00A0"),
        ("url = “http://a”", "U+201C"),
    ] {
        let error = pitcher::Config::parse(&format!("[gateways.main]\n{line}"), "p.toml".as_ref())
            .unwrap_err();
        assert!(
            ["line 2", code]
                .iter()
                .all(|part| error.to_string().contains(part)),
            "{line}: {error}"
        );
    }
}

#[test]
fn a_wrong_setting_is_named_with_its_line_and_its_fix() {
    let cases: &[(&str, &str, &[&str])] = &[
        (
            "gateways.main",
            "concurency = 4",
            &[
                "line 7",
                "unknown key `concurency`",
                "Did you mean `concurrency`",
            ],
        ),
        (
            "gateways.main",
            "concurrency = 0",
            &["line 6", "gateways.main.concurrency", "from 1 to 10000"],
        ),
        (
            "gateways.main",
            "timeout = 10",
            &["line 7", "with its unit"],
        ),
        (
            "gateways.main",
            "url = 'gateway.example/send'",
            &["line 5", "http://"],
        ),
        (
            "gateways.main",
            "on_unknown = 'holt'",
            &["line 7", "Did you mean `hold`"],
        ),
        (
            "gateways.main",
            "body = { to = '{{ phone' }",
            &["line 7", "`to` is not a valid template"],
        ),
        (
            "gateways.main",
            "body = { to = '{{ phon }}' }",
            &["line 7", "no column `phon`", "Did you mean `phone`"],
        ),
        (
            "gateways.main",
            "body = { to = '{{ phone | uper }}' }",
            &["line 7", "uper"],
        ),
        (
            "gateways.main",
            "success = 'body.code == OK'",
            &["line 7", "unknown name `OK`"],
        ),
        (
            "gateways.main",
            "success = 'body.code = 1'",
            &["line 7", "not a valid rule"],
        ),
        (
            "gateways.main",
            "headers = { A = '${PITCHER_UNSET}' }",
            &["line 7", "PITCHER_UNSET is not set"],
        ),
        ("gateways.main", "timeout = \"10s", &["line 7"]),
        (
            "gateways.other",
            "timeout = '1s'",
            &["line 12", "`url` is missing"],
        ),
        (
            "jobs.pitch",
            "gateway = 'mian'",
            &["line 8", "Did you mean `main`"],
        ),
        (
            "gateways.main",
            "kind = 'twilio'",
            &["`account_sid` is missing"],
        ),
        (
            "gateways.main",
            "api_key = 'x'",
            &["line 7", "no use for it"],
        ),
        ("gateways.main", "format = 'form'", &["`body` is missing"]),
        (
            "gateways.main",
            "rate = 0",
            &["line 7", "messages a second"],
        ),
        (
            "jobs.pitch",
            "ordered = 'phon'",
            &["line 9", "Did you mean `phone`"],
        ),
        (
            "jobs.pitch",
            "route = '{{ chanel }}'",
            &["line 9", "no column `chanel`"],
        ),
        (
            "jobs.pitch",
            "fallback = 'sms'",
            &["line 9", "no [gateways.sms]"],
        ),
        ("jobs.pitch", "window = '8-20'", &["line 9", "08:00-20:50"]),
        (
            "jobs.pitch.source",
            "mark = { state = 'Y' }",
            &["line 12", "no column `state`"],
        ),
        ("jobs.pitch.source", "send_at = 'due'", &["line 12", "due"]),
        (
            "jobs.pitch.source",
            "select = 'SELECT msg FROM send_request'",
            &["line 12", "key `id`"],
        ),
        (
            "jobs.pitch.source",
            "recipients = 'SELECT 1 WHERE :fone'",
            &["line 12", "Did you mean `phone`"],
        ),
        (
            "jobs.pitch.source",
            "on_result = 'INSERT INTO log VALUES (:id)'",
            &["line 12", "no such table"],
        ),
        (
            "jobs.pitch.source",
            "on_result = 'DELETE FROM t WHERE a = {{ msg }}'",
            &["line 12", ":name"],
        ),
        (
            "jobs.pitch",
            "poll_interval = '1ms'",
            &["line 9", "from 10ms"],
        ),
        (
            "jobs.pitch",
            "schedule = '* * * *'",
            &["line 9", "five fields"],
        ),
        (
            "jobs.pitch",
            "schedule = '* * * * *'\ntimezone = 'KST'",
            &["line 10", "Asia/Seoul"],
        ),
        (
            "jobs.pitch",
            "schedule = '* * * * *'\npoll_interval = '1s'",
            &["line 10", "does not poll"],
        ),
        (
            "jobs.pitch.source",
            "url = 'oracle://db'",
            &["line 10", "postgres://"],
        ),
        (
            "jobs.pitch.source",
            "url = 'postgres://app:pa/ss@db/x'",
            &["line 10", "%2F"],
        ),
        (
            "jobs.pitch.source",
            "url = 'sqlite:mistyped.db'",
            &["line 10", "mistyped.db does not exist"],
        ),
    ];
    for (section, setting, expected) in cases {
        let world = World::new(Kind::Sqlite);
        world.insert(1..=1);
        world.set(section, setting);
        assert_has(&world.run("run-job pitch", 2), expected);
        assert!(
            world.waiting() == 1
                && world.gateway.count() == 0
                && !world.path("mistyped.db").exists()
        );
    }
}

#[test]
fn a_wrong_call_is_exit_2() {
    let world = World::new(Kind::Sqlite);
    assert_has(&world.run("run-job pich", 2), &["Did you mean `pitch`"]);
    assert_has(&world.run("run-job pitch day", 2), &["name=value"]);
    assert_has(&world.run("run-job pitch a=1 a=2", 2), &["given twice"]);
    assert_has(
        &world.run("--config other.toml run-job pitch", 2),
        &["other.toml"],
    );
    assert_has(&world.run("show 7", 2), &["no execution 7"]);
    world.set("jobs.twin", "gateway = 'main'");
    world.set(
        "jobs.twin.source",
        &format!("url = '{}'\ntable = 'send_request'", world.source.url),
    );
    assert_has(&world.run("serve", 2), &["sent twice"]);
}

fn a_missing_table_or_column_lists_what_exists(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=1);
    world.source.run("CREATE TABLE keyless (a INT)");
    for (setting, expected) in [
        (
            "table = 'send_requests'",
            &["line 11", "Did you mean `send_request`", "keyless"][..],
        ),
        ("table = 'keyless'", &["no unique key", "Add a primary key"]),
        (
            "table = 'send_request'\nkey = ['idd']",
            &["line 12", "id, phone, msg"],
        ),
        ("key = ['phone']", &["line 12", "Its unique keys are (id)"]),
        (
            "key = 'id'\nwhere = 'state = 1'",
            &["line 13", "state", "id, phone, msg"],
        ),
    ] {
        world.source_is(setting);
        assert_has(&world.run("run-job pitch", 2), expected);
        assert_has(&world.run("serve", 2), expected);
    }
    assert_eq!((world.waiting(), world.gateway.count()), (1, 0));
}

fn an_unreachable_server_is_named_without_its_password(kind: Kind) {
    let world = World::new(kind);
    let port = Server::unused_port();
    let closed = world.source.url_at(port).replace('@', ":hunter2-secret@");
    for section in ["repository", "jobs.pitch.source"] {
        world.set(section, &format!("url = '{closed}'"));
        let output = world.run("run-job pitch", 1);
        assert_has(&output, &["refused", &port.to_string()]);
        assert!(!output.contains("hunter2"), "{output}");
    }
    world.source_is(&format!("url = '{}x'", world.source.url));
    assert_has(
        &world.run("run-job pitch", 1),
        &[kind.pick("", "does not exist", "Unknown database")],
    );
}

#[test]
fn seven_lines_are_enough_however_an_editor_saved_them() {
    let world = World::new(Kind::Sqlite);
    let file = world.source.url.rsplit('/').next().unwrap();
    let text = format!(
        "[gateways.main]\nurl = \"http://127.0.0.1:{}/send\"\n[jobs.pitch]\ngateway = \"main\" # 기본\n\
         [jobs.pitch.source]\nurl = \"sqlite:{file}\"\ntable = \"send_request\"",
        world.gateway.port
    );
    let windows = format!("\u{FEFF}{}", text.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (id, bytes) in (1..).zip([text.clone().into_bytes(), windows.into_bytes(), utf16]) {
        fs::write(world.path("elsewhere.toml"), bytes).unwrap();
        world.insert(id..=id);
        let mut command = world.command("run-job pitch");
        command
            .current_dir("/")
            .env("PITCHER_CONFIG", world.path("elsewhere.toml"));
        world.start(command).exits(0);
    }
    world.gateway.assert_once(1..=3);
    assert!(world.path("pitcher.db").exists());
    fs::write(
        world.path("pitcher.toml"),
        encoding_rs::EUC_KR.encode(&text).0,
    )
    .unwrap();
    assert_has(&world.run("run-job pitch", 2), &["line 4 is not UTF-8"]);
}

#[test]
fn secrets_come_from_outside_and_reach_no_log_or_table() {
    let world = World::new(Kind::Sqlite);
    fs::write(world.path("token"), "from-a-file\r\n").unwrap();
    world.set("logs", "dir = 'logs'");
    world.gateway_is(&format!(
        "url = 'http://app:${{PASSWORD}}@127.0.0.1:{}/send?apikey=in-the-query'\n\
         headers = {{ X-Api-Key = 'written-out', X-One = '${{file:token}}', X-Two = '${{TOKEN}}', X-Plain = '$${{X}}' }}",
        world.gateway.port
    ));
    world.gateway.answer(|request| {
        Answer::status(400).body(&format!("{} {:?}", request.path, request.headers))
    });
    world.insert(1..=1);
    let mut command = world.command("run-job pitch");
    command.envs([
        ("TOKEN", "from-the-environment"),
        ("PASSWORD", "p@ss/word#1"),
        ("RUST_LOG", "trace"),
    ]);
    let output = world.start(command).exits(0);
    let headers = &world.gateway.requests()[0].headers;
    let sent = ["x-one", "x-two", "x-plain", "authorization"].map(|name| headers[name].as_str());
    assert_eq!(
        sent,
        [
            "from-a-file",
            "from-the-environment",
            "${X}",
            "Basic YXBwOnBAc3Mvd29yZCMx"
        ]
    );
    let stored = world
        .repository
        .rows("SELECT response FROM pitcher_result")
        .concat();
    for secret in [
        "from-a-file",
        "from-the-environment",
        "written-out",
        "in-the-query",
        "YXBwOnBAc3Mvd29yZCMx",
        "code 1",
    ] {
        assert!(
            !output.contains(secret) && !stored.contains(secret),
            "{secret} in {output} {stored}"
        );
    }
}
