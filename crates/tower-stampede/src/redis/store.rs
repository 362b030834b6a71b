//! Configuration and connection of the Redis store.

use std::sync::Arc;

use fred::{
    prelude::{ClusterInterface, Config, EventInterface, PubsubInterface},
    types::config::{Server, ServerConfig},
};
use futures_util::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use tokio::sync::broadcast::error::RecvError;

use super::{
    connection::Connection,
    protocol::{self, KeyNames},
    session::RedisSession,
    url::parse_url,
};
use crate::{
    error::ConfigError,
    remote::store::{Notification, RemoteStore, Session, StoreFuture},
};

const MAX_NAMESPACE_BYTES: usize = 128;
const SEEDS_PER_ATTEMPT: usize = 2;

pub(crate) struct RedisStore {
    config: Config,
    /// The cluster's last known primaries, used as seeds in case the URL's hosts are down.
    discovered: Arc<Mutex<Vec<Server>>>,
    names: Arc<KeyNames>,
}

impl RedisStore {
    pub fn new(url: &str, namespace: &str) -> Result<Self, ConfigError> {
        let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b"{}".contains(&byte);
        if namespace.is_empty() || namespace.len() > MAX_NAMESPACE_BYTES || !namespace.bytes().all(is_allowed) {
            let message = format!("expected 1 to {MAX_NAMESPACE_BYTES} visible ASCII characters other than braces");
            return Err(ConfigError::new("redis namespace", message));
        }
        let config = parse_url(url.trim()).map_err(|message| ConfigError::new("redis URL", message))?;
        let names = Arc::new(KeyNames::new(namespace, config.database.unwrap_or(0)));
        Ok(Self { config, discovered: Arc::default(), names })
    }
}

impl RemoteStore for RedisStore {
    fn connect(&self) -> StoreFuture<(Arc<dyn Session>, BoxStream<'static, Notification>)> {
        let (mut config, discovered, names) =
            (self.config.clone(), Arc::clone(&self.discovered), Arc::clone(&self.names));
        // fred tries hosts in a fixed order, so frozen ones at the front could fail every attempt.
        match &mut config.server {
            ServerConfig::Clustered { hosts, .. } => {
                hosts.extend(discovered.lock().iter().cloned());
                fastrand::shuffle(hosts);
                hosts.truncate(SEEDS_PER_ATTEMPT);
            }
            ServerConfig::Sentinel { hosts, .. } => fastrand::shuffle(hosts),
            _ => {}
        }
        async move {
            let (commands, subscriber) = tokio::try_join!(Connection::open(config.clone()), Connection::open(config))?;
            *discovered.lock() =
                commands.client.cached_cluster_state().map(|it| it.unique_primary_nodes()).unwrap_or_default();
            let notifications = stream::unfold(subscriber.client.message_rx(), async |mut messages| {
                let notification = match messages.recv().await {
                    Ok(message) => protocol::parse_notification(message.value.as_bytes().unwrap_or_default()),
                    Err(RecvError::Lagged(_)) => Notification::SyncRequired,
                    Err(RecvError::Closed) => return None,
                };
                Some((notification, messages))
            });
            let mut errors = subscriber.client.error_rx();
            let notifications = notifications.take_until(async move { errors.recv().await });
            subscriber.client.subscribe(&names.channel).await?;
            Ok((Arc::new(RedisSession { commands, subscriber, names }) as _, notifications.boxed()))
        }
        .boxed()
    }
}
