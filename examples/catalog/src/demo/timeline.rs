//! Request count, query count and p99 latency for each of the last 60 seconds.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use hdrhistogram::Histogram;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use crate::shop::Db;

const SAMPLE_COUNT: usize = 60;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Sample {
    requests: u64,
    db_queries: u64,
    p99_ms: f64,
}

pub struct Timeline {
    latencies_us: Mutex<Histogram<u32>>,
    samples: Mutex<VecDeque<Sample>>,
}

impl Timeline {
    pub fn start(db: Db) -> Arc<Self> {
        let latencies_us = Histogram::new_with_max(60_000_000, 2).expect("the bounds are valid");
        let timeline = Arc::new(Self {
            latencies_us: latencies_us.into(),
            samples: Mutex::new([Sample::default(); SAMPLE_COUNT].into()),
        });
        tokio::spawn(Arc::clone(&timeline).run_sampler(db));
        timeline
    }

    pub fn samples(&self) -> VecDeque<Sample> {
        self.samples.lock().clone()
    }

    async fn run_sampler(self: Arc<Self>, db: Db) {
        let (mut interval, mut query_count) = (tokio::time::interval(Duration::from_secs(1)), 0);
        loop {
            interval.tick().await;
            let (mut latencies_us, mut samples) = (self.latencies_us.lock(), self.samples.lock());
            let previous_count = std::mem::replace(&mut query_count, db.query_count());
            samples.pop_front();
            samples.push_back(Sample {
                requests: latencies_us.len(),
                db_queries: query_count - previous_count,
                p99_ms: latencies_us.value_at_quantile(0.99) as f64 / 1e3,
            });
            latencies_us.reset();
        }
    }
}

pub async fn record_latency(State(timeline): State<Arc<Timeline>>, request: Request, next: Next) -> Response {
    let started_at = Instant::now();
    let response = next.run(request).await;
    timeline.latencies_us.lock().saturating_record(started_at.elapsed().as_micros() as u64);
    response
}
