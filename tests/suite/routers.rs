//! Routers, rewrites and middleware that change what a URL or a message means.

use axum::extract::Path;
use tower::util::MapRequestLayer;
use tower_http::{
    compression::CompressionLayer, cors::CorsLayer, set_status::SetStatusLayer, timeout::RequestBodyTimeoutLayer,
};

use crate::support::*;

#[tokio::test]
async fn router_does_not_serve_entry_of_unregistered_route() {
    let layer = StampedeLayer::new(&Cache::new()).policy(create_minute_policy());
    let admin = TestApp::serve(Router::new().route("/users", get(async || "secret")).layer(layer.clone()));
    admin.get("/users").await;
    for public in [Router::new(), Router::new().route("/{page}", get(async || "page"))] {
        assert_ne!(TestApp::serve(public.layer(layer.clone())).get("/users").await.text(), "secret");
    }
}

#[tokio::test]
async fn realms_isolate_layer_and_handler_entries() {
    #[cached(ttl = "1m")]
    async fn annotated(axum::extract::State(site): axum::extract::State<&'static str>) -> &'static str {
        site
    }
    let cache = Cache::new();
    for (realm, site, expected) in [("", "a", "a"), ("admin", "b", "b"), ("staff", "c", "c"), ("admin", "d", "b")] {
        let router = Router::new().route("/", get(async move || site)).route("/annotated", get(annotated));
        let app = TestApp::serve(
            router.layer(StampedeLayer::new(&cache).realm(realm).policy(create_minute_policy())).with_state(site),
        );
        assert_eq!([app.get("/").await.text(), app.get("/annotated").await.text()], [expected; 2]);
    }
}

#[tokio::test]
async fn key_includes_rewritten_prefix_stripped_by_nested_router() {
    #[cached(ttl = "1m")]
    async fn annotated(Path(user): Path<String>) -> String {
        user
    }
    let pages =
        Router::new().route("/annotated", get(annotated)).route("/plain", get(async |Path(user): Path<String>| user));
    let layer = StampedeLayer::new(&Cache::new()).policy(create_minute_policy().public());
    let rewrite = MapRequestLayer::new(|mut request: Request| {
        let (user, path) = (get_request_header(&request, "cookie"), request.uri().path());
        let path = if path.contains("/me/") { path.replace("me", &user) } else { format!("/users/{user}{path}") };
        *request.uri_mut() = path.parse().unwrap();
        request
    });
    let nested = Router::new()
        .nest_service("/service/{user}", layer.layer(pages.clone()))
        .nest("/users/{user}", pages.layer(layer));
    let app = TestApp::serve(Router::new().fallback_service(rewrite.layer(nested)));
    for path in ["/users/me/annotated", "/users/me/plain", "/annotated", "/plain", "/service/me/plain"] {
        for (user, status) in [("7", "fwd=miss; stored"), ("8", "fwd=miss; stored"), ("7", "hit; detail=memory")] {
            let reply = app.get_with_headers(path, &[("cookie", user)]).await;
            assert_eq!((reply.text(), &*reply.cache_status()), (user, status));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn static_404_page_is_not_revalidated() {
    let TestApp { service, cache, calls } =
        TestApp::without_cache(|_, request| match &*get_request_header(request, "if-none-match") {
            "" => ([("etag", "\"v1\"")], "no such page").into_response(),
            _ => (StatusCode::NOT_MODIFIED, [("etag", "\"v1\"")]).into_response(),
        });
    let layer = StampedeLayer::new(&cache).policy(create_minute_policy().not_found_ttl(secs(5)));
    let app = TestApp {
        service: box_service((layer, SetStatusLayer::new(StatusCode::NOT_FOUND)).layer(service)),
        cache,
        calls,
    };
    app.get("/").await;
    sleep(secs(6)).await;
    assert_eq!((app.get("/").await.text(), app.call_count()), ("no such page", 2));
}

#[tokio::test(start_paused = true)]
async fn not_modified_preserves_content_type_and_vary() {
    let TestApp { service, cache, calls } =
        TestApp::without_cache(|_, request| match &*get_request_header(request, "if-none-match") {
            "" => {
                let headers = [("etag", "\"v1\""), ("vary", "accept-language"), ("content-type", "text/html")];
                (headers, get_request_header(request, "accept-language")).into_response()
            }
            _ => (StatusCode::NOT_MODIFIED, "").into_response(),
        });
    let layers = (configure_vary_only(StampedeLayer::new(&cache)), CorsLayer::very_permissive());
    let app = TestApp { service: box_service(layers.layer(service)), cache, calls };
    app.get_with_headers("/", &[("accept-language", "en")]).await;
    sleep(secs(61)).await;
    for language in ["en", "fr"] {
        let reply = app.get_with_headers("/", &[("accept-language", language)]).await;
        assert_eq!((reply.text(), &*reply.header("content-type")), (language, "text/html"));
        assert_eq!(reply.header("vary").matches("origin").count(), 1);
    }
}

#[tokio::test]
async fn request_body_wrapper_without_size_hint_does_not_disable_caching() {
    let router = Router::new().route("/", get(async |body: String| format!("page{body}")));
    let router = router.layer(StampedeLayer::new(&Cache::new()).policy(create_minute_policy()));
    let app = TestApp::serve(router.layer(RequestBodyTimeoutLayer::new(secs(60))));
    app.get("/").await;
    assert_eq!(app.get("/").await.cache_status(), "hit; detail=memory");
    for body in [Body::from(" for ab"), create_slow_body([" for ", "ab"], ms(1))] {
        let reply = app.send(build_request(Method::GET, "/", &[]).map(|_| body)).await;
        assert_eq!((reply.text(), &*reply.detail()), ("page for ab", "request-body"));
    }
}

#[tokio::test]
async fn variants_coexist_when_head_varies_on_fewer_headers_than_get() {
    let (cache, calls) = (Cache::new(), Counter::default());
    let counter = calls.clone();
    let route = get(async move || counter.increment().to_string().repeat(100)).head(async || ());
    let layers = (StampedeLayer::new(&cache).policy(create_minute_policy()), CompressionLayer::new());
    let app = TestApp::from_router(Router::new().route("/", route).layer(layers), &cache, &calls);
    app.get_with_headers("/", &[("accept-encoding", "gzip")]).await;
    for coding in ["br", "zstd", "br", "zstd"] {
        for method in [Method::HEAD, Method::GET] {
            app.send(build_request(method, "/", &[("accept-encoding", coding)])).await;
        }
    }
    assert_eq!(app.call_count(), 3);
}
