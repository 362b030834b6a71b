//! A concurrency limit that follows the origin's latency, in the manner of TCP Vegas.
//!
//! Calls are measured in rounds. A round includes only calls that were admitted under its limit, so
//! each decision sees the effect of the previous one. The limit grows while calls queue and latency
//! stays near its baseline, and shrinks when latency has doubled.

use std::time::Duration;

const INITIAL_LIMIT: usize = 32;
const MIN_LIMIT: usize = 4;
const MAX_LIMIT: usize = 1 << 17;

/// Added to each latency, so that scheduling noise on a fast origin does not count as congestion.
const LATENCY_SLACK: Duration = Duration::from_millis(5);

/// Ratios of a round's latency to the baseline.
const UNLOADED_RATIO: f64 = 1.25;
const CONGESTED_RATIO: f64 = 2.0;

/// Two rounds whose latencies are within this ratio have the same latency.
const PLATEAU_RATIO: f64 = 1.1;

const MIN_GROWTH: f64 = 1.25;
const MAX_GROWTH: f64 = 2.5;

/// From the origin's estimated capacity up to this multiple of it, the limit grows by `MIN_GROWTH`.
const SLOW_GROWTH_RANGE: usize = 3;

/// The first congestion, and one in this many after it, divides the limit by `PROBE_DIVISOR` instead
/// of 2. That empties the origin's queue, which corrects a baseline that was measured under load.
const BASELINE_PROBE_INTERVAL: u32 = 16;
const PROBE_DIVISOR: usize = 8;

/// The baseline rises to the lowest latency of a congestion that has lasted this many rounds at
/// `MIN_LIMIT`. Other routes and nodes may share the origin. If one round sufficed, each would adopt
/// the others' queueing delay as its baseline, and the limits would grow without bound.
const REBASELINE_ROUND_COUNT: u32 = 4;

/// This many consecutive unloaded rounds discard the estimate of the origin's capacity.
const SATURATION_EXPIRY_ROUND_COUNT: u32 = 32;

/// Latencies are logarithms of seconds, so their mean is robust against a few slow calls.
#[derive(Default)]
struct Round {
    id: u32,
    sample_count: usize,
    latency_sum: f64,
    latency_square_sum: f64,
    peak_in_flight: usize,
    has_queued: bool,
}

/// The result of a round.
#[derive(Clone, Copy)]
struct Measurement {
    concurrency: usize,
    latency: f64,
    /// The standard error of `latency`. Comparisons allow for it, so that variance is not taken for congestion.
    error: f64,
}

impl Measurement {
    fn from_round(round: &Round) -> Self {
        let count = round.sample_count as f64;
        let latency = round.latency_sum / count;
        let error = ((round.latency_square_sum / count - latency * latency).max(0.0) / count).sqrt();
        Self { concurrency: round.peak_in_flight, latency, error }
    }

    fn lower_bound(self) -> f64 {
        self.latency - self.error
    }

    /// The margin is wide because the baseline is the minimum of this bound over many rounds.
    fn upper_bound(self) -> f64 {
        self.latency + 3.0 * self.error
    }
}

/// Consecutive congested rounds.
struct Congestion {
    initial_limit: usize,
    first_round: Measurement,
    /// The earliest round since which the latency has not changed.
    plateau_start: Measurement,
    lowest_latency: f64,
    min_limit_round_count: u32,
}

impl Congestion {
    fn new(initial_limit: usize, first_round: Measurement) -> Self {
        let lowest_latency = first_round.upper_bound();
        Self { initial_limit, first_round, plateau_start: first_round, lowest_latency, min_limit_round_count: 0 }
    }

    /// Returns whether the latency has stayed the same at a much lower concurrency, or at the lowest.
    fn record_round(&mut self, round: Measurement) -> bool {
        self.lowest_latency = self.lowest_latency.min(round.upper_bound());
        self.min_limit_round_count += u32::from(round.concurrency <= MIN_LIMIT);
        let start = self.plateau_start;
        if (round.latency - start.latency).abs() > PLATEAU_RATIO.ln() + round.error + start.error {
            self.plateau_start = round;
            return false;
        }
        round.concurrency * PROBE_DIVISOR <= start.concurrency || self.min_limit_round_count >= REBASELINE_ROUND_COUNT
    }
}

pub(super) struct AdaptiveLimit {
    limit: usize,
    round: Round,
    baseline: f64,
    previous_latency: f64,
    growth: f64,
    congestion: Option<Congestion>,
    /// The first round of the last congestion that load caused.
    saturation: Option<Measurement>,
    /// Congestions since the baseline last rose.
    congestion_count: u32,
    unloaded_round_count: u32,
}

impl AdaptiveLimit {
    pub fn new() -> Self {
        Self {
            limit: INITIAL_LIMIT,
            round: Round::default(),
            baseline: f64::INFINITY,
            previous_latency: f64::INFINITY,
            growth: MAX_GROWTH,
            congestion: None,
            saturation: None,
            congestion_count: 0,
            unloaded_round_count: 0,
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Whether the origin is not known to be saturated, so that a queue may exist only because the limit is too low.
    pub fn is_ramping_up(&self) -> bool {
        self.saturation.is_none() || self.unloaded_round_count >= 3
    }

    /// Returns the id of the round that the admitted call belongs to.
    pub fn record_admission(&mut self, in_flight: usize, queue_length: usize) -> u32 {
        self.round.peak_in_flight = self.round.peak_in_flight.max(in_flight);
        self.round.has_queued |= queue_length > 0 || in_flight >= self.limit;
        self.round.id
    }

    pub fn record_latency(&mut self, round_id: u32, latency: Duration) {
        let round = &mut self.round;
        if round_id != round.id {
            return;
        }
        let latency = (latency + LATENCY_SLACK).as_secs_f64().ln();
        round.sample_count += 1;
        round.latency_sum += latency;
        round.latency_square_sum += latency * latency;
        if round.sample_count >= (round.peak_in_flight / 2).max(8) {
            let next = Round { id: round.id.wrapping_add(1), ..Round::default() };
            let finished = std::mem::replace(round, next);
            self.adjust_limit(Measurement::from_round(&finished), finished.has_queued);
        }
    }

    fn adjust_limit(&mut self, round: Measurement, has_queued: bool) {
        self.baseline = self.baseline.min(round.upper_bound());
        let ratio = (round.lower_bound() - self.baseline).exp();
        let is_unloaded = ratio < UNLOADED_RATIO;
        self.unloaded_round_count = if is_unloaded { self.unloaded_round_count.saturating_add(1) } else { 0 };
        if ratio > CONGESTED_RATIO {
            self.handle_congestion(round);
        } else {
            if let Some(congestion) = self.congestion.take() {
                self.saturation = Some(congestion.first_round);
            } else if self.unloaded_round_count >= SATURATION_EXPIRY_ROUND_COUNT {
                (self.saturation, self.congestion_count) = (None, 0);
            }
            if has_queued {
                self.grow_limit(round, is_unloaded);
            }
        }
        self.previous_latency = round.latency;
    }

    /// By Little's law, the concurrency that gives the saturated origin's throughput at the baseline latency.
    fn estimate_capacity(&self) -> Option<usize> {
        self.saturation.map(|round| (round.concurrency as f64 * (self.baseline - round.latency).exp()) as usize)
    }

    fn multiply_limit(&self, factor: f64) -> usize {
        MAX_LIMIT.min((self.limit as f64 * factor).ceil() as usize)
    }

    fn grow_limit(&mut self, round: Measurement, is_unloaded: bool) {
        let capacity = self.estimate_capacity();
        if let Some(capacity) = capacity.filter(|&capacity| capacity > self.multiply_limit(MIN_GROWTH)) {
            self.limit = capacity.min(self.multiply_limit(MAX_GROWTH));
            return;
        }
        let is_near_capacity = capacity.is_some_and(|it| self.limit < it.max(MIN_LIMIT) * SLOW_GROWTH_RANGE);
        // Whether the previous growth left the latency unchanged.
        let is_flat = round.lower_bound() - self.previous_latency < self.growth.ln() / 3.0;
        self.growth = match (is_near_capacity, is_unloaded, is_flat) {
            (true, ..) | (false, false, false) => MIN_GROWTH,
            (false, true, _) => MAX_GROWTH,
            (false, false, true) => MAX_GROWTH.min(self.growth * self.growth),
        };
        self.limit = self.multiply_limit(self.growth);
    }

    fn handle_congestion(&mut self, round: Measurement) {
        self.growth = MIN_GROWTH;
        let Some(mut congestion) = self.congestion.take() else {
            self.congestion = Some(Congestion::new(self.limit, round));
            let is_probe = self.congestion_count.is_multiple_of(BASELINE_PROBE_INTERVAL);
            self.congestion_count = self.congestion_count.wrapping_add(1);
            return self.shrink_limit(round, if is_probe { PROBE_DIVISOR } else { 2 });
        };
        // On an origin that has been saturated, a constant latency may be the load of its other clients.
        let is_independent_of_load = congestion.record_round(round) && self.saturation.is_none();
        if is_independent_of_load {
            self.limit = congestion.initial_limit;
        } else if congestion.min_limit_round_count >= REBASELINE_ROUND_COUNT {
            self.saturation = Some(congestion.first_round);
        } else {
            self.congestion = Some(congestion);
            return self.shrink_limit(round, 4);
        }
        // The origin itself has become slower.
        (self.baseline, self.congestion_count) = (congestion.lowest_latency, 0);
    }

    fn shrink_limit(&mut self, round: Measurement, divisor: usize) {
        self.limit = MIN_LIMIT.max(self.limit.min(round.concurrency) / divisor);
    }
}
