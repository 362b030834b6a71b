//! Authentication and CSRF extractors.

use axum::{
    extract::{FromRequestParts, OptionalFromRequestParts},
    http::{HeaderMap, StatusCode, header, request::Parts},
};
use serde::Serialize;
use subtle::ConstantTimeEq;

use super::{Error, Shop};

/// Extractor that requires the admin token.
pub struct Admin;

/// CSRF guard that rejects cross-site browser requests. It is needed because guest purchases carry no token.
pub struct NotCrossSite;

/// The seeded customers have the tokens `customer-1` to `customer-20000`. A real shop would check a
/// session here.
#[derive(Hash, Serialize)]
pub struct Customer {
    pub id: i64,
}

fn parse_bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

fn build_unauthorized_error(role: &str) -> Error {
    Error::new(StatusCode::UNAUTHORIZED, format!("expected `Authorization: Bearer` with a valid {role} token"))
}

impl Shop {
    pub fn is_admin(&self, headers: &HeaderMap) -> bool {
        parse_bearer_token(headers).is_some_and(|token| token.as_bytes().ct_eq(self.admin_token.as_bytes()).into())
    }
}

impl FromRequestParts<Shop> for Admin {
    type Rejection = Error;

    async fn from_request_parts(head: &mut Parts, shop: &Shop) -> Result<Self, Error> {
        shop.is_admin(&head.headers).then_some(Self).ok_or_else(|| build_unauthorized_error("admin"))
    }
}

impl FromRequestParts<Shop> for NotCrossSite {
    type Rejection = Error;

    async fn from_request_parts(head: &mut Parts, _: &Shop) -> Result<Self, Error> {
        match head.headers.get("sec-fetch-site") {
            Some(site) if site != "same-origin" => {
                Err(Error::new(StatusCode::FORBIDDEN, "cross-site purchase requests are forbidden"))
            }
            _ => Ok(Self),
        }
    }
}

impl FromRequestParts<Shop> for Customer {
    type Rejection = Error;

    async fn from_request_parts(head: &mut Parts, shop: &Shop) -> Result<Self, Error> {
        let token = parse_bearer_token(&head.headers).ok_or_else(|| build_unauthorized_error("customer"))?.to_owned();
        let rows = shop.db.query("SELECT id FROM customers WHERE token = ?", [token]).await?;
        let id = rows.first().and_then(|row| row["id"].as_i64());
        id.map(|id| Self { id }).ok_or_else(|| build_unauthorized_error("customer"))
    }
}

/// Extracts `None` if there is no `Authorization` header. An invalid token is still rejected.
impl OptionalFromRequestParts<Shop> for Customer {
    type Rejection = Error;

    async fn from_request_parts(head: &mut Parts, shop: &Shop) -> Result<Option<Self>, Error> {
        if !head.headers.contains_key(header::AUTHORIZATION) {
            return Ok(None);
        }
        <Self as FromRequestParts<Shop>>::from_request_parts(head, shop).await.map(Some)
    }
}
