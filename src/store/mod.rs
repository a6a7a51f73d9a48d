//! All SQL.

pub mod database;
pub mod ledger;
pub mod node;
#[cfg(feature = "postgres")]
mod postgres;
pub mod sql;
mod sqlite;
