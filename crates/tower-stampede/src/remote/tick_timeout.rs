//! A timeout that counts timer ticks instead of elapsed time.
//!
//! On an overloaded runtime a reply can stay unread for a long time. The ticks are then late too, so
//! the delay is not attributed to the store.

use std::{pin::Pin, time::Duration};

pub(super) struct TickTimeout {
    pub tick: Duration,
    pub remaining_ticks: u32,
}

impl TickTimeout {
    /// Returns `None` if all ticks pass before `future` completes.
    pub async fn wait<F: Future>(&mut self, mut future: Pin<&mut F>) -> Option<F::Output> {
        while self.remaining_ticks > 0 {
            if let Some(output) = self.wait_one_tick(future.as_mut()).await {
                return Some(output);
            }
        }
        None
    }

    pub async fn wait_one_tick<F: Future>(&mut self, future: Pin<&mut F>) -> Option<F::Output> {
        tokio::time::timeout(self.tick, future).await.inspect_err(|_| self.remaining_ticks -= 1).ok()
    }
}
