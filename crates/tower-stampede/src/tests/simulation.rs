//! Three nodes on the real layer and engine, driven by a seeded script on paused time.
//!
//! `SEEDS=a..b` selects the seeds. A failure prints its seed.

use std::{convert::Infallible, mem::DropGuard, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty, Full};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, util::BoxCloneSyncService};

use super::{
    checker::{Behaviour, ClientRequest, History, OriginCall, PurgeCall, PurgeTarget, RequestResult, Scenario},
    simulated_store::{Fault, SimulatedConnection, SimulatedServer},
};
use crate::{Cache, Policy, ResponseBody, StampedeLayer, Tags};

const NODES: usize = 3;
const STEPS: usize = 50;

type Node = (Cache, BoxCloneSyncService<Request<Empty<Bytes>>, Response<ResponseBody<Full<Bytes>>>, Infallible>);

/// The request's index in `History::requests`.
#[derive(Clone, Copy)]
struct RequestId(usize);

fn random_millis(range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(fastrand::u64(range))
}

fn generate_scenario() -> Scenario {
    let window = || if fastrand::bool() { random_millis(100..2000) } else { Duration::ZERO };
    let has_purges = fastrand::bool();
    let is_soft = has_purges && fastrand::u8(..3) == 0;
    Scenario {
        ttl: random_millis(if is_soft { 5000..20_000 } else { 300..3000 }),
        stale_while_revalidate: window(),
        stale_if_error: window(),
        // Sometimes shorter than an origin call.
        memory_ttl: random_millis(if fastrand::u8(..8) == 0 { 150..400 } else { 1500..4000 }),
        origin_timeout: Duration::from_millis(600),
        varies: fastrand::u8(..4) == 0,
        revalidates: fastrand::u8(..4) == 0,
        has_purges,
        is_soft,
        has_origin_faults: fastrand::bool(),
        has_store_faults: fastrand::bool(),
        origin_concurrency: (fastrand::u8(..3) == 0).then(|| fastrand::usize(1..=4)),
    }
}

async fn call_origin(
    history: Arc<Mutex<History>>,
    request: Request<Empty<Bytes>>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let RequestId(request_id) = *request.extensions().get().unwrap();
    let (id, behaviour, page, scenario) = {
        let mut history = history.lock();
        let faults = [Behaviour::Private, Behaviour::Fail, Behaviour::Panic, Behaviour::Hang];
        let behaviour = faults
            .get(fastrand::usize(..12))
            .filter(|_| history.scenario.has_origin_faults)
            .copied()
            .unwrap_or(Behaviour::Respond);
        let started = history.next_timestamp();
        history.calls.push(OriginCall { request: request_id, behaviour, started, ended: None, released: None });
        (history.calls.len() - 1, behaviour, history.requests[request_id].page, history.scenario)
    };
    let _release = DropGuard::new(&history, |history| {
        let mut history = history.lock();
        history.calls[id].released = Some(history.next_timestamp());
    });
    sleep(if behaviour == Behaviour::Hang { Duration::from_secs(3600) } else { random_millis(0..300) }).await;
    history.lock().calls[id].ended = Some(Instant::now());
    let mut response = Response::builder().header("x-call", id).extension(Tags::new([format!("page {page}")]));
    if scenario.varies {
        response = response.header("vary", "accept-language");
    }
    if scenario.revalidates {
        let is_conditional = request.headers().contains_key("if-none-match");
        response = response.header("etag", "\"same\"").status(if is_conditional { 304 } else { 200 });
    }
    response = match behaviour {
        Behaviour::Private => response.header("set-cookie", "a=1"),
        Behaviour::Fail => response.status(500),
        Behaviour::Panic => std::panic::resume_unwind(Box::new(())),
        Behaviour::Respond | Behaviour::Hang => response,
    };
    Ok(response.body(id.to_string().into()).unwrap())
}

fn build_node(number: usize, server: &Arc<Mutex<SimulatedServer>>, history: &Arc<Mutex<History>>) -> Node {
    let (scenario, history) = (history.lock().scenario, Arc::clone(history));
    let builder = Cache::builder().memory_bytes(1 << 20).origin_timeout(scenario.origin_timeout);
    // Only `Vary` separates languages, so that the simulation covers variants.
    let mut builder = builder.ignore_headers(["accept-language"]);
    if let Some(limit) = scenario.origin_concurrency {
        // Long enough for every request of a run, so that only starvation causes a refusal.
        builder = builder.origin_concurrency(limit).queue_timeout(Duration::from_secs(40));
    }
    let cache = SimulatedConnection(Arc::clone(server), number).build_cache(builder, scenario.memory_ttl);
    let mut policy = Policy::ttl(scenario.ttl)
        .per_user()
        .tag("all")
        .stale_while_revalidate(scenario.stale_while_revalidate)
        .stale_if_error(scenario.stale_if_error);
    if fastrand::bool() {
        policy = policy.soft_timeout(random_millis(0..100));
    }
    let service = tower::service_fn(move |request| call_origin(Arc::clone(&history), request));
    (cache.clone(), BoxCloneSyncService::new(StampedeLayer::new(&cache).policy(policy).layer(service)))
}

async fn send_request(history: Arc<Mutex<History>>, node: usize, (_, service): Node, page: u8) {
    let (user, language) = (fastrand::u8(..8) / 7, fastrand::u8(..2));
    let id = {
        let mut history = history.lock();
        let started = history.next_timestamp();
        history.requests.push(ClientRequest { node, page, user, language, started, result: None });
        history.requests.len() - 1
    };
    let request = Request::get(format!("/{page}"))
        .header("authorization", u16::from(user))
        .header("accept-language", u16::from(language));
    let exchange = async {
        let Ok(response) = service.oneshot(request.extension(RequestId(id)).body(Empty::new()).unwrap()).await;
        let status = response.status().as_u16();
        let renewal = response.headers().get("x-call").and_then(|id| id.to_str().ok()?.parse().ok());
        let body = response.into_body().collect().await.unwrap().to_bytes();
        RequestResult::Response {
            status,
            call: str::from_utf8(&body).unwrap().parse().ok(),
            renewal,
            at: Instant::now(),
        }
    };
    let client_timeout = if fastrand::u8(..6) == 0 { random_millis(0..100) } else { Duration::from_secs(3600) };
    let result = tokio::time::timeout(client_timeout, exchange).await.unwrap_or(RequestResult::Cancelled);
    history.lock().requests[id].result = Some(result);
}

async fn send_purge(history: Arc<Mutex<History>>, node: usize, cache: Cache) {
    let (page, called) = (fastrand::u8(..2), history.lock().next_timestamp());
    let is_soft = history.lock().scenario.is_soft;
    let (target, result) = match if is_soft { 0 } else { fastrand::u8(..8) } {
        0 => (PurgeTarget::SoftPage(page), cache.expire_tag(format!("page {page}")).await),
        1 => (PurgeTarget::All, cache.clear().await),
        2 => (PurgeTarget::All, cache.invalidate_tag("all").await),
        3 => (PurgeTarget::Page(page), cache.invalidate_path(format!("/{page}")).await),
        4 | 5 => (PurgeTarget::Page(page), cache.invalidate_tag(format!("page {page}")).await),
        _ => (
            PurgeTarget::Unrelated,
            cache
                .invalidate_tags((0..fastrand::u8(1..8)).map(|_| fastrand::u8(..).to_string()).collect::<Vec<_>>())
                .await,
        ),
    };
    let mut history = history.lock();
    let returned = history.next_timestamp();
    history.purges.push(PurgeCall { node, target, called, returned, is_confirmed: result.is_ok() });
}

fn inject_fault(server: &mut SimulatedServer, history: &mut History) {
    let fault =
        [Fault::None, Fault::None, Fault::Down, Fault::Frozen, Fault::DropsNotices, Fault::Slow][fastrand::usize(..6)];
    let fault_kind = fastrand::u8(..8);
    match fault_kind {
        0 => {
            server.drop_log();
            history.log_losses.push(Instant::now());
        }
        1 => server.drop_entries(),
        2 | 3 => server.faults.fill(fault),
        _ => server.faults[fastrand::usize(..NODES)] = fault,
    }
    for (node, &fault) in server.faults.iter().enumerate() {
        if fault_kind <= 1 {
            // Data loss affects every node.
            history.record_store_state(node, true);
        }
        history.record_store_state(node, fault != Fault::None);
    }
}

async fn run_simulation() -> Result<(), String> {
    let scenario = generate_scenario();
    let (server, history) = (SimulatedServer::new(NODES), Arc::new(Mutex::new(History::new(scenario))));
    let nodes: Vec<_> = (0..NODES).map(|number| build_node(number, &server, &history)).collect();
    for _ in 0..STEPS {
        let (number, page) = (fastrand::usize(..NODES), fastrand::u8(..2));
        match fastrand::u8(..10) {
            0 | 1 if scenario.has_purges => {
                drop(tokio::spawn(send_purge(Arc::clone(&history), number, nodes[number].0.clone())))
            }
            2 if scenario.has_store_faults => inject_fault(&mut server.lock(), &mut history.lock()),
            _ => {
                for number in (number..).take(fastrand::usize(1..5)).map(|number| number % NODES) {
                    tokio::spawn(send_request(Arc::clone(&history), number, nodes[number].clone(), page));
                }
            }
        }
        sleep(random_millis(0..[3, 50, 500][fastrand::usize(..3)])).await;
    }
    server.lock().faults.fill(Fault::None);
    drop(nodes);
    sleep(Duration::from_secs(60)).await;
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    history.lock().check()?;
    if tasks > 0 { Err(format!("{tasks} tasks outlived the caches")) } else { Ok(()) }
}

#[test]
fn every_history_satisfies_invariants() {
    let seeds = std::env::var("SEEDS").unwrap_or("0..2000".into());
    let (first, end) = seeds
        .split_once("..")
        .and_then(|(a, b)| a.parse::<u64>().ok().zip(b.parse().ok()))
        .expect("SEEDS must be a range such as 0..100");
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let run = |seed| {
        fastrand::seed(seed);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime
            .block_on(run_simulation())
            .unwrap_or_else(|violation| panic!("SEEDS={seed}..{}: {violation}", seed + 1));
    };
    std::thread::scope(|scope| {
        for start in (first..).take(threads) {
            scope.spawn(move || (start..end).step_by(threads).for_each(run));
        }
    });
}
