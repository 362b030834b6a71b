use std::time::Duration;

use serde::{Deserialize, Serialize};
use tower_stampede::{Cache, Policy};

#[derive(Deserialize, Serialize)]
struct WithoutPartialEq;

fn main() {
    let policy = Policy::ttl(Duration::from_secs(60));
    let _ = Cache::new().get_or_load("key", &policy, async || Ok::<_, ()>(WithoutPartialEq));
}
