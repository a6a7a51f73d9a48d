//! A user's record folder: its bounds, and files in it that are not records.

use crate::support::node::Node;
use crate::support::records::{Plan, START_MS, busy};
use crate::support::*;
use gpueff::deliver::folder::{self, Listing};
use gpueff::deliver::{FolderLimits, pruning};
use gpueff::model::run::ArrayTask;
use std::path::Path;

const DAY_MS: i64 = 86_400_000;

fn save(dir: &Path, id: u32, array: Option<u32>, start_ms: i64) {
    let mut record = Plan { start_ms, ..Plan::new(1, 1, 1).id(id) }.record(|_, _| busy(50.0));
    record.job.array = array.map(|job_id| ArrayTask { job_id, task_id: id });
    folder::save(dir, &record).unwrap();
}

#[test]
fn a_large_array_leaves_room_for_its_owners_other_jobs_and_says_that_it_is_cut() {
    let (node, limits) = (Node::new(), FolderLimits { jobs: 20, age_ms: 30 * DAY_MS });
    let dir = node.record_folder();
    save(&dir, 1, None, START_MS - 31 * DAY_MS);
    (2..=6).for_each(|id| save(&dir, id, None, START_MS + i64::from(id)));
    for id in 100..300 {
        save(&dir, id, Some(100), START_MS + i64::from(id));
        pruning::prune(&Listing::read(&dir).unwrap(), limits, START_MS).unwrap();
        assert!(names_in(&dir).len() <= limits.jobs + 1);
    }
    let kept = Listing::read(&dir).unwrap().jobs;
    assert_eq!(["1", "2", "6", "100", "299"].map(|id| kept.contains_key(id)), [false, true, true, false, true]);
    assert_says(&node.elsewhere("report 100").succeeds(), "no longer has the whole array");
    assert_eq!(node.record("100_299")["job"]["id"], "299");
    assert_eq!((mode_of(&dir), mode_of(dir.join(&kept["2"][0].name))), (0o700, 0o600));
}

#[test]
fn what_is_not_a_record_is_refused_quickly_and_by_name() {
    let node = Node::new();
    save(&node.record_folder(), 1, None, START_MS);
    let whole = read(node.record_folder().join(&names_in(node.record_folder())[0]));
    let file = |id: u32| node.record_folder().join(format!("{id}.-.0.5.test.n1.json"));
    std::fs::write(file(2), &whole[..500]).unwrap();
    std::fs::write(file(3), whole.replace("\"version\":1", "\"version\":2")).unwrap();
    std::fs::File::create(file(4)).unwrap().set_len(1 << 36).unwrap();
    nix::unistd::mkfifo(&file(5), nix::sys::stat::Mode::S_IRWXU).unwrap();
    std::os::unix::fs::symlink("/dev/zero", file(6)).unwrap();
    for (id, said) in [
        (2, "not a whole record"),
        (3, "needs a newer gpueff"),
        (4, "limit of 16 MiB"),
        (5, "not a plain file"),
        (6, "not a plain file"),
    ] {
        let refusal = node.elsewhere(&format!("report {id}")).fails();
        assert_says(&refusal, said);
        assert_says(&refusal, &format!("{id}.-.0.5"));
    }
    assert_says(&node.elsewhere("jobs").succeeds(), "1 job among your own records");
    assert_says(&String::from_utf8(node.elsewhere("report 12x").finished().stderr).unwrap(), "an array task as 123_7");
}

#[test]
fn a_folder_of_too_many_files_is_refused() {
    let node = Node::new();
    save(&node.record_folder(), 1, None, START_MS);
    // Links are quicker to make than files, but a file system allows only so many to one.
    for file in ["a", "b"].map(|name| node.record_folder().join(name)) {
        std::fs::write(&file, "").unwrap();
        (0..50_000).for_each(|link| std::fs::hard_link(&file, file.with_extension(link.to_string())).unwrap());
    }
    assert_says(&node.elsewhere("report 1").fails(), "more than the limit of 100000 files");
}

#[test]
fn a_bare_report_shows_the_job_that_is_just_ending() {
    let listed = |id| format!("echo '{id}|{id}|me|COMPLETING|1|1|n1'");
    let deliver = "/bin/mv ../late/* ../home/*/records";
    // Its record comes while Slurm is asked; or later, while Slurm still lists the job before it too.
    for squeue in [deliver.into(), format!("{}; {}; (/bin/sleep 0.3; {deliver}) >&- 2>&- &", listed(1), listed(2))] {
        let node = Node::new();
        save(&node.record_folder(), 1, None, START_MS);
        save(&node.path("late"), 2, None, START_MS + DAY_MS);
        write_script(&node.path("bin/squeue"), &format!("#!/bin/sh\n{squeue}"));
        let shown = node.elsewhere("report -f json").json();
        assert_eq!(shown["job"]["id"], "2", "{squeue}");
    }
}
