//! The layer around a reqwest client.

use std::net::SocketAddr;

use axum::{extract::State, response::Redirect};
use futures_util::future::join_all;
use tower::{ServiceBuilder, util::BoxCloneSyncService};

use crate::support::*;

type CachedClient = BoxCloneSyncService<reqwest::Request, reqwest::Response, reqwest::Error>;

fn build_client(cache: &Cache) -> CachedClient {
    let client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).build().unwrap();
    let service = ServiceBuilder::new().layer(StampedeLayer::new(cache).policy(Policy::from_headers())).service_fn(
        move |request: http::Request<reqwest::Body>| {
            let client = client.clone();
            async move { client.execute(request.try_into()?).await.map(http::Response::from) }
        },
    );
    CachedClient::new(tower::service_fn(move |request: reqwest::Request| {
        let service = service.clone();
        async move {
            let response = service.oneshot(http::Request::try_from(request)?).await?;
            Ok(reqwest::Response::from(response.map(reqwest::Body::wrap)))
        }
    }))
}

async fn spawn_origin(calls: &Counter) -> SocketAddr {
    let get_rates = async |State(calls): State<Counter>| {
        sleep(LATENCY).await;
        ([("cache-control", "max-age=60")], calls.increment().to_string())
    };
    let get_feed = async |State(calls): State<Counter>| {
        calls.increment();
        ([("cache-control", "max-age=60")], create_slow_body(["a", "b", "c"], LATENCY))
    };
    let get_document = async |State(calls): State<Counter>, headers: HeaderMap| {
        calls.increment();
        let is_current = headers.get("if-none-match").is_some_and(|etag| etag == "\"v1\"");
        let (status, body) = if is_current { (StatusCode::NOT_MODIFIED, "") } else { (StatusCode::OK, "document") };
        (status, [("cache-control", "max-age=1"), ("etag", "\"v1\"")], body)
    };
    let router = Router::new()
        .route("/rates", get(get_rates).put(async |body: String| body))
        .route("/feed", get(get_feed))
        .route("/document", get(get_document))
        .route("/latest", get(async || Redirect::temporary("/rates")));
    spawn_server(router.with_state(calls.clone())).await
}

fn build_get_request(address: SocketAddr, path: &str) -> reqwest::Request {
    reqwest::Request::new(Method::GET, format!("http://{address}{path}").parse().unwrap())
}

async fn fetch_text(client: &CachedClient, request: reqwest::Request) -> String {
    client.clone().oneshot(request).await.unwrap().text().await.unwrap()
}

#[tokio::test]
async fn concurrent_and_repeated_requests_reach_the_server_once() {
    for (path, expected) in [("/rates", "1"), ("/feed", "abc")] {
        let (client, calls) = (build_client(&Cache::new()), Counter::default());
        let address = spawn_origin(&calls).await;
        let bodies = join_all((0..20).map(|_| fetch_text(&client, build_get_request(address, path)))).await;
        assert_eq!(bodies, [expected; 20]);
        assert_eq!(fetch_text(&client, build_get_request(address, path)).await, expected);
        assert_eq!(calls.get(), 1, "{path}");
    }
}

#[tokio::test]
async fn servers_do_not_share_entries() {
    let (client, calls) = (build_client(&Cache::new()), Counter::default());
    for expected in ["1", "2"] {
        assert_eq!(fetch_text(&client, build_get_request(spawn_origin(&calls).await, "/rates")).await, expected);
    }
}

#[tokio::test]
async fn write_sends_its_body_and_invalidates_the_url() {
    let (client, address) = (build_client(&Cache::new()), spawn_origin(&Counter::default()).await);
    assert_eq!(fetch_text(&client, build_get_request(address, "/rates")).await, "1");
    let mut write = build_get_request(address, "/rates");
    (*write.method_mut(), *write.body_mut()) = (Method::PUT, Some("new rates".into()));
    assert_eq!(fetch_text(&client, write).await, "new rates");
    assert_eq!(fetch_text(&client, build_get_request(address, "/rates")).await, "2");
}

#[tokio::test]
async fn expired_entry_is_revalidated() {
    let (client, address) = (build_client(&Cache::new()), spawn_origin(&Counter::default()).await);
    wait_until("a request revalidates the entry", async || {
        let response = client.clone().oneshot(build_get_request(address, "/document")).await.unwrap();
        let is_revalidated = response.headers()["cache-status"].to_str().unwrap().contains("fwd-status=304");
        assert_eq!(response.text().await.unwrap(), "document");
        sleep(ms(600)).await;
        is_revalidated
    })
    .await;
}

#[tokio::test]
async fn authorized_responses_are_not_shared() {
    let (client, address) = (build_client(&Cache::new()), spawn_origin(&Counter::default()).await);
    for (token, expected) in [("Bearer alice", "1"), ("Bearer bob", "2")] {
        let mut request = build_get_request(address, "/rates");
        request.headers_mut().insert(header::AUTHORIZATION, token.parse().unwrap());
        assert_eq!(fetch_text(&client, request).await, expected);
    }
}

#[tokio::test]
async fn redirect_is_returned_to_the_caller() {
    let (client, address) = (build_client(&Cache::new()), spawn_origin(&Counter::default()).await);
    assert_eq!(client.oneshot(build_get_request(address, "/latest")).await.unwrap().status(), 307);
}

#[tokio::test]
async fn leader_gets_the_transport_error() {
    // The port is bound but not listening, so connections are refused.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let request = build_get_request(socket.local_addr().unwrap(), "/rates");
    assert!(build_client(&Cache::new()).oneshot(request).await.unwrap_err().is_connect());
}
