//! OpenAI's Responses: `/v1/responses` and `/v1/responses/input_tokens`.

mod events;
mod input;
mod output;
mod store;
mod tools;

use axum::response::Response;
use serde_json::value::to_raw_value;
use serde_json::{Value, json};

use crate::api::conversation::ChatRequest;
use crate::api::deliver::{self, Answer, Renderer};
use crate::api::fields::{Fields, Result};
use crate::api::http::{BodyShape, Upload};
use crate::api::wire::random_id;
use crate::api::{options, query, shape};
use crate::session::Engine;
use events::Events;
use output::Output;

const SHAPE: BodyShape = BodyShape { messages: "input", format: "text.format", stored: store::find, ..shape::SHAPE };

pub async fn answer(upload: Upload) -> Result<Response> {
    deliver::answer(upload, &SHAPE, |fields, engine| {
        let (request, output, stream) = parse(fields, engine)?;
        let (batch, held_bytes) = (request.prepare(engine)?.into(), output.held_bytes());
        let renderer =
            if stream { Renderer::Stream(Box::new(Events::new(output))) } else { Renderer::Whole(Box::new(output)) };
        Ok(Answer { batch, renderer, held_bytes })
    })
    .await
}

pub async fn input_tokens(upload: Upload) -> Result<Response> {
    query::count_tokens(upload, &SHAPE, |fields, engine| Ok(parse(fields, engine)?.0)).await
}

/// The request, what renders its reply, and whether that is streamed.
fn parse(mut fields: Fields, engine: &Engine) -> Result<(ChatRequest, Output, bool)> {
    for name in ["conversation", "prompt"] {
        if fields.has(name) {
            return Err(fields.invalid(name, "names something that only OpenAI stores: send the items in `input`"));
        }
    }
    let (stream, stores) = (fields.take("stream")? == Some(true), fields.take("store")? != Some(false));
    let repeated = repeated(&fields, stores, engine);
    let seals_reasoning = read_include(&mut fields)?;
    let (toolbox, names) = tools::read(&mut fields)?;
    let (items, earlier) = input::items(&mut fields)?;
    let history = stores.then(|| store::history(&items));
    let messages = input::messages(&mut fields, items, earlier, &engine.chat)?;
    let request = ChatRequest::read(&mut fields, "input", messages, toolbox, engine)?;
    fields.skip(&["metadata"]);
    options::finish(fields)?;
    Ok((request, Output { id: random_id(store::RESPONSE_PREFIX), repeated, names, seals_reasoning, history }, stream))
}

/// The fields that every form of a response has, as JSON. Most repeat the request.
fn repeated(fields: &Fields, stores: bool, engine: &Engine) -> output::Repeated {
    let usual = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", true.into()),
        ("previous_response_id", Value::Null),
        ("reasoning", Value::Null),
        ("temperature", engine.sampling.temperature.into()),
        ("text", json!({"format": {"type": "text"}})),
        ("tool_choice", "auto".into()),
        ("tools", json!([])),
        ("top_p", engine.sampling.top_p.into()),
    ];
    let created = jiff::Timestamp::now().as_second();
    let own = [
        ("object", "response".into()),
        ("created_at", created.into()),
        ("model", engine.file.name.as_str().into()),
        ("store", Value::from(stores)),
    ];
    let given = usual.iter().map(|(name, usual)| (*name, fields.peek(name).unwrap_or(usual)));
    let all = given.chain(own.iter().map(|(name, value)| (*name, value)));
    all.map(|(name, value)| (name, to_raw_value(value).expect("its keys are strings"))).collect()
}

/// Whether reasoning is also to come as `encrypted_content`.
fn read_include(fields: &mut Fields) -> Result<bool> {
    let wanted: Vec<String> = fields.take("include")?.unwrap_or_default();
    let wants_alternatives = fields.whole("top_logprobs", 0..=i64::MAX)?.is_some_and(|count| count > 0);
    if wants_alternatives || wanted.iter().any(|name| name == "message.output_text.logprobs") {
        let field = if wants_alternatives { "top_logprobs" } else { "include" };
        return Err(fields.invalid(field, "asks for log-probabilities, which /v1/chat/completions gives"));
    }
    let (sealed, others): (Vec<_>, Vec<_>) = wanted.iter().partition(|name| *name == "reasoning.encrypted_content");
    others.iter().for_each(|name| fields.pass_over(&format!("include.{name}")));
    Ok(!sealed.is_empty())
}
