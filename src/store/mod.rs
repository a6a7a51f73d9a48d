//! All SQL.

pub mod database;
pub mod ledger;
pub mod node;
mod packed;
#[cfg(feature = "postgres")]
mod postgres;
pub mod sql;
mod sqlite;
