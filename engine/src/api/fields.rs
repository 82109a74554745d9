//! Reads a JSON object field by field, so that every complaint names its field.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::ApiError;

pub type Result<T> = std::result::Result<T, ApiError>;

/// Without the byte order mark that editors on Windows add.
pub fn without_mark(body: &[u8]) -> &[u8] {
    body.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(body)
}

/// A field is removed when it is read. Null counts as absent.
pub struct Fields {
    /// Such as `messages[2].`.
    prefix: String,
    map: Map<String, Value>,
}

impl Fields {
    /// The parser refuses nesting beyond 127 levels.
    pub fn parse(body: &[u8]) -> Result<Self> {
        let complain = |cause: &dyn Display| ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not {cause}"));
        match serde_json::from_slice(without_mark(body)) {
            Ok(Value::Object(map)) => Ok(Self { prefix: String::new(), map }),
            Ok(_) => Err(complain(&"a JSON object")),
            Err(error) => Err(complain(&format_args!("valid JSON: {error}"))),
        }
    }

    pub fn of(value: Value, path: &str) -> Result<Self> {
        match value {
            Value::Object(map) => Ok(Self { prefix: format!("{path}."), map }),
            _ => Err(ApiError::invalid(path, "must be an object")),
        }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn invalid(&self, name: &str, complaint: impl Display) -> ApiError {
        ApiError::invalid(&self.path(name), complaint)
    }

    pub fn has(&self, name: &str) -> bool {
        self.map.get(name).is_some_and(|value| !value.is_null())
    }

    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.map.swap_remove(name).filter(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.value(name).map(serde_json::from_value).transpose();
        value.map_err(|error| self.invalid(name, format_args!("is wrong: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.invalid(name, "is missing"))
    }

    pub fn object(&mut self, name: &str) -> Result<Fields> {
        let value = self.value(name).ok_or_else(|| self.invalid(name, "is missing"))?;
        Self::of(value, &self.path(name))
    }

    /// An absent object has no entries.
    pub fn entries(&mut self, name: &str) -> Result<Map<String, Value>> {
        if self.has(name) { Ok(self.object(name)?.map) } else { Ok(Map::new()) }
    }

    /// An absent list is empty.
    pub fn objects(&mut self, name: &str) -> Result<Vec<Fields>> {
        let values = self.list(name)?.into_iter().enumerate();
        values.map(|(index, value)| Self::of(value, &format!("{}[{index}]", self.path(name)))).collect()
    }

    pub fn list(&mut self, name: &str) -> Result<Vec<Value>> {
        match self.value(name) {
            None => Ok(Vec::new()),
            Some(Value::Array(values)) => Ok(values),
            Some(_) => Err(self.invalid(name, "must be a list")),
        }
    }

    pub fn number(&mut self, name: &str, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        let Some(value) = self.value(name) else { return Ok(None) };
        let number = value.as_f64().map(|number| number as f32).filter(|number| range.contains(number));
        let complaint =
            || self.invalid(name, format_args!("must be a number from {} to {}", range.start(), range.end()));
        number.map(Some).ok_or_else(complaint)
    }

    /// Takes 40.0 for 40, as clients with one number type send it.
    pub fn whole(&mut self, name: &str, range: RangeInclusive<i64>) -> Result<Option<i64>> {
        let Some(value) = self.value(name) else { return Ok(None) };
        let number = value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
        let end = if *range.end() == i64::MAX { "up".into() } else { format!("to {}", range.end()) };
        let complaint = || self.invalid(name, format_args!("must be a whole number from {} {end}", range.start()));
        number.filter(|number| range.contains(number)).map(Some).ok_or_else(complaint)
    }

    /// Refuses any field that was not read, unless `is_idle` says that it asks for nothing.
    pub fn finish(self, is_idle: impl Fn(&str, &Value) -> bool) -> Result<()> {
        match self.map.iter().find(|(name, value)| !value.is_null() && !is_idle(name, value)) {
            Some((name, _)) => Err(self.invalid(name, "is not supported")),
            None => Ok(()),
        }
    }
}
