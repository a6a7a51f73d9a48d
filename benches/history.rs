//! `collect`, and totals over a cluster's history.

use crate::measure::{show, show_command, time_and_memory};
use crate::support::node::{Node, query};
use crate::support::records::{Minute, Plan, START_MS, busy, empty};
use crate::support::*;
use chrono::TimeDelta;
use gpueff::deliver::folder;
use gpueff::model::record::Record;

const LOADED: u32 = 100_000;
const COPIES: u32 = 50;
/// With it, 5 million jobs take about a year.
const SECONDS_BETWEEN_JOBS: i64 = 6;

/// Jobs of 2 minutes to 10 hours, most on one GPU and some on 2 or 4, of 2,000 users on 300 nodes.
pub fn varied_jobs(count: u32) -> impl Iterator<Item = Record> {
    let shape = |number: i64| {
        let does = move |gpu: u32, minute: i64| match (number + i64::from(gpu)) % 9 {
            0 => empty(),
            kind => Minute {
                memory_mib: (4000 * kind + minute) as f32,
                ..busy(((kind * 11 + minute * minute % 17) % 100) as f32)
            },
        };
        Plan {
            start_ms: START_MS - 380 * 86_400_000,
            model: ["NVIDIA H100", "NVIDIA A100", "NVIDIA L40S"][number as usize % 3],
            ..Plan::new(2 + number * number * 37 % 600, 1, [1, 1, 1, 1, 1, 1, 2, 4][number as usize % 8])
        }
        .record(does)
    };
    let shapes: Vec<Record> = (0..101).map(shape).collect();
    (1..=count).map(move |id| {
        let (mut record, scatter) =
            (shapes[id as usize % shapes.len()].clone(), u64::from(id).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32);
        let (job, later, node) = (
            &mut record.job,
            TimeDelta::seconds(i64::from(id) * SECONDS_BETWEEN_JOBS),
            format!("gpu{:03}", scatter % 300),
        );
        (job.id, job.node_list, job.partition) = (id.to_string(), node.clone(), Some(format!("part{}", scatter % 7)));
        (job.user, job.account) =
            (Some(format!("user{}", scatter / 300 % 2000)), Some(format!("lab{}", scatter / 300 % 100)));
        (job.started_at, job.ended_at) = (job.started_at.map(|start| start + later), job.ended_at + later);
        record.gpus.iter_mut().for_each(|gpu| gpu.node.clone_from(&node));
        (record.nodes[0].name, record.nodes[0].started_at, record.nodes[0].ended_at) =
            (node, job.started_at, job.ended_at);
        record
    })
}

pub fn in_folder(records: impl IntoIterator<Item = Record>) -> Node {
    let node = Node::new();
    let dir = node.record_folder();
    records.into_iter().for_each(|record| folder::save(&dir, &record).unwrap());
    node
}

/// `collect` removes files whose names end as the spool's do, and only reads others.
fn collected(count: u32, is_spool: bool) -> Node {
    let (node, mut bytes) = (Node::new(), 0);
    let (suffix, fate) = if is_spool { ("final.json", "removed") } else { ("json", "kept") };
    gpueff::os::files::create_dir(&node.path("spool"), 0o755).unwrap();
    for record in varied_jobs(count) {
        let json = serde_json::to_vec(&record).unwrap();
        std::fs::write(node.path(&format!("spool/test.{}.{suffix}", record.job.id)), &json).unwrap();
        bytes += json.len();
    }
    nix::unistd::sync();
    let (seconds, mib) = time_and_memory(&mut node.elsewhere("collect --db c.db ../spool"));
    assert_eq!(query(&node.path("work/c.db"), "SELECT count(*) FROM jobs")[0][0], count);
    assert_eq!(names_in(node.path("spool")).is_empty(), is_spool);
    show(
        &format!("collect, {count} records of {:.1} KB, files {fate}", bytes as f64 / f64::from(count) / 1e3),
        format!("{seconds:.1} s, peak {mib:.0} MiB"),
    );
    node
}

pub fn collect() {
    collected(LOADED / 10, true);
    collected(LOADED, true);
    let node = collected(LOADED, false);
    let (seconds, _) = time_and_memory(std::process::Command::new("rm").arg("-r").arg(node.path("spool")));
    show("rm -r of those files", format!("{seconds:.1} s"));
}

/// Loading 5 million records would take a quarter of an hour, so what `jobs` and `usage` read is copied, later in time.
fn multiply(node: &Node) {
    const IDS_A_COPY: u32 = LOADED.next_multiple_of(128) + 128;
    let database = rusqlite::Connection::open(node.path("work/c.db")).unwrap();
    database.execute_batch("PRAGMA journal_mode = OFF; PRAGMA cache_size = -500000; BEGIN; CREATE TEMP TABLE copy AS SELECT * FROM attempts").unwrap();
    let mut select = database.prepare("SELECT * FROM charge_blocks").unwrap();
    let blocks: Vec<(u32, u32, u32, Vec<u8>)> =
        select.query_map([], |row| row.try_into()).unwrap().map(Result::unwrap).collect();
    let later_s = LOADED * SECONDS_BETWEEN_JOBS as u32;
    for copy in 1..COPIES {
        let shift = format!(
            "id = id + {IDS_A_COPY}, job_id = job_id + {LOADED}, started_at = started_at + {later_s}, ended_at = ended_at + {later_s}"
        );
        database.execute_batch(&format!("UPDATE copy SET {shift}; INSERT INTO attempts SELECT * FROM copy")).unwrap();
        for (block, first_s, last_s, mut charges) in blocks.iter().cloned() {
            for words in charges.as_chunks_mut::<4>().0.chunks_mut(15) {
                words
                    .iter_mut()
                    .zip([IDS_A_COPY, later_s, later_s])
                    .for_each(|(word, step)| *word = (u32::from_le_bytes(*word) + copy * step).to_le_bytes());
            }
            let row = (block + copy * IDS_A_COPY / 128, first_s + copy * later_s, last_s + copy * later_s, charges);
            database.execute("INSERT INTO charge_blocks VALUES (?, ?, ?, ?)", row).unwrap();
        }
    }
    database.execute_batch("COMMIT").unwrap();
}

pub fn run() {
    let node = collected(LOADED, true);
    multiply(&node);
    nix::unistd::sync();
    let by_cluster = node.elsewhere("usage --db c.db --by cluster -f json").json();
    assert_eq!(by_cluster[0]["jobs"], LOADED * COPIES);
    for words in [
        "usage",
        "usage --by node",
        "usage --by month,account",
        "usage --by day",
        "usage --by finding --model h100",
        "usage -S 2026-03-01 -E 2026-04-01",
        "usage --user user7",
        "jobs",
        "jobs --sort idle --finding gpu_unused",
        "jobs --user user7 -f csv",
        "report 54321",
    ] {
        show_command(&format!("{words}, over 5 million jobs"), 5, &mut node.elsewhere(&format!("{words} --db c.db")));
    }
}
