//! Reading the configuration file, with errors that name the line.

use super::Config;
use crate::model::site::{GpuSlice, Rates, Thresholds};
use crate::model::template::PathTemplate;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use std::ops::Range;
use std::time::Duration;
use toml::de::{DeTable, DeValue};

const INTERVALS: std::ops::RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(3600);
const LONGEST_SPAN: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Clone, Copy, Debug)]
pub struct Span(pub Duration);

impl Span {
    pub fn ms(self) -> i64 {
        self.0.as_millis() as i64
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let span = String::deserialize(deserializer).ok().and_then(|text| humantime::parse_duration(text.trim()).ok());
        span.map(|span| Self(span.min(LONGEST_SPAN)))
            .ok_or(D::Error::custom("write a time in quotes and with its unit, as \"10s\" or \"7d\""))
    }
}

pub fn interval<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Span, D::Error> {
    Some(Span::deserialize(deserializer)?)
        .filter(|span| INTERVALS.contains(&span.0))
        .ok_or(D::Error::custom("interval must be from \"100ms\" to \"1h\""))
}

/// A path that serves all users.
pub fn shared_path<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<PathTemplate>, D::Error> {
    let template = PathTemplate::deserialize(deserializer)?;
    if template.depends_on_user() {
        return Err(D::Error::custom("this path serves all users, so it cannot hold ~ or %u"));
    }
    Ok(Some(template))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Hosts(pub Vec<String>);

impl TryFrom<String> for Hosts {
    type Error = String;

    fn try_from(list: String) -> Result<Self, String> {
        super::expand_hosts(&list).map(Self)
    }
}

type Fault = (Option<Range<usize>>, String);

pub fn parse(content: &[u8]) -> Result<Config, String> {
    // Editors on Windows write a byte-order mark, and some UTF-16.
    let (text, _, _) = encoding_rs::UTF_8.decode(content);
    let parsed = || -> Result<Config, Fault> {
        let fault = |error: toml::de::Error| (error.span(), error.message().to_owned());
        let table = DeTable::parse(&text).map_err(fault)?;
        check_table(table.get_ref(), None)?;
        Config::deserialize(toml::de::Deserializer::from(table)).map_err(fault)
    };
    parsed().map_err(|(span, message)| {
        let before = &text[..text.floor_char_boundary(span.map_or(0, |span| span.start))];
        let number = before.matches('\n').count() + 1;
        let message = match message.strip_prefix("unknown field ").and_then(|rest| rest.split_once(',')) {
            Some((key, _)) => format!("unknown key {key}; remove it, or see docs/configuration.md for the keys"),
            None => format!(
                "{message}; correct `{}`",
                text.lines().nth(number - 1).unwrap_or_default().trim().chars().take(80).collect::<String>()
            ),
        };
        format!("line {number}: {message}")
    })
}

/// The sections that records carry accept any key, so that records from other versions stay readable. A
/// configuration must not.
fn keys_of(section: &str) -> Option<Vec<String>> {
    let example = match section {
        "rates" => serde_json::to_value(Rates::default()),
        "thresholds" => serde_json::to_value(Thresholds::default()),
        "gpu_slices" => serde_json::to_value(GpuSlice { gres: String::new(), memory_gib: 0.0 }),
        _ => return None,
    };
    Some(example.ok()?.as_object()?.keys().cloned().collect())
}

fn check_table(table: &DeTable, section: Option<&str>) -> Result<(), Fault> {
    let known = section.and_then(keys_of);
    for (key, value) in table {
        let name = key.get_ref();
        if known.as_ref().is_some_and(|known| !known.iter().any(|other| other == name)) {
            return Err((Some(key.span()), format!("unknown field `{name}` in [{}], ", section.unwrap_or_default())));
        }
        check_value(value, section.unwrap_or(name))?;
    }
    Ok(())
}

fn check_value(value: &toml::Spanned<DeValue>, section: &str) -> Result<(), Fault> {
    let is_amount = |number: &str| number.parse::<f64>().is_ok_and(|number| number.is_finite() && number >= 0.0);
    let complaint = match value.get_ref() {
        DeValue::Table(table) => return check_table(table, Some(section)),
        DeValue::Array(items) => return items.iter().try_for_each(|item| check_value(item, section)),
        DeValue::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
            "this value is not UTF-8; save the file as UTF-8"
        }
        DeValue::Integer(number) if number.as_str().starts_with('-') => "a number here cannot be negative",
        DeValue::Float(number) if !is_amount(number.as_str()) => "a number here must be finite and not negative",
        _ => return Ok(()),
    };
    Err((Some(value.span()), complaint.into()))
}
