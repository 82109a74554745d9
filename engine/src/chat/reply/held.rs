//! The text of a reply that has not been given to any part yet, and the markers in it.

use std::ops::Deref;

use crate::chat::calls::{Miss, after};
use crate::chat::markers::Marker;
use crate::chat::text::certain_length;

#[derive(Clone, Default)]
pub struct Held {
    text: String,
    /// The bytes of `text` at which the names of marker tokens start, ascending.
    marker_tokens: Vec<usize>,
}

impl Deref for Held {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl Held {
    /// `marker_token` is the byte of `text` at which one starts.
    pub fn push(&mut self, text: &str, marker_token: Option<usize>) {
        self.marker_tokens.extend(marker_token.map(|start| self.text.len() + start));
        self.text += text;
    }

    /// Removes the first `bytes`, and returns them.
    pub fn take(&mut self, bytes: usize) -> String {
        self.marker_tokens.retain_mut(|start| start.checked_sub(bytes).map(|moved| *start = moved).is_some());
        self.text.drain(..bytes).collect()
    }

    pub fn find(&self, marker: Marker) -> Option<usize> {
        match marker.token {
            Some(_) => self.marker_tokens.iter().copied().find(|&start| self.text[start..].starts_with(marker.name)),
            None => self.text.find(marker.name),
        }
    }

    /// The text after white space and `marker`.
    pub fn after(&self, marker: Marker) -> Result<&str, Miss> {
        let start = self.text.len() - self.text.trim_start().len();
        let is_plain_text = start < self.text.len() && self.marker_tokens.first() != Some(&start);
        if marker.token.is_some() && is_plain_text { Err(Miss::Invalid) } else { after(&self.text, marker.name) }
    }

    /// Returns `None` if nothing but white space was held.
    pub fn skip_space(&mut self) -> Option<()> {
        self.take(self.text.len() - self.text.trim_start().len());
        (!self.text.is_empty()).then_some(())
    }

    /// Whether `marker` came next, and was dropped. Returns `None` if only more text can tell.
    pub fn skip(&mut self, marker: Marker, ended: bool) -> Option<bool> {
        match self.after(marker).map(str::len) {
            Ok(rest) => drop(self.take(self.text.len() - rest)),
            Err(Miss::Incomplete) if !ended => return None,
            Err(_) => return Some(false),
        }
        Some(true)
    }

    /// Emits the text before a marker, but for the white space next to it. Returns `None` if there is no marker yet.
    pub fn emit_until(&mut self, markers: &[Marker], ended: bool, output: &mut String) -> Option<()> {
        let found = markers.iter().filter_map(|&marker| self.find(marker)).min();
        let spelled = Vec::from_iter(markers.iter().filter(|marker| marker.token.is_none()).map(|marker| marker.name));
        let length = match found {
            None if ended => self.text.len(),
            _ => self.text[..found.unwrap_or_else(|| certain_length(&self.text, &spelled))].trim_end().len(),
        };
        *output += &self.take(length);
        found.map(|_| ())
    }
}
