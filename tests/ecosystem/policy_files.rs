//! `Policy` as a part of a configuration file.

use std::collections::BTreeMap;

use crate::support::*;

/// `Policy` is not `PartialEq`, but its `Debug` output has every setting.
#[track_caller]
fn assert_parses_as(text: &str, expected: Policy) {
    assert_eq!(format!("{:?}", toml::from_str::<Policy>(text).unwrap()), format!("{expected:?}"));
}

#[test]
fn each_field_calls_its_setter() {
    let text = r#"
        ttl = "1h 30m"
        stale_while_revalidate = "1m"
        stale_if_error = "1d"
        soft_timeout = "50ms"
        not_found_ttl = " 5s "
        jitter = [0.8, 1]
        early_refresh = 2
        tags = ["catalog", "prices"]
    "#;
    let expected = Policy::ttl(secs(5400))
        .stale_while_revalidate(secs(60))
        .stale_if_error(secs(86_400))
        .soft_timeout(ms(50))
        .not_found_ttl(secs(5))
        .jitter(0.8..=1.0)
        .early_refresh(2.0)
        .tag("catalog")
        .tag("prices");
    assert_parses_as(text, expected);
    assert_parses_as("forever = true\npublic = true", Policy::forever().public());
    assert_parses_as("forever = true\nper_user = true", Policy::forever().per_user());
    assert_parses_as("forever = true\ncompress = true", Policy::forever().compress());
    assert_parses_as("from_headers = true\nheuristic_freshness = true", Policy::from_headers().heuristic_freshness());
    assert_parses_as("from_headers = true\nrequest_directives = true", Policy::from_headers().request_directives());
}

#[test]
fn false_and_null_count_as_absent() {
    assert_parses_as("ttl = '1m'\nforever = false\npublic = false\nper_user = false", Policy::ttl(secs(60)));
    let policy: Policy = serde_json::from_str(r#"{"ttl": null, "forever": true, "soft_timeout": null}"#).unwrap();
    assert_eq!(format!("{policy:?}"), format!("{:?}", Policy::forever()));
}

#[test]
fn error_names_the_field() {
    for (text, expected) in [
        (r#"{"ttl": "1m", "stale": "1m"}"#, "unknown field `stale`, expected one of `ttl`"),
        (r#"{"ttl": "1m", "ttl": "2m"}"#, "duplicate field `ttl`"),
        (r#"{"ttl": 600}"#, "invalid `ttl`: invalid type: integer `600`, expected a duration like \"500ms\""),
        (r#"{"ttl": "600"}"#, "invalid `ttl`: invalid value: string \"600\", expected a duration"),
        (r#"{"ttl": "99999999999999999999y"}"#, "invalid `ttl`"),
        (r#"{"ttl": "1m", "stale_if_error": "-1s"}"#, "invalid `stale_if_error`"),
        (r#"{"ttl": "1m", "jitter": [1.2, 0.8]}"#, "invalid `jitter`: 1.2..=0.8 must have"),
        (r#"{"ttl": "1m", "jitter": [0.8, 1.0, 1.2]}"#, "invalid `jitter`: expected two numbers"),
        (r#"{"ttl": "1m", "jitter": 0.1}"#, "invalid `jitter`"),
        (r#"{"ttl": "1m", "early_refresh": -1}"#, "invalid `early_refresh`"),
        (r#"{"ttl": "1m", "tags": "catalog"}"#, "invalid `tags`"),
        (r#"{"ttl": "1m", "public": "yes"}"#, "invalid `public`"),
        (r#"{"ttl": "1m", "public": true, "per_user": true}"#, "`public` and `per_user` contradict each other"),
        (r#"{"ttl": "1m", "forever": true}"#, "exactly one of `ttl`, `forever` and `from_headers`"),
        (r#"{"public": true}"#, "exactly one of `ttl`, `forever` and `from_headers`"),
        (r#""10m""#, "expected a map of policy settings"),
    ] {
        let error = serde_json::from_str::<Policy>(text).unwrap_err().to_string();
        assert!(error.contains(expected), "{text}: {error}");
        assert_eq!(error.matches("at line").count(), 1, "{text}: {error}");
    }
}

#[test]
fn toml_error_has_the_position_of_the_field() {
    for (line, expected) in [("soft_timeout = 'soon'", "'soon'"), ("stale = '1m'", "stale")] {
        let text = format!("[products]\nttl = '1m'\n{line}");
        let error = toml::from_str::<BTreeMap<String, Policy>>(&text).unwrap_err();
        assert_eq!(&text[error.span().unwrap()], expected, "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn layer_applies_the_configured_policy() {
    let policy = toml::from_str("ttl = '10m'\njitter = [1, 1]\nearly_refresh = 0\ntags = ['catalog']").unwrap();
    let app = TestApp::with_counting_origin(policy, 200, &[]);
    for (delay, expected) in [(0, "1"), (599, "1"), (2, "2")] {
        sleep(secs(delay)).await;
        assert_eq!(app.get("/").await.text(), expected);
    }
    app.cache.invalidate_tag("catalog").await.unwrap();
    assert_eq!(app.get("/").await.text(), "3");
}
