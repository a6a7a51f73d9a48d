//! Charges, packed by the hundred into blobs. Totals over millions of rows take SQL seconds whatever the index,
//! since any column may be filtered or grouped; reading these takes a fraction of one.

use crate::analysis::charge::{self, Charge, NameId, Names};
use crate::model::record::Record;
use crate::store::sql::{Sql, insert};
use anyhow::{Context, Result};
use std::collections::hash_map::{Entry, HashMap};
use std::ops::Range;

const ATTEMPTS_A_BLOCK: u32 = 128;
/// A stored charge is this many little-endian 32-bit words, in the order of `Charge`'s fields.
const WORDS: usize = 15;

fn pack(charge: &Charge) -> impl Iterator<Item = u8> {
    let figures = [charge.gpu_hours, charge.busy_gpu_hours, charge.idle_gpu_hours, charge.energy_j, charge.cost]
        .map(f32::to_bits);
    [charge.attempt, charge.start_unix_s, charge.end_unix_s]
        .into_iter()
        .chain(charge.names)
        .chain(figures)
        .flat_map(u32::to_le_bytes)
}

fn unpack(block: &[u8]) -> impl Iterator<Item = Charge> {
    block.as_chunks::<4>().0.as_chunks::<WORDS>().0.iter().map(|words| {
        let [attempt, start_unix_s, end_unix_s, names @ .., all, busy, idle, energy, cost] =
            words.map(u32::from_le_bytes);
        let [gpu_hours, busy_gpu_hours, idle_gpu_hours, energy_j, cost] =
            [all, busy, idle, energy, cost].map(f32::from_bits);
        Charge { attempt, start_unix_s, end_unix_s, names, gpu_hours, busy_gpu_hours, idle_gpu_hours, energy_j, cost }
    })
}

/// Changes within one transaction.
pub(super) struct Changes<'a> {
    sql: &'a dyn Sql,
    blocks: HashMap<u32, Vec<Charge>>,
    name_ids: HashMap<String, NameId>,
}

impl<'a> Changes<'a> {
    pub fn new(sql: &'a dyn Sql) -> Self {
        Self { sql, blocks: HashMap::new(), name_ids: HashMap::new() }
    }

    fn block_of(&mut self, attempt: u32) -> Result<&mut Vec<Charge>> {
        Ok(match self.blocks.entry(attempt / ATTEMPTS_A_BLOCK) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(block) => {
                let mut charges = Vec::new();
                self.sql.each_row(
                    "SELECT charges FROM charge_blocks WHERE block = ?1",
                    &[(*block.key()).into()],
                    &mut |row| {
                        charges.extend(unpack(row[0].bytes()));
                        Ok(())
                    },
                )?;
                block.insert(charges)
            }
        })
    }

    fn name_id(&mut self, name: &str) -> Result<NameId> {
        if let Some(id) = self.name_ids.get(name) {
            return Ok(*id);
        }
        let id = match self.sql.integers("SELECT id FROM charge_names WHERE name = ?1", &[name.into()])?.pop() {
            Some(id) => id,
            None => insert!(self.sql, "charge_names", "RETURNING id", name: name)?
                .pop()
                .context("the database returned no id")?,
        };
        Ok(*self.name_ids.entry(name.to_owned()).or_insert(id.try_into()?))
    }

    pub fn remove(&mut self, attempt_id: i64) -> Result<()> {
        let attempt = attempt_id.try_into()?;
        self.block_of(attempt).map(|charges| charges.retain(|charge| charge.attempt != attempt))
    }

    pub fn add(&mut self, attempt_id: i64, record: &Record) -> Result<()> {
        let attempt = attempt_id.try_into()?;
        let added = charge::of(record, attempt, |name| self.name_id(name))?;
        self.block_of(attempt).map(|charges| charges.extend(added))
    }

    pub fn save(self) -> Result<()> {
        for (block, charges) in self.blocks {
            self.sql.run("DELETE FROM charge_blocks WHERE block = ?1", &[block.into()])?;
            let (first, last) = (
                charges.iter().map(|charge| charge.start_unix_s).min(),
                charges.iter().map(|charge| charge.end_unix_s).max(),
            );
            if first.is_some() {
                let packed: Vec<u8> = charges.iter().flat_map(pack).collect();
                insert!(self.sql, "charge_blocks", "", block: block, first_unix_s: first, last_unix_s: last, charges: &packed[..])?;
            }
        }
        Ok(())
    }
}

pub fn names(sql: &dyn Sql) -> Result<Names> {
    let mut names = Names::default();
    sql.each_row("SELECT id, name FROM charge_names", &[], &mut |row| {
        names.insert(row[0].integer().unwrap_or(0).try_into()?, row[1].text().unwrap_or_default());
        Ok(())
    })?;
    Ok(names)
}

/// The first start and the last end, in Unix seconds.
pub fn extent(sql: &dyn Sql) -> Result<Option<(i64, i64)>> {
    let mut extent = None;
    sql.each_row("SELECT min(first_unix_s), max(last_unix_s) FROM charge_blocks", &[], &mut |row| {
        extent = row[0].integer().zip(row[1].integer());
        Ok(())
    })?;
    Ok(extent)
}

/// At least all that touch the period.
pub fn scan(sql: &dyn Sql, period: &Range<i64>, mut visit: impl FnMut(&Charge)) -> Result<()> {
    let select = "SELECT charges FROM charge_blocks WHERE last_unix_s >= ?1 AND first_unix_s < ?2";
    sql.each_row(select, &[period.start.into(), period.end.into()], &mut |row| {
        unpack(row[0].bytes()).for_each(|charge| visit(&charge));
        Ok(())
    })
}
