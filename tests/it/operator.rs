//! The two incidents: a customer got no message, and a wrong campaign was queued.

use serde_json::Value;

use crate::support::*;

on_every_database!(
    the_customer_got_no_sms,
    we_queued_the_wrong_campaign,
    a_search_finds_each_result_once_and_the_newest_first,
    a_row_that_is_not_due_says_so,
);

fn found(world: &World, arguments: &str) -> Vec<String> {
    let found = world.json(&format!("messages {arguments}"));
    let line = |one: &Value| {
        ["key", "status", "detail"]
            .map(|field| one[field].as_str().unwrap())
            .join(" ")
    };
    found.as_array().unwrap().iter().map(line).collect()
}

fn the_customer_got_no_sms(kind: Kind) {
    let world = World::new(kind);
    assert_has(&world.run("messages --to 01000000001", 2), &["`recipient`"]);
    world.job_is("recipient = 'phone'");
    world.insert(1..=300);
    world
        .source
        .run("INSERT INTO send_request VALUES (301, '+82 10-0000-0001', 'code 301')");
    assert_eq!(
        found(&world, "--key 2"),
        ["2 WAITING no node is running the job"]
    );
    world.gateway.answer(|request| {
        if request.id() == 1 {
            Answer::status(400).body("blocked")
        } else {
            Answer::ok()
        }
    });
    world.run("run-job pitch", 0);
    let both = found(&world, "--to 010-0000-0001 --since 2h");
    assert_eq!(both.len(), 2);
    assert_has(&both.join("\n"), &["301 SENT", "1 REJECTED", "blocked"]);
    assert_eq!(found(&world, "--status sent --limit 1000").len(), 300);
    assert!(found(&world, "--key 1 --since 1ms").is_empty());
    let id = world.json("messages --status rejected")[0]["message_id"]
        .as_str()
        .unwrap()
        .to_owned();
    let text = world.run(&format!("messages --id {id}"), 0);
    assert!(
        text.contains("010****0001") && !text.contains("code 1") && !text.contains("SENT"),
        "{text}"
    );

    world.gateway.answer_all(Answer::status(503));
    world.insert([400]);
    let _daemon = world.serve();
    until("it is queued", || {
        found(&world, "--key 400")
            .iter()
            .map(|line| &line[..10])
            .eq(["400 QUEUED"])
    });
}

fn we_queued_the_wrong_campaign(kind: Kind) {
    let world = World::new(kind);
    world.gateway_is("rate = 50");
    world.source_is("urgent = 'id > 9000'");
    world.insert(1..=3000);
    let mut daemon = world.serve();
    world.gateway.await_count(10);
    world.run("pause pitch --except-urgent", 0);
    daemon.await_log("paused");
    until("every cycle has ended", || {
        !world.executions().contains(&"STARTED".to_owned())
    });
    let sent = world.gateway.count();
    assert_has(&found(&world, "--key 3000")[0], &["the job is paused"]);
    daemon.kill();
    assert_has(&world.run("run-job pitch", 0), &["pitcher resume pitch"]);
    let _daemon = world.serve();
    world.insert([9001]);
    until("the urgent row is through", || {
        world
            .repository
            .has("pitcher_result WHERE source_key = '9001'")
    });
    assert_eq!(world.gateway.count(), sent + 1);

    let wrong = 2999 - sent;
    assert_has(
        &world.run("cancel pitch --where id<3000", 2),
        &[&format!("cancel {wrong} row(s)"), "--yes"],
    );
    assert_has(
        &world.cancel("id < 3000", 0),
        &[&format!("{wrong} message(s) cancelled")],
    );
    world.run("resume pitch", 0);
    world.await_drained();
    assert_eq!(
        Vec::from_iter(world.gateway.requests()[sent..].iter().map(Request::id)),
        [9001, 3000]
    );
    assert_eq!(
        world.results(),
        [format!("CANCELLED|{wrong}"), format!("SENT|{}", sent + 2)]
    );
    assert_eq!(
        world
            .repository
            .rows("SELECT action, affected FROM pitcher_audit ORDER BY audit_id"),
        ["pause|0", &format!("cancel|{wrong}"), "resume|0"]
    );
}

fn a_search_finds_each_result_once_and_the_newest_first(kind: Kind) {
    let world = World::new(kind);
    world.gateway_is("batch = 100\nsuccess = 'index % 2 == 0'");
    world.insert(1..=1500);
    world.run("run-job pitch", 0);
    // The results so far were stored with no recipient named.
    world.job_is("recipient = 'phone'");
    world.insert(1000..=3500);
    world.run("run-job pitch", 0);
    let keys = |arguments: &str| {
        Vec::from_iter(
            found(&world, &format!("{arguments} --limit 9999"))
                .iter()
                .map(|line| line.split(' ').next().unwrap().to_owned()),
        )
    };
    let stored = |condition| {
        world.repository.rows(&format!(
            "SELECT source_key FROM pitcher_result WHERE {condition} ORDER BY message_id DESC"
        ))
    };
    assert_eq!(keys(""), stored("1 = 1"));
    assert_eq!(keys("--status rejected"), stored("status = 'REJECTED'"));
    assert_eq!(
        [keys("--key 1234"), keys("--to 010-0000-1234")],
        [["1234"; 2]; 2]
    );
}

fn a_row_that_is_not_due_says_so(kind: Kind) {
    let world = World::new(kind);
    world.job_is("recipient = 'phone'");
    world.source_is("where = 'id <> 2'");
    world.insert(1..=3);
    for search in ["--key 2", "--to +821000000002"] {
        assert_eq!(
            found(&world, search),
            ["2 WAITING its `send_at` has not come, or it does not match `where`"]
        );
    }
    assert!(found(&world, "--key two").is_empty());
}

#[test]
fn since_goes_by_when_a_message_ended_and_a_search_says_what_it_could_not_see() {
    let world = World::new(Kind::Sqlite);
    world.job_is("save_results = false");
    world
        .gateway
        .answer_all(Answer::status(503).header("retry-after", "60"));
    world.insert([1]);
    world.run("run-job pitch", 1);
    // The message must have been read well before the period that `--since` asks for.
    sleep_ms(12_000);
    world.gateway.answer_all(Answer::status(400));
    world.run("run-job pitch", 0);
    world.source_is("url = 'sqlite:gone.db'");
    assert_has(
        &world.run("messages --since 6s", 0),
        &["REJECTED", "source was not searched", "keeps no result"],
    );
}
