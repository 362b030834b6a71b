//! Extractors that reject with the shop's [`Error`] type.

use axum::{
    body::Bytes,
    extract::{FromRequest, FromRequestParts, Path, Request},
    http::request::Parts,
};
use serde::{Serialize, de::DeserializeOwned};

use super::Error;

#[derive(Hash, Serialize)]
pub struct ProductId(pub u32);

impl<S: Send + Sync> FromRequestParts<S> for ProductId {
    type Rejection = Error;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, Error> {
        let id = Path::from_request_parts(head, state).await.map(|Path(id)| Self(id));
        id.map_err(|_| Error::bad_request(format!("the product id must be an integer from 0 to {}", u32::MAX)))
    }
}

/// Extracts a JSON object, regardless of `Content-Type`. An empty body is treated as `{}`.
pub struct JsonObject<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for JsonObject<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self, Error> {
        let body =
            Bytes::from_request(request, state).await.map_err(|error| Error::new(error.status(), error.body_text()))?;
        let text = decode_text(&body).ok_or_else(|| Error::bad_request("the body is not valid UTF-8"))?;
        let text = Some(text.trim()).filter(|text| !text.is_empty()).unwrap_or("{}");
        // serde would also deserialize a struct from an array, by position.
        if !text.starts_with('{') {
            return Err(Error::bad_request("the body must be a JSON object"));
        }
        let to_bad_request = |error: &dyn std::fmt::Display| Error::bad_request(format!("invalid JSON body: {error}"));
        let mut deserializer = serde_json::Deserializer::from_str(text);
        let value = serde_path_to_error::deserialize(&mut deserializer).map_err(|error| to_bad_request(&error))?;
        deserializer.end().map(|()| Self(value)).map_err(|error| to_bad_request(&error))
    }
}

/// Decodes `body` as UTF-8, or as UTF-16 if it starts with a UTF-16 byte order mark. Strips the byte order mark.
fn decode_text(body: &[u8]) -> Option<String> {
    match body {
        [0xff, 0xfe, rest @ ..] => String::from_utf16le(rest).ok(),
        [0xfe, 0xff, rest @ ..] => String::from_utf16be(rest).ok(),
        _ => Some(str::from_utf8(body).ok()?.trim_prefix('\u{feff}').to_owned()),
    }
}
