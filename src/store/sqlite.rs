//! Opening, migrating and writing a SQLite file.

use super::sql::{Sql, Value};
use crate::os::{files, lock};
use anyhow::{Context, Result, ensure};
use rusqlite::types::{Assign, ValueRef};
use rusqlite::{Connection, OpenFlags, ToSql, Transaction, TransactionBehavior};
use std::path::Path;
use std::time::Duration;

/// Append only: entry N takes a database from version N to N + 1.
pub const LEDGER_MIGRATIONS: &[&str] = &[include_str!("../../schema/0001_ledger.sql")];
const NODE_MIGRATIONS: &[&str] = &[include_str!("../../schema/0001_node.sql")];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Node = 0x6770_756e,
    Cluster = 0x6770_7563,
}

/// Opens a database that exists, and says of which kind it is.
pub fn open_existing(path: &Path) -> Result<(Connection, Kind)> {
    // SQLite would not say why it cannot open the file.
    files::open_regular(path, std::fs::File::options().read(true))?;
    let connection = connect(path)?;
    let kind = identify(&connection).with_context(|| format!("cannot use the database {}", path.display()))?;
    let (kind, version) = kind.with_context(|| format!("{} is empty", path.display()))?;
    if version < LEDGER_MIGRATIONS.len() {
        return Ok((open(path, kind)?, kind));
    }
    Ok((connection, kind))
}

/// Creates and migrates as needed.
pub fn open(path: &Path, kind: Kind) -> Result<Connection> {
    if !path.exists() {
        // SQLite would make it readable by all. Its side files get the same mode.
        files::open_private(path)?;
    }
    let prepare = || {
        let connection = connect(path)?;
        let found = identify(&connection)?;
        ensure!(
            found.is_none_or(|(found, _)| found == kind),
            "it is a node's database where a cluster's is needed, or the reverse"
        );
        if found.is_none_or(|(_, version)| version < LEDGER_MIGRATIONS.len()) {
            // Racing to switch a new file to WAL fails despite the busy timeout.
            let _alone =
                (kind == Kind::Node).then(|| lock::acquire(&path.with_file_name("migrate.lock"))).transpose()?;
            migrate(&connection, kind)?;
        }
        anyhow::Ok(connection)
    };
    prepare().with_context(|| format!("cannot use the database {}", path.display()))
}

pub fn in_memory(kind: Kind) -> Result<Connection> {
    let connection = Connection::open_in_memory()?;
    migrate(&connection, kind)?;
    Ok(connection)
}

fn connect(path: &Path) -> Result<Connection> {
    let mut connection =
        Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX)
            .with_context(|| format!("cannot open {}", path.display()))?;
    // A checkpoint syncs, which can take half a second. Those who can wait ask for one.
    connection.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    connection.busy_handler(Some(wait_briefly))?;
    connection.set_prepared_statement_cache_capacity(48);
    Ok(connection)
}

/// SQLite's own handler soon sleeps 100 ms at a time, for a lock that is held for less than one.
fn wait_briefly(tries: i32) -> bool {
    const TRIES_IN_FIVE_SECONDS: i32 = 2500;
    std::thread::sleep(Duration::from_micros(200 * (tries as u64 + 1).min(10)));
    tries < TRIES_IN_FIVE_SECONDS
}

/// `None` for a new file.
fn identify(connection: &Connection) -> Result<Option<(Kind, usize)>> {
    connection
        .execute_batch("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = 0")?;
    // In this order, tables that another process is just creating are never seen without their id.
    let objects: u32 = connection.query_row("SELECT count(*) FROM sqlite_schema", [], |row| row.get(0))?;
    let id: i64 = connection.pragma_query_value(None, "application_id", |row| row.get(0))?;
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let kind = [Kind::Node, Kind::Cluster].into_iter().find(|kind| *kind as i64 == id);
    ensure!(kind.is_some() || objects == 0, "it is not gpueff's");
    ensure!(
        version as usize <= LEDGER_MIGRATIONS.len(),
        "a newer gpueff wrote it (format {version}); upgrade this one"
    );
    Ok(kind.map(|kind| (kind, version as usize)))
}

fn migrate(connection: &Connection, kind: Kind) -> Result<()> {
    let is_new = identify(connection)?.is_none();
    if is_new {
        // A new node database has nothing to lose, and the first prolog must not wait for the disk.
        connection.execute_batch(match kind {
            // A tick changes a few bytes on each of several pages, and whole pages are written.
            Kind::Node => "PRAGMA synchronous = OFF; PRAGMA page_size = 1024; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL",
            Kind::Cluster => "PRAGMA page_size = 32768",
        })?;
    }
    write(connection, || {
        let version = connection.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))? as usize;
        for (ledger, node) in LEDGER_MIGRATIONS.iter().zip(NODE_MIGRATIONS).skip(version) {
            connection.execute_batch(ledger)?;
            connection.execute_batch(if kind == Kind::Node { node } else { "" })?;
        }
        connection.pragma_update(None, "application_id", kind as i64)?;
        Ok(connection.pragma_update(None, "user_version", LEDGER_MIGRATIONS.len() as i64)?)
    })?;
    Ok(connection.execute_batch("PRAGMA synchronous = NORMAL")?)
}

/// Takes the write lock first: a transaction that reads and then writes fails under contention.
pub fn write<T>(connection: &Connection, work: impl FnOnce() -> Result<T>) -> Result<T> {
    if !connection.is_autocommit() {
        return work();
    }
    let transaction = Transaction::new_unchecked(connection, TransactionBehavior::Immediate)?;
    let result = work()?;
    transaction.commit()?;
    Ok(result)
}

impl ToSql for Value<'_> {
    fn to_sql(&self, assign: Assign<'_>) -> rusqlite::Result<()> {
        match self {
            Self::Null => rusqlite::types::Null.to_sql(assign),
            Self::Integer(value) => value.to_sql(assign),
            Self::Real(value) => value.to_sql(assign),
            Self::Text(text) => (**text).to_sql(assign),
            Self::Bytes(bytes) => (**bytes).to_sql(assign),
        }
    }
}

impl Sql for Connection {
    fn write(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        write(self, work)
    }

    fn each_row(
        &self,
        statement: &str,
        parameters: &[Value],
        visit: &mut dyn FnMut(&[Value]) -> Result<()>,
    ) -> Result<()> {
        let mut statement = self.prepare_cached(statement)?;
        let columns = statement.column_count();
        let mut rows = statement.query(rusqlite::params_from_iter(parameters))?;
        while let Some(row) = rows.next()? {
            let value = |column| match row.get_ref_unwrap(column) {
                ValueRef::Null => Value::Null,
                ValueRef::Integer(value) => Value::Integer(value),
                ValueRef::Real(value) => Value::Real(value),
                ValueRef::Text(text) => Value::Text(String::from_utf8_lossy(text)),
                ValueRef::Blob(bytes) => Value::Bytes(bytes.into()),
            };
            visit(&(0..columns).map(value).collect::<Vec<_>>())?;
        }
        Ok(())
    }
}
