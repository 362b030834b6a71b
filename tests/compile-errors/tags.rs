use axum::{Extension, extract::Path};
use tower_stampede::cached;

#[cached(ttl = "1m", tags = ["product:{number}"])]
async fn typo(Path(id): Path<u64>) {}

#[cached(ttl = "1m", tags = ["user:{user}"])]
async fn from_a_guard(#[guard] Extension(user): Extension<String>) {}

fn main() {}
