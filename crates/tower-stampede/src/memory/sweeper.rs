//! A background task that releases expired and purged entries which no request reads.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    task::AbortHandle,
    time::{Instant, sleep, timeout_at},
};

/// The pause after a sweep is at least this long, and grows with the number of entries so that
/// sweeping uses under 1% of one core.
const MIN_SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const INTERVAL_PER_ENTRY: Duration = Duration::from_micros(50);

/// When the next sweep is needed. The task sleeps until then, so an idle cache costs nothing.
pub(super) struct SweepSchedule {
    epoch: Instant,
    /// In milliseconds since `epoch`.
    next_sweep: AtomicU64,
    changed: Notify,
    task: Mutex<Option<AbortHandle>>,
}

impl SweepSchedule {
    pub fn new() -> Self {
        Self {
            epoch: Instant::now(),
            next_sweep: AtomicU64::new(u64::MAX),
            changed: Notify::new(),
            task: Mutex::default(),
        }
    }

    /// Requests a sweep no later than `due_at`, and spawns `create_task` if no task is running.
    pub fn schedule_sweep<F: Future<Output = ()> + Send + 'static>(
        &self,
        due_at: Instant,
        create_task: impl FnOnce() -> F,
    ) {
        let millis = due_at.saturating_duration_since(self.epoch).as_millis() as u64 + 1;
        // An overdue sweep may belong to a runtime that has shut down, so it checks the task too.
        let next_sweep = self.next_sweep.load(Ordering::Relaxed);
        if millis >= next_sweep && self.epoch.elapsed() < Duration::from_millis(next_sweep) + MIN_SWEEP_INTERVAL * 12 {
            return;
        }
        self.next_sweep.fetch_min(millis, Ordering::Relaxed);
        self.changed.notify_one();
        let mut task = self.task.lock();
        if task.as_ref().is_none_or(AbortHandle::is_finished)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            *task = Some(runtime.spawn(create_task()).abort_handle());
        }
    }

    /// Waits until a sweep is due, and at least the interval for a store with `entry_count` entries.
    pub async fn wait_until_due(&self, entry_count: u32) {
        sleep(MIN_SWEEP_INTERVAL.max(INTERVAL_PER_ENTRY * entry_count)).await;
        loop {
            match self.next_sweep.load(Ordering::Relaxed) {
                u64::MAX => self.changed.notified().await,
                millis
                    if timeout_at(self.epoch + Duration::from_millis(millis), self.changed.notified())
                        .await
                        .is_err() =>
                {
                    break;
                }
                _ => {}
            }
        }
        self.next_sweep.store(u64::MAX, Ordering::Relaxed);
    }

    pub fn stop_task(&self) {
        self.task.lock().take().inspect(AbortHandle::abort);
    }
}
