//! What the commands that print have in common.

use super::config::Config;
use crate::report::listing::{Listing, Notation};
use crate::report::{Detail, Style};
use anstream::{AutoStream, ColorChoice};
use anyhow::Result;
use std::io::{BufWriter, ErrorKind, StdoutLock, Write};

#[derive(Clone, Copy, clap::Args)]
pub struct Look {
    /// Show every figure, GPU and finding
    #[arg(short, long)]
    verbose: bool,
    /// Draw with ASCII characters only
    #[arg(long)]
    ascii: bool,
}

impl Look {
    pub fn style(self, config: &Config, colour: bool) -> Style {
        Style {
            detail: if self.verbose { Detail::Verbose } else { Detail::Usual },
            ascii: self.ascii || config.report_ascii,
            colour,
        }
    }
}

/// On a terminal, unless `NO_COLOR` is set.
pub fn takes_colour(stream: &(impl anstream::stream::RawStream + std::io::IsTerminal)) -> bool {
    std::io::IsTerminal::is_terminal(stream) && AutoStream::choice(stream) != ColorChoice::Never
}

pub fn stdout_style(config: &Config) -> Style {
    Look { verbose: false, ascii: false }.style(config, takes_colour(&std::io::stdout()))
}

pub fn print(text: &str) -> Result<()> {
    let mut out = std::io::stdout().lock();
    Ok(out.write_all(text.as_bytes()).and_then(|()| out.flush())?)
}

pub fn listing(notation: Notation, columns: &[&str]) -> Listing<BufWriter<StdoutLock<'static>>> {
    Listing::new(BufWriter::with_capacity(1 << 16, std::io::stdout().lock()), notation, columns)
}

/// The reader has seen enough, as `head` does.
pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.chain().count() == 1
        && error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum ListFormat {
    #[default]
    Table,
    Csv,
    Json,
}

impl ListFormat {
    /// `None` for a table.
    pub fn notation(self) -> Option<Notation> {
        match self {
            Self::Table => None,
            Self::Csv => Some(Notation::Csv),
            Self::Json => Some(Notation::Json),
        }
    }
}
