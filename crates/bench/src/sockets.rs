//! Hits and bursts over real connections.

use std::{process::Command, time::Instant};

use futures_util::future::try_join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    bursts::ORIGIN_LATENCY,
    harness::{BenchmarkCase, build_runtime, compute_percentile, print_ratios, run_benchmarks},
    peers::{RESPONSE_CACHE, STAMPEDE},
    servers::{App, Server},
    workload::REQUEST_HEADERS,
};

const CONNECTION_COUNT: usize = 2500;

/// Builds a case that measures throughput in thousands of requests per second, with wrk pinned to core 1.
fn build_throughput_case<'a>(name: &'a str, server: &'a Server, is_cached: bool) -> BenchmarkCase<'a> {
    let mut is_warm = false;
    let run_round = move || {
        let mut wrk = Command::new("taskset");
        wrk.args("-c 1 wrk -t1 -c32 -d1s".split(' '));
        for (name, value) in REQUEST_HEADERS {
            // wrk adds a second `Host` header unless the name has this capitalization.
            wrk.args(["-H", &format!("{}: {value}", name.replace("host", "Host"))]);
        }
        let calls_before = server.fetch_origin_call_count();
        let output = wrk.arg(format!("http://127.0.0.1:{}/api/products/1", server.port)).output().unwrap();
        let report = String::from_utf8(output.stdout).unwrap();
        assert!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "{name}: {report}");
        assert!(
            !(is_cached && std::mem::replace(&mut is_warm, true)) || server.fetch_origin_call_count() == calls_before,
            "{name}: unexpected cache miss"
        );
        let rate = report
            .lines()
            .find_map(|line| line.strip_prefix("Requests/sec:"))
            .expect("wrk printed no `Requests/sec` line; is it installed?");
        rate.trim().parse::<f64>().unwrap() / 1e3
    };
    BenchmarkCase(name, Box::new(run_round))
}

/// Builds a case that sends one request per connection for the same cold key under `prefix`. It measures the p99
/// latency in milliseconds, plus `offset_ms`.
fn build_burst_case<'a>(name: &'a str, server: &'a Server, prefix: &'a str, offset_ms: f64) -> BenchmarkCase<'a> {
    let mut key = 0;
    let run_round = move || {
        key += 1;
        let (request, calls_before) =
            (&format!("GET {prefix}/{key} HTTP/1.1\r\nhost: shop.example\r\n\r\n"), server.fetch_origin_call_count());
        let latencies = build_runtime().block_on(async {
            let mut sockets = Vec::new();
            for _ in 0..CONNECTION_COUNT {
                sockets.push(TcpStream::connect(("127.0.0.1", server.port)).await.unwrap());
            }
            tokio::time::sleep(ORIGIN_LATENCY * 10).await;
            let started_at = Instant::now();
            try_join_all(sockets.iter_mut().map(async |socket| {
                socket.write_all(request.as_bytes()).await?;
                let (mut response, mut length) = ([0; 2048], 0);
                // The body is 1,024 bytes long, and arrives in the same segment as the response head.
                while length <= 1024 {
                    length += Some(socket.read(&mut response[length..]).await?)
                        .filter(|&read| read > 0)
                        .expect("the connection closed before the response was complete");
                }
                assert!(response.starts_with(b"HTTP/1.1 200"));
                std::io::Result::Ok(started_at.elapsed().as_secs_f64() * 1e3)
            }))
            .await
        });
        assert!(
            name != STAMPEDE || server.fetch_origin_call_count() - calls_before == 1,
            "{name}: expected exactly 1 origin call per burst"
        );
        compute_percentile(latencies.unwrap(), 99) + offset_ms
    };
    BenchmarkCase(name, Box::new(run_round))
}

pub fn run() {
    let [uncached, peer, stampede, stampede_around_router] =
        [App::Uncached, App::ResponseCache, App::Stampede, App::StampedeAroundRouter].map(Server::start_axum);
    let (varnish, nginx) = (Server::start_varnish(), Server::start_nginx());
    let cases = vec![
        build_throughput_case("axum, no cache", &uncached, false),
        build_throughput_case(RESPONSE_CACHE, &peer, true),
        build_throughput_case("tower-stampede, Router::layer", &stampede, true),
        build_throughput_case("tower-stampede, around the router", &stampede_around_router, true),
        build_throughput_case("nginx", &nginx, true),
        build_throughput_case("Varnish", &varnish, true),
    ];
    print_ratios("HTTP hits on loopback", "k/s", &run_benchmarks(11, cases));

    let cases = vec![
        build_burst_case(
            "static route + 20 ms origin latency",
            &uncached,
            "/api/products",
            ORIGIN_LATENCY.as_secs_f64() * 1e3,
        ),
        build_burst_case(STAMPEDE, &stampede, "/slow", 0.0),
        build_burst_case("Varnish", &varnish, "/slow", 0.0),
        build_burst_case("nginx", &nginx, "/slow", 0.0),
    ];
    print_ratios("Cold burst over 2,500 connections, 20 ms origin: p99", "ms", &run_benchmarks(7, cases));

    let [peer, stampede] = [App::ResponseCacheGzip, App::StampedeGzip].map(Server::start_axum);
    let cases = vec![
        build_throughput_case("axum-response-cache under CompressionLayer", &peer, true),
        build_throughput_case("Policy::compress", &stampede, true),
    ];
    print_ratios("HTTP hits, 64 KiB of JSON, gzip accepted", "k/s", &run_benchmarks(3, cases));
}
