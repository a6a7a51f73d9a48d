//! `demo`.

use super::config::Config;
use super::output::{self, Look};
use crate::gpu::replay::Ring;
use crate::gpu::trace::Trace;
use crate::model::record::Document;
use crate::os::clock;
use crate::recorder::replay::Script;
use crate::report::{self, Format};
use anyhow::{Context, Result, ensure};
use std::time::Duration;

const USUAL_WORKLOADS: [&str; 4] = ["train-bf16", "train-bf16", "starved", "unused"];
/// Long enough for warnings.
const USUAL_LENGTH: Duration = Duration::from_secs(15 * 60);
const MOST_GPUS: usize = 512;
/// About a minute of work.
const MOST_GPU_DAYS: u64 = 200;

#[derive(clap::Args)]
pub struct Args {
    /// One for each GPU: train-bf16, train-fp32, starved, one-sm, memory-bound, memory-held-idle, memory-spike,
    /// periodic, pcie, short, half-a+half-b or unused [default: four of them, for 15 minutes]
    #[arg(value_name = "WORKLOAD")]
    workloads: Vec<String>,
    /// Repeat the workloads for this long, as 2h [default: play them once]
    #[arg(long, value_parser = super::period::parse_length)]
    duration: Option<Duration>,
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    look: Look,
}

impl Args {
    pub fn run(&self, config: &Config) -> Result<()> {
        let trace = Trace::h100();
        let known = || trace.workloads.iter().map(|workload| workload.name.as_str()).collect::<Vec<_>>().join(", ");
        let names = if self.workloads.is_empty() {
            USUAL_WORKLOADS.into()
        } else {
            self.workloads.iter().map(String::as_str).collect::<Vec<_>>()
        };
        let workload = |name: &&str| {
            trace.workload(name).with_context(|| format!("no workload is called \"{name}\"; choose from {}", known()))
        };
        let workloads = names.iter().map(workload).collect::<Result<Vec<_>>>()?;
        let once =
            workloads.iter().map(|workload| Duration::from_micros((workload.end_us - workload.start_us) as u64)).max();
        let length = self.duration.or(once.filter(|_| !self.workloads.is_empty())).unwrap_or(USUAL_LENGTH);
        ensure!(workloads.len() <= MOST_GPUS, "a replay has at most {MOST_GPUS} GPUs");
        ensure!(
            length >= Duration::from_secs(1) && length.as_secs() <= MOST_GPU_DAYS * 86_400 / workloads.len() as u64,
            "a replay lasts from 1s to {MOST_GPU_DAYS} GPU-days; change --duration"
        );
        let length_ms = length.as_millis() as i64;
        // A fixed phase against the ticks makes the figures the same each time.
        let start_unix_ms = (clock::unix_ms() - length_ms) / 180_000 * 180_000;
        let record = Script { trace: &trace, workloads, ring: Ring::AsRecorded, start_unix_ms, length_ms }
            .play(config.settings())?;
        let style = self.look.style(config, output::takes_colour(&std::io::stdout()));
        output::print(&report::render(&Document::Job(record.into()), self.format, style)?)
    }
}
