//! Rows for programs and spreadsheets, written as they come.

use crate::model::units;
use crate::model::value::Value;
use anyhow::Result;
use std::borrow::Cow;
use std::io::Write;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notation {
    Csv,
    /// An array of objects.
    Json,
    JsonLines,
}

pub struct Listing<W: Write> {
    out: W,
    notation: Notation,
    columns: Vec<String>,
    rows: u64,
}

impl<W: Write> Listing<W> {
    pub fn new(out: W, notation: Notation, columns: &[&str]) -> Self {
        Self { out, notation, columns: columns.iter().map(|&column| column.to_owned()).collect(), rows: 0 }
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    fn begin(&mut self) -> Result<()> {
        match self.notation {
            Notation::Csv => writeln!(self.out, "{}", self.columns.join(","))?,
            Notation::Json => writeln!(self.out, "[")?,
            Notation::JsonLines => {}
        }
        Ok(())
    }

    pub fn add(&mut self, row: &[Value]) -> Result<()> {
        if self.rows == 0 {
            self.begin()?;
        }
        let cells = self.columns.iter().zip(row).map(|(column, value)| (column, with_time_spelled(column, value)));
        if self.notation == Notation::Csv {
            let mut line = csv::WriterBuilder::new().buffer_capacity(512).from_writer(Vec::new());
            line.write_record(cells.map(|(_, value)| csv_cell(&value)))?;
            self.out.write_all(&line.into_inner()?)?;
        } else {
            let comma = if self.notation == Notation::Json && self.rows > 0 { "," } else { "" };
            write!(self.out, "{comma}{}", super::json(&Object(cells.collect()))?)?;
        }
        self.rows += 1;
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        if self.rows == 0 {
            self.begin()?;
        }
        self.out.write_all(if self.notation == Notation::Json { b"]\n" } else { b"" })?;
        Ok(self.out.flush()?)
    }
}

/// Keeps the order of its keys.
struct Object<'a>(Vec<(&'a String, Cow<'a, Value<'a>>)>);

impl serde::Serialize for Object<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

/// A column in `_at` holds Unix seconds, or UTC as SQLite writes it; both become RFC 3339.
fn with_time_spelled<'a>(column: &str, value: &'a Value<'a>) -> Cow<'a, Value<'a>> {
    match value {
        Value::Real(unix_s) if column.ends_with("_at") => Cow::Owned(
            units::unix_time((unix_s * 1e3).round() as i64).to_rfc3339_opts(chrono::SecondsFormat::Millis, true).into(),
        ),
        Value::Text(utc) if column.ends_with("_at") => Cow::Owned((utc.replace(' ', "T") + "Z").into()),
        _ => Cow::Borrowed(value),
    }
}

fn csv_cell(value: &Value) -> String {
    match value {
        Value::Null | Value::Bytes(_) => String::new(),
        Value::Integer(number) => number.to_string(),
        Value::Real(number) => number.to_string(),
        // A spreadsheet runs a cell that starts with one of these as a formula. Some split cells at a semicolon.
        Value::Text(text) => {
            let guarded = |piece: &str| {
                if piece.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']) {
                    format!("'{piece}")
                } else {
                    piece.into()
                }
            };
            units::printable(text).split(';').map(guarded).collect::<Vec<_>>().join(";")
        }
    }
}
