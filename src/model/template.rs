//! Paths in the configuration: `~` is the job owner's home, `%u` their name and `%N` the node's.

use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct PathTemplate(String);

impl TryFrom<String> for PathTemplate {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if !(text.starts_with('/') || text == "~" || text.starts_with("~/")) {
            return Err(format!("\"{text}\" must start with / or ~/"));
        }
        if text.replace("%%", "").replace("%u", "").replace("%N", "").contains('%') {
            return Err(format!("\"{text}\" may hold only %u, %N and %%"));
        }
        Ok(Self(text))
    }
}

impl PathTemplate {
    pub fn depends_on_user(&self) -> bool {
        self.0.starts_with('~') || self.0.replace("%%", "").contains("%u")
    }

    /// `None` if it needs a name or a home that is not given.
    pub fn expand(&self, node: &str, user: Option<&str>, home: Option<&Path>) -> Option<PathBuf> {
        let filled = self.0.split("%%").map(|piece| {
            let piece = if piece.contains("%u") { piece.replace("%u", user?) } else { piece.to_owned() };
            Some(piece.replace("%N", node))
        });
        let path = filled.collect::<Option<Vec<_>>>()?.join("%");
        match path.strip_prefix('~') {
            Some(rest) => Some(home.filter(|home| home.is_absolute())?.join(rest.trim_start_matches('/'))),
            None => Some(path.into()),
        }
    }
}
