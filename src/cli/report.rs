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
    /// 123, an array task as 123_7, or a component as 123+1 [default: your latest job]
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
        let lookup = Lookup { config, job: self.job.as_ref() };
        let document = self.db.as_ref().map_or_else(|| lookup.anywhere(), |address| lookup.in_database(address))?;
        let style = self.look.style(config, output::takes_colour(&std::io::stdout()));
        output::print(&report::render(&document, self.format, style)?)
    }
}
