//! A merged record as rows.

use crate::model::job_row;
use crate::model::record::{GpuRecord, Record};
use crate::model::sample::Metric;
use crate::model::units::unix_s;
use crate::model::word;
use crate::store::sql::{Sql, insert, insertion};
use anyhow::{Context, Result};
use std::sync::LazyLock;

/// Returns the attempt's id.
pub fn insert_all(sql: &dyn Sql, record: &Record) -> Result<i64> {
    static INSERT: LazyLock<String> = LazyLock::new(|| insertion("attempts", &job_row::names(), "RETURNING id"));
    let ids = sql.integers(&INSERT, &job_row::of(record))?;
    let id = *ids.first().context("the database returned no id")?;
    for gpu in &record.gpus {
        insert_gpu(sql, id, gpu)?;
    }
    for finding in &record.findings {
        insert!(sql, "attempt_findings", "",
            attempt_id: id,
            code: &finding.code,
            severity: word(finding.severity),
            gpu_hours: finding.gpu_hours,
            message: &finding.message,
        )?;
    }
    Ok(id)
}

fn insert_gpu(sql: &dyn Sql, attempt_id: i64, gpu: &GpuRecord) -> Result<()> {
    let figures = &gpu.figures;
    insert!(sql, "attempt_gpus", "",
        attempt_id: attempt_id,
        node: &gpu.node,
        gpu_uuid: &gpu.uuid,
        gpu_index: gpu.index,
        mig_instance: gpu.mig_instance,
        slurm_index: gpu.slurm_index,
        gpu_model: &gpu.name,
        resolved_by: word(gpu.resolved_by),
        allocated: gpu.allocated,
        share: gpu.share,
        gpu_hours: gpu.gpu_hours(),
        idle_gpu_hours: gpu.idle_gpu_hours(),
        coverage_pct: figures.coverage_pct,
        util_mean_pct: figures.util_pct.mean,
        sm_active_pct: figures.mean(Metric::SmActivePct),
        tensor_pct: figures.mean(Metric::TensorPct),
        memory_peak_mib: figures.memory_mib.peak,
        memory_total_mib: figures.memory_mib.total,
        energy_j: figures.energy_j,
        temperature_max_c: figures.metrics.get(&Metric::TemperatureC).and_then(|spread| spread.max),
        busy_sm_clock_mhz: figures.mean(Metric::BusySmClockMhz),
        thermal_throttle_pct: figures.throttle_pct.thermal,
        ecc_corrected: figures.ecc_errors.corrected,
        ecc_uncorrected: figures.ecc_errors.uncorrected,
        pcie_replays: figures.pcie_replays,
        xid_errors: figures.xid_errors,
        health: figures.health.map(word),
    )?;
    for process in &gpu.processes {
        insert!(sql, "attempt_processes", "",
            attempt_id: attempt_id,
            node: &gpu.node,
            gpu_uuid: &gpu.uuid,
            pid: process.pid,
            own: process.own,
            service: process.service,
            program: &process.name,
            process_uid: process.uid,
            process_job_id: &process.job_id,
            step: &process.step,
            first_unix_s: unix_s(process.seen.from),
            last_unix_s: unix_s(process.seen.to),
            peak_memory_mib: process.peak_memory_mib,
            util_pct: process.util_pct,
        )?;
    }
    Ok(())
}
