//! A loader's result.

use std::time::Duration;

use crate::model::tag::TagId;

/// A loaded value with its own tags and lifetime, for
/// [`Cache::get_or_load_with`](crate::Cache::get_or_load_with).
#[derive(Debug)]
#[must_use]
pub struct Loaded<T> {
    pub(super) value: T,
    pub(super) tags: Vec<TagId>,
    pub(super) max_ttl: Option<Duration>,
    pub(super) no_store: bool,
}

impl<T> Loaded<T> {
    /// The value, cached according to its policy.
    pub fn new(value: T) -> Self {
        Self { value, tags: Vec::new(), max_ttl: None, no_store: false }
    }

    /// Adds a tag. May be repeated.
    pub fn tag(mut self, tag: impl AsRef<str>) -> Self {
        self.tags.push(TagId::from_name(tag.as_ref()));
        self
    }

    /// Keeps the value fresh for at most `ttl`, if that is less than the policy allows.
    pub fn max_ttl(self, ttl: Duration) -> Self {
        Self { max_ttl: Some(ttl), ..self }
    }

    /// Gives the value to the callers that waited for it, and to no later one. If some of them are on
    /// other nodes, it passes through Redis, which holds it for a second.
    pub fn no_store(self) -> Self {
        Self { no_store: true, ..self }
    }
}
