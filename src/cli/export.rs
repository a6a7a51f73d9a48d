//! `export`.

use super::config::Config;
use super::lookup::Lookup;
use super::output;
use crate::model::job_ref::JobRef;
use crate::model::record::{Document, GpuRecord, Job, Levels, Timeline};
use crate::model::units::{rounded, seconds_between, unix_s};
use crate::model::value::Value;
use crate::os::log;
use crate::report::listing::Notation;
use crate::store::database::{Address, Database, SAMPLE_COLUMNS};
use crate::store::node::NodeStore;
use anyhow::{Result, bail};

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum ExportFormat {
    #[default]
    Csv,
    /// A JSON object a line
    #[value(alias = "json")]
    Jsonl,
}

#[derive(clap::Args)]
pub struct Args {
    /// [default: all in this node's database if you may read it, else your latest job]
    job: Option<JobRef>,
    #[arg(short, long, value_enum, default_value_t)]
    format: ExportFormat,
    /// A node's database has every sample; from any other, one job's timeline is printed
    #[arg(long, value_name = "FILE|URL")]
    db: Option<Address>,
}

impl Args {
    pub fn run(&self, config: &Config) -> Result<()> {
        let mut listing = output::listing(
            if matches!(self.format, ExportFormat::Csv) { Notation::Csv } else { Notation::JsonLines },
            &SAMPLE_COLUMNS,
        );
        let on_node = Some(NodeStore::path_in(&config.state_dir()))
            .filter(|path| std::fs::File::open(path).is_ok())
            .map(Address::File);
        if let Some(address) = self.db.clone().or(on_node) {
            Database::open(&address)?.each_sample(self.job.as_ref(), &mut |row| listing.add(row))?;
        }
        if listing.rows() == 0 {
            let lookup = Lookup { config, job: self.job.as_ref() };
            let Document::Job(record) =
                self.db.as_ref().map_or_else(|| lookup.anywhere(), |address| lookup.in_database(address))?
            else {
                bail!("name one task of the array, as 123_7");
            };
            log::to_stderr(format_args!(
                "these are the buckets of job {}'s timeline; single samples are in its nodes' databases",
                record.job.id
            ));
            for (gpu, timeline) in record.allocated().filter_map(|gpu| Some((gpu, gpu.timeline.as_ref()?))) {
                let series =
                    SAMPLE_COLUMNS.map(|column| levels(column, timeline).map(Levels::values).unwrap_or_default());
                for bucket in 0..series.iter().map(Vec::len).max().unwrap_or(0) {
                    let cells = SAMPLE_COLUMNS.iter().zip(&series).map(|(column, values)| {
                        values
                            .get(bucket)
                            .map_or_else(|| cell(column, &record.job, gpu, timeline, bucket), |value| (*value).into())
                    });
                    listing.add(&cells.collect::<Vec<_>>())?;
                }
            }
        }
        listing.finish()
    }
}

fn levels<'a>(column: &str, timeline: &'a Timeline) -> Option<&'a Levels> {
    Some(match column {
        "util_pct" => &timeline.util_pct,
        "util_max_pct" => &timeline.util_peak_pct,
        "memory_peak_mib" => &timeline.memory_peak_mib,
        "power_w" => &timeline.power_w,
        "sm_active_pct" => &timeline.sm_active_pct,
        "tensor_pct" => &timeline.tensor_pct,
        _ => return None,
    })
}

fn cell<'a>(column: &str, job: &'a Job, gpu: &'a GpuRecord, timeline: &Timeline, bucket: usize) -> Value<'a> {
    let [from_s, to_s] =
        [bucket, bucket + 1].map(|edge| (edge as f64 * timeline.bucket_s).min(timeline.span.seconds()));
    match column {
        "cluster" => (&job.cluster).into(),
        "job_id" => (&job.id).into(),
        "attempt" => job.attempt.into(),
        "node" => (&gpu.node).into(),
        "gpu_uuid" => (&gpu.uuid).into(),
        "gpu_index" => gpu.index.into(),
        // A timeline is the job's own part, also on a shared card.
        "with_other_jobs" => false.into(),
        "started_at" => (unix_s(timeline.span.from) + from_s).into(),
        "ended_at" => (unix_s(timeline.span.from) + to_s).into(),
        "elapsed_s" => job.started_at.map(|start| rounded(seconds_between(start, timeline.span.from) + to_s, 3)).into(),
        "length_s" => rounded(to_s - from_s, 3).into(),
        _ => Value::Null,
    }
}
