//! Why a request to a server failed.

use crate::record::says_not_finite;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    Key,
    /// The server has no such route.
    NoRoute,
    /// It does not accept the request's body.
    Rejected,
    /// Nothing listens.
    Unreachable,
    Deadline,
    Other,
}

impl Fault {
    pub fn other(message: impl Into<String>) -> Self {
        Self { kind: FaultKind::Other, message: message.into() }
    }

    pub fn is_not_finite(&self) -> bool {
        says_not_finite(&self.message)
    }
}

impl From<reqwest::Error> for Fault {
    fn from(error: reqwest::Error) -> Self {
        let kind = if error.is_connect() { FaultKind::Unreachable } else { FaultKind::Other };
        let what = if error.is_connect() { "cannot connect" } else { "the connection broke" };
        Self { kind, message: format!("{what}: {}", anyhow::Error::from(error).root_cause()) }
    }
}
