//! Who may ask, and how much they may send.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use sha2::{Digest, Sha256};

use super::error::ApiError;

const LARGEST_BODY_BYTES: usize = 16 << 20;

#[derive(clap::Args, Clone, Debug, Default)]
#[command(about = None, long_about = None)]
pub struct Access {
    /// Require this key on every route but /health
    #[arg(long, value_name = "KEY", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub api_key: Option<String>,

    /// Let web pages of these origins call the server, such as http://localhost:3000, or * for all
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub allow_origin: Vec<String>,
}

impl Access {
    fn allows(&self, origin: &HeaderValue) -> bool {
        let matches =
            |allowed: &String| allowed.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin.as_bytes());
        self.allow_origin.iter().any(|allowed| allowed == "*" || matches(allowed))
    }

    fn has_key(&self, headers: &HeaderMap) -> bool {
        let Some(key) = &self.api_key else { return true };
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer ")).map(|(_, given)| given);
        // Comparing digests takes a time that tells nothing of the key.
        bearer.is_some_and(|given| Sha256::digest(given) == Sha256::digest(key))
    }
}

/// Checks the origin, the key and the size, and hands on a request whose body is in memory.
pub async fn guard(State(access): State<Arc<Access>>, request: Request, next: Next) -> Response {
    let origin = request.headers().get(header::ORIGIN).cloned();
    if origin.as_ref().is_some_and(|origin| !access.allows(origin)) {
        let error = ApiError::new(StatusCode::FORBIDDEN, "this web page's origin is not allowed: see --allow-origin");
        return refuse(request.into_body(), error);
    }
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        preflight(request.headers())
    } else if request.uri().path() != "/health" && !access.has_key(request.headers()) {
        let error = ApiError::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong: see --api-key");
        refuse(request.into_body(), error.with_code("invalid_api_key"))
    } else {
        read_body(request, next).await
    };
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
    }
    response
}

fn preflight(asked: &HeaderMap) -> Response {
    let mut response = (StatusCode::NO_CONTENT, [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST")]).into_response();
    if let Some(names) = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}

async fn read_body(request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    let declared = head.headers.get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
    let (mut pieces, mut bytes) = (body.into_data_stream(), Vec::new());
    while bytes.len().max(declared.unwrap_or(0)) <= LARGEST_BODY_BYTES {
        match pieces.next().await {
            Some(Ok(piece)) => bytes.extend_from_slice(&piece),
            Some(Err(_)) => return ApiError::new(StatusCode::BAD_REQUEST, "the body was cut off").into_response(),
            None => return next.run(Request::from_parts(head, bytes.into())).await,
        }
    }
    let message = format!("the body is over the limit of {} MiB", LARGEST_BODY_BYTES >> 20);
    refuse(Body::from_stream(pieces), ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message))
}

/// Answers at once, but discards the body for a while: most clients read no answer until they have sent all of it.
fn refuse(body: Body, error: ApiError) -> Response {
    let discard = body.into_data_stream().take_while(|piece| std::future::ready(piece.is_ok())).count();
    tokio::spawn(tokio::time::timeout(Duration::from_secs(5), discard));
    error.into_response()
}
