//! `batch`: many messages in a request, with an outcome for each.

use serde_json::{Value, json};

use crate::support::*;

fn world_with(rows: i64, gateway: &str) -> World {
    let world = World::new(Kind::Sqlite);
    world.insert(1..=rows);
    world.gateway_is(&format!("batch = 16\n{gateway}"));
    world
}

fn has_row(request: &Request, row: i64) -> bool {
    request.messages().iter().any(|(id, _)| *id == row)
}

#[test]
fn a_batch_is_an_array_of_rows_with_their_ids() {
    for mode in ["resend", "hold"] {
        let world = world_with(100, &format!("on_unknown = '{mode}'"));
        world.run("run-job pitch", 0);
        world.assert_delivered(1..=100);
        assert_eq!(world.gateway.count(), 7);
        let id = &world.gateway.taken()[&1][0];
        assert!(world.repository.has(&format!(
            "pitcher_result WHERE source_key = '1' AND message_id = '{id}'"
        )));
    }
}

#[test]
fn a_rejected_batch_is_split_to_find_the_culprits() {
    let world = world_with(
        64,
        "body = { id = '{{ id | tojson }}', message_id = '{{ message_id }}', n = '{{ 1 // (id - 40) }}' }",
    );
    world.gateway.answer(|request| {
        if has_row(request, 5) || has_row(request, 6) {
            Answer::status(400)
        } else {
            Answer::ok()
        }
    });
    world.run("run-job pitch", 0);
    world
        .gateway
        .assert_once((1..=64).filter(|row| ![5, 6, 40].contains(row)));
    assert_eq!(world.results(), ["REJECTED|3", "SENT|61"]);
    assert!(world.gateway.count() < 24);
}

#[test]
fn a_message_that_breaks_its_batch_fails_alone() {
    let world = world_with(200, "max_attempts = 2\nretry = 'status == 500'");
    world.gateway.answer(|request| {
        if has_row(request, 5) {
            Answer::status(500)
        } else {
            Answer::ok()
        }
    });
    world.run("run-job pitch", 0);
    assert_eq!(world.results(), ["FAILED|1", "SENT|199"]);
}

#[test]
fn rules_that_use_the_index_judge_each_message() {
    let world = world_with(
        16,
        "success = \"body.results[index].code == 0\"\nretry = \"body.results[index].code == 9\"",
    );
    world.gateway.answer(|request| {
        let (rows, whole) = (request.messages(), request.messages().len() == 16);
        let code = |row: i64| {
            if row == 3 {
                1
            } else if row == 4 && whole {
                9
            } else {
                0
            }
        };
        let results: Value = rows
            .iter()
            .map(|(row, _)| json!({ "code": code(*row), "row": row }))
            .collect();
        Answer::ok().body(&json!({ "results": results }).to_string())
    });
    world.run("run-job pitch", 0);
    assert_eq!(
        (world.gateway.count(), world.gateway.repeats(1..=16)),
        (2, 1)
    );
    let results = world.repository.rows(
        "SELECT status, response FROM pitcher_result WHERE source_key IN ('3', '4') ORDER BY source_key",
    );
    assert_eq!(
        results,
        [
            r#"REJECTED|HTTP 200: {"code":1,"row":3}"#,
            r#"SENT|{"code":0,"row":4}"#
        ]
    );
}
