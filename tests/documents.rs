//! The schema, the docs and the layers, against the code.

use crate::cluster_db::history_with_oddities;
use crate::reports::large_record;
use crate::support::node::Node;
use crate::support::*;
use gpueff::model::record::Document;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

const SCHEMA: &str = "schema/record.schema.json";

#[test]
fn the_schema_is_the_records() {
    let generator = schemars::generate::SchemaSettings::draft2020_12().for_serialize().into_generator();
    let made = serde_json::to_string_pretty(&generator.into_root_schema_for::<Document>()).unwrap() + "\n";
    if std::env::var_os("UPDATE_SCHEMA").is_some() {
        std::fs::write(in_repository(SCHEMA), &made).unwrap();
    }
    assert!(read(in_repository(SCHEMA)) == made, "run the tests with UPDATE_SCHEMA=1");
}

#[test]
fn records_fit_the_schema_and_have_the_public_keys() {
    let validator = jsonschema::validator_for(&serde_json::from_str(&read(in_repository(SCHEMA))).unwrap()).unwrap();
    let node = Node::new();
    history_with_oddities()
        .iter()
        .for_each(|record| gpueff::deliver::folder::save(&node.record_folder(), record).unwrap());
    let mut demo = bare().args(["demo", "starved", "--format", "json"]).json();
    let others =
        [node.finish(&node.job(99, "0")), node.record(1), node.record(5), node.record(6), json!(large_record())];
    others.iter().chain([&demo]).for_each(|record| validator.validate(record).unwrap());
    let public = "version job/id job/cluster job/user job/uid job/attempt job/elapsed_s findings/0/code findings/0/severity findings/0/message";
    let of_gpu = "node uuid name allocated coverage_pct util_pct/mean util_pct/max memory_mib/peak memory_mib/mean memory_mib/total energy_j \
        throttle_pct/power throttle_pct/thermal ecc_errors/corrected ecc_errors/uncorrected processes/0/pid processes/0/own processes/0/peak_memory_mib";
    for pointer in
        public.split(' ').map(|key| format!("/{key}")).chain(of_gpu.split(' ').map(|key| format!("/gpus/0/{key}")))
    {
        assert!(demo.pointer(&pointer).is_some(), "{pointer}");
    }
    demo["gpus"][0]["util_pct"]["mean"] = Value::from("high");
    assert!(!validator.is_valid(&demo));
}

#[track_caller]
fn assert_documented(page: &str, names: impl IntoIterator<Item = impl std::fmt::Display>) {
    let (text, mut count) = (read(in_repository(page)), 0);
    for name in names {
        assert!(text.contains(&format!("`{name}")), "{page} does not mention {name}");
        count += 1;
    }
    assert!(count > 5);
}

#[test]
fn the_docs_name_every_finding_threshold_key_command_and_column() {
    assert_documented("docs/findings.md", gpueff::analysis::findings::codes());
    assert_documented(
        "docs/findings.md",
        json!(gpueff::model::site::Thresholds::default()).as_object().unwrap().keys(),
    );
    let unknown_key = toml::from_str::<gpueff::cli::config::Config>("x = 1").unwrap_err();
    let keys: Vec<&str> = unknown_key.message().split('`').skip(3).step_by(2).collect();
    assert_documented("docs/configuration.md", &keys);
    assert!(keys.iter().all(|key| read(in_repository("packaging/config.toml")).contains(key)));
    let help = bare().arg("--help").succeeds();
    let commands =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    assert_documented("docs/commands.md", commands.filter(|command| *command != "help"));
    let node = Node::new();
    node.epilog(&node.job(1, "0"));
    let columns = node.query("SELECT c.name FROM sqlite_schema v, pragma_table_info(v.name) c WHERE v.type = 'view'");
    assert_documented("docs/sql.md", columns.as_array().unwrap().iter().map(|row| row[0].as_str().unwrap()));
}

#[test]
fn the_readmes_sample_is_what_the_demo_prints() {
    assert!(read(in_repository("README.md")).contains(&bare().arg("demo").succeeds()));
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = names_in(folder).into_iter().map(|name| folder.join(name));
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

#[test]
fn a_folder_imports_only_from_the_layers_below_and_unsafe_stays_in_two_files() {
    let layers = [
        &["cli"][..],
        &["recorder"],
        &["deliver"],
        &["report", "store"],
        &["analysis", "gpu", "slurm"],
        &["os"],
        &["model"],
    ];
    let mut unsafe_files = Vec::new();
    for (depth, folder) in
        layers.iter().enumerate().flat_map(|(depth, layer)| layer.iter().map(move |folder| (depth, folder)))
    {
        for path in sources(&in_repository(&format!("src/{folder}"))) {
            let text = read(&path);
            for used in
                text.split("crate::").skip(1).filter_map(|rest| rest.split(|c: char| !c.is_alphanumeric()).next())
            {
                assert!(
                    used == *folder || layers[depth + 1..].concat().contains(&used),
                    "{} uses {used}",
                    path.display()
                );
            }
            unsafe_files.extend(text.contains("unsafe_code").then(|| path.file_name().unwrap().to_owned()));
        }
    }
    assert_eq!(unsafe_files, ["nvml.rs", "spawn.rs"]);
}
