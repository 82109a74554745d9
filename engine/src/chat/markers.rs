//! The markers that models put around reasoning, tool calls and their results.

pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";
pub const CALL_OPEN: &str = "<tool_call>";
/// Granite's template asks for this marker, though the model writes [`CALL_OPEN`] in plain tokens.
pub const CALL_LIST_OPEN: &str = "<|tool_call|>";
pub const CALL_CLOSE: &str = "</tool_call>";
pub const RESULT_OPEN: &str = "<tool_response>";
pub const RESULT_CLOSE: &str = "</tool_response>";

/// Where the vocabulary has a token for a marker, only that token is the marker. Its name in other tokens is a quotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub name: &'static str,
    pub token: Option<u32>,
}

/// The markers that give a reply its structure, in one vocabulary.
#[derive(Clone, Debug)]
pub struct Markers {
    pub think_open: Marker,
    pub think_close: Marker,
    /// The first is [`CALL_OPEN`].
    pub call_openers: Vec<Marker>,
    pub call_close: Marker,
}

impl Markers {
    pub fn new(token_named: impl Fn(&str) -> Option<u32>) -> Self {
        let [think_open, think_close, call_open, call_list_open, call_close] =
            [THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_LIST_OPEN, CALL_CLOSE]
                .map(|name| Marker { name, token: token_named(name) });
        let mut call_openers = vec![call_open];
        // A model that opens calls with a token only quotes another model's marker.
        if call_open.token.is_none() || call_list_open.token.is_some() {
            call_openers.push(call_list_open);
        }
        Self { think_open, think_close, call_openers, call_close }
    }

    pub fn all(&self) -> impl Iterator<Item = Marker> {
        [self.think_open, self.think_close, self.call_close].into_iter().chain(self.call_openers.iter().copied())
    }

    pub fn of_token(&self, token: u32) -> Option<Marker> {
        self.all().find(|marker| marker.token == Some(token))
    }
}
