//! Slurm's patterns for a job's output file, which the hooks get unexpanded.

use super::record::Job;
use super::run::JobKind;

impl Job {
    pub fn default_output_name(&self) -> Option<&'static str> {
        (self.kind == JobKind::Batch).then_some(if self.array.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" })
    }

    /// What is not known stays as it is.
    pub fn fill_pattern(&self, pattern: &str, first_node: &str) -> String {
        let mut filled = String::new();
        let mut rest = pattern;
        while let Some((before, after)) = rest.split_once('%') {
            filled += before;
            let digits = after.len() - after.trim_start_matches(|c: char| c.is_ascii_digit()).len();
            let width = after[..digits].parse().unwrap_or(0).min(10);
            let padded = |number: &dyn ToString| format!("{:0>width$}", number.to_string());
            let value = match after[digits..].chars().next() {
                Some('%') => Some("%".into()),
                Some('j') => Some(padded(&self.id)),
                Some('A') => Some(self.array.map_or(padded(&self.id), |array| padded(&array.job_id))),
                Some('a') => self.array.map(|array| padded(&array.task_id)),
                Some('N') => Some(first_node.to_owned()),
                Some('u') => self.user.clone(),
                Some('x') => self.name.clone(),
                _ => None,
            };
            rest = if value.is_some() { &after[digits + 1..] } else { after };
            filled += value.as_deref().unwrap_or("%");
        }
        filled + rest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_patterns_are_filled_in() {
        let job = Job { id: "42".into(), user: Some("alice".into()), ..Job::default() };
        assert_eq!(job.fill_pattern("%u/%4j-%N-%x-100%%.%", "n1"), "alice/0042-n1-%x-100%.%");
    }
}
