//! The GPUs of runs, and their folds.

use super::{NodeStore, from_json, json};
use crate::analysis::fold::Fold;
use crate::model::run::{Holding, RunId, Window};
use crate::store::packed;
use crate::store::sql::insert;
use anyhow::{Context, Result};

impl NodeStore {
    pub(super) fn gpu_id(&self, uuid: &str) -> Result<i64> {
        if let Some(id) = self.sql().integers("SELECT id FROM gpus WHERE uuid = ?1", &[uuid.into()])?.pop() {
            return Ok(id);
        }
        insert!(self.sql(), "gpus", "RETURNING id", uuid: uuid)?.pop().context("the database returned no id")
    }

    /// Gives the holding an id if it has none.
    pub fn save_holding(&self, run_id: RunId, holding: &mut Holding) -> Result<()> {
        let grant = &holding.grant;
        self.sql().run("DELETE FROM holdings WHERE id = ?1", &[holding.id.into()])?;
        insert!(self.sql(), "holdings", "",
            id: holding.id,
            run_id: run_id,
            gpu_id: grant.uuid().map(|uuid| self.gpu_id(uuid)).transpose()?,
            gpu_index: grant.gpu.as_ref().map(|gpu| gpu.index),
            allocated: grant.allocated,
            shared: grant.is_shared(),
            from_ms: holding.window.from_ms,
            to_ms: holding.window.to_ms,
            granted: json(grant)?,
        )?;
        holding.id = Some(self.connection.last_insert_rowid());
        Ok(())
    }

    pub fn holdings(&self, run_id: RunId) -> Result<Vec<Holding>> {
        let mut select = self.connection.prepare_cached("SELECT * FROM holdings WHERE run_id = ?1 ORDER BY id")?;
        let holdings = select.query_and_then([run_id], |row| {
            let window = Window { from_ms: row.get("from_ms")?, to_ms: row.get("to_ms")? };
            Ok(Holding { id: row.get("id")?, grant: from_json(row, "granted")?, window })
        })?;
        holdings.collect()
    }

    pub fn fold(&self, holding: &Holding) -> Result<Fold> {
        let mut select = self.connection.prepare_cached("SELECT fold FROM folds WHERE holding_id = ?1")?;
        let stored = select.query_and_then([holding.id], |row| packed::unpack(row.get_ref(0)?.as_bytes()?))?.next();
        stored.unwrap_or_else(|| Ok(Fold::default()))
    }

    pub fn save_fold(&self, holding: &Holding, fold: &Fold) -> Result<()> {
        self.sql().run("REPLACE INTO folds VALUES (?1, ?2)", &[holding.id.into(), packed::pack(fold)?[..].into()])
    }
}
