//! `Policy::compress`.

use std::io::Read;

use crate::support::*;

fn generate_text() -> String {
    (0..5000).map(|n| format!("line {n}\n")).collect()
}

fn decode_body(reply: &Reply) -> String {
    let (mut text, body) = (String::new(), &reply.body[..]);
    match &*reply.header("content-encoding") {
        "gzip" => flate2::read::GzDecoder::new(body).read_to_string(&mut text),
        "br" => brotli::Decompressor::new(body, 4096).read_to_string(&mut text),
        "zstd" => zstd::Decoder::new(body).unwrap().read_to_string(&mut text),
        _ => { body }.read_to_string(&mut text),
    }
    .unwrap();
    text
}

#[tokio::test]
async fn encoding_is_negotiated_from_accept_encoding() {
    let app = TestApp::new(create_minute_policy().compress(), |_, _| generate_text());
    let cases = [
        ("gzip", "gzip"),
        ("gzip, deflate, br, zstd", "br"),
        ("ZSTD, gzip", "zstd"),
        ("br;q=0.5, gzip;q=0.8", "gzip"),
        ("*, br;q=0", "zstd"),
        ("gzip;q=0", ""),
        ("gzip;q=0.5, identity", ""),
        ("deflate", ""),
        ("", ""),
    ];
    let mut etags = std::collections::HashSet::new();
    for (accepted, expected) in [cases; 2].concat() {
        let reply = app.get_with_headers("/", &[("accept-encoding", accepted)]).await;
        assert_eq!(
            [reply.header("content-encoding"), reply.header("vary")],
            [expected, "accept-encoding"],
            "{accepted}"
        );
        assert_eq!((decode_body(&reply), reply.length), (generate_text(), Some(reply.body.len() as u64)));
        let conditional =
            app.get_with_headers("/", &[("accept-encoding", accepted), ("if-none-match", &reply.header("etag"))]).await;
        assert_eq!(conditional.status, 304);
        etags.insert(reply.header("etag"));
    }
    assert_eq!((app.call_count(), etags.len()), (1, 4));
}

#[tokio::test]
async fn each_encoding_is_computed_once_and_counted_in_budget() {
    let app = TestApp::new(create_minute_policy().compress(), |_, _| generate_text());
    app.get("/").await;
    let before = app.cache.stats().bytes;
    let gzip = |_| build_request(Method::GET, "/", &[("accept-encoding", "gzip")]);
    let size = app.send(gzip(0)).await.body.len();
    assert!(app.cache.stats().bytes >= before + size as u64);

    let replies = app.send_burst(20, gzip).await;
    assert!(replies.iter().all(|reply| reply.body.as_ptr() == replies[0].body.as_ptr()));
}

#[tokio::test]
async fn ineligible_bodies_are_not_compressed() {
    let cases: [(&[(&str, &str)], usize); 4] = [
        (&[("cache-control", "No-Transform")], 5000),
        (&[("content-type", "image/png")], 5000),
        (&[("content-encoding", "compress")], 5000),
        (&[], 100),
    ];
    for (headers, size) in cases {
        let headers = build_header_map(headers);
        let app = TestApp::new(create_minute_policy().compress(), move |_, _| (headers.clone(), "x".repeat(size)));
        let reply = app.get_with_headers("/", &[("accept-encoding", "gzip")]).await;
        assert_eq!((reply.body.len(), &*reply.header("vary")), (size, ""));
    }
}

#[tokio::test]
async fn range_applies_to_identity_body() {
    let app = TestApp::new(create_minute_policy().compress(), |_, _| generate_text());
    let reply = app.get_with_headers("/", &[("accept-encoding", "gzip"), ("range", "bytes=0-5")]).await;
    assert_eq!((reply.status, reply.text(), &*reply.header("content-encoding")), (206, "line 0", ""));
}

#[tokio::test(start_paused = true)]
async fn new_encodings_trigger_eviction_without_miss() {
    let cache = Cache::builder().memory_bytes(1 << 20).build().unwrap();
    let digits = |_, _: &Request| std::iter::repeat_with(|| fastrand::digit(16)).take(4000).collect::<String>();
    let app = TestApp::with_cache(&cache, |it| it.policy(create_minute_policy().compress()), digits);
    for coding in ["identity", "gzip"] {
        assert_eq!(cache.stats().evictions, 0);
        app.send_burst(150, |n| build_request(Method::GET, &format!("/{n}"), &[("accept-encoding", coding)])).await;
    }
    assert!(cache.stats().evictions > 0 && cache.stats().bytes <= 1 << 20);
}

#[tokio::test]
async fn encoded_etag_in_if_match_is_mapped_to_origin_etag() {
    let app =
        TestApp::new(create_minute_policy().compress(), |_, request| match &*get_request_header(request, "if-match") {
            "" => ([("etag", "\"v1\"")], generate_text()).into_response(),
            condition => condition.to_owned().into_response(),
        });
    let etag = app.get_with_headers("/", &[("accept-encoding", "gzip")]).await.header("etag");
    assert_ne!(etag, "\"v1\"");
    for (condition, expected) in [(etag.clone(), "\"v1\""), (format!("\"a-gzip\",{etag}"), "\"a-gzip\", \"v1\"")] {
        assert_eq!(app.send(build_request(Method::PUT, "/", &[("if-match", &condition)])).await.text(), expected);
    }
}
