//! End-to-end tests of the proxy binary with a real upstream server.

use std::{
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use axum::{Router, extract::Path, routing::any};
use http::{HeaderMap, Method};
use stampede_tests::{Server, find_free_port};

fn start_proxy(upstream: &str) -> Server {
    Server::start(Command::new(env!("CARGO_BIN_EXE_proxy")).args(["--upstream", upstream]))
}

#[test]
fn proxy_caches_by_response_headers_and_forwards_all_methods() {
    let (runtime, call_count) = (tokio::runtime::Runtime::new().unwrap(), Arc::new(AtomicUsize::new(0)));
    let origin = async move |Path(control): Path<String>, method: Method, headers: HeaderMap, body: String| {
        let (call_number, has_language) =
            (call_count.fetch_add(1, Ordering::SeqCst) + 1, headers.contains_key("x-language"));
        let extra_headers = [("vary", "x-language"), ("connection", "x-hop"), ("x-hop", "1")];
        ([("cache-control", control)], extra_headers, format!("{call_number} {method} {has_language} {body}"))
    };
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let proxy = start_proxy(&format!("http://{}/base/", listener.local_addr().unwrap()));
    runtime.spawn(axum::serve(listener, Router::new().route("/base/{control}", any(origin))).into_future());

    let cases: [(_, _, &[_], _); 10] = [
        ("GET", "/max-age=60", &[], "1 GET false "),
        ("GET", "/max-age=60", &[], "1 GET false "),
        ("GET", "/max-age=60", &[("range", "bytes=2-4")], "GET"),
        ("GET", "/max-age=60", &[("cache-control", "no-cache")], "2 GET false "),
        // A hop-by-hop header is not forwarded to the origin, so it must not select the variant.
        ("GET", "/max-age=60", &[("x-language", "de"), ("connection", "x-language")], "2 GET false "),
        ("GET", "/max-age=60", &[("x-language", "de")], "3 GET true "),
        ("PATCH", "/max-age=60", &[], "4 PATCH false body"),
        ("GET", "/max-age=60", &[], "5 GET false "),
        ("GET", "/no-store", &[], "6 GET false "),
        ("GET", "/no-store", &[], "7 GET false "),
    ];
    for (method, path, headers, expected) in cases {
        let response = proxy.send(method, path, headers, "body");
        assert_eq!(response.body(), expected);
        assert!(!response.headers().contains_key("x-hop"));
    }
}

#[test]
fn unreachable_upstream_returns_502_and_invalid_upstream_url_is_rejected() {
    assert_eq!(start_proxy(&format!("http://127.0.0.1:{}", find_free_port())).get("/").status(), 502);
    let output = Command::new(env!("CARGO_BIN_EXE_proxy")).args(["--upstream", "ftp://127.0.0.1"]).output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("starts with http://"));
}
