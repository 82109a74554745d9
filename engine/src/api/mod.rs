//! The OpenAI-compatible HTTP server. Internal: its routes are the interface.

mod access;
mod blocks;
mod budget;
mod client;
mod connections;
mod error;
mod estimate;
mod fields;
mod generate;
mod grammar_size;
mod hosts;
mod intake;
mod messages;
mod parameters;
mod probes;
mod replies;
mod request;
mod running;
mod status;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::{Extension, Router, middleware};
use tokio::net::TcpListener;

pub use access::Access;

use crate::session::Engine;
use error::ApiError;
use intake::Intake;

/// Empty while the model loads.
pub type EngineCell = Arc<OnceLock<Arc<Engine>>>;

/// Answers until `shutdown`, then until the open requests have ended.
pub async fn serve(
    listener: TcpListener,
    engine: EngineCell,
    access: Access,
    client_timeout: Duration,
    shutdown: impl Future<Output = ()>,
) {
    let router = Router::new()
        .route("/health", get(status::health))
        .route("/v1/models", get(status::models))
        .route("/props", get(status::props))
        .route("/metrics", get(status::metrics))
        .route("/v1/chat/completions", post(generate::chat))
        .route("/v1/completions", post(generate::completion))
        .route("/tokenize", post(probes::tokenize))
        .route("/plan", post(probes::plan))
        .route("/logprobs", post(probes::logprobs))
        .fallback(async |uri: Uri| ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path())))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        })
        .layer(Extension(Arc::new(Intake::new(client_timeout, connections::limit()))))
        .layer(middleware::from_fn_with_state(Arc::new(access), access::guard))
        .with_state(engine);
    connections::serve(listener, router, client_timeout, shutdown).await;
}

/// The engine, for a route that answers 503 without one.
struct Loaded(Arc<Engine>);

impl FromRequestParts<EngineCell> for Loaded {
    type Rejection = ApiError;

    async fn from_request_parts(_: &mut Parts, cell: &EngineCell) -> Result<Self, ApiError> {
        cell.get()
            .cloned()
            .map(Self)
            .ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the model is loading"))
    }
}

/// Runs work that grows with a request's size away from the thread that streams tokens.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> Result<T, ApiError> + Send + 'static) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ApiError::failed(error.to_string()))?
}
