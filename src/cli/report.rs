//! `report`.

use super::config::Config;
use super::lookup::Lookup;
use super::output::{self, Look};
use crate::model::job_ref::JobRef;
use crate::report::{self, Format};
use crate::store::database::Address;
use anyhow::Result;

#[derive(clap::Args)]
pub struct Args {
    /// 123, an array task as 123_7, or a component as 123+1 [default: the job that this runs in, else your last to end]
    job: Option<JobRef>,
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    look: Look,
    /// Look in this database, a file or a postgres:// URL, and nowhere else
    #[arg(long, value_name = "FILE|URL")]
    db: Option<Address>,
}

impl Args {
    pub fn run(&self, config: &Config) -> Result<()> {
        let enclosing = std::env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse().ok()).filter(|_| self.db.is_none());
        let job = self.job.clone().or(enclosing);
        let lookup = Lookup { config, job: job.as_ref() };
        let document = self.db.as_ref().map_or_else(|| lookup.anywhere(), |address| lookup.in_database(address))?;
        let style = self.look.style(config, output::takes_colour(&std::io::stdout()));
        output::print(&report::render(&document, self.format, style)?)
    }
}
