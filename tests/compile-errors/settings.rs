use tower_stampede::cached;

#[cached]
async fn no_lifetime() {}

#[cached(ttl = "10 parsecs")]
async fn bad_duration() {}

#[cached(ttl = 600)]
async fn bare_number() {}

#[cached(ttl = "1m", forever)]
async fn two_lifetimes() {}

#[cached(ttl = "1m", ttl = "2m")]
async fn set_twice() {}

#[cached(ttl = "1m", stale = "1m")]
async fn unknown_setting() {}

#[cached(ttl = "1m", jitter = 1.2..=0.8)]
async fn reversed_jitter() {}

#[cached(ttl = "1m", early_refresh = -1.0)]
async fn negative_beta() {}

#[cached(ttl = "1m", public, per_user)]
async fn two_audiences() {}

#[cached(ttl = "1m", methods = [FETCH])]
async fn unknown_method() {}

#[cached(policy = shared(), stale_if_error = "1m")]
async fn setting_beside_policy() {}

#[cached(ttl = "1m")]
fn not_async() {}

struct Api;

impl Api {
    #[cached(ttl = "1m")]
    async fn method(&self) {}
}

#[cached(ttl = "1m")]
async fn conditional(#[cfg(any())] _gone: ()) {}

fn main() {}
