//! A refresh that finds the resource gone or forbidden removes the stale entry.

use crate::support::*;

fn create_stale_policy(ttl: Duration) -> Policy {
    create_exact_policy(ttl).stale_while_revalidate(secs(3600)).stale_if_error(secs(3600))
}

/// Returns the statuses of four sequential requests after expiry. The origin sends `statuses` in order, then
/// repeats the last one.
async fn collect_statuses_after_expiry(statuses: Vec<u16>) -> Vec<u16> {
    let app = TestApp::new(create_stale_policy(secs(60)), move |call, _| {
        StatusCode::from_u16(statuses[call.min(statuses.len()) - 1]).unwrap()
    });
    app.get("/").await;
    let mut received = Vec::new();
    for _ in 0..4 {
        sleep(secs(61)).await;
        received.push(app.get("/").await.status);
    }
    received
}

#[tokio::test(start_paused = true)]
async fn refresh_that_finds_resource_gone_removes_stale_entry() {
    for status in [404, 410] {
        assert_eq!(collect_statuses_after_expiry(vec![200, status, 500]).await, [200, 500, 500, 500], "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn second_denied_refresh_removes_stale_entry() {
    for status in [401, 403] {
        assert_eq!(collect_statuses_after_expiry(vec![200, status]).await, [200, 200, status, status]);
    }
}

#[tokio::test(start_paused = true)]
async fn single_denied_refresh_or_server_error_keeps_stale_entry() {
    for status in [401, 403, 500] {
        assert_eq!(collect_statuses_after_expiry(vec![200, status, 500]).await, [200; 4], "{status}");
    }
}

async fn start_stale_nodes(redis: &Redis, refresh_status: StatusCode) -> Vec<TestApp> {
    let (calls, mut nodes) = (Counter::default(), Vec::new());
    for _ in 0..2 {
        let (cache, counter) = (connect(build_with_long_timeout(redis)).await, calls.clone());
        let handler = async move || {
            let call = counter.increment();
            sleep(ms(100)).await;
            if call == 1 { StatusCode::OK } else { refresh_status }
        };
        let layer = StampedeLayer::new(&cache).policy(create_stale_policy(secs(1)));
        nodes.push(TestApp::from_router(Router::new().route("/", get(handler)).layer(layer), &cache, &calls));
    }
    for node in &nodes {
        assert_eq!(node.get("/").await.status, 200);
    }
    sleep(ms(1100)).await;
    nodes
}

#[tokio::test]
async fn concurrent_refresh_that_finds_resource_gone_removes_entry_on_every_node() {
    for status in [StatusCode::NOT_FOUND, StatusCode::GONE] {
        let redis = Redis::start();
        let nodes = start_stale_nodes(&redis, status).await;
        tokio::join!(nodes[0].get("/"), nodes[1].get("/"));
        sleep(secs(1)).await;
        assert_eq!([nodes[0].get("/").await.status, nodes[1].get("/").await.status], [status.as_u16(); 2]);
    }
}

#[tokio::test]
async fn removal_reaches_node_that_did_not_refresh() {
    for status in [StatusCode::NOT_FOUND, StatusCode::FORBIDDEN] {
        let redis = Redis::start();
        let nodes = start_stale_nodes(&redis, status).await;
        wait_until("the first node removes the entry", async || nodes[0].get("/").await.status == status).await;
        sleep(secs(1)).await;
        assert_eq!(nodes[1].get("/").await.status, status);
    }
}
