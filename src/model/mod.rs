//! Plain data and units. No I/O.

pub mod gpu;
pub mod hostlist;
pub mod job_ref;
pub mod job_row;
pub mod node_state;
mod output_pattern;
pub mod process;
pub mod record;
pub mod run;
pub mod sample;
pub mod site;
pub mod stat;
pub mod template;
pub mod units;
pub mod value;
pub mod xid;

/// One instant on each clock that matters.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    /// The node clock: the boot clock plus a constant, so it never steps. All stored times use it.
    pub node_ms: i64,
    pub boot_ms: i64,
    pub unix_ms: i64,
}

/// The word by which a record names a variant of an enum.
pub fn word(variant: impl serde::Serialize) -> String {
    match serde_json::to_value(variant) {
        Ok(serde_json::Value::String(word)) => word,
        _ => String::new(),
    }
}
