//! Configuration and invalidation errors.

/// An invalid setting. The message names the setting and never contains a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid `{setting}`: {message}")]
pub struct ConfigError {
    setting: &'static str,
    message: String,
}

impl ConfigError {
    pub(crate) fn new(setting: &'static str, message: impl Into<String>) -> Self {
        Self { setting, message: message.into() }
    }

    /// The name of the invalid setting, such as `"jitter"`.
    pub fn setting(&self) -> &'static str {
        self.setting
    }
}

/// An invalidation that did not reach every node.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PurgeError {
    /// Redis did not confirm the purge. It applies on this node, and is sent when Redis is reachable.
    #[error("the purge applies on this node only until Redis is reachable: {cause}")]
    #[non_exhaustive]
    Unconfirmed {
        /// The Redis error.
        cause: String,
    },
    /// The argument of [`Cache::invalidate_path`](crate::Cache::invalidate_path) is not a path.
    /// Nothing was purged.
    #[error("a path to invalidate starts with `/` and has no host, query or fragment")]
    NotAPath,
}
