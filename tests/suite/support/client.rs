//! A mock origin, and a client that reaches it through each of the cache's interfaces.

use std::{collections::HashMap, sync::Arc};

use axum::extract::{Path, State};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tower_stampede::{Loaded, ValueLayer};

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interface {
    Layer,
    Attribute,
    Value,
    ValueLayer,
}

/// The behaviour of one origin call.
#[derive(Clone, Copy)]
pub enum OriginAction {
    Respond(Duration),
    Fail,
    Panic,
    Hang,
}

/// An origin that returns its 1-based call number, tagged `result:<key>`.
#[derive(Clone)]
pub struct MockOrigin {
    pub calls: Counter,
    action: Arc<dyn Fn(usize) -> OriginAction + Send + Sync>,
}

impl MockOrigin {
    pub fn new(action: impl Fn(usize) -> OriginAction + Send + Sync + 'static) -> Self {
        Self { calls: Counter::default(), action: Arc::new(action) }
    }

    pub fn healthy() -> Self {
        Self::new(|_| OriginAction::Respond(LATENCY))
    }

    /// Performs `actions` in order, then repeats the last one.
    pub fn from_actions<const N: usize>(actions: [OriginAction; N]) -> Self {
        Self::new(move |call| actions[call.min(N) - 1])
    }

    async fn run(self) -> Result<usize, &'static str> {
        let call = self.calls.increment();
        let action = (self.action)(call);
        sleep(if let OriginAction::Respond(latency) = action { latency } else { LATENCY }).await;
        match action {
            OriginAction::Respond(_) => Ok(call),
            OriginAction::Fail => Err("the database is down"),
            OriginAction::Panic => std::panic::resume_unwind(Box::new("the origin panics")),
            OriginAction::Hang => std::future::pending().await,
        }
    }

    async fn respond(self, key: &str) -> Response {
        match self.run().await {
            Ok(call) => (Tags::new([format!("result:{key}")]), call.to_string()).into_response(),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error).into_response(),
        }
    }
}

type StringKeyLayer = ValueLayer<fn(&String) -> Option<String>>;

#[derive(Clone)]
pub struct TestClient {
    pub cache: Cache,
    interface: Interface,
    policy: Policy,
    mock_origin: MockOrigin,
    router: Router,
    /// One layer per key, because a `ValueLayer` takes its tags from its policy.
    value_layers: Arc<Mutex<HashMap<String, StringKeyLayer>>>,
}

#[cached(policy = policy)]
async fn annotated_handler(
    Path(key): Path<String>,
    State((policy, mock_origin)): State<(Policy, MockOrigin)>,
) -> Response {
    mock_origin.respond(&key).await
}

impl TestClient {
    pub fn new(interface: Interface, cache: &Cache, policy: Policy, mock_origin: &MockOrigin) -> Self {
        let (layer, origin) = (StampedeLayer::new(cache), mock_origin.clone());
        let router = if interface == Interface::Attribute {
            Router::new().route("/{key}", get(annotated_handler)).layer(layer).with_state((policy.clone(), origin))
        } else {
            let handler = async |Path(key): Path<String>| origin.respond(&key).await;
            Router::new().route("/{key}", get(handler)).layer(layer.policy(policy.clone()))
        };
        Self {
            cache: cache.clone(),
            interface,
            policy,
            mock_origin: mock_origin.clone(),
            router,
            value_layers: Arc::default(),
        }
    }

    /// The realm lets nodes share entries regardless of the order in which they request keys.
    fn get_value_layer(&self, key: &str) -> StringKeyLayer {
        let create_layer = || {
            let policy = self.policy.clone().tag(format!("result:{key}"));
            StringKeyLayer::new(&self.cache, policy, |key| Some(key.clone())).realm("results")
        };
        self.value_layers.lock().entry(key.to_owned()).or_insert_with(create_layer).clone()
    }

    pub fn call_count(&self) -> usize {
        self.mock_origin.calls.get()
    }

    /// Returns the number of the origin call that produced the response, or the error message.
    pub async fn get(&self, key: &str) -> Result<usize, String> {
        let mock_origin = self.mock_origin.clone();
        let value = match self.interface {
            Interface::Layer | Interface::Attribute => {
                let response = self.router.clone().oneshot(build_request(Method::GET, &format!("/{key}"), &[])).await;
                let reply = Reply::read(response.unwrap()).await;
                return reply.text().parse().map_err(|_| reply.text().to_owned());
            }
            Interface::Value => {
                let tag = format!("result:{key}");
                let loader = async || mock_origin.run().await.map(|call| Loaded::new(call).tag(tag));
                self.cache.get_or_load_with(key, &self.policy, loader).await
            }
            Interface::ValueLayer => {
                let layer = self.get_value_layer(key);
                layer.layer(tower::service_fn(move |_| mock_origin.clone().run())).oneshot(key.to_owned()).await
            }
        };
        value.map(|call| *call).map_err(|error| error.to_string())
    }

    pub fn spawn_get(&self, key: &str) -> JoinHandle<Result<usize, String>> {
        let (client, key) = (self.clone(), key.to_owned());
        tokio::spawn(async move { client.get(&key).await })
    }

    pub async fn send_burst(&self, count: usize, key: &str) -> Vec<Result<usize, String>> {
        join_all((0..count).map(|_| self.spawn_get(key))).await.into_iter().map(Result::unwrap).collect()
    }

    /// Invalidates one key, by path or by key depending on the interface.
    pub async fn invalidate(&self, key: &str) {
        match self.interface {
            Interface::Layer | Interface::Attribute => self.cache.invalidate_path(format!("/{key}")).await.unwrap(),
            Interface::Value | Interface::ValueLayer => self.cache.invalidate_key(key).await.unwrap(),
        }
    }
}
