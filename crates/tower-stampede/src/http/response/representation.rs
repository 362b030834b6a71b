//! The per-thread form of a cached response, with which a hit is rendered without reading the entry.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, StatusCode};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::compression::{CODING_COUNT, ContentCoding};

/// One content coding of a cached response.
pub(super) struct Representation {
    pub status: StatusCode,
    pub template_id: u64,
    pub entry_id: u64,
    pub age: Option<AgeHeader>,
    pub entry_values: SmallVec<HeaderValue, 2>,
    pub body: Bytes,
}

/// The value of `Age`, and when it next changes.
#[derive(Clone, Copy)]
pub(super) struct AgeHeader {
    pub seconds: u64,
    valid_until: Instant,
}

impl AgeHeader {
    pub fn new(age: Duration, now: Instant) -> Self {
        Self { seconds: age.as_secs(), valid_until: now + (Duration::from_secs(age.as_secs() + 1) - age) }
    }

    #[inline]
    pub fn advance_to(&mut self, now: Instant) {
        if now >= self.valid_until {
            *self = Self::new(Duration::from_secs(self.seconds + 1) + (now - self.valid_until), now);
        }
    }
}

/// One thread's representations of an entry. They share no reference count with other threads.
#[derive(Default)]
pub(crate) struct LocalRepresentations {
    identity: Option<Representation>,
    encoded: Option<Box<[Option<Representation>; CODING_COUNT]>>,
}

impl LocalRepresentations {
    #[inline]
    pub(super) fn get_slot(&mut self, coding: Option<ContentCoding>) -> &mut Option<Representation> {
        let encoded = coding.and_then(|coding| self.encoded.get_or_insert_default().get_mut(coding.0));
        encoded.unwrap_or(&mut self.identity)
    }
}
