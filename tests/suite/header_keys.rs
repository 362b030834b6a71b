//! Which request headers are part of the layer's key.

use http::request::Parts;
use tower_stampede::{KeyExtractor, KeyWriter, RequestKey};

use crate::support::*;

type Headers<'a> = &'a [(&'a str, &'a str)];
type Configure = fn(StampedeLayer) -> StampedeLayer;

struct PathKey;

impl KeyExtractor for PathKey {
    fn write_key(&self, request: &Parts, key: &mut KeyWriter) -> Option<()> {
        key.field(request.uri.path());
        Some(())
    }
}

/// The default key, a `RequestKey`, a closure and a custom extractor.
const KEY_KINDS: [Configure; 4] = [
    |layer| layer,
    |layer| layer.key(RequestKey::new().sort_query()),
    |layer| layer.key(|head: &Parts| Some(head.uri.path().to_owned())),
    |layer| layer.key(PathKey),
];

fn build_counting_app(cache: &Cache, configure: impl FnOnce(StampedeLayer) -> StampedeLayer) -> TestApp {
    TestApp::with_cache(cache, |layer| configure(layer.policy(create_minute_policy())), |call, _| call.to_string())
}

/// The requests in each group share an entry, and no two groups do.
async fn assert_header_groups(app: &TestApp, groups: &[&[Headers<'_>]]) {
    for (number, group) in (1..).zip(groups).cycle().take(2 * groups.len()) {
        for headers in *group {
            assert_eq!(app.get_with_headers("/", headers).await.text(), number.to_string(), "{headers:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn response_to_unlisted_credential_is_not_served_without_it() {
    for name in ["x-rapidapi-key", "api_key", "session-id", "x-functions-key", "x-acme-pass", "authentication"] {
        for policy in [create_minute_policy(), Policy::forever(), create_minute_policy().per_user()] {
            let app = TestApp::new(policy, move |_, request| match &*get_request_header(request, name) {
                "valid" => StatusCode::OK,
                _ => StatusCode::UNAUTHORIZED,
            });
            for (headers, status) in [(&[(name, "valid")][..], 200), (&[], 401), (&[(name, "invalid")], 401)] {
                assert_eq!(app.get_with_headers("/", headers).await.status, status, "{headers:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn unlisted_header_separates_entries_without_vary_under_every_key() {
    for configure in KEY_KINDS {
        for name in ["hx-request", "turbo-frame", "x-inertia", "x-requested-with", "rsc", "x-tenant", "prefer"] {
            let groups: &[&[Headers<'_>]] = &[&[&[(name, "true")]], &[&[]], &[&[(name, "false")]], &[&[(name, "")]]];
            assert_header_groups(&build_counting_app(&Cache::new(), configure), groups).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn concurrent_requests_get_negotiated_representation_without_vary() {
    for (name, values) in [
        ("accept", ["application/xml", "application/json"]),
        ("accept-language", ["de", "en"]),
        ("accept-charset", ["utf-8", "iso-8859-1"]),
    ] {
        for policy in [create_minute_policy(), create_minute_policy().public(), Policy::forever()] {
            let app = TestApp::new(policy, move |_, request| get_request_header(request, name));
            let replies = app.send_burst(20, |n| build_request(Method::GET, "/", &[(name, values[n % 2])])).await;
            assert_eq!(replies.iter().map(Reply::text).collect::<Vec<_>>(), values.repeat(10));
            assert_eq!(app.call_count(), 2);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn equivalent_accept_spellings_share_entry() {
    let groups: &[&[Headers<'_>]] = &[
        &[
            &[("accept", "text/html,*/*;q=0.8")],
            &[("accept", "Text/HTML , */* ; Q=0.80")],
            &[("accept", "text/html;q=1.0"), ("accept", "*/*;q=0.800")],
        ],
        &[&[("accept", "text/html,*/*;q=0.08")]],
        &[&[("accept", "text/html,*/*;q=0")], &[("accept", "text/html,*/*;q=0.0")]],
        &[&[("accept", "text/html,*/*")]],
        &[&[("accept", "*/*,text/html")]],
        &[&[("accept", "text/html;version=1")]],
        &[&[("accept", "text/html;version=10")]],
        &[&[("accept", "text/html;profile=\"a, b\"")]],
        &[&[("accept", "text/html;profile=\"a,b\"")]],
        &[&[("accept", "text/html;profile=\"A,b\"")]],
        &[&[("accept-language", "en-US,en;q=0.5")], &[("accept-language", "en-us"), ("accept-language", "EN; q=0.50")]],
        &[&[("accept-charset", "utf-8,*;q=0.1")], &[("accept-charset", "UTF-8, *;q=0.10")]],
        &[&[("accept-language", "utf-8,*;q=0.1")]],
    ];
    assert_header_groups(&build_counting_app(&Cache::new(), |layer| layer), groups).await;
}

#[tokio::test(start_paused = true)]
async fn unlisted_headers_are_compared_exactly_in_any_name_order() {
    let groups: &[&[Headers<'_>]] = &[
        &[&[("x-a", "1"), ("x-b", "2"), ("accept", "c")], &[("accept", "c"), ("x-b", "2"), ("dnt", "1"), ("x-a", "1")]],
        &[&[("x-a", "2"), ("x-b", "1"), ("accept", "c")]],
        &[&[("x-a", "b")]],
        &[&[("x-a", "B")]],
        &[&[("x-ab", "")]],
        &[&[("x-a", "b,c")]],
        &[&[("x-a", "b, c")]],
        &[&[("x-a", "b"), ("x-a", "c")]],
        &[&[("x-a", "c"), ("x-a", "b")]],
        &[&[("x-a", "b"), ("x-a", "x-b"), ("x-a", "c")]],
        &[&[("x-a", "b"), ("x-b", "c")]],
    ];
    assert_header_groups(&build_counting_app(&Cache::new(), |layer| layer), groups).await;
}

#[tokio::test(start_paused = true)]
async fn ignored_headers_share_entry_under_every_key() {
    for configure in KEY_KINDS {
        let app = build_counting_app(&Cache::new(), configure);
        for name in IGNORED_HEADERS {
            assert_eq!(app.get_with_headers("/", &[(name, "1")]).await.text(), "1", "{name}");
        }
    }
}

const IGNORED_HEADERS: [&str; 12] = [
    "user-agent",
    "referer",
    "dnt",
    "priority",
    "sec-ch-ua",
    "accept-encoding",
    "origin",
    "x-forwarded-for",
    "traceparent",
    "x-request-id",
    "x-acme-trace-id",
    "acme-correlation-id",
];

#[tokio::test(start_paused = true)]
async fn from_headers_policy_keys_only_on_headers_in_vary() {
    let headers = [("cache-control", "max-age=60"), ("vary", "x-a")];
    let groups: &[&[Headers<'_>]] = &[&[&[], &[("x-b", "1")], &[("accept", "c")]], &[&[("x-a", "1")]]];
    assert_header_groups(&TestApp::with_counting_origin(Policy::from_headers(), 200, &headers), groups).await;
}

fn generate_header_name(rng: &mut fastrand::Rng) -> String {
    const COMMON_NAMES: [&str; 8] =
        ["accept", "accept-language", "hx-request", "x-tenant", "api_key", "x-api-key", "cookie", "x-forwarded-ssl"];
    if rng.bool() {
        return rng.choice(COMMON_NAMES).unwrap().to_owned();
    }
    // No ignored name or pattern ends with a digit.
    let prefix = rng.choice(["", "x-", "x-acme-", "app_"]).unwrap();
    let stem: String = (0..rng.usize(1..12)).map(|_| rng.lowercase()).collect();
    format!("{prefix}{stem}{}", rng.u8(..10))
}

/// Draws up to two lines for each of `names`, and some ignored headers, in random order.
fn generate_request(rng: &mut fastrand::Rng, names: &[String]) -> Request {
    let mut headers = Vec::new();
    for name in names {
        // A service may interpret any byte of a header whose syntax the cache does not know.
        let is_normalized = name.starts_with("accept") || name == "cookie";
        let values: &[&str] = if is_normalized { &["a", "b"] } else { &["a", "A", "b", "", "a,b", "a, b"] };
        for _ in 0..rng.choice([0, 0, 0, 1, 1, 2]).unwrap() {
            headers.push((&**name, *rng.choice(values).unwrap()));
        }
    }
    headers.extend(rng.choose_multiple(IGNORED_HEADERS, 2).into_iter().map(|name| (name, "1")));
    rng.shuffle(&mut headers);
    build_request(Method::GET, rng.choice(["/a", "/b"]).unwrap(), &headers)
}

#[tokio::test(start_paused = true)]
async fn service_that_reads_arbitrary_headers_never_gives_wrong_response() {
    let (mut request_count, mut call_count) = (0, 0);
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let names: Vec<_> = (0..rng.usize(1..=3)).map(|_| generate_header_name(&mut rng)).collect();
        let read_names = names[..rng.usize(1..=names.len())].to_vec();
        let render = move |request: &Request| {
            let lines = read_names.iter().map(|name| Vec::from_iter(request.headers().get_all(name)));
            format!("{} {:?}", request.uri(), Vec::from_iter(lines))
        };
        let policies = [create_minute_policy(), create_minute_policy().per_user(), Policy::forever()];
        let policy = rng.choice(policies).unwrap().stale_while_revalidate(secs(rng.u64(..60)));
        let (configure, origin) = (rng.choice(KEY_KINDS).unwrap(), render.clone());
        let app = TestApp::with_cache(&Cache::new(), |it| configure(it.policy(policy)), move |_, it| origin(it));
        for _ in 0..4 {
            let request_seeds: Vec<_> = (0..16).map(|_| rng.u64(..)).collect();
            let create_request = |n: usize| generate_request(&mut fastrand::Rng::with_seed(request_seeds[n]), &names);
            for (n, reply) in app.send_burst(request_seeds.len(), create_request).await.iter().enumerate() {
                assert_eq!(reply.text(), render(&create_request(n)), "seed {seed}, headers {names:?}");
                request_count += 1;
            }
            sleep(secs(rng.u64(..40))).await;
        }
        call_count += app.call_count();
    }
    assert!(call_count < request_count * 3 / 4, "{call_count} origin calls for {request_count} requests");
}

#[tokio::test(start_paused = true)]
async fn ignore_headers_matches_names_and_prefixes_in_any_case() {
    let names = ["Accept-Language", "X-Acme-*"];
    let groups: &[&[Headers<'_>]] = &[
        &[&[], &[("accept-language", "de")], &[("x-acme-build", "1"), ("x-acme-", "2")]],
        &[&[("x-acme", "1")]],
        &[&[("accept-language-hint", "de")]],
        &[&[("accept", "a")], &[("accept", "a"), ("x-acme-build", "2")]],
    ];
    let key = RequestKey::new().ignore_headers(names);
    assert_header_groups(&build_counting_app(&Cache::new(), |layer| layer.key(key)), groups).await;
    for configure in KEY_KINDS {
        let cache = Cache::builder().ignore_headers(names).build().unwrap();
        assert_header_groups(&build_counting_app(&cache, configure), groups).await;
    }
}

#[tokio::test(start_paused = true)]
async fn only_headers_excludes_every_other_unlisted_header() {
    let groups: &[&[Headers<'_>]] = &[
        &[&[], &[("accept-language", "de")], &[("hx-request", "true")]],
        &[&[("accept", "a")], &[("accept", "A"), ("x-other", "1")]],
        &[&[("x-tenant-id", "1")]],
        &[&[("x-forwarded-host", "a")]],
    ];
    let key = RequestKey::new().only_headers(["Accept", "x-tenant-*"]);
    assert_header_groups(&build_counting_app(&Cache::new(), |layer| layer.key(key)), groups).await;
}

#[tokio::test(start_paused = true)]
async fn header_named_by_only_headers_is_keyed_even_if_ignored_by_default() {
    let key = RequestKey::new().only_headers(["user-agent"]);
    let groups: &[&[Headers<'_>]] = &[&[&[("user-agent", "a")]], &[&[("user-agent", "b")]]];
    assert_header_groups(&build_counting_app(&Cache::new(), |layer| layer.key(key)), groups).await;
}

#[tokio::test(start_paused = true)]
async fn excluded_header_is_still_subject_to_credential_rules_and_vary() {
    let ignoring_cache = Cache::builder().ignore_headers(["x-*", "cookie"]).build().unwrap();
    for (cache, key) in [
        (Cache::new(), RequestKey::new().ignore_headers(["x-*", "cookie"])),
        (Cache::new(), RequestKey::new().only_headers(["accept"])),
        (ignoring_cache, RequestKey::new()),
    ] {
        let app = TestApp::with_cache(
            &cache,
            |layer| layer.policy(create_minute_policy()).key(key),
            |call, _| ([("vary", "x-tenant")], call.to_string()),
        );
        assert_header_groups(&app, &[&[&[], &[("x-other", "a")]], &[&[("x-tenant", "a")]]]).await;
        for name in ["cookie", "x-api-key"] {
            assert_eq!(app.get_with_headers("/", &[(name, "a")]).await.detail(), "credentials", "{name}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn custom_extractor_can_exclude_header() {
    struct LanguageNeutralKey;
    impl KeyExtractor for LanguageNeutralKey {
        fn write_key(&self, request: &Parts, key: &mut KeyWriter) -> Option<()> {
            PathKey.write_key(request, key)
        }

        fn includes_header(&self, name: &http::HeaderName) -> bool {
            name != header::ACCEPT_LANGUAGE
        }
    }
    let groups: &[&[Headers<'_>]] = &[&[&[], &[("accept-language", "de")], &[("dnt", "1")]], &[&[("accept", "a")]]];
    assert_header_groups(&build_counting_app(&Cache::new(), |layer| layer.key(LanguageNeutralKey)), groups).await;
}

#[tokio::test(start_paused = true)]
async fn header_that_splits_url_is_logged_once_and_counted() {
    let (logs, _guard) = Logs::capture();
    let app = build_counting_app(&Cache::new(), |layer| layer);
    let send_requests = async |path, ids: std::ops::Range<u32>| {
        for id in ids {
            app.get_with_headers(path, &[("x-hop-stamp", &format!("stamp-value-{id}")), ("accept", "a")]).await;
        }
    };
    send_requests("/a", 0..10).await;
    assert!(app.cache.stats().header_splits.is_empty());
    send_requests("/a", 10..100).await;
    let miss_count = app.cache.stats().header_splits["x-hop-stamp"];
    // The first 10 requests are hits, which are not counted.
    send_requests("/a", 90..120).await;
    assert_eq!(app.cache.stats().header_splits, [("x-hop-stamp".to_owned(), miss_count + 20)].into());
    send_requests("/b", 0..100).await;
    assert_eq!(
        ["WARN", "ignore_headers([\"x-hop-stamp\"])", "stamp-value"].map(|it| logs.count_matches(it)),
        [1, 1, 0]
    );
}

#[tokio::test(start_paused = true)]
async fn header_with_few_values_per_url_is_not_reported() {
    let app = build_counting_app(&Cache::new(), |layer| layer);
    for n in 0..300 {
        app.get_with_headers(&format!("/{n}"), &[("x-tenant", &n.to_string())]).await;
        app.get_with_headers("/", &[("accept-language", ["de", "en", "fr"][n % 3])]).await;
        sleep(secs(61)).await;
    }
    assert_eq!(app.cache.stats().header_splits, [].into());
}
