//! `cargo bench [-- SECTION...]`: the figures of `docs/performance.md`, from the release binary as its users call it.

// The benchmarks use only some of what the tests share.
#[allow(dead_code)]
#[path = "../tests/support/mod.rs"]
mod support;

mod accuracy;
mod commands;
mod history;
mod hooks;
mod measure;
mod real_gpu;
mod sampler;

use support::Run;

const SECTIONS: [(&str, fn()); 8] = [
    ("accuracy", accuracy::run),
    ("hooks", hooks::run),
    ("sampler", sampler::run),
    ("long", hooks::long_job),
    ("commands", commands::run),
    ("collect", history::collect),
    ("history", history::run),
    ("gpu", real_gpu::run),
];

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let names = SECTIONS.map(|(name, _)| name);
    assert!(wanted.iter().all(|name| names.contains(&name.as_str())), "the sections are {names:?}");
    if !support::fake_nvml_path().exists() {
        std::process::Command::new(env!("CARGO")).args(["build", "--release", "--example", "fake_nvml"]).succeeds();
    }
    for (name, run) in
        SECTIONS.into_iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|wanted| wanted == name))
    {
        println!("\n## {name}");
        run();
    }
}
