//! A policy that cannot be applied is refused.

use std::{convert::Infallible, panic::AssertUnwindSafe};

use tower_stampede::{LoadError, ValueLayer};

use crate::support::*;

fn list_invalid_policies() -> Vec<(&'static str, Policy)> {
    vec![
        ("jitter", create_minute_policy().jitter(2.0..=1.0)),
        ("jitter", create_minute_policy().jitter(f64::NAN..=1.0).tag("later setting")),
        ("early_refresh", create_minute_policy().early_refresh(-1.0)),
    ]
}

fn list_http_only_policies() -> Vec<(&'static str, Policy)> {
    vec![
        ("per_user", create_minute_policy().per_user()),
        ("public", create_minute_policy().public()),
        ("compress", create_minute_policy().compress()),
        ("from_headers", Policy::from_headers()),
        ("heuristic_freshness", create_minute_policy().heuristic_freshness()),
        ("request_directives", create_minute_policy().request_directives()),
    ]
}

fn assert_panic_names_setting<T>(setting: &str, create: impl FnOnce() -> T) {
    let payload = std::panic::catch_unwind(AssertUnwindSafe(|| drop(create()))).expect_err(setting);
    let message = payload.downcast::<String>().unwrap();
    assert!(message.contains(&format!("`{setting}`")), "{message}");
}

#[test]
fn layer_panics_on_invalid_policy() {
    for (setting, policy) in list_invalid_policies() {
        assert_eq!(policy.validate().unwrap_err().setting(), setting);
        assert_panic_names_setting(setting, || StampedeLayer::new(&Cache::new()).policy(policy));
    }
}

#[test]
fn value_layer_panics_on_invalid_or_http_only_policy() {
    for (setting, policy) in [list_invalid_policies(), list_http_only_policies()].concat() {
        assert_panic_names_setting(setting, || ValueLayer::new(&Cache::new(), policy, |_: &u8| Some("k")));
    }
}

#[tokio::test]
async fn get_or_load_refuses_invalid_or_http_only_policy_on_miss_and_hit() {
    let cache = Cache::new();
    let load = async |key, policy: &Policy| cache.get_or_load(key, policy, async || Ok::<u8, Infallible>(1)).await;
    load("stored", &create_minute_policy()).await.unwrap();
    for (setting, policy) in [list_invalid_policies(), list_http_only_policies()].concat() {
        for key in ["missing", "stored"] {
            let result = load(key, &policy).await;
            assert!(matches!(&result, Err(LoadError::Policy(it)) if it.setting() == setting), "{setting}: {result:?}");
        }
    }
}

#[tokio::test]
async fn handler_with_invalid_policy_responds_500_and_logs_one_error() {
    #[cached(policy = create_minute_policy().jitter(2.0..=1.0))]
    async fn page() {}
    let (logs, _guard) = Logs::capture();
    let app = TestApp::serve(Router::new().route("/", get(page)).layer(StampedeLayer::new(&Cache::new())));
    assert!(app.send_get_burst(3, "/").await.iter().all(|reply| reply.status == 500));
    assert_eq!((logs.count_matches("ERROR"), logs.count_matches("invalid `jitter`")), (1, 1));
}
