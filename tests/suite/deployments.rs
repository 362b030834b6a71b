//! Sentinel, Cluster, ACL users and TLS, each against real servers.

use std::process::Command;

use stampede_tests::{find_free_port, wait_until as wait_until_blocking};

use crate::{multi_node::start_node, support::*};

async fn start_two_nodes(url: &str, mock_origin: &MockOrigin) -> [TestClient; 2] {
    let builder = || Cache::builder().redis(url, "test").redis_timeout(ms(500));
    [
        start_node(builder(), create_minute_policy(), mock_origin).await,
        start_node(builder(), create_minute_policy(), mock_origin).await,
    ]
}

/// Asserts that the nodes share origin calls, entries and purges.
async fn assert_nodes_coordinate([a, b]: &[TestClient; 2], prefix: &str) {
    for client in [a, b, a] {
        wait_until("a purge is confirmed", async || client.cache.invalidate_tag("x").await.is_ok()).await;
    }
    for key in (0..30).map(|n| format!("{prefix}{n}")) {
        let (from_a, from_b) = tokio::join!(a.get(&key), b.get(&key));
        assert_eq!(from_a, from_b);
        b.invalidate(&key).await;
        wait_until("the purge arrives", async || a.get(&key).await != from_a).await;
    }
}

/// Reads and purges until `is_done`. No request may fail or return an entry that its node has purged.
async fn generate_load(nodes: &[TestClient; 2], mut is_done: impl FnMut() -> bool) {
    let mut iteration = 0;
    wait_until("the failover completes", async || {
        iteration += 1;
        let (client, key) = (&nodes[iteration % 2], format!("busy{}", iteration % 7));
        let calls_before = client.call_count();
        let _ = client.cache.invalidate_path(format!("/{key}")).await;
        assert!(client.send_burst(10, &key).await.into_iter().all(|call| call.unwrap() > calls_before));
        is_done()
    })
    .await;
}

/// Returns the manual's ACL user as a configuration line, plus the permissions that follow `pattern`.
fn read_documented_acl_user(pattern: Option<&str>) -> String {
    let extract_between =
        |start, end| include_str!("../../docs/redis.md").split_once(start).unwrap().1.split_once(end).unwrap().0;
    let extra_permissions = pattern.map_or("", |pattern| extract_between(pattern, "`"));
    format!(
        "user {} {extra_permissions}",
        extract_between("ACL SETUSER ", "```").replace("shop", "test").replace('\n', " ")
    )
}

#[tokio::test]
async fn documented_acl_permissions_are_sufficient() {
    let redis = Redis::with_config(&read_documented_acl_user(None));
    let url = redis.url().replace("//", "//stampede:PASSWORD@") + "/3";
    assert_nodes_coordinate(
        &start_two_nodes(
            &url,
            &MockOrigin::new(|call| OriginAction::Respond(if call == 1 { ms(600) } else { LATENCY })),
        )
        .await,
        "k",
    )
    .await;
    assert_eq!((redis.run_command(&["ACL", "LOG"]), redis.list_keys("*").len()), (String::new(), 0));
}

#[tokio::test]
async fn sentinel_fails_over_under_load() {
    let user = read_documented_acl_user(Some("and Sentinel `"));
    let mut primary = Redis::with_config(&user);
    let replica = Redis::with_config(&format!("{user}\nreplicaof 127.0.0.1 {}", primary.port));
    wait_until_blocking("the replica is in sync", || {
        replica.run_command(&["INFO", "replication"]).contains("master_link_status:up")
    });
    let config = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 2000",
        primary.port
    );
    let sentinel = Redis::sentinel(&config);
    wait_until_blocking("Sentinel discovers the replica", || {
        sentinel.run_command(&["SENTINEL", "replicas", "main"]).contains("ok")
    });
    let url = format!("redis-sentinel://stampede:PASSWORD@127.0.0.1:{}?sentinelServiceName=main", sentinel.port);
    let nodes = start_two_nodes(&url, &MockOrigin::healthy()).await;
    assert_nodes_coordinate(&nodes, "before").await;

    primary.process.kill();
    generate_load(&nodes, || {
        replica.run_command(&["ROLE"]).starts_with("master")
            && nodes.iter().all(|it| it.cache.stats().redis == RedisState::Up)
    })
    .await;
    assert_nodes_coordinate(&nodes, "after").await;
    assert_eq!(replica.run_command(&["ACL", "LOG"]), "");
}

#[tokio::test]
async fn unresponsive_sentinel_is_skipped_at_any_url_position() {
    let primary = Redis::start();
    let [frozen, healthy] =
        [(); 2].map(|()| Redis::sentinel(&format!("sentinel monitor main 127.0.0.1 {} 2", primary.port)));
    frozen.process.send_signal("STOP");
    let connect = async |[first, second]: [u16; 2]| {
        let url = format!("redis-sentinel://127.0.0.1:{first}?sentinelServiceName=main&node=127.0.0.1:{second}");
        let cache = Cache::builder().redis(url, "test").build().unwrap();
        tokio::time::timeout(secs(60), cache.connected()).await.unwrap();
    };
    tokio::join!(connect([frozen.port, healthy.port]), connect([healthy.port, frozen.port]));
}

#[tokio::test]
async fn cluster_distributes_entries_and_fails_over_under_load() {
    let config =
        read_documented_acl_user(Some("A cluster also needs `")) + "\ncluster-enabled yes\ncluster-node-timeout 1000";
    let start_member = || Redis::with_config(&format!("{config}\ncluster-port {}", find_free_port()));
    let mut servers: Vec<_> = std::iter::repeat_with(start_member).take(6).collect();
    let addresses = servers.iter().map(|server| format!("127.0.0.1:{}", server.port));
    let mut create = Command::new("redis-cli");
    create.args(["--cluster", "create"]).args(addresses).args(["--cluster-replicas", "1", "--cluster-yes"]);
    assert!(create.output().unwrap().status.success());
    let output_contains = |server: &Redis, command: &[&str], pattern| server.run_command(command).contains(pattern);
    wait_until_blocking("the cluster state is ok", || {
        servers.iter().all(|it| output_contains(it, &["CLUSTER", "INFO"], "cluster_state:ok"))
    });
    wait_until_blocking("the replicas are in sync", || {
        servers[3..].iter().all(|it| output_contains(it, &["INFO", "replication"], "link_status:up"))
    });
    // The URL names only the shard that holds the purge log, which is killed below.
    let log_shard_index =
        servers[..3].iter().position(|shard| !output_contains(shard, &["EXISTS", "test:purges"], "MOVED")).unwrap();
    let url = format!("redis-cluster://stampede:PASSWORD@127.0.0.1:{}", servers[log_shard_index].port);
    let nodes = start_two_nodes(&url, &MockOrigin::healthy()).await;
    assert_nodes_coordinate(&nodes, "before").await;
    assert!(servers[..3].iter().all(|shard| !shard.list_keys("test:{*}").is_empty()));

    drop(servers.remove(log_shard_index));
    let is_recovered = || {
        servers.iter().filter(|it| output_contains(it, &["ROLE"], "master")).count() == 3
            && servers.iter().all(|it| {
                output_contains(it, &["CLUSTER", "INFO"], "cluster_slots_ok:16384")
                    && output_contains(it, &["CLUSTER", "INFO"], "state:ok")
            })
    };
    generate_load(&nodes, || is_recovered() && nodes.iter().all(|it| it.cache.stats().redis == RedisState::Up)).await;
    assert_nodes_coordinate(&nodes, "after").await;
    servers.iter().for_each(|server| assert_eq!(server.run_command(&["ACL", "LOG"]), ""));
}

/// Root certificates come from the environment, so the test reruns itself with `SSL_CERT_FILE` set.
#[tokio::test]
async fn tls_requires_trusted_certificate() {
    if let Ok(url) = std::env::var("STAMPEDE_TLS_URL") {
        return assert_nodes_coordinate(&start_two_nodes(&url, &MockOrigin::healthy()).await, "k").await;
    }
    let (directory, port) = (tempfile::tempdir().unwrap(), find_free_port());
    let [certificate, key] =
        ["certificate.pem", "key.pem"].map(|name| directory.path().join(name).display().to_string());
    let options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    let openssl_output =
        Command::new("openssl").args(options.split(' ')).args(["-keyout", &key, "-out", &certificate]).output();
    assert!(openssl_output.unwrap().status.success());
    let redis = Redis::with_config(&format!(
        "tls-port {port}\ntls-cert-file {certificate}\ntls-key-file {key}\ntls-auth-clients no"
    ));
    let url = format!("rediss://127.0.0.1:{port}");

    let untrusting = Cache::builder().redis(&url, "test").build().unwrap();
    let error = untrusting.clear().await.unwrap_err().to_string();
    assert!(error.to_lowercase().contains("certificate"), "{error}");
    drop(untrusting);

    let mut child_test = Command::new(std::env::current_exe().unwrap());
    child_test.arg("tls_requires_trusted_certificate").env("STAMPEDE_TLS_URL", url).env("SSL_CERT_FILE", certificate);
    let output = child_test.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    assert!(!redis.list_keys("test:{*}").is_empty());
}
