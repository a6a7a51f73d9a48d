//! From samples to records, and from records to advice. Pure: no clock, file or driver.

pub mod charge;
pub mod findings;
pub mod fold;
pub mod identity;
pub mod merge;
pub mod node_record;
pub mod summary;
pub mod usage;
