use std::collections::{HashMap, HashSet};

use axum::{Extension, Json, extract::Query};
use axum_extra::extract::CookieJar;
use serde::{Deserialize, Serialize};
use tower_stampede::{RequestKey, cached};

#[cached(ttl = "1m")]
async fn unmarked_cookie_jar(_jar: CookieJar) {}

#[cached(ttl = "1m")]
async fn whole_cookie_jar(#[key] _jar: CookieJar) {}

#[derive(Clone, Deserialize, Serialize)]
struct Filter {
    ids: HashSet<u32>,
}

#[cached(ttl = "1m")]
async fn hash_set_field(#[key] _filter: Json<Filter>) {}

#[cached(ttl = "1m")]
async fn hash_map(#[key] _parameters: Query<HashMap<String, String>>) {}

#[cached(ttl = "1m")]
async fn float(#[key] _ratio: Extension<f64>) {}

#[cached(ttl = "1m")]
async fn float_expression(#[key(ratio.0)] ratio: Extension<f64>) {}

#[cached(ttl = "1m")]
async fn no_expression(#[key()] _jar: CookieJar) {}

fn main() {
    let _ = RequestKey::new().extension::<Filter>();
}
