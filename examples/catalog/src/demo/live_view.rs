//! The storefront and live view at `/`, and the endpoint that starts a product drop.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use axum::{
    Json, Router,
    extract::{ConnectInfo, Path, State},
    http::{HeaderMap, StatusCode, header, uri::Authority},
    middleware,
    routing::{MethodRouter, get, post},
};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::{
    baselines::{self, PlainTtlCache},
    load_generator::LoadGenerator,
    timeline::{self, Timeline},
};
use crate::shop::{Error, Shop};

const CONNECTION_COUNT: usize = 400;
const PRODUCT_ID: u32 = 1;

struct LiveView {
    shop: Shop,
    address: SocketAddr,
    /// The baseline routes are expensive, so they are nested under a random prefix that is never exposed.
    baseline_prefix: String,
    ttl_cache: PlainTtlCache,
    drop_lock: Arc<Mutex<()>>,
}

/// Adds the live view to `app`, which listens on `address`.
pub fn add_routes(app: Router, shop: &Shop, mut address: SocketAddr) -> Router {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    let baseline_prefix = format!("/demo/{}", uuid::Uuid::new_v4());
    let live_view = LiveView {
        shop: shop.clone(),
        address,
        baseline_prefix,
        ttl_cache: PlainTtlCache::default(),
        drop_lock: Arc::default(),
    };
    let timeline = Timeline::start(shop.db.clone());
    app.nest(&live_view.baseline_prefix, baselines::build_router(shop, &live_view.ttl_cache, PRODUCT_ID))
        .layer(middleware::from_fn_with_state(Arc::clone(&timeline), timeline::record_latency))
        .route("/", serve_asset("text/html; charset=utf-8", include_str!("../../web/index.html")))
        .route("/app.js", serve_asset("text/javascript; charset=utf-8", include_str!("../../web/app.js")))
        .route("/style.css", serve_asset("text/css; charset=utf-8", include_str!("../../web/style.css")))
        .route("/demo/timeline", get(async move || Json(timeline.samples())))
        .route("/demo/drop/{mode}", post(start_drop).with_state(Arc::new(live_view)))
}

fn serve_asset(content_type: &'static str, text: &'static str) -> MethodRouter {
    let policy = "default-src 'self'; img-src data:; frame-ancestors 'none'";
    get(([(header::CONTENT_TYPE, content_type), (header::CONTENT_SECURITY_POLICY, policy)], text))
}

async fn start_drop(
    State(live_view): State<Arc<LiveView>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Path(mode): Path<String>,
    headers: HeaderMap,
) -> Result<Json<Value>, Error> {
    if !live_view.shop.is_admin(&headers) && !is_same_origin_on_loopback(peer, &headers) {
        return Err(Error::new(
            StatusCode::FORBIDDEN,
            "starting a drop requires the admin token or a same-origin request from a loopback address",
        ));
    }
    let to_conflict = |_| Error::new(StatusCode::CONFLICT, "a drop is already running");
    let guard = Arc::clone(&live_view.drop_lock).try_lock_owned().map_err(to_conflict)?;
    // The spawned task holds `guard`, so that a client disconnect cannot allow a second concurrent drop.
    let task = tokio::spawn(async move { (live_view.run_drop(&mode).await, guard).0 });
    task.await.map_err(Error::unavailable)?.map(Json)
}

impl LiveView {
    async fn run_drop(&self, mode: &str) -> Result<Value, Error> {
        let to_unavailable = |error: anyhow::Error| Error::new(StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}"));
        let path = match (mode, &self.shop.cache) {
            ("none" | "ttl", _) => {
                self.ttl_cache.expire();
                format!("{}/{mode}", self.baseline_prefix)
            }
            ("layer", Some(cache)) => {
                // The purge applies to this process even if Redis is unavailable.
                let _ = cache.invalidate_tag(format!("product:{PRODUCT_ID}")).await;
                format!("/api/products/{PRODUCT_ID}")
            }
            ("layer", None) => return Err(Error::new(StatusCode::CONFLICT, "the server runs with --no-cache")),
            _ => return Err(Error::bad_request("the mode must be none, ttl or layer")),
        };
        let (generator, queries_before) = (
            LoadGenerator::connect(&[self.address], CONNECTION_COUNT).await.map_err(to_unavailable)?,
            self.shop.db.query_count(),
        );
        let mut report = json!(generator.send_burst(&path).await.map_err(to_unavailable)?);
        report["db_queries"] = (self.shop.db.query_count() - queries_before).into();
        Ok(report)
    }
}

/// Returns whether the request is same-origin and comes directly from a loopback address. `Host` must also be a
/// loopback name, to prevent DNS rebinding. Proxied requests are rejected, because a local proxy hides the client's
/// address.
fn is_same_origin_on_loopback(peer: SocketAddr, headers: &HeaderMap) -> bool {
    let get_header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let Some(host) = get_header("host").and_then(|host| host.parse::<Authority>().ok()) else { return false };
    let is_loopback_name = host.host().eq_ignore_ascii_case("localhost")
        || host.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
    peer.ip().to_canonical().is_loopback()
        && is_loopback_name
        && get_header("origin").is_some_and(|origin| origin.eq_ignore_ascii_case(&format!("http://{host}")))
        && ["forwarded", "x-forwarded-for", "x-real-ip", "via"].into_iter().all(|name| !headers.contains_key(name))
}
