//! `usage`.

use super::config::Config;
use super::history::{History, Rank, Selection};
use super::output::{self, ListFormat};
use super::period;
use crate::analysis::charge::Dimension;
use crate::analysis::usage::Totals;
use crate::model::value::Value;
use crate::os::{log, user};
use crate::report::tables::{self, Digest};
use anyhow::{Result, ensure};

const DIGEST_JOBS: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
enum Key {
    Day,
    Month,
    Cluster,
    Account,
    User,
    Partition,
    Node,
    Model,
    Finding,
}

impl Key {
    /// Its heading in a table, its column elsewhere, and what it groups by unless that is time.
    fn meaning(self) -> (&'static str, &'static str, Option<Dimension>) {
        match self {
            Self::Day => ("day", "day", None),
            Self::Month => ("month", "month", None),
            Self::Cluster => ("cluster", "cluster", Some(Dimension::Cluster)),
            Self::Account => ("account", "account", Some(Dimension::Account)),
            Self::User => ("user", "user_name", Some(Dimension::User)),
            Self::Partition => ("partition", "partition_name", Some(Dimension::Partition)),
            Self::Node => ("node", "node", Some(Dimension::Node)),
            Self::Model => ("model", "gpu_model", Some(Dimension::Model)),
            Self::Finding => ("finding", "finding", Some(Dimension::Findings)),
        }
    }
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// One or several, as month,account [default: user; for one user, a digest]
    #[arg(short, long, visible_alias = "group-by", value_enum, value_delimiter = ',')]
    by: Vec<Key>,
    #[arg(short, long, value_enum, default_value_t)]
    format: ListFormat,
}

fn add_up(history: &History, keys: &[Key]) -> Result<Totals> {
    let period = history.filter.period.clone();
    let by_time = keys.first().filter(|key| key.meaning().2.is_none());
    let extent = by_time.map(|_| history.extent()).transpose()?.flatten().unwrap_or_default();
    let calendar =
        by_time.map(|key| period::calendar(*key == Key::Month, extent.0.max(period.start), extent.1.min(period.end)));
    let mut totals = Totals::new(keys.iter().filter_map(|key| key.meaning().2).collect(), calendar, period);
    history.each_charge(|charge| totals.add(charge))?;
    Ok(totals)
}

impl Args {
    pub fn run(&self, config: &Config) -> Result<()> {
        let mut keys = if self.by.is_empty() { vec![Key::User] } else { self.by.clone() };
        keys.sort();
        keys.dedup();
        ensure!(!keys.starts_with(&[Key::Day, Key::Month]), "group by day or by month, not both");
        let (style, period) = (output::stdout_style(config), self.selection.period_in_words());
        self.selection.read(config, |history| {
            if history.is_callers_own() && (user::current_uid() == 0 || !self.selection.user.is_empty()) {
                log::to_stderr("only your own records were read; name the cluster's database with --db");
            }
            let one_user = match &self.selection.user[..] {
                [name] => Some(name.clone()),
                [] if history.is_callers_own() => {
                    Some(user::account(user::current_uid()).map_or("you".into(), |account| account.name))
                }
                _ => None,
            };
            if let Some(user) = one_user.filter(|_| self.by.is_empty() && self.format == ListFormat::Table) {
                let totals = add_up(history, &[Key::Finding])?;
                let (attempts, _) = history.ranked(Rank::Idle, DIGEST_JOBS)?;
                let idlest_jobs = attempts
                    .iter()
                    .rev()
                    .filter_map(|attempt| history.row(*attempt).transpose())
                    .collect::<Result<_>>()?;
                let digest = Digest {
                    user: &user,
                    period: &period,
                    overall: totals.overall,
                    by_finding: totals.rows(&history.names),
                    idlest_jobs,
                };
                return output::print(&digest.render(style));
            }
            let totals = add_up(history, &keys)?;
            let groups = totals.rows(&history.names);
            let (headings, columns): (Vec<_>, Vec<_>) =
                keys.iter().map(|key| (key.meaning().0, key.meaning().1)).unzip();
            let Some(notation) = self.format.notation() else {
                return output::print(&tables::usage(&period, &headings, groups, &totals.overall, style));
            };
            let mut listing = output::listing(notation, &[&columns[..], &tables::TOTAL_COLUMNS].concat());
            for (labels, total) in &groups {
                let labels = labels.iter().map(|label| Value::from(Some(label).filter(|label| !label.is_empty())));
                listing.add(&labels.chain(tables::total_values(total)).collect::<Vec<_>>())?;
            }
            listing.finish()
        })
    }
}
