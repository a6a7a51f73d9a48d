//! An attempt as one row, for the `jobs` view and the `jobs` command alike. Columns in `_at` are Unix seconds.

use super::record::{Record, State};
use super::units::unix_s;
use super::value::Value;

type Column = (&'static str, fn(&Record) -> Value<'_>);

const COLUMNS: [Column; 34] = [
    ("cluster", |record| (&record.job.cluster).into()),
    ("job_id", |record| (&record.job.id).into()),
    ("attempt", |record| record.job.attempt.into()),
    ("user_name", |record| (&record.job.user).into()),
    ("account", |record| (&record.job.account).into()),
    ("partition_name", |record| (&record.job.partition).into()),
    ("started_at", |record| record.job.started_at.map(unix_s).into()),
    ("ended_at", |record| (record.job.state != State::Running).then(|| unix_s(record.job.ended_at)).into()),
    ("gpus", |record| record.summary.gpus.into()),
    ("gpu_hours", |record| record.summary.gpu_hours.into()),
    ("util_mean_pct", |record| record.summary.figures.util_pct.mean.into()),
    ("energy_j", |record| record.summary.figures.energy_j.into()),
    ("uid", |record| record.job.uid.into()),
    ("job_name", |record| (&record.job.name).into()),
    ("array_job_id", |record| record.job.array.map(|array| array.job_id).into()),
    ("array_task_id", |record| record.job.array.map(|array| array.task_id).into()),
    ("het_job_id", |record| record.job.het.map(|het| het.job_id).into()),
    ("het_offset", |record| record.job.het.map(|het| het.offset).into()),
    ("state", |record| record.job.state_word().into()),
    ("exit_code", |record| record.job.exit_code.into()),
    ("node_list", |record| (&record.job.node_list).into()),
    ("nodes", |record| record.job.node_count.into()),
    ("nodes_reported", |record| record.nodes.len().into()),
    ("elapsed_s", |record| record.job.elapsed_s.into()),
    ("gpu_model", |record| Some(record.models().join(", ")).filter(|models| !models.is_empty()).into()),
    ("coverage_pct", |record| record.summary.figures.coverage_pct.into()),
    ("busy_gpu_hours", |record| record.summary.busy_gpu_hours.into()),
    ("idle_gpu_hours", |record| record.summary.idle_gpu_hours.into()),
    ("unmeasured_gpu_hours", |record| record.summary.unmeasured_gpu_hours.into()),
    ("memory_peak_mib", |record| record.summary.figures.memory_mib.peak.into()),
    ("energy_coverage_pct", |record| record.summary.figures.energy_coverage_pct.into()),
    ("cost", |record| record.summary.cost.into()),
    ("co2_kg", |record| record.summary.co2_kg.into()),
    ("findings", |record| finding_codes(record).into()),
];

pub fn names() -> [&'static str; COLUMNS.len()] {
    COLUMNS.map(|(name, _)| name)
}

pub fn of(record: &Record) -> Vec<Value<'_>> {
    COLUMNS.iter().map(|(_, value)| value(record)).collect()
}

/// Separated by spaces, costliest first.
fn finding_codes(record: &Record) -> String {
    record.findings.iter().map(|finding| finding.code.as_str()).collect::<Vec<_>>().join(" ")
}
