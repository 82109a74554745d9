//! Words a [`Rejection`] as a 400, in the names of the request's own fields.

use super::error::ApiError;
use super::rejection::Rejection;
use crate::chat::SchemaSource;
use crate::session::Engine;

/// The fields that the parts of a request came from.
#[derive(Default)]
pub struct Origins {
    pub prompt: &'static str,
    pub format: &'static str,
    /// That of each tool's schema.
    pub tools: Vec<String>,
}

impl Origins {
    pub fn of_prompt(prompt: &'static str) -> Self {
        Self { prompt, ..Self::default() }
    }

    pub fn refusal(&self, rejection: Rejection, engine: &Engine) -> ApiError {
        let (field, context, vocabulary) = (self.prompt, engine.limits.context, engine.facts.vocabulary);
        match rejection {
            Rejection::Unenforceable(error) => match error.schema {
                SchemaSource::Format => ApiError::invalid(self.format, error),
                SchemaSource::Tool(index) => ApiError::invalid(&self.tools[index], error),
                SchemaSource::AllTools => ApiError::invalid("tools", error),
            },
            Rejection::Unrenderable(error) => ApiError::invalid(field, format_args!("cannot be rendered: {error:#}")),
            Rejection::BadImage { field, cause } => {
                ApiError::invalid(&field, format_args!("cannot be read: {cause:#}"))
            }
            Rejection::Empty => ApiError::invalid(field, "is empty"),
            // Agents shorten their history when they find Anthropic's or OpenAI's words for this, so it has both.
            Rejection::TooLong { tokens, is_counted } => {
                let over = if is_counted { "" } else { "over " };
                let message = format!(
                    "prompt is too long: {over}{tokens} tokens > {} maximum, since this model's maximum context length is \
                     {context} tokens with the reply (--max-context)",
                    context - 1
                );
                ApiError::invalid(field, "").saying(message).with_code("context_length_exceeded")
            }
            Rejection::UnknownToken(token) => {
                ApiError::invalid(field, format_args!("has token {token}, but the vocabulary has {vocabulary}"))
            }
        }
    }
}
