//! Records, and the rows behind the views, the same on a node and for a cluster.

pub mod charges;
mod entry;
mod rows;

pub use entry::Entry;

use super::sql::{Sql, Value, insert};
use crate::analysis::merge;
use crate::model::job_ref::JobRef;
use crate::model::job_row;
use crate::model::record::{Document, Record};
use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::sync::LazyLock;

const DETAIL_TABLES: [&str; 4] = ["attempt_records", "attempt_gpus", "attempt_findings", "attempt_processes"];

/// Merges records with those already there, and returns the attempts that they are of. To be called in a
/// transaction. Storing a record again changes nothing.
pub fn put(sql: &dyn Sql, entries: Vec<Entry>) -> Result<Vec<Record>> {
    let (mut charges, mut attempts) = (charges::Changes::new(sql), Vec::new());
    // Shorter ids first, which for numbers is their order.
    let mut by_job: BTreeMap<_, Vec<Entry>> = BTreeMap::new();
    for entry in entries {
        let job = &entry.record().job;
        by_job.entry((job.id.len(), job.id.clone(), job.cluster.clone().unwrap_or_default())).or_default().push(entry);
    }
    for ((_, job_id, cluster), mut of_job) in by_job {
        let same_job = "SELECT id FROM attempts WHERE job_id = ?1 AND coalesce(cluster, '') = ?2";
        for id in sql.integers(same_job, &[job_id.into(), cluster.into()])? {
            let stored = entries_of(sql, id)?.into_iter().collect::<Result<Vec<_>>>()?;
            // An attempt whose records were dropped for room keeps its rows.
            if !stored.is_empty() {
                of_job.extend(stored);
                DETAIL_TABLES.iter().try_for_each(|table| {
                    sql.run(&format!("DELETE FROM {table} WHERE attempt_id = ?1"), &[id.into()])
                })?;
                sql.run("DELETE FROM attempts WHERE id = ?1", &[id.into()])?;
                charges.remove(id)?;
            }
        }
        for mut group in merge::group(of_job) {
            let documents: Vec<_> = group.iter_mut().map(|entry| std::mem::take(&mut entry.blob)).collect();
            let Some(merged) = merge::nodes(group.into_iter().map(Entry::into_record).collect()) else { continue };
            let id = rows::insert_all(sql, &merged)?;
            for document in documents {
                insert!(sql, "attempt_records", "", attempt_id: id, record: &document[..])?;
            }
            charges.add(id, &merged)?;
            attempts.push(merged);
        }
    }
    charges.save()?;
    Ok(attempts)
}

/// Every node's record, those of one attempt together.
pub fn each_record(sql: &dyn Sql, mut visit: impl FnMut(Result<Entry>) -> Result<()>) -> Result<()> {
    // In pages, so that no read stays open for long.
    let mut after_id = 0;
    loop {
        let ids = sql.integers("SELECT id FROM attempts WHERE id > ?1 ORDER BY id LIMIT 1000", &[after_id.into()])?;
        let Some(&last_id) = ids.last() else { return Ok(()) };
        for id in ids {
            entries_of(sql, id)?.into_iter().try_for_each(&mut visit)?;
        }
        after_id = last_id;
    }
}

pub fn record_count(sql: &dyn Sql) -> Result<u64> {
    Ok(sql.integers("SELECT count(*) FROM attempt_records", &[])?.iter().sum::<i64>() as u64)
}

/// Attempts that Slurm's accounts may know more of: running ones, and those that ended since then in no known way.
pub fn unsettled(sql: &dyn Sql, since_unix_s: f64) -> Result<Vec<i64>> {
    let select = "SELECT id FROM attempts WHERE state IN ('running', 'ended') AND ended_at IS NULL \
        UNION ALL SELECT id FROM attempts WHERE state IN ('running', 'ended') AND ended_at > ?1";
    sql.integers(select, &[since_unix_s.into()])
}

/// In the order of [`job_row::names`].
pub fn job_row(sql: &dyn Sql, attempt_id: i64) -> Result<Option<Vec<Value<'static>>>> {
    static SELECT: LazyLock<String> =
        LazyLock::new(|| format!("SELECT {} FROM attempts WHERE id = ?1", job_row::names().join(", ")));
    let mut found = None;
    sql.each_row(&SELECT, &[attempt_id.into()], &mut |row| {
        found = Some(row.iter().cloned().map(Value::into_owned).collect());
        Ok(())
    })?;
    Ok(found)
}

fn entries_of(sql: &dyn Sql, attempt_id: i64) -> Result<Vec<Result<Entry>>> {
    let mut records = Vec::new();
    sql.each_row("SELECT record FROM attempt_records WHERE attempt_id = ?1", &[attempt_id.into()], &mut |row| {
        records.push(Entry::from_blob(row[0].bytes()).context("a record in the database"));
        Ok(())
    })?;
    Ok(records)
}

/// The nodes' records of one attempt.
pub fn records_of(sql: &dyn Sql, attempt_id: i64) -> Result<Vec<Record>> {
    entries_of(sql, attempt_id)?.into_iter().map(|entry| entry.map(Entry::into_record)).collect()
}

/// The job or the array that a name stands for.
pub fn document(sql: &dyn Sql, job: Option<&JobRef>) -> Result<Option<Document>> {
    let (found, mut failure) = (find(sql, job)?, Ok(()));
    // One job at a time, since an array may have 100,000.
    let stored = found.chunk_by(|a, b| a.0 == b.0).filter_map(|attempts| {
        let mut records = Vec::new();
        for (_, id) in attempts {
            records_of(sql, *id).map_or_else(|error| failure = Err(error), |stored| records.extend(stored));
        }
        merge::latest(records)
    });
    let document = merge::document(stored, job, false);
    failure.map(|()| document)
}

/// The attempts that a name stands for, each with its raw job id, in the order of those ids. With no name,
/// those of the job that ended last.
pub(super) fn find(sql: &dyn Sql, job: Option<&JobRef>) -> Result<Vec<(String, i64)>> {
    let (condition, parameters): (&str, Vec<Value>) = match job {
        None => ("job_id = (SELECT job_id FROM attempts ORDER BY id DESC LIMIT 1)", vec![]),
        Some(JobRef::Id(id)) => ("job_id = ?1 OR array_job_id = ?2", vec![id.into(), id.parse::<i64>().ok().into()]),
        Some(&JobRef::Task(array, task)) => {
            ("array_job_id = ?1 AND array_task_id = ?2", vec![array.into(), task.into()])
        }
        Some(&JobRef::Component(job, offset)) => {
            ("het_job_id = ?1 AND het_offset = ?2", vec![job.into(), offset.into()])
        }
    };
    let mut found = Vec::new();
    sql.each_row(
        &format!("SELECT job_id, id FROM attempts WHERE {condition} ORDER BY job_id"),
        &parameters,
        &mut |row| {
            found.extend(row[0].text().map(str::to_owned).zip(row[1].integer()));
            Ok(())
        },
    )?;
    Ok(found)
}
