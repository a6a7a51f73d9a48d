//! Runs.

use super::{NodeStore, from_json, json};
use crate::model::Moment;
use crate::model::run::{Ending, Launch, MissedEnd, Observed, Run, RunId};
use crate::store::sql::insert;
use anyhow::{Context, Result};

impl NodeStore {
    pub fn add_run(&self, launch: &Launch, now: Moment) -> Result<RunId> {
        insert!(self.sql(), "runs", "",
            cluster: &launch.cluster,
            job_id: &launch.job_id,
            attempt: launch.attempt,
            node: &launch.node,
            start_ms: now.node_ms,
            unix_offset_ms: now.unix_ms - now.node_ms,
            launch: json(launch)?,
        )?;
        Ok(self.connection.last_insert_rowid())
    }

    /// Does nothing to a run that has ended.
    pub fn end_run(&self, id: RunId, end_ms: i64, ending: &Ending) -> Result<()> {
        let update = "UPDATE runs SET end_ms = max(?2, start_ms), ending = ?3 WHERE id = ?1 AND end_ms IS NULL";
        self.sql().run(update, &[id.into(), end_ms.into(), json(ending)?.into()])
    }

    pub fn end_without_epilog(&self, id: RunId, end_ms: i64, why: MissedEnd) -> Result<()> {
        self.end_run(id, end_ms, &Ending { missed: Some(why), ..Ending::default() })
    }

    pub fn save_observed(&self, id: RunId, observed: &Observed) -> Result<()> {
        self.sql().run("UPDATE runs SET observed = ?2 WHERE id = ?1", &[id.into(), json(observed)?.into()])
    }

    pub fn mark_finished(&self, id: RunId) -> Result<()> {
        self.sql()
            .run("DELETE FROM folds WHERE holding_id IN (SELECT id FROM holdings WHERE run_id = ?1)", &[id.into()])?;
        self.sql().run("UPDATE runs SET finished = 1 WHERE id = ?1", &[id.into()])
    }

    /// The runs that have no final record yet, each with its end.
    pub fn unfinished_runs(&self) -> Result<Vec<(RunId, Option<i64>)>> {
        let mut select =
            self.connection.prepare_cached("SELECT id, end_ms FROM runs WHERE finished = 0 ORDER BY id")?;
        Ok(select.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?)
    }

    pub fn run(&self, id: RunId) -> Result<Run> {
        let mut select = self.connection.prepare_cached("SELECT * FROM runs WHERE id = ?1")?;
        let mut rows = select.query([id])?;
        let row = rows.next()?.with_context(|| format!("run {id} is gone from the database"))?;
        Ok(Run {
            id,
            launch: from_json(row, "launch")?,
            observed: from_json(row, "observed")?,
            ending: from_json(row, "ending")?,
            start_ms: row.get("start_ms")?,
            end_ms: row.get("end_ms")?,
            unix_offset_ms: row.get("unix_offset_ms")?,
        })
    }

    pub fn latest_run_of(&self, launch: &Launch) -> Result<Option<Run>> {
        let select = "SELECT max(id) FROM runs WHERE job_id = ?1 AND cluster IS ?2 AND node = ?3";
        let ids =
            self.sql().integers(select, &[(&launch.job_id).into(), (&launch.cluster).into(), (&launch.node).into()])?;
        ids.first().map(|&id| self.run(id)).transpose()
    }
}
