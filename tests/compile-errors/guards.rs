use axum::http::{HeaderMap, request::Parts};
use axum_extra::{TypedHeader, extract::CookieJar, headers::UserAgent};
use tower_cookies::Cookies;
use tower_sessions::Session;
use tower_stampede::cached;

#[cached(ttl = "1m")]
async fn header_map(#[guard] headers: HeaderMap) -> String {
    format!("{headers:?}")
}

#[cached(ttl = "1m")]
async fn parts(#[guard] head: Parts) -> String {
    head.headers.len().to_string()
}

#[cached(ttl = "1m")]
async fn destructured_typed_header(#[guard] TypedHeader(agent): TypedHeader<UserAgent>) -> String {
    agent.to_string()
}

#[cached(ttl = "1m")]
async fn optional_typed_header(#[guard] agent: Option<TypedHeader<UserAgent>>) -> String {
    agent.is_some().to_string()
}

type Jar = CookieJar;

#[cached(ttl = "1m")]
async fn aliased_cookie_jar(#[guard] jar: Jar) -> String {
    jar.iter().count().to_string()
}

#[cached(ttl = "1m")]
async fn session(#[guard] session: Session) -> String {
    session.get("name").await.unwrap().unwrap()
}

#[cached(ttl = "1m")]
async fn cookies(#[guard] _cookies: Cookies) -> String {
    _cookies.list().len().to_string()
}

fn main() {}
