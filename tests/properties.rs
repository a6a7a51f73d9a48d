//! Seeded property tests: parsers never panic, and merging depends on neither order nor grouping.

use crate::support::records::{Plan, busy, changed, rendered};
use gpueff::analysis::merge;
use gpueff::model::hostlist;
use gpueff::model::job_ref::JobRef;
use gpueff::model::record::Record;
use gpueff::model::run::Presence;
use gpueff::os::procfs::Environment;
use gpueff::report::{Detail, Format, Style};
use gpueff::slurm::accounting::Accounts;
use gpueff::slurm::devices::DeviceList;
use gpueff::slurm::{hook, occupancy, show_job};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(2027), failure_persistence: None, ..Config::default() }
}

/// A real capture with pieces cut out and put in.
fn mangled(name: &'static str) -> impl Strategy<Value = String> {
    let piece = prop_oneof!["[-,:=/()\\[\\]| \n0-9x]{0,4}", Just("99999999999".into()), "\\PC{0,3}"];
    prop::collection::vec((any::<Index>(), 0..6usize, piece), 0..8).prop_map(move |edits| {
        let mut chars: Vec<char> = crate::captures::text("26.05", name).chars().collect();
        for (at, cut, piece) in edits {
            let at = at.index(chars.len());
            chars.splice(at..(at + cut).min(chars.len()), piece.chars());
        }
        chars.into_iter().collect()
    })
}

fn leaves(value: &mut Value) -> Vec<&mut Value> {
    let is_branch = value.is_object() || value.as_array().is_some_and(|items| (1..10).contains(&items.len()));
    match (is_branch, value) {
        (true, Value::Object(fields)) => fields.values_mut().flat_map(leaves).collect(),
        (true, Value::Array(items)) => items.iter_mut().flat_map(leaves).collect(),
        (_, leaf) => vec![leaf],
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn host_lists_survive_compression(names in prop::collection::vec("[a-c]{1,2}(-x)?[0-9]{0,3}", 1..30)) {
        prop_assert_eq!(hostlist::expand(&hostlist::compress(&names)), Some(names));
    }

    #[test]
    fn job_names_survive_printing(text in "(run-)?[0-9_+ ]{0,12}") {
        if let Ok(job) = text.parse::<JobRef>() {
            prop_assert_eq!(job.to_string().parse(), Ok(job));
        }
    }

    #[test]
    fn no_job_name_changes_which_gpus_are_believed(name in "(x|\n|\n\n|   UserId=a|   JOB_GRES=gpu:1|\n     Nodes=n1 CPU_IDs=0 GRES=gpu:1\\(IDX:3\\)|JobId=13 JobName=| ArrayJobId=1 ArrayTaskId=2){0,8}") {
        let printed = crate::captures::text("26.05", "scontrol-show-job-2node.txt").replacen("JobName=wrap", &format!("JobName={name}"), 1);
        if let Ok(shown) = show_job::parse(&printed, "13", "n1") {
            prop_assert_eq!((shown.gpus.iter().map(|gpu| gpu.position).collect::<Vec<_>>(), shown.facts.array), (vec![0, 1], None));
        }
    }

    #[test]
    fn mangled_output_of_slurm_is_read_or_refused(
        job in mangled("scontrol-show-job-shard-2.txt"),
        devices in mangled("slurmd-G.nvml-mig.txt"),
        variables in mangled("2node.j13.n2.prolog.env"),
        node in "n1\\|mixed\\|(gpu:|a:|[0-9]|,|\\(|\\)|S:0){0,8}\\|(gpu:|a:|[0-9]|,|\\(IDX:|\\)|-){0,8}",
    ) {
        let _ = show_job::parse(&job, "2", "n1");
        let _ = Accounts::parse(&job, "=");
        let _ = occupancy::places(&node, &[], &job);
        prop_assert!(DeviceList::parse(&devices, &job).map_or(true, |list| !list.devices.is_empty()));
        prop_assert!(hook::launch(&Environment::parse(variables.as_bytes(), b'\n')).map_or(true, |launch| launch.job_id.parse::<u32>().is_ok()));
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_record_with_odd_values_is_shown_or_refused(edits in prop::collection::vec((any::<Index>(), 0..9usize), 1..6)) {
        let odd = serde_json::json!([null, 0, -1, 1e300, 4_294_967_295u32, u64::MAX, "", "9999-12-31T23:59:59Z", []]);
        let mut records = Plan::new(30, 2, 1).node_records(|_, minute| Some(busy(minute as f32)));
        let mut json = serde_json::to_value(records.remove(0)).unwrap();
        for (at, value) in edits {
            let mut leaves = leaves(&mut json);
            let at = at.index(leaves.len());
            *leaves[at] = odd[value].clone();
        }
        if let Ok(record) = Record::parse(json.to_string().as_bytes()) {
            records.push(record.clone());
            for record in [record, merge::latest(records).unwrap()] {
                for format in [Format::Text, Format::Html, Format::Js1] {
                    let shown = rendered(&record, format, Style { detail: Detail::Verbose, ..Style::default() });
                    prop_assert!(shown.len() > 50);
                }
            }
        }
    }

    #[test]
    fn merging_depends_on_neither_order_nor_grouping(
        nodes in prop::collection::vec((0..100u8, 0..4u8, 0..3000i64), 2..9),
        order in Just((0..16).collect::<Vec<usize>>()).prop_shuffle(),
        cuts in prop::collection::vec(1..5usize, 16),
    ) {
        let plain = Plan::new(3, nodes.len() as u32, 2).node_records(|gpu, _| Some(busy(nodes[gpu as usize / 2].0.into())));
        let vary = |(record, &(_, kind, late_ms)): (Record, &(u8, u8, i64))| changed(record, |record| {
            record.job.ended_at += chrono::TimeDelta::milliseconds(late_ms);
            record.nodes[0].ended_at = record.job.ended_at;
            if kind == 0 {
                (record.nodes[0].presence, record.nodes[0].started_at, record.job.started_at) = (Presence::NoStep, None, None);
            }
        });
        let records: Vec<Record> = plain.into_iter().zip(&nodes).map(vary).collect();
        let at_once = merge::latest(records.clone()).unwrap();
        prop_assert_eq!(at_once.nodes.len(), nodes.len());
        // Shuffled, with some twice, and merged in groups first.
        let mut shuffled = order.iter().map(|at| records[at % records.len()].clone());
        let groups = cuts.iter().filter_map(|&count| merge::latest(shuffled.by_ref().take(count).collect()));
        prop_assert_eq!(merge::latest(groups.collect()).unwrap(), at_once);
    }
}
