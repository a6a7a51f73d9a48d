//! Samples: whole in the journal until they are folded, and lean in the time series.

use super::NodeStore;
use crate::model::sample::{Counter, Metric, Sample};
use crate::store::packed;
use crate::store::sql::insert;
use anyhow::Result;
use std::collections::HashMap;

fn scaled(value: Option<f64>, factor: f64) -> Option<i64> {
    value.map(|value| (value * factor).round() as i64)
}

impl NodeStore {
    /// Each sample with its GPU's UUID. One tick's are much alike, and together take little room.
    pub fn add_to_journal(&self, samples: &[(String, Sample)]) -> Result<()> {
        let Some(end_ms) = samples.iter().map(|(_, sample)| sample.end_ms).max() else { return Ok(()) };
        insert!(self.sql(), "journal", "", end_ms: end_ms, samples: &packed::pack(&samples)?[..]).map(drop)
    }

    /// At least all that end after `after_ms`, each GPU's in order.
    pub fn journal_after(&self, after_ms: i64, mut visit: impl FnMut(String, Sample)) -> Result<()> {
        self.sql().each_row(
            "SELECT samples FROM journal WHERE end_ms > ?1 ORDER BY rowid",
            &[after_ms.into()],
            &mut |row| {
                packed::unpack::<Vec<_>>(row[0].bytes())?.into_iter().for_each(|(uuid, sample)| visit(uuid, sample));
                Ok(())
            },
        )
    }

    pub fn clear_journal(&self, until_ms: i64) -> Result<()> {
        self.sql().run("DELETE FROM journal WHERE end_ms <= ?1", &[until_ms.into()])
    }

    pub fn add_to_series(&self, uuid: &str, sample: &Sample) -> Result<()> {
        let gpu_id = self.gpu_id(uuid)?;
        let memory = sample.over_slices(|slice| slice.memory_mib);
        let mean = |metric, factor| scaled(sample.metric(metric).mean(), factor);
        insert!(self.sql(), "samples", "ON CONFLICT DO NOTHING",
            end_ms: sample.end_ms,
            gpu_id: gpu_id,
            length_ms: sample.length_ms(),
            measured_ms: sample.util_pct.known_ms(),
            util_pct_x100: scaled(sample.util_pct.mean(), 100.0),
            util_max_pct: scaled(sample.util_pct.max(), 1.0),
            memory_util_pct: mean(Metric::MemoryUtilPct, 1.0),
            memory_mean_mib: scaled(memory.mean(), 1.0),
            memory_peak_mib: scaled(memory.max(), 1.0),
            power_w_x10: scaled(sample.over_slices(|slice| slice.power_w).mean(), 10.0),
            temperature_c: mean(Metric::TemperatureC, 1.0),
            sm_clock_mhz: mean(Metric::SmClockMhz, 1.0),
            memory_clock_mhz: mean(Metric::MemoryClockMhz, 1.0),
        )?;
        // What is read seldom covers the earlier samples too: all whose middle lies in its span.
        const COVERED: &str = "gpu_id = ?1 AND end_ms > ?2 AND end_ms - length_ms / 2 >= ?2";
        let since_ms = |over_ms: i64| (sample.end_ms - over_ms).into();
        let profiled_ms = sample.metric(Metric::SmActivePct).known_ms();
        if profiled_ms > 0 {
            let [sm, tensor, dram] =
                [Metric::SmActivePct, Metric::TensorPct, Metric::DramPct].map(|metric| mean(metric, 10.0).into());
            let update = format!(
                "UPDATE samples SET sm_active_pct_x10 = ?3, tensor_pct_x10 = ?4, dram_pct_x10 = ?5 WHERE {COVERED}"
            );
            self.sql().run(&update, &[gpu_id.into(), since_ms(profiled_ms), sm, tensor, dram])?;
        }
        if let Some(rise) = sample.counters.get(&Counter::EnergyJ) {
            let update = format!("UPDATE samples SET power_w_x10 = max(0, power_w_x10 + ?3) WHERE {COVERED}");
            let correction = scaled(Some(rise.by * 1e3 / rise.over_ms as f64), 10.0);
            self.sql().run(&update, &[gpu_id.into(), since_ms(rise.over_ms), correction.into()])?;
        }
        Ok(())
    }

    /// Where each GPU's stored samples end, by UUID, if that is after `since_ms`.
    pub fn sample_ends_ms(&self, since_ms: i64) -> Result<HashMap<String, i64>> {
        let select = "SELECT uuid, max(end_ms) FROM samples JOIN gpus ON id = gpu_id WHERE end_ms > ?1 GROUP BY uuid";
        let mut ends_ms: HashMap<String, i64> =
            self.connection.prepare(select)?.query_map([since_ms], |row| row.try_into())?.collect::<Result<_, _>>()?;
        self.journal_after(since_ms, |uuid, sample| ends_ms.extend([(uuid, sample.end_ms)]))?;
        Ok(ends_ms)
    }

    pub(super) fn latest_sample_ms(&self) -> Result<Option<i64>> {
        let select = "SELECT max(end_ms) FROM samples UNION ALL SELECT max(end_ms) FROM journal";
        Ok(self.sql().integers(select, &[])?.into_iter().max())
    }
}
