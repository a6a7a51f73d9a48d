//! The spool, `collect`, `jobs` and `usage`. What holds of a database is tested on SQLite and on PostgreSQL.

use crate::support::node::{FOUR_CARDS, Node, query};
use crate::support::records::{MINUTE_MS, Minute, Plan, busy, changed, empty};
use crate::support::*;
use gpueff::deliver::folder;
use gpueff::model::record::{Record, State};
use gpueff::model::run::ArrayTask;
use gpueff::model::sample::{Counter, Event};
use serde_json::{Value, json};
use std::path::Path;

const FORMULA: &str = "=HYPERLINK(\"x\");+1";

fn plan(id: u32, user: &str, start: &str, hours: i64, nodes: u32, gpus: u32) -> Plan {
    let start_ms = format!("{start}:00Z").parse::<chrono::DateTime<chrono::Utc>>().unwrap().timestamp_millis();
    let mut plan = Plan { start_ms, ..Plan::new(hours * 60, nodes, gpus).id(id) };
    plan.launch.user = Some(user.into());
    plan
}

/// The nodes' records of five jobs, whose GPU-hours are easy to add up by hand.
pub fn history() -> Vec<Record> {
    let at = |pct| move |_, _| Some(busy(pct));
    let mut shard = Plan { part: 0.25, model: "NVIDIA A100", ..plan(3, "bob", "2027-01-10T00:00", 8, 1, 1) };
    (shard.launch.account, shard.launch.partition) = (Some("chemistry".into()), Some("shared".into()));
    let faulty = |_, minute| {
        (minute < 120).then(|| Minute {
            event: (minute == 5).then_some(Event::Xid(Some(79))),
            counters: vec![(Counter::ThermalThrottleS, 30.0)],
            ..busy(100.0)
        })
    };
    let mut records = [
        // 40 GPU-hours at 75%, of which 24 are in January.
        plan(1, "alice", "2027-01-31T18:00", 10, 2, 2).node_records(at(75.0)),
        plan(2, "alice", "2027-01-05T00:00", 3, 1, 1).node_records(|_, _| Some(empty())),
        // 2 GPU-hours, half of them busy.
        shard.node_records(at(12.5)),
        // 2 GPU-hours busy, and 2 unmeasured.
        plan(4, "bob", "2027-02-03T00:00", 4, 1, 1).node_records(faulty),
        plan(5, "carol", "2027-02-04T00:00", 1, 1, 1).node_records(at(50.0)),
    ]
    .concat();
    let last = records.last_mut().unwrap();
    (last.job.name, last.job.array) = (Some(FORMULA.into()), Some(ArrayTask { job_id: 5, task_id: 9 }));
    records
}

pub fn write_all(folder: &Path, records: &[Record]) {
    std::fs::create_dir_all(folder).unwrap();
    set_mode(folder, 0o755);
    for (number, record) in records.iter().enumerate() {
        std::fs::write(folder.join(format!("{number}.final.json")), serde_json::to_vec(record).unwrap()).unwrap();
    }
}

fn collect(node: &Node, db: &str, records: &[Record]) -> String {
    write_all(&node.path("spool"), records);
    let said = node.elsewhere(&format!("collect --db {db} ../spool")).succeeds();
    assert_eq!(names_in(node.path("spool")), [""; 0]);
    said
}

fn columns(rows: &Value, names: &str) -> Value {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| names.split(' ').map(|name| row[name].clone()).collect::<Value>())
        .collect()
}

/// `source` is `--db ...`, or nothing for the caller's own records.
fn check_figures(node: &Node, source: &str) {
    let ask = |words: &str| node.elsewhere(&format!("{words} {source} --format json"));
    let usage = |words: &str, names| columns(&ask(&format!("usage {words}")).json(), names);
    const HOURS: &str = "user_name jobs gpu_hours busy_gpu_hours idle_gpu_hours unmeasured_gpu_hours";
    assert_eq!(
        usage("", HOURS),
        json!([["alice", 2, 43.0, 30.0, 13.0, 0.0], ["bob", 2, 6.0, 3.0, 1.0, 2.0], ["carol", 1, 1.0, 0.5, 0.5, 0.0]])
    );
    assert_eq!(
        usage("-S 2027-01-01 -E 2027-02-01", HOURS),
        json!([["alice", 2, 27.0, 18.0, 9.0, 0.0], ["bob", 1, 2.0, 1.0, 1.0, 0.0]])
    );
    assert_eq!(usage("--by month", "month jobs gpu_hours"), json!([["2027-01", 3, 29.0], ["2027-02", 3, 21.0]]));
    assert_eq!(
        usage("--by day -S 2027-01-31T21:00 -E 2027-02-02", "day gpu_hours"),
        json!([["2027-01-31", 12.0], ["2027-02-01", 16.0]])
    );
    assert_eq!(
        columns(&ask("usage --by month -u alice").env("TZ", "XXX-3").json(), "month gpu_hours"),
        json!([["2027-01", 15.0], ["2027-02", 28.0]])
    );
    assert_eq!(usage("--by node", "node jobs gpu_hours"), json!([["gpu001", 5, 30.0], ["gpu002", 1, 20.0]]));
    assert_eq!(
        usage("--by account,partition,model --model a100", "account partition_name gpu_model gpu_hours"),
        json!([["chemistry", "shared", "NVIDIA A100", 2.0]])
    );
    assert_eq!(usage("--by finding -u alice", "finding idle_gpu_hours"), json!([[null, 10.0], ["gpu_unused", 3.0]]));

    let jobs = |words: &str| each(&ask(&format!("jobs {words}")).json(), "job_id");
    assert_eq!(
        [jobs(""), jobs("--limit 2"), jobs("--sort idle -n 2")],
        [json!(["2", "3", "1", "4", "5"]), json!(["4", "5"]), json!(["1", "2"])]
    );
    for (filter, expected) in [
        ("-u bob,carol -S 2027-02-01", json!(["4", "5"])),
        ("-A chemistry", json!(["3"])),
        ("--partition shared", json!(["3"])),
        ("--node gpu[002-003]", json!(["1"])),
        ("--finding hardware_error", json!(["4"])),
        ("-u nobody", json!([])),
    ] {
        assert_eq!(jobs(filter), expected, "{filter}");
    }
    let show = |words: &str| node.elsewhere(&format!("{words} {source}")).succeeds();
    assert!(show("jobs -f csv").contains(r#","'=HYPERLINK(""x"");'+1","#), "{}", show("jobs -f csv"));
    assert_says(&show("jobs"), "1 train alice 2027-01-31 18:00 10h 00m 4 75% 40.0 10.0 ended");
    assert_says(&show("usage --by user"), "(all) 5 50.0 33.5 14.5 2.00 70%");
    let digest = show("usage -u alice -S 2027-01 -E 2027-02");
    for said in [
        "GPU use of alice from 2027-01-01 until 2027-02-01",
        "27.0 GPU-hours, 9.0 idle",
        "GPUs were held and never used 1 3.00",
        "gpueff report 1",
    ] {
        assert_says(&digest, said);
    }
    assert!(digest.lines().all(|line| line.len() <= 80));
    assert_eq!(
        (ask("report 1").json()["summary"]["gpus"].clone(), ask("report 5_9").json()["job"]["name"].clone()),
        (json!(4), json!(FORMULA))
    );
}

pub fn check_database(node: &Node, db: &str) {
    let records = history();
    // The second node of job 1 comes later, after a checkpoint of it; then all comes again, and the checkpoint last.
    let checkpoint = changed(
        plan(1, "alice", "2027-01-31T18:00", 1, 2, 2).node_records(|_, _| Some(busy(5.0))).remove(1),
        |record| record.job.state = State::Running,
    );
    collect(node, db, &[records[0].clone(), checkpoint.clone()]);
    assert_eq!(
        columns(&node.elsewhere(&format!("jobs --db {db} -f json")).json(), "state nodes_reported"),
        json!([["running", 2]])
    );
    assert_says(&collect(node, db, &records[1..]), "Loaded 5 records");
    collect(node, db, &records);
    collect(node, db, &[checkpoint]);
    check_figures(node, &format!("--db {db}"));
    assert_says(&node.elsewhere(&format!("report 77 --db {db}")).fails(), "has no record of job 77");
}

/// The cookbook's questions and queries.
pub fn cookbook() -> Vec<String> {
    let page = read(in_repository("docs/sql.md"));
    let queries: Vec<String> =
        page.split("```sql\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect();
    assert!(queries.len() >= 12);
    queries
}

/// With what else the cookbook asks about: trespass, and a job that still runs.
pub fn history_with_oddities() -> Vec<Record> {
    let trespass = changed(plan(6, "dave", "2027-01-20T00:00", 1, 1, 2).record(|_, _| busy(90.0)), |record| {
        record.gpus[1].allocated = false;
        record.gpus[0].processes[0].own = Some(false);
    });
    let running = changed(
        plan(7, "erin", "2027-01-21T00:00", 2, 1, 1).record(|_, _| Minute { memory_mib: 4000.0, ..busy(10.0) }),
        |record| record.job.state = State::Running,
    );
    [history(), vec![trespass, running]].concat()
}

#[test]
fn a_clusters_file_gives_the_right_figures() {
    let node = Node::new();
    check_database(&node, "cluster.db");
    assert_eq!(mode_of(node.path("work/cluster.db")), 0o600);
    assert_eq!(
        query(
            &node.path("work/cluster.db"),
            "SELECT (SELECT count(*) FROM jobs), (SELECT count(*) FROM job_gpus), (SELECT sum(jobs_with_failure) FROM gpu_health)"
        ),
        json!([[5, 8, 1]])
    );
}

#[test]
fn a_user_gets_the_same_over_their_own_records() {
    let node = Node::new();
    history().iter().for_each(|record| folder::save(&node.record_folder(), record).unwrap());
    check_figures(&node, "");
}

#[test]
fn the_cookbooks_queries_all_find_something() {
    let node = Node::new();
    collect(&node, "cluster.db", &history_with_oddities());
    node.start(&node.job(1, "0"));
    node.finish(&node.job(1, "0"));
    for select in cookbook() {
        let database = if select.contains("job_samples") { node.database() } else { node.path("work/cluster.db") };
        assert_ne!(query(&database, &select), json!([]), "{select}");
    }
}

#[test]
fn nodes_spool_their_state_checkpoints_and_records() {
    let node = Node::with(FOUR_CARDS, "spool_dir = \"@/spool\"\ninterval = \"100ms\"\ncluster_db = \"@/cluster.db\"");
    write_all(&node.path("spool"), &[]);
    let (job, state) = (node.job(1, "2"), || {
        serde_json::from_slice::<Value>(&std::fs::read(node.path("spool/nodes/n1.json")).unwrap_or_default())
            .unwrap_or_default()
    });
    node.start(&job);
    let load = node.work(&job, "GPU-2", "util=30 mib=100");
    eventually("the state shows the load", || state()["gpus"][0]["util_pct"] == 30.0);
    let collected = || {
        node.elsewhere("collect").succeeds();
        query(&node.path("cluster.db"), "SELECT state, elapsed_s > 3 FROM jobs")
    };
    eventually("a later checkpoint comes", || collected() == json!([["running", 1]]));
    drop(load);
    node.epilog(&job);
    node.await_no_sampler();
    assert_eq!(
        (collected(), &state()["gpus"], names_in(node.path("spool"))),
        (json!([["ended", 1]]), &json!([]), vec!["nodes".into()])
    );

    // A node's database loads as its spool does, and has the same views.
    node.elsewhere(&format!("collect --db other.db {}", node.database().display())).succeeds();
    for view in
        ["jobs", "job_gpus", "job_findings", "job_processes", "gpu_health"].map(|view| format!("SELECT * FROM {view}"))
    {
        assert_eq!(
            [query(&node.path("cluster.db"), &view), query(&node.path("work/other.db"), &view)],
            [node.query(&view), node.query(&view)]
        );
    }
    assert_says(
        &node.elsewhere(&format!("collect --db {}", node.database().display())).fails(),
        "a node's database where a cluster's is needed",
    );
}

#[test]
fn bad_files_are_set_aside_and_named_and_the_rest_load() {
    let (node, records) = (Node::new(), history());
    let spool = node.path("spool");
    write_all(&spool, &records[2..]);
    let whole = serde_json::to_string(&records[0]).unwrap();
    std::fs::write(spool.join("cut.final.json"), &whole[..900]).unwrap();
    std::fs::write(spool.join("new.final.json"), whole.replace("\"version\":1", "\"version\":2")).unwrap();
    std::fs::File::create(spool.join("big.final.json")).unwrap().set_len(1 << 36).unwrap();
    std::os::unix::fs::symlink("/etc/passwd", spool.join("link.final.json")).unwrap();
    std::fs::write(
        spool.join("saved.json"),
        format!("\u{feff}{}\r\n", serde_json::to_string_pretty(&records[0]).unwrap()),
    )
    .unwrap();
    let output = node.elsewhere("collect --db c.db ../spool").finished();
    assert_says(&String::from_utf8_lossy(&output.stdout), "Loaded 5 records into c.db; 4 could not be loaded");
    assert_eq!((output.status.code(), names_in(&spool)), (Some(1), vec!["rejected".into(), "saved.json".into()]));
    for (name, why) in [
        ("cut", "not a whole record"),
        ("new", "needs a newer gpueff"),
        ("big", "limit of 16 MiB"),
        ("link", "not a plain file"),
    ] {
        assert_says(&read(spool.join(format!("rejected/{name}.final.json.reason"))), why);
        assert_says(&String::from_utf8_lossy(&output.stderr), &format!("rejected/{name}.final.json"));
    }
}

#[test]
fn a_spool_file_stays_until_its_commit() {
    let node = Node::new();
    collect(&node, "c.db", &[]);
    let refuse = "CREATE TRIGGER refuse BEFORE INSERT ON attempts WHEN new.job_id = '4' BEGIN SELECT RAISE(ABORT, 'disk trouble'); END";
    rusqlite::Connection::open(node.path("work/c.db")).unwrap().execute_batch(refuse).unwrap();
    write_all(&node.path("spool"), &history());
    assert_says(&node.elsewhere("collect --db c.db ../spool").fails(), "disk trouble");
    assert_eq!(
        (names_in(node.path("spool")).len(), query(&node.path("work/c.db"), "SELECT count(*) FROM jobs")),
        (6, json!([[0]]))
    );
    assert_says(&node.elsewhere("usage --db nonesuch.db").fails(), "nonesuch.db: No such file");
    assert_says(&node.elsewhere("usage --db ../scenario").fails(), "not a database");
}

#[test]
fn the_accounts_close_a_job_whose_node_died_and_are_asked_in_batches() {
    let node = Node::new();
    let start_ms = now_ms() - 120 * MINUTE_MS;
    let records: Vec<Record> = (1..=1500)
        .map(|id| {
            changed(Plan { start_ms, ..Plan::new(1, 1, 1).id(id) }.record(|_, _| busy(90.0)), |record| {
                (record.job.state, record.job.name) = (State::Running, None)
            })
        })
        .collect();
    collect(&node, "c.db", &records);
    let (start_s, calls) = (start_ms / 1000, node.path("calls"));
    let row = format!(
        "7${{d}}3_4${{d}}4242${{d}}{start_s}${{d}}{}${{d}}NODE_FAIL${{d}}${{d}}two\nlines|8|x${{d}}",
        start_s + 600
    );
    write_script(
        &node.path("bin/sacct"),
        &format!("#!/bin/sh\nd=${{1#*=}}; echo >>{}; echo \"{row}\"", calls.display()),
    );
    collect(&node, "c.db", &[]);
    assert_eq!(
        query(
            &node.path("work/c.db"),
            "SELECT job_id, state, job_name, array_task_id FROM jobs WHERE ended_at NOT NULL"
        ),
        json!([["7", "node_fail", "two\nlines|8|x", 4]])
    );
    assert_eq!(read(calls).len(), 3);
    assert_says(&node.elsewhere("report 3_4 --db c.db").succeeds(), "The node sent no final record");
}

#[cfg(not(feature = "postgres"))]
#[test]
fn without_the_feature_postgresql_is_refused_and_its_password_not_shown() {
    let refusal = bare().args(["usage", "--db", "postgres://me:secret@localhost/gpus"]).fails();
    assert!(refusal.contains("--features postgres") && !refusal.contains("secret"), "{refusal}");
}
