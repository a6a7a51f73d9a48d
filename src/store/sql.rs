//! The little of a database that the ledger needs, so that each of its queries is written once.

pub use crate::model::value::Value;
use anyhow::Result;

/// Statements number their parameters `?1`, `?2` and so on.
pub trait Sql {
    fn each_row(
        &self,
        statement: &str,
        parameters: &[Value],
        visit: &mut dyn FnMut(&[Value]) -> Result<()>,
    ) -> Result<()>;

    /// All of `work`'s writes or none, with no other writer in between.
    fn write(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()>;

    fn run(&self, statement: &str, parameters: &[Value]) -> Result<()> {
        self.each_row(statement, parameters, &mut |_| Ok(()))
    }

    /// The first column of every row.
    fn integers(&self, statement: &str, parameters: &[Value]) -> Result<Vec<i64>> {
        let mut integers = Vec::new();
        self.each_row(statement, parameters, &mut |row| {
            integers.extend(row[0].integer());
            Ok(())
        })?;
        Ok(integers)
    }
}

pub fn insertion(table: &str, columns: &[&str], tail: &str) -> String {
    let places: Vec<String> = (1..=columns.len()).map(|number| format!("?{number}")).collect();
    format!("INSERT INTO {table} ({}) VALUES ({}) {tail}", columns.join(", "), places.join(", "))
}

/// `insert!(sql, "table", "RETURNING id", column: value, ...)`: keeps each column beside its value.
macro_rules! insert {
    ($sql:expr, $table:literal, $tail:literal, $($column:ident: $value:expr),* $(,)?) => {{
        static STATEMENT: std::sync::LazyLock<String> =
            std::sync::LazyLock::new(|| $crate::store::sql::insertion($table, &[$(stringify!($column)),*], $tail));
        $sql.integers(&STATEMENT, &[$($crate::store::sql::Value::from($value)),*])
    }};
}

pub(super) use insert;
