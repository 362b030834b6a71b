//! Redis hit latency and purge propagation delay.

use std::{
    convert::Infallible,
    ops::Range,
    time::{Duration, Instant},
};

use bytes::Bytes;
use fred::prelude::{Builder, ClientLike, Config, KeysInterface};
use futures_util::future::try_join_all;
use stampede_tests::Redis;
use tokio::runtime::Runtime;
use tower_stampede::{Cache, Policy};

use crate::{
    harness::{
        BenchmarkCase, SharedService, build_runtime, compute_percentile, print_ratios, run_benchmarks, send_request,
    },
    peers::{self, HITBOX, HTTP_CACHE, STAMPEDE},
    workload::{Keys, Origin, TTL, Workload},
};

const KEY_COUNT: usize = 1024;

/// Connects a cache whose memory tier is 1 MiB: Redis hits are common only if the working set exceeds that tier.
async fn connect_cache(redis: &Redis) -> Cache {
    let cache = Cache::builder().memory_bytes(1 << 20).redis(redis.url(), "bench").build().unwrap();
    cache.connected().await;
    cache
}

/// Partitions the keys over `task_count` readers, and returns the elapsed microseconds per key.
fn time_reads<F>(runtime: &Runtime, task_count: usize, read: impl Fn(Range<usize>) -> F) -> f64
where
    F: Future<Output = ()> + Send + 'static,
{
    let (started_at, keys_per_task) = (Instant::now(), KEY_COUNT / task_count);
    let readers = (0..task_count).map(|task| runtime.spawn(read(task * keys_per_task..(task + 1) * keys_per_task)));
    runtime.block_on(try_join_all(readers)).unwrap();
    started_at.elapsed().as_secs_f64() * 1e6 / KEY_COUNT as f64
}

/// Each round reads every key once through a new service, so that every hit comes from Redis.
fn build_redis_hit_case<'a, S: SharedService>(
    name: &'a str,
    runtime: &'a Runtime,
    (body_bytes, task_count): (usize, usize),
    service: impl AsyncFn(Origin) -> S + 'a,
) -> BenchmarkCase<'a> {
    let (origin, workload) = (Origin::new(body_bytes, &[]), Workload::new(Keys::Unique));
    let run_round = move || {
        let mut service = runtime.block_on(service(origin));
        // Some peers connect on first use.
        runtime.block_on(send_request(&mut service, workload.build_request(KEY_COUNT)));
        let time = time_reads(runtime, task_count, |keys| {
            let (mut service, requests) =
                (service.clone(), keys.map(|key| workload.build_request(key)).collect::<Vec<_>>());
            async move {
                for request in requests {
                    assert_eq!(send_request(&mut service, request).await, body_bytes);
                }
            }
        });
        // Wait for the first round's asynchronous writes to complete.
        runtime.block_on(async { tokio::time::sleep(Duration::from_millis(20)).await });
        assert_eq!(origin.calls().get(), KEY_COUNT + 1, "{name}: unexpected cache miss");
        time
    };
    BenchmarkCase(name, Box::new(run_round))
}

fn build_raw_get_case<'a>(
    runtime: &'a Runtime,
    redis: &Redis,
    (body_bytes, task_count): (usize, usize),
) -> BenchmarkCase<'a> {
    let client = Builder::from_config(Config::from_url(&redis.url()).unwrap())
        .with_connection_config(|config| config.tcp.nodelay = Some(true))
        .build()
        .unwrap();
    let keys: Vec<_> = (0..KEY_COUNT).map(|key| format!("raw:{key}")).collect();
    runtime.block_on(async {
        client.init().await.unwrap();
        for key in &keys {
            client.set::<(), _, _>(key, Bytes::from(vec![1; body_bytes]), None, None, false).await.unwrap();
        }
    });
    let run_round = move || {
        time_reads(runtime, task_count, |range| {
            let (client, keys) = (client.clone(), keys[range].to_vec());
            async move {
                for key in keys {
                    assert_eq!(client.get::<Bytes, _>(key).await.unwrap().len(), body_bytes);
                }
            }
        })
    };
    BenchmarkCase("raw GET", Box::new(run_round))
}

pub fn run() {
    for load @ (body_bytes, task_count) in [(1 << 10, 1), (64 << 10, 1), (1 << 10, 32), (64 << 10, 32)] {
        let (redis, runtime) = (&Redis::start(), &build_runtime());
        let cases = vec![
            build_raw_get_case(runtime, redis, load),
            build_redis_hit_case(HTTP_CACHE, runtime, load, async |origin| {
                let connection = redis::Client::open(redis.url()).unwrap().get_connection_manager().await.unwrap();
                peers::build_http_cache_with_backend(
                    tower_http_cache::backend::redis::RedisBackend::new(connection),
                    origin,
                    Duration::ZERO,
                )
            }),
            build_redis_hit_case(HITBOX, runtime, load, async |origin| {
                let backend =
                    hitbox_redis::RedisBackend::builder().connection(hitbox_redis::ConnectionMode::single(redis.url()));
                peers::build_hitbox_with_backend(backend.build().unwrap(), origin, Duration::ZERO)
            }),
            build_redis_hit_case(STAMPEDE, runtime, load, async |origin| {
                peers::build_stampede(&connect_cache(redis).await, origin, Duration::ZERO)
            }),
        ];
        print_ratios(
            &format!("Redis hit, {} KiB, {task_count} at a time", body_bytes >> 10),
            "µs",
            &run_benchmarks(21, cases),
        );
    }
    Runtime::new().unwrap().block_on(measure_purge_delay(&Redis::start()));
}

async fn measure_purge_delay(redis: &Redis) {
    let (sender, receiver, policy) = (connect_cache(redis).await, connect_cache(redis).await, Policy::ttl(TTL));
    let read = async |key: &str, version: u32| {
        *receiver.get_or_load(key, &policy, async move || Ok::<_, Infallible>(version)).await.unwrap()
    };
    let (mut interval, mut delays) = (tokio::time::interval(Duration::from_millis(1)), Vec::new());
    read("watched", 0).await;
    read("unrelated", 0).await;
    let run_started_at = Instant::now();
    for version in 1..=3000 {
        interval.tick().await;
        let started_at = Instant::now();
        sender.invalidate_key("watched").await.unwrap();
        while read("watched", version).await != version {
            tokio::task::yield_now().await;
        }
        delays.push(started_at.elapsed().as_secs_f64() * 1e3);
        assert_eq!(read("unrelated", version).await, 0, "the purge removed an unrelated entry");
    }
    println!(
        "\nPurge propagation delay between two nodes, at {:.0} purges per second: p50 {:.2} ms, p99 {:.2} ms",
        3000.0 / run_started_at.elapsed().as_secs_f64(),
        compute_percentile(delays.clone(), 50),
        compute_percentile(delays, 99)
    );
}
