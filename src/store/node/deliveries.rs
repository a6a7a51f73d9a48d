//! The queue of records on their way out.

use super::{NodeStore, from_json};
use crate::model::record::Record;
use crate::model::run::RunId;
use crate::model::word;
use crate::store::packed;
use crate::store::sql::insert;
use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Destination {
    User,
    Spool,
}

#[derive(Clone, Debug)]
pub struct Delivery {
    pub id: i64,
    pub run_id: RunId,
    pub destination: Destination,
    pub uid: u32,
    pub queued_ms: i64,
    pub due_ms: i64,
    pub tries: u32,
    /// What earlier tries achieved, as JSON.
    pub progress: String,
    pub last_error: Option<String>,
}

impl NodeStore {
    pub fn enqueue(&self, run_id: RunId, destination: Destination, record: &Record, now_ms: i64) -> Result<()> {
        insert!(self.sql(), "deliveries", "",
            run_id: run_id,
            destination: word(destination),
            uid: record.job.uid,
            queued_ms: now_ms,
            due_ms: now_ms,
            record: &packed::pack(record)?[..],
        )
        .map(drop)
    }

    /// New ones first, since an epilog is waiting for each.
    pub fn next_deliveries(&self, limit: u32) -> Result<Vec<Delivery>> {
        self.deliveries("ORDER BY tries > 0, due_ms LIMIT ?1", limit.into())
    }

    pub fn deliveries_of(&self, run_id: RunId) -> Result<Vec<Delivery>> {
        self.deliveries("WHERE run_id = ?1", run_id)
    }

    fn deliveries(&self, tail: &str, parameter: i64) -> Result<Vec<Delivery>> {
        let columns =
            "id, run_id, json_quote(destination) AS destination, uid, queued_ms, due_ms, tries, progress, last_error";
        let mut select = self.connection.prepare_cached(&format!("SELECT {columns} FROM deliveries {tail}"))?;
        let deliveries = select.query_and_then([parameter], |row| {
            Ok(Delivery {
                id: row.get("id")?,
                run_id: row.get("run_id")?,
                destination: from_json(row, "destination")?,
                uid: row.get("uid")?,
                queued_ms: row.get("queued_ms")?,
                due_ms: row.get("due_ms")?,
                tries: row.get("tries")?,
                progress: row.get("progress")?,
                last_error: row.get("last_error")?,
            })
        })?;
        deliveries.collect()
    }

    pub fn queued_record(&self, delivery: &Delivery) -> Result<Record> {
        self.connection.query_row_and_then("SELECT record FROM deliveries WHERE id = ?1", [delivery.id], |row| {
            packed::unpack(row.get_ref(0)?.as_bytes()?)
        })
    }

    pub fn reschedule(&self, delivery: &Delivery) -> Result<()> {
        let Delivery { id, due_ms, tries, progress, last_error, .. } = delivery;
        let update = "UPDATE deliveries SET due_ms = ?2, tries = ?3, progress = ?4, last_error = ?5 WHERE id = ?1";
        self.sql().run(update, &[(*id).into(), (*due_ms).into(), (*tries).into(), progress.into(), last_error.into()])
    }

    pub fn dequeue(&self, delivery: &Delivery) -> Result<()> {
        self.sql().run("DELETE FROM deliveries WHERE id = ?1", &[delivery.id.into()])
    }

    pub fn backlog(&self) -> Result<i64> {
        Ok(self.sql().integers("SELECT count(*) FROM deliveries", &[])?.iter().sum())
    }

    /// Whether the run has its record, and each delivery has been tried.
    pub fn is_settled(&self, run_id: RunId) -> Result<bool> {
        let select = "SELECT 1 FROM runs WHERE id = ?1 AND finished = 0 UNION ALL SELECT 1 FROM deliveries WHERE run_id = ?1 AND tries = 0";
        Ok(self.sql().integers(select, &[run_id.into()])?.is_empty())
    }
}
