//! What a daemon with many relays costs while no row is waiting.

use std::time::Instant;

use crate::contender::cpu_seconds;
use crate::rig::Rig;
use crate::support::{Kind, World, peak_megabytes, sleep_ms, until};

const JOBS: usize = 200;

pub fn idle(rig: &Rig) {
    println!(
        "| database | node | seconds to start | connections | threads | peak MB | % of a core |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|");
    for kind in [Kind::Postgres, Kind::Mariadb] {
        let source = rig.database(kind);
        let repository = source.another();
        let world = World::of(source, repository, tempfile::tempdir().unwrap());
        world.unset("repository", "lease");
        world.add_relays(JOBS - 1);
        let nodes = [("master", "is master"), ("standby", "standing by")].map(|(role, line)| {
            let started = Instant::now();
            let node = world.spawn("serve");
            until("every job has started", || {
                node.log().matches(line).count() >= JOBS
            });
            (role, node, started.elapsed().as_secs_f64())
        });
        // The first pruning and the first look for warnings are part of the start.
        sleep_ms(15_000);
        let before = nodes.each_ref().map(|(_, node, _)| cpu_seconds(node.pid()));
        let started = Instant::now();
        sleep_ms(30_000);
        for ((role, node, start_seconds), before) in nodes.iter().zip(before) {
            let share = (cpu_seconds(node.pid()) - before) / started.elapsed().as_secs_f64();
            println!(
                "| {} | {role} | {start_seconds:.1} | {} | {} | {:.0} | {:.1} |",
                kind.name(),
                node.connections_to(&world.source),
                node.threads(),
                peak_megabytes(node.pid()),
                share * 100.0
            );
        }
    }
}
