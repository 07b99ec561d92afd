//! Spring Batch's launch rules.

use crate::support::*;

on_every_database!(
    a_completed_instance_is_refused,
    a_value_in_another_type_names_the_same_instance,
    a_failed_instance_restarts_and_skips_its_finished_steps,
    a_job_that_runs_elsewhere_is_refused,
    r1_a_crashed_run_is_found_by_its_lease_and_a_live_one_is_left_alone,
    what_another_program_did_to_an_instance_counts,
    a_named_instance_pages_through_a_small_queue,
    a_stopped_run_is_resumed,
);

fn steps(world: &World, execution: u32) -> Vec<String> {
    world.repository.rows(&format!(
        "SELECT STEP_NAME, STATUS, READ_COUNT, WRITE_COUNT FROM BATCH_STEP_EXECUTION \
         WHERE JOB_EXECUTION_ID = {execution} ORDER BY STEP_EXECUTION_ID"
    ))
}

/// Takes the rows up to `last`, and tells the others to come back much later.
pub fn go_down_after(world: &World, last: i64) {
    world.gateway_is("concurrency = 1");
    let busy = Answer::status(503).header("Retry-After", "60");
    world.gateway.answer(move |request| {
        if request.id() <= last {
            Answer::ok()
        } else {
            busy.clone()
        }
    });
}

fn a_completed_instance_is_refused(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=3);
    world.run(
        "run-job pitch a=2,java.lang.Long B=x note=first,string,false",
        0,
    );
    let instances = world
        .repository
        .rows("SELECT VERSION, JOB_NAME, JOB_KEY FROM BATCH_JOB_INSTANCE");
    assert_eq!(instances, ["0|pitch|79a89d22ef88d5127ae1d7ae87ce5b6a"]);
    let mut parameters = world
        .repository
        .rows("SELECT * FROM BATCH_JOB_EXECUTION_PARAMS");
    parameters.sort();
    assert_eq!(
        parameters,
        [
            "1|B|java.lang.String|x|Y",
            "1|a|java.lang.Long|2|Y",
            "1|note|java.lang.String|first|N"
        ]
    );

    world.insert(4..=4);
    assert_has(
        &world.run("run-job pitch B=x note=second,string,false a=2,long", 3),
        &["already COMPLETED"],
    );
    assert_eq!((world.waiting(), world.executions().len()), (1, 1));
    world.run("run-job pitch B=x a=3,long", 0);
    world.assert_delivered(1..=4);

    world.run("run-job pitch note=1,string,false", 0);
    world.run("run-job pitch note=2,string,false", 3);
}

fn a_value_in_another_type_names_the_same_instance(kind: Kind) {
    let world = World::new(kind);
    for (first, second) in [
        ("day=2025-01-15", "day=2025-01-15,date"),
        ("day=2025-01-16,date", "day=2025-01-16"),
        ("n=1,int full=true", "n=1,long full=true,boolean"),
        ("n=2", "n=2,double"),
        ("n=3,double", "n=3"),
        ("at=2025-01-15T09:30", "at=2025-01-15T09:30,datetime"),
        ("at=09:30,time", "at=09:30"),
        (
            "a=1 b=2 c=3 d=4 e=5 f=6 g=7 h=8",
            "a=1,long b=2,int c=3 d=4 e=5 f=6,long g=7 h=8",
        ),
    ] {
        world.run(&format!("run-job pitch {first}"), 0);
        assert_has(
            &world.run(&format!("run-job pitch {second}"), 3),
            &["already COMPLETED"],
        );
    }
    for different in ["branch=7,long", "branch=007", "branch=7 day=2025-01-15"] {
        world.run(&format!("run-job pitch {different}"), 0);
    }
}

fn a_failed_instance_restarts_and_skips_its_finished_steps(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=5);
    go_down_after(&world, 2);
    assert_has(
        &world.run("run-job pitch day=2024-01-15,date try=1,int,false", 1),
        &["2 sent, 3 unsent", "HTTP 503"],
    );
    assert_eq!(
        steps(&world, 1),
        [
            "read|COMPLETED|5|5",
            "dispatch|FAILED|5|2",
            "delete|COMPLETED|2|2",
            "complete|COMPLETED|2|2"
        ]
    );
    assert_eq!(
        (world.waiting(), world.results()),
        (3, vec!["SENT|2".to_owned()])
    );

    world.insert(6..=6);
    world.gateway.answer_all(Answer::ok());
    world.run("run-job pitch day=2024-01-15,date try=2,int,false", 0);
    assert_eq!(
        steps(&world, 2),
        [
            "dispatch|COMPLETED|3|3",
            "delete|COMPLETED|3|3",
            "complete|COMPLETED|3|3"
        ]
    );
    let executions = "SELECT JOB_INSTANCE_ID, VERSION, STATUS, EXIT_CODE FROM BATCH_JOB_EXECUTION \
                      WHERE END_TIME >= START_TIME ORDER BY JOB_EXECUTION_ID";
    assert_eq!(
        world.repository.rows(executions),
        ["1|1|FAILED|FAILED", "1|1|COMPLETED|COMPLETED"]
    );
    let listed = world.json("executions");
    assert_eq!(
        (
            &listed[0]["parameters"][1]["value"],
            &listed[1]["parameters"][1]["value"]
        ),
        (&"2".into(), &"1".into())
    );
    world.gateway.assert_once(1..=5);
    assert_has(&world.run("restart-failed", 0), &["nothing to do"]);
    assert_eq!(world.waiting(), 1);
}

fn a_job_that_runs_elsewhere_is_refused(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=3);
    let gate = world.gateway.stall();
    let mut first = world.spawn("run-job pitch n=1");
    world.gateway.await_count(3);
    for command in ["run-job pitch n=1", "run-job pitch", "restart-failed"] {
        assert_has(&world.run(command, 4), &[&format!("pid {}", first.pid())]);
    }
    gate.set(1);
    first.exits(0);
    world.assert_delivered(1..=3);
    assert_eq!(world.executions(), ["COMPLETED"]);
}

fn r1_a_crashed_run_is_found_by_its_lease_and_a_live_one_is_left_alone(kind: Kind) {
    let world = World::new(kind);
    world.gateway_is("timeout = '60s'");
    world.source_is("where = 'id <= 3'");
    world.set("jobs.other", "gateway = 'main'");
    world.set(
        "jobs.other.source",
        &format!(
            "url = '{}'\ntable = 'send_request'\nwhere = 'id > 3'",
            world.source.url
        ),
    );
    world.insert(1..=4);
    let gate = world.gateway.stall();
    let (mut doomed, mut other) = (world.spawn("run-job pitch"), world.spawn("run-job other"));
    world.gateway.await_count(4);
    doomed.kill();
    world.gateway.answer_all(Answer::ok());

    world.run("restart-failed pitch", 0);
    let crashed = world.json("executions pitch --status failed");
    assert_has(&crashed[0]["exit_message"].to_string(), &["died"]);
    assert_eq!(crashed[0]["steps"][1]["status"], "FAILED");
    assert!(crashed[0]["end_time"].is_string() && crashed[0]["steps"][1]["end_time"].is_string());
    assert_eq!(world.json("executions other")[0]["status"], "STARTED");
    gate.set(1);
    other.exits(0);
    assert_eq!((world.gateway.repeats(1..=4), world.waiting()), (3, 0));
}

fn what_another_program_did_to_an_instance_counts(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=1);
    go_down_after(&world, 0);
    world.run("run-job pitch n=1", 1);
    world.gateway.answer_all(Answer::ok());
    world.repository.run(
        "INSERT INTO BATCH_JOB_EXECUTION (JOB_EXECUTION_ID, VERSION, JOB_INSTANCE_ID, CREATE_TIME) \
         SELECT 100, 0, JOB_INSTANCE_ID, CREATE_TIME FROM BATCH_JOB_EXECUTION",
    );
    for (status, code) in [
        ("STARTING", 4),
        ("STARTED", 4),
        ("STOPPING", 4),
        ("UNKNOWN", 1),
        ("ABANDONED", 3),
    ] {
        world.repository.run(&format!(
            "UPDATE BATCH_JOB_EXECUTION SET STATUS = '{status}' WHERE JOB_EXECUTION_ID = 100"
        ));
        world.run("run-job pitch n=1", code);
        assert_eq!(world.executions(), ["FAILED", status]);
    }
    world
        .repository
        .run("UPDATE BATCH_JOB_EXECUTION SET STATUS = 'STOPPED' WHERE JOB_EXECUTION_ID = 100");
    world
        .repository
        .run("UPDATE BATCH_STEP_EXECUTION SET STATUS = 'UNKNOWN' WHERE STEP_NAME = 'dispatch'");
    assert_has(&world.run("run-job pitch n=1", 1), &["UNKNOWN"]);
    world
        .repository
        .run("UPDATE BATCH_STEP_EXECUTION SET STATUS = 'FAILED' WHERE STEP_NAME = 'dispatch'");
    world.run("run-job pitch n=1", 0);
    world.assert_delivered(1..=1);
}

fn a_named_instance_pages_through_a_small_queue(kind: Kind) {
    let world = World::new(kind);
    world.job_is("max_queue_size = 100");
    world.insert(1..=900);
    go_down_after(&world, 410);
    world.run("run-job pitch all=1", 1);
    assert_eq!(world.waiting(), 490);
    world.gateway.answer_all(Answer::ok());
    world.insert(901..=910);
    assert_has(&world.run("run-job pitch all=2", 1), &["max_queue_size"]);
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=910);
    assert_eq!(
        world
            .repository
            .count("pitcher_result WHERE job_instance_id = 1"),
        900
    );
}

fn a_stopped_run_is_resumed(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=30);
    let gate = world.gateway.stall();
    let mut run = world.spawn("run-job pitch");
    world.gateway.await_count(8);
    run.signal(Signal::SIGINT);
    run.await_log("stopping");
    gate.set(1);
    run.exits(0);
    assert_eq!(
        (world.executions(), world.waiting(), world.gateway.count()),
        (vec!["STOPPED".to_owned()], 22, 8)
    );
    world.run("run-job pitch", 0);
    assert_eq!(world.executions(), ["STOPPED", "COMPLETED"]);
    world.assert_delivered(1..=30);
}
