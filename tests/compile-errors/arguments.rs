use axum::{Extension, http::HeaderMap};
use tower_stampede::cached;

#[cached(ttl = "1m")]
async fn unmarked(_headers: HeaderMap) {}

type Query = Extension<String>;

#[cached(ttl = "1m")]
async fn alias_of_something_else(_user: Query) {}

struct Path<T>(T);

#[cached(ttl = "1m")]
async fn own_type_named_path(_user: Path<String>) {}

#[cached(ttl = "1m")]
async fn key_without_serialize(#[key] _headers: HeaderMap) {}

#[cached(ttl = "1m")]
async fn two_marks(#[key] #[guard] _user: String) {}

fn main() {}
