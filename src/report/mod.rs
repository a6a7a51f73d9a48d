//! Everything that a person sees, as pure functions of records.

mod content;
mod html;
pub mod js1;
pub mod listing;
pub mod prometheus;
pub mod tables;
mod text;

use crate::model::record::Document;
use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Text,
    /// The whole record.
    Json,
    /// One self-contained page with charts.
    Html,
    /// Jobstats' summary, for reportseff.
    Js1,
}

impl Format {
    pub fn extension(self) -> &'static str {
        match self {
            Self::Text => "txt",
            Self::Json => "json",
            Self::Html => "html",
            Self::Js1 => "js1",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Detail {
    /// The verdict and the findings.
    Summary,
    #[default]
    Usual,
    Verbose,
}

/// For text only.
#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    pub detail: Detail,
    pub ascii: bool,
    pub colour: bool,
}

pub fn render(document: &Document, format: Format, style: Style) -> Result<String> {
    Ok(match (format, document) {
        (Format::Text, _) => text::render(document, style),
        (Format::Json, _) => json(document)?,
        (Format::Html, _) => html::render(document),
        (Format::Js1, Document::Job(record)) => js1::render(record)? + "\n",
        (Format::Js1, Document::Array(array)) => bail!("js1 is for one job; name a task, as {}_1", array.array_job_id),
    })
}

/// JSON may hold the C1 controls raw, and a terminal would obey them.
pub fn json(value: &impl Serialize) -> Result<String> {
    let text = serde_json::to_string(value)? + "\n";
    let is_raw_control = |c: char| ('\u{7f}'..='\u{9f}').contains(&c);
    if !text.contains(is_raw_control) {
        return Ok(text);
    }
    Ok(text.chars().map(|c| if is_raw_control(c) { format!("\\u{:04x}", c as u32) } else { c.into() }).collect())
}
