//! The ways of counting a prompt's tokens without running it.

use serde_json::{Value, json};

use super::{Client, Fault, Work, texts};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ruler {
    /// `/tokenize` takes messages.
    Messages,
    /// llama.cpp: `/apply-template`, then `/tokenize`.
    Template,
    /// `/tokenize` takes only text, to which the template adds this many tokens.
    Text { template: u32 },
    /// Only a real request tells, by its usage.
    Usage,
    /// The server never says how long a prompt is.
    #[default]
    Unknown,
}

impl Ruler {
    /// The first way that agrees with the length that the server `reported` for the `smallest` prompt.
    pub async fn find(client: &Client, smallest: &Value, reported: Option<u32>) -> Self {
        for ruler in [Ruler::Messages, Ruler::Template] {
            let counted = ruler.count(client, smallest).await.ok().filter(|&tokens| tokens > 0);
            if counted.is_some() && reported.is_none_or(|reported| counted == Some(reported)) {
                return ruler;
            }
        }
        match (reported, tokenize(client, texts::SMALLEST).await) {
            (Some(all), Ok(ids)) if !ids.is_empty() => Ruler::Text { template: all.saturating_sub(ids.len() as u32) },
            (Some(_), _) => Ruler::Usage,
            (None, _) => Ruler::Unknown,
        }
    }

    /// Whether counting leaves the server's caches alone.
    pub fn is_free(self) -> bool {
        !matches!(self, Ruler::Usage | Ruler::Unknown)
    }

    /// The length of the prompt that the server's template makes of `inputs`.
    pub async fn count(self, client: &Client, inputs: &Value) -> Result<u32, Fault> {
        let (ids, template) = match self {
            Ruler::Messages => (ids_of(client, inputs).await?, 0),
            Ruler::Template => {
                let rendered = client.post("/apply-template", inputs, Work::default()).await?;
                let request = json!({"content": rendered["prompt"], "add_special": true, "parse_special": true});
                (ids_of(client, &request).await?, 0)
            }
            Ruler::Text { template } => {
                let messages = inputs["messages"].as_array().into_iter().flatten();
                let text: String = messages.filter_map(|message| message["content"].as_str()).collect();
                (tokenize(client, &text).await?, template)
            }
            Ruler::Usage | Ruler::Unknown => return Err(Fault::other("the server has no tokenize route")),
        };
        Ok(ids.len() as u32 + template)
    }
}

/// The ids of a bare text.
pub async fn tokenize(client: &Client, text: &str) -> Result<Vec<Value>, Fault> {
    ids_of(client, &json!({"content": text})).await
}

pub async fn ids_of(client: &Client, request: &Value) -> Result<Vec<Value>, Fault> {
    match client.post("/tokenize", request, Work::default()).await?.get_mut("tokens").map(Value::take) {
        Some(Value::Array(ids)) => Ok(ids),
        _ => Err(Fault::other("/tokenize gave no tokens")),
    }
}
