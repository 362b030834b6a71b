//! The error type, rendered as a JSON response that states the cause.

use std::fmt;

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use deadpool_sqlite::rusqlite;
use tower_stampede::CacheError;

#[derive(Clone, Debug)]
pub struct Error {
    status: StatusCode,
    message: String,
}

impl Error {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn product_not_found(id: u32) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("no product {id} exists"))
    }

    /// Returns a 503 error. `cause` is logged and not sent to the client.
    pub fn unavailable(cause: impl fmt::Display) -> Self {
        tracing::error!(%cause, "database query failed");
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the database is unavailable")
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::unavailable(error)
    }
}

impl From<CacheError> for Error {
    fn from(error: CacheError) -> Self {
        Self::unavailable(error)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let challenge = (self.status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.status, challenge, Json(serde_json::json!({ "error": self.message }))).into_response()
    }
}
