//! One series of a timeline.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::borrow::Cow;

/// Kept as the JSON that it came in: series are most of a record, and most readers never look at them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Levels(Box<RawValue>);

impl Levels {
    pub fn new(values: &[Option<u32>]) -> Self {
        Self(serde_json::value::to_raw_value(values).expect("numbers are plain data"))
    }

    /// Empty if they are malformed.
    pub fn values(&self) -> Vec<Option<u32>> {
        serde_json::from_str(self.0.get()).unwrap_or_default()
    }
}

impl Default for Levels {
    fn default() -> Self {
        Self::new(&[])
    }
}

impl PartialEq for Levels {
    fn eq(&self, other: &Self) -> bool {
        self.values() == other.values()
    }
}

impl JsonSchema for Levels {
    fn schema_name() -> Cow<'static, str> {
        "Levels".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Vec::<Option<u32>>::json_schema(generator)
    }
}
