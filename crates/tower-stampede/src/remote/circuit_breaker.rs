//! The state of the remote tier. Unless it is `Up`, requests do not wait for the store.

use std::{
    mem::discriminant,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
};

use tokio::sync::watch;

use super::store::StoreError;
use crate::{metrics::set_gauge, stats::RedisState};

pub(super) struct Status {
    pub state: RedisState,
    pub cause: Option<StoreError>,
    /// The shared log has this node's purges up to this generation.
    pub confirmed_generation: u64,
}

pub(super) struct CircuitBreaker {
    pub status: watch::Sender<Status>,
    /// Replies from the store. A rising count distinguishes a long queue from a dead server.
    pub reply_count: AtomicU64,
    is_refusing_writes: AtomicBool,
}

impl CircuitBreaker {
    pub fn new() -> Self {
        let status = Status { state: RedisState::Connecting, cause: None, confirmed_generation: 0 };
        Self { status: watch::Sender::new(status), reply_count: 0.into(), is_refusing_writes: false.into() }
    }

    pub fn state(&self) -> RedisState {
        self.status.borrow().state
    }

    pub async fn wait_until(&self, condition: impl FnMut(&Status) -> bool) {
        let _ = self.status.subscribe().wait_for(condition).await;
    }

    /// Logs each change of the state or of the kind of cause. `Off` is final.
    pub fn set_state(&self, state: RedisState, cause: Option<StoreError>) {
        let get_kind = |cause: &Option<StoreError>| cause.as_ref().map(discriminant);
        let has_changed = self.status.send_if_modified(|status| {
            let differs = status.state != state || get_kind(&status.cause) != get_kind(&cause);
            let has_changed = differs && status.state != RedisState::Off;
            if has_changed {
                (status.state, status.cause) = (state, cause.clone());
            }
            has_changed
        });
        if !has_changed {
            return;
        }
        set_gauge("stampede_redis_up", || (state == RedisState::Up).into());
        match (state, cause) {
            (RedisState::Up, _) => tracing::info!("the Redis tier is up"),
            (RedisState::Down, Some(cause)) => tracing::warn!(%cause, "the Redis tier is down"),
            _ => {}
        }
    }

    pub fn record_reply(&self) {
        self.reply_count.fetch_add(1, Ordering::Relaxed);
    }

    pub fn record_refusal(&self, cause: &StoreError) {
        if !self.is_refusing_writes.swap(true, Ordering::Relaxed) {
            tracing::warn!(%cause, "Redis is not taking entries; each node fills its own memory");
        }
    }

    pub fn record_successful_write(&self) {
        if self.is_refusing_writes.swap(false, Ordering::Relaxed) {
            tracing::info!("Redis is taking entries again");
        }
    }
}
