//! From a client's request to its reply. Internal: the routes are the interface.
//!
//! A protocol parses a body into a [`Request`], and renders the [`ReplyEvent`]s that come of it. Neither type knows a
//! protocol or HTTP, so `strata run` uses them too. `deliver` carries the rendered bytes over `http`.

mod anthropic;
mod choices;
mod content;
mod conversation;
mod deliver;
mod error;
mod fields;
mod format;
mod http;
mod ignored;
mod image_parts;
mod images;
mod live;
mod llama;
mod openai;
mod options;
mod page;
mod probes;
mod prompts;
mod query;
mod refusal;
mod rejection;
mod reply;
mod report;
mod request;
mod segments;
mod shape;
mod shedding;
mod status;
mod switches;
mod tokens;
mod tools;
mod wire;

use std::time::Duration;

use axum::Router;
use axum::routing::{get, post};
use tokio::net::TcpListener;

pub use http::{Access, EngineCell};
pub use rejection::Rejection;
pub use reply::ReplyEvent;
pub use request::{Input, Prepared, Request};

/// Answers until `shutdown`, then until the open requests have ended.
pub async fn serve(
    listener: TcpListener,
    engine: EngineCell,
    access: Access,
    client_timeout: Duration,
    shutdown: impl Future<Output = ()>,
) {
    let vendors = Router::new()
        .route("/models", get(status::models))
        .route("/models/{*id}", get(status::model))
        .route("/chat/completions", post(openai::chat::answer))
        .route("/completions", post(openai::text::answer))
        .route("/responses", post(openai::responses::answer))
        .route("/responses/input_tokens", post(openai::responses::input_tokens))
        .route("/messages", post(anthropic::answer))
        .route("/messages/count_tokens", post(anthropic::count_tokens));
    let router = Router::new()
        .nest("/v1", vendors.clone())
        .merge(vendors)
        .merge(page::routes())
        .route("/health", get(status::health))
        .route("/props", get(status::props))
        .route("/status", get(live::status))
        .route("/metrics", get(status::metrics))
        .route("/completion", post(llama::answer))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/apply-template", post(tokens::apply_template))
        .route("/plan", post(probes::plan))
        .route("/logprobs", post(probes::logprobs));
    http::serve(listener, router, anthropic::error_form, engine, access, client_timeout, shutdown).await;
}
