//! End-to-end tests of the catalog binary with a real SQLite database.

use std::process::Command;

use serde_json::{Value, json};
use stampede_tests::{Redis, Server, wait_until};
use tempfile::TempDir;

const ADMIN_HEADERS: &[(&str, &str)] = &[("authorization", "bearer  secret")];

fn build_command() -> Command {
    Command::new(env!("CARGO_BIN_EXE_catalog"))
}

fn start_server(directory: &TempDir, flags: &[&str]) -> Server {
    Server::start(build_command().current_dir(directory).env("CATALOG_ADMIN_TOKEN", "secret").args(flags))
}

fn get_json(server: &Server, path: &str, headers: &[(&str, &str)]) -> Value {
    let response = server.send("GET", path, headers, "");
    assert_eq!(response.status(), 200, "{path}: {}", response.body());
    serde_json::from_str(response.body()).unwrap()
}

fn get_query_count(server: &Server) -> u64 {
    get_json(server, "/api/stats", &[])["db_queries"].as_u64().unwrap()
}

/// Runs the catalog with `arguments` and asserts that it succeeds. Returns a function that parses the numbers on
/// the output line that starts with `label`.
fn run_report(arguments: &[&str]) -> impl Fn(&str) -> Vec<f64> + use<> {
    let output = build_command().args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    println!("{text}");
    move |label| {
        let line = text.lines().find_map(|line| line.strip_prefix(label)).unwrap();
        line.split_whitespace().filter_map(|word| word.parse().ok()).collect()
    }
}

#[test]
fn repeated_requests_query_the_database_once() {
    let directory = TempDir::new().unwrap();
    let server = start_server(&directory, &[]);
    for (paths, status, expected_query_count) in [
        (["/api/products/1", "/api/products/1?fbclid=x"], 200, 1),
        (["/api/products/9999", "/api/products/9999"], 404, 1),
        (["/api/products?sort=price&page=2", "/api/products?page=2&utm_source=x&sort=price"], 200, 1),
        (["/api/home", "/api/home"], 200, 10),
    ] {
        let before = get_query_count(&server);
        assert_eq!(paths.map(|path| server.get(path).status().as_u16()), [status; 2]);
        assert_eq!(get_query_count(&server) - before, expected_query_count, "{paths:?}");
    }
    // After a purge, the home page's separately cached sources are still hits.
    server.send("POST", "/api/products/1/purchase", &[], "");
    let before = get_query_count(&server);
    assert_eq!(get_json(&server, "/api/home", &[]).as_object().unwrap().len(), 10);
    assert_eq!(get_query_count(&server) - before, 6);
    assert!(
        server
            .get("/metrics")
            .body()
            .contains("stampede_requests_total{route=\"/api/products/{id}\",result=\"memory_hit\"} 2")
    );

    let uncached = start_server(&directory, &["--no-cache"]);
    assert_eq!(get_json(&uncached, "/api/products/1", &[]), get_json(&uncached, "/api/products/1", &[]));
    assert_eq!(get_query_count(&uncached), 2);
}

#[test]
fn listing_filters_sorts_and_paginates() {
    let directory = TempDir::new().unwrap();
    let server = start_server(&directory, &[]);
    let list_products = |query: &str| get_json(&server, &format!("/api/products?{query}"), &[]);
    let music = list_products("category=+Music&sort=-PRICE&max_price_cents=9000&per_page=100")["products"].take();
    let music = music.as_array().unwrap();
    assert!(
        music.len() > 5
            && music
                .iter()
                .all(|product| product["category"] == "music" && product["price_cents"].as_u64() <= Some(9000))
    );
    assert!(music.is_sorted_by_key(|product| -product["price_cents"].as_i64().unwrap()));
    assert_eq!(
        [&list_products("per_page=100")["has_more"], &list_products("per_page=100&page=2")["has_more"]],
        [true, false]
    );
    assert_eq!(list_products("per_page=5&page=3")["products"][0]["id"], 11);
    assert_eq!(list_products("q=AURELO+sound")["products"].as_array().unwrap().len(), 2);
    assert_eq!(list_products("q=%25'+OR+1=1--")["products"], json!([]));
}

#[test]
fn invalid_requests_return_4xx_with_cause() {
    let directory = TempDir::new().unwrap();
    let server = start_server(&directory, &[]);
    let before = get_json(&server, "/api/products/1", &[]);
    for (method, path, body, status, expected_message) in [
        ("GET", "/api/products/abc", "", 400, "product id"),
        ("GET", "/api/products/-1", "", 400, "product id"),
        ("GET", "/api/products/0", "", 404, "no product 0"),
        ("GET", "/api/products?page=x", "", 400, "page"),
        ("GET", "/api/products?page=0", "", 400, "page"),
        ("GET", "/api/products?per_page=101", "", 400, "per_page"),
        ("GET", "/api/products?sort=colour", "", 400, "sort"),
        ("GET", "/api/me/subscriptions", "", 401, "customer"),
        ("PUT", "/api/products/9999", r#"{"stock": 1}"#, 404, "no product"),
        ("PUT", "/api/products/1", "{}", 400, "at least one"),
        ("PUT", "/api/products/1", r#"["name"]"#, 400, "object"),
        ("PUT", "/api/products/1", r#"{"stock": 1"#, 400, "EOF"),
        ("PUT", "/api/products/1", r#"{"stock": 1} {}"#, 400, "trailing"),
        ("PUT", "/api/products/1", r#"{"stock": 1, "stock": 2}"#, 400, "duplicate"),
        ("PUT", "/api/products/1", r#"{"stock": 1, "price": 2}"#, 400, "`price`"),
        ("PUT", "/api/products/1", r#"{"price_cents": -1}"#, 400, "price_cents"),
        ("PUT", "/api/products/1", r#"{"price_cents": 1.5}"#, 400, "price_cents"),
        ("PUT", "/api/products/1", r#"{"price_cents": null}"#, 400, "price_cents"),
        ("PUT", "/api/products/1", r#"{"name": " "}"#, 400, "name"),
        ("DELETE", "/api/products/1", "", 405, "method"),
        ("POST", "/demo/drop/other", "", 400, "mode"),
    ] {
        let response = server.send(method, path, ADMIN_HEADERS, body);
        assert!(
            response.status() == status && response.body().contains(expected_message),
            "{path} {body}: {response:?}"
        );
    }
    for headers in [&[][..], &[("authorization", "Bearer wrong")], &[("authorization", "Basic secret")]] {
        assert_eq!(server.send("PUT", "/api/products/1", headers, r#"{"stock": 1}"#).status(), 401);
    }
    assert_eq!(server.send("POST", "/api/products/1/purchase", &[("sec-fetch-site", "cross-site")], "").status(), 403);
    assert_eq!(get_json(&start_server(&directory, &[]), "/api/products/1", &[]), before);
}

#[test]
fn writes_propagate_to_all_nodes_and_never_exceed_stock() {
    let (directory, redis) = (TempDir::new().unwrap(), Redis::start());
    let url = redis.url();
    let [node_a, node_b] = std::thread::scope(|scope| {
        [(); 2]
            .map(|()| scope.spawn(|| start_server(&directory, &["--redis", &url])))
            .map(|thread| thread.join().unwrap())
    });
    let customer = [("authorization", "Bearer customer-7")];
    let get_field_values = |server: &Server, field: &str| {
        let pages = [("/api/products/1", ""), ("/api/products", "/products/0"), ("/api/home", "/featured/0")];
        pages.map(|(path, product)| get_json(server, path, &[]).pointer(product).unwrap()[field].clone())
    };
    let _ = (
        get_field_values(&node_a, "stock"),
        get_field_values(&node_b, "stock"),
        get_json(&node_b, "/api/me/subscriptions", &customer),
    );

    assert_eq!(
        node_a
            .send("PUT", "/api/products/1", ADMIN_HEADERS, "\u{feff}{\"price_cents\": 4321, \"stock\": 10.0}")
            .status(),
        200
    );
    assert_eq!(get_field_values(&node_a, "price_cents"), [4321; 3]);
    wait_until("the second process serves the new price", || get_field_values(&node_b, "price_cents") == [4321; 3]);

    let sold_count = std::thread::scope(|scope| {
        let spawn_purchase = |server| {
            scope.spawn(move || Server::send(server, "POST", "/api/products/1/purchase", &customer, "").status())
        };
        let threads: Vec<_> = [&node_a, &node_b].repeat(15).into_iter().map(spawn_purchase).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .inspect(|&status| assert!(status == 200 || status == 409))
            .filter(|&status| status == 200)
            .count()
    });
    assert_eq!(sold_count, 10);
    wait_until("both processes report a stock of 0", || {
        [&node_a, &node_b].iter().all(|server| get_field_values(server, "stock") == [0; 3])
    });
    assert_eq!(get_json(&node_b, "/api/me/subscriptions", &customer)["subscriptions"][0]["product_id"], 1);
    assert_eq!(get_json(&node_b, "/api/me/subscriptions", &[("authorization", "Bearer customer-8")])["customer_id"], 8);
}

#[test]
fn drop_endpoint_requires_admin_token_or_same_origin_loopback_request() {
    let directory = TempDir::new().unwrap();
    let server = start_server(&directory, &[]);
    let same_origin = ("origin", &*server.url);
    let forbidden_headers: [&[(&str, &str)]; 4] = [
        &[],
        &[("origin", "http://other.example")],
        &[("origin", "http://other.example"), ("host", "other.example")],
        &[same_origin, ("x-forwarded-for", "192.0.2.1")],
    ];
    for headers in forbidden_headers {
        assert_eq!(server.send("POST", "/demo/drop/layer", headers, "").status(), 403, "{headers:?}");
    }
    for headers in [ADMIN_HEADERS, &[same_origin]] {
        let report: Value = serde_json::from_str(server.send("POST", "/demo/drop/layer", headers, "").body()).unwrap();
        assert_eq!([&report["db_queries"], &report["requests"], &report["errors"]], [1, 400, 0]);
    }
}

#[test]
fn server_prints_generated_token_and_exits_successfully_on_sigterm() {
    let directory = TempDir::new().unwrap();
    let mut server = Server::start(build_command().current_dir(&directory).env("CATALOG_ADMIN_TOKEN", ""));
    let token = server.startup_output.replace("Admin token:", "Bearer");
    assert_eq!(server.send("PUT", "/api/products/1", &[("authorization", &token)], r#"{"stock": 1}"#).status(), 200);
    server.process.send_signal("TERM");
    assert!(server.process.0.wait().unwrap().success());
}

#[test]
fn startup_errors_report_cause_and_leave_files_unmodified() {
    let (directory, occupied_listener) = (TempDir::new().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let file_content = "not a database, but somebody's notes";
    std::fs::write(directory.path().join("notes"), file_content).unwrap();
    for (flag, value, expected_message) in [
        ("--listen", &*occupied_listener.local_addr().unwrap().to_string(), "cannot listen on"),
        ("--db", "notes", "cannot use the database notes"),
        ("--db", "missing/catalog.db", "cannot use the database"),
        ("--ttl", "soon", "--ttl"),
        ("--redis", "http://:hunter2@127.0.0.1", "redis URL"),
    ] {
        let listen = if flag == "--listen" { &[][..] } else { &["--listen", "127.0.0.1:0"] };
        let output = build_command().current_dir(&directory).args(listen).args([flag, value]).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && message.contains(expected_message) && !message.contains("hunter2"),
            "{message}"
        );
    }
    assert_eq!(std::fs::read_to_string(directory.path().join("notes")).unwrap(), file_content);
}

#[test]
fn burst_of_2500_connections_runs_one_query_on_one_or_eight_nodes() {
    let redis = Redis::start();
    for arguments in [&["drop"][..], &["drop", "--nodes", "8", "--redis", &redis.url()]] {
        let parse_row = run_report(arguments);
        assert!(parse_row("no cache")[0] > 10.0);
        for label in ["layer, cold", "layer, expired"] {
            let [query_count, .., errors, timeouts] = parse_row(label)[..] else { panic!() };
            assert_eq!([query_count, errors, timeouts], [1.0, 0.0, 0.0], "{arguments:?} {label}");
        }
    }
}

#[test]
fn early_refresh_reduces_waiting_requests_and_jitter_reduces_peak_origin_calls() {
    let parse_row = run_report(&["homepage", "--rate", "1000", "--ttl", "3s", "--delay", "400ms", "--keys", "200"]);
    let (coalescing_only, early_refresh) = (parse_row("coalescing alone"), parse_row("coalescing + early refresh"));
    assert!(coalescing_only[1] > 100.0 && early_refresh[1] < coalescing_only[1] / 4.0 && early_refresh[5] <= 2.0);
    assert!(parse_row("no jitter")[1] >= parse_row("jitter 0.8..=1.2")[1]);
}

#[test]
fn stock_is_uncached_and_clearing_the_cache_requires_admin_token() {
    let directory = TempDir::new().unwrap();
    let server = start_server(&directory, &[]);
    let count_queries = |path| {
        let before = get_query_count(&server);
        get_json(&server, path, &[]);
        get_query_count(&server) - before
    };
    assert_eq!(["/api/products/1/stock"; 2].map(count_queries), [1, 1]);
    assert_eq!(server.get("/api/products/9999/stock").status(), 404);
    assert_eq!(count_queries("/api/products/1"), 1);
    for (headers, expected_status, expected_query_count) in [(&[][..], 401, 0), (ADMIN_HEADERS, 204, 1)] {
        assert_eq!(server.send("POST", "/api/cache/clear", headers, "").status(), expected_status);
        assert_eq!(count_queries("/api/products/1"), expected_query_count);
    }
}

#[test]
fn flush_stays_within_origin_concurrency_without_errors_in_every_phase() {
    // `--min-uncached-percent 0` makes the exit status independent of the machine's speed.
    let command = "flush --rate 200 --keys 1000 --phase 2s --nodes 2 --origin-concurrency 2 --min-uncached-percent 0";
    let parse_row = run_report(&command.split(' ').collect::<Vec<_>>());
    for label in ["cold start", "clear()", "Redis restart"] {
        let [_, _, peak_call_count, _, query_count, error_count] = parse_row(label)[..] else { panic!() };
        assert!(peak_call_count <= 4.0 && query_count > 0.0 && error_count == 0.0, "{label}");
    }
}
