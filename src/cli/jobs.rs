//! `jobs`.

use super::config::Config;
use super::history::{Rank, Selection};
use super::output::{self, ListFormat};
use crate::model::{job_row, units};
use crate::report::tables;
use anyhow::Result;

const USUAL_TABLE_ROWS: usize = 50;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    #[arg(short, long, value_enum, default_value_t)]
    format: ListFormat,
    #[arg(long, value_enum, default_value_t)]
    sort: Rank,
    /// Only the latest, or the most idle, so many; 0 for all [default: 50 in a table, else all]
    #[arg(short = 'n', long)]
    limit: Option<usize>,
}

impl Args {
    pub fn run(&self, config: &Config) -> Result<()> {
        let limit =
            self.limit.or((self.format == ListFormat::Table).then_some(USUAL_TABLE_ROWS)).filter(|&limit| limit > 0);
        self.selection.read(config, |history| {
            let (mut attempts, count) = history.ranked(self.sort, limit.unwrap_or(usize::MAX))?;
            if self.sort == Rank::Idle {
                attempts.reverse();
            }
            let mut rows = attempts.iter().filter_map(|attempt| history.row(*attempt).transpose());
            if let Some(notation) = self.format.notation() {
                let mut listing = output::listing(notation, &job_row::names());
                rows.try_for_each(|row| listing.add(&row?))?;
                return listing.finish();
            }
            let cells =
                rows.map(|row| Ok(tables::job_cells(&row?, &self.selection.finding))).collect::<Result<Vec<_>>>()?;
            let whose = if history.is_callers_own() {
                " among your own records, which are of jobs that have ended"
            } else {
                ""
            };
            let note = match cells.len() {
                shown if shown < count => format!("{shown} of {count} jobs{whose}; --limit 0 lists all."),
                _ => format!("{}{whose}.", units::count(count, "job")),
            };
            output::print(&tables::wide(&tables::JOB_COLUMNS, cells, vec![note], output::stdout_style(config)))
        })
    }
}
