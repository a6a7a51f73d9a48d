//! What a report says, apart from how text or HTML lays it out.

pub mod array;
pub mod gpus;
pub mod overview;
pub mod statistics;
pub mod steps;
pub mod timeline;

/// Stands for a value that was not measured.
pub const UNKNOWN: &str = "-";

#[derive(Debug, Default)]
pub struct Table {
    pub title: Option<String>,
    /// A heading that starts with `>` is of a column of numbers.
    pub columns: Vec<&'static str>,
    pub rows: Vec<Row>,
    pub notes: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Row {
    pub cells: Vec<String>,
    /// Percentages over the job's time, for a last column.
    pub strip: Option<timeline::Strip>,
}

impl From<Vec<String>> for Row {
    fn from(cells: Vec<String>) -> Self {
        Self { cells, strip: None }
    }
}

impl Table {
    pub fn new(
        title: impl Into<Option<String>>,
        columns: &[&'static str],
        rows: impl IntoIterator<Item = impl Into<Row>>,
    ) -> Self {
        Self {
            title: title.into(),
            columns: columns.into(),
            rows: rows.into_iter().map(Into::into).collect(),
            notes: Vec::new(),
        }
    }

    pub fn headings(&self) -> impl Iterator<Item = (&'static str, bool)> {
        self.columns.iter().map(|column| (column.trim_start_matches('>'), column.starts_with('>')))
    }

    /// Drops these columns if no row knows them.
    fn without_unknown(mut self, optional: &[&str]) -> Self {
        for at in (0..self.columns.len()).rev() {
            if optional.contains(&self.columns[at]) && self.rows.iter().all(|row| row.cells[at] == UNKNOWN) {
                self.columns.remove(at);
                self.rows.iter_mut().for_each(|row| drop(row.cells.remove(at)));
            }
        }
        self
    }
}

pub fn known<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or(UNKNOWN.into(), show)
}

pub fn plain(value: Option<impl ToString>) -> String {
    known(value, |value| value.to_string())
}

/// Without the maker's name, which every card has.
pub fn short_model(name: &str) -> &str {
    name.trim_start_matches("NVIDIA ").trim_start_matches("Tesla ")
}
