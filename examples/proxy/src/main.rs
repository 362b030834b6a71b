//! A caching reverse proxy: the layer around a hyper client.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use anyhow::Context;
use bytes::Bytes;
use clap::Parser;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri, Version, header};
use http_body_util::{BodyExt, Either, Full, combinators::BoxBody};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
    service::TowerToHyperService,
};
use tower::{BoxError, ServiceBuilder};
use tower_stampede::{Cache, Policy, StampedeLayer};

/// A reverse proxy that caches by RFC 9111.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// The address to listen on.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// The origin server, as in http://127.0.0.1:3000.
    #[arg(long, value_name = "URL", value_parser = parse_upstream)]
    upstream: String,
}

fn parse_upstream(text: &str) -> Result<String, &'static str> {
    let is_valid = |uri: Uri| uri.scheme_str() == Some("http") && uri.query().is_none();
    let base = text.parse().is_ok_and(is_valid).then(|| text.trim_end_matches('/').to_owned());
    base.ok_or("expected a URL that starts with http:// and has no query")
}

/// The layer can construct an empty body of this type, so a range request that misses also fills the cache.
type RequestBody = BoxBody<Bytes, BoxError>;
type Body = Either<Incoming, Full<Bytes>>;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Options { listen, upstream } = Options::parse();
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new()).build(connector);
    let policy = Policy::from_headers().heuristic_freshness().request_directives().jitter(1.0..=1.0);
    // Runs before the cache layer, which must receive the same headers as the origin.
    let prepare_request = |mut request: Request<Incoming>| {
        remove_hop_by_hop_headers(request.headers_mut());
        request.map(|body| body.map_err(BoxError::from).boxed())
    };
    let service = ServiceBuilder::new()
        .map_request(prepare_request)
        .layer(StampedeLayer::new(&Cache::new()).policy(policy))
        .service_fn(move |request| {
            let (client, upstream) = (client.clone(), upstream.clone());
            async move {
                Ok::<_, Infallible>(
                    forward_request(&client, &upstream, request).await.unwrap_or_else(build_bad_gateway_response),
                )
            }
        });

    let listener = tokio::net::TcpListener::bind(listen).await.with_context(|| format!("cannot listen on {listen}"))?;
    println!("Listening on http://{}", listener.local_addr()?);
    let mut server = auto::Builder::new(TokioExecutor::new());
    server.http1().timer(TokioTimer::new());
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // The likely cause is file descriptor exhaustion, which is transient.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let _ = socket.set_nodelay(true);
        tokio::spawn(
            server.serve_connection(TokioIo::new(socket), TowerToHyperService::new(service.clone())).into_owned(),
        );
    }
}

async fn forward_request(
    client: &Client<HttpConnector, RequestBody>,
    upstream: &str,
    request: Request<RequestBody>,
) -> anyhow::Result<Response<Body>> {
    let (mut head, body) = request.into_parts();
    let target = head
        .uri
        .path_and_query()
        .map(|target| target.as_str())
        .filter(|target| target.starts_with('/'))
        .context("the request target is not an absolute path")?;
    let uri = format!("{upstream}{target}").parse()?;
    if let Some(authority) = head.uri.authority() {
        head.headers.insert(header::HOST, authority.as_str().parse()?);
    }
    // HTTP/2 may split `Cookie` into several fields, but HTTP/1.1 allows only one.
    let cookies: Vec<_> = head.headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1 {
        head.headers.insert(header::COOKIE, HeaderValue::from_bytes(&cookies.join(&b"; "[..]))?);
    }
    head.headers.append(header::VIA, HeaderValue::from_static("1.1 stampede"));
    (head.uri, head.version) = (uri, Version::HTTP_11);

    let mut response = client.request(Request::from_parts(head, body)).await?;
    remove_hop_by_hop_headers(response.headers_mut());
    // Remove hyper's connection metadata: the cache layer would treat unknown extensions as input for an outer layer.
    response.extensions_mut().clear();
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Either::Left))
}

fn remove_hop_by_hop_headers(headers: &mut HeaderMap) {
    let connection_options =
        headers.get_all(header::CONNECTION).iter().filter_map(|line| line.to_str().ok()).collect::<Vec<_>>().join(",");
    let standard_names = ["connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"];
    for name in connection_options.split(',').map(str::trim).chain(standard_names) {
        headers.remove(name);
    }
}

fn build_bad_gateway_response(error: anyhow::Error) -> Response<Body> {
    eprintln!("cannot forward a request: {error:#}");
    let mut response = Response::new(Either::Right("Bad Gateway".into()));
    *response.status_mut() = StatusCode::BAD_GATEWAY;
    response
}
