//! A quota, such as a number of concurrent origin calls, that the heartbeat divides among the nodes by demand.

use std::{sync::Arc, time::Duration};

/// The share of a node that has sent no heartbeat for this long goes to the others.
pub(crate) const SHARE_TTL: Duration = Duration::from_secs(10);

pub(crate) struct Quota {
    pub total: usize,
    pub holder: Arc<dyn QuotaHolder>,
}

/// This node's use of the quota.
pub(crate) trait QuotaHolder: Send + Sync {
    /// How much it could use.
    fn demand(&self) -> usize;

    /// How much it may be using until the next [`set_share`](Self::set_share).
    fn held(&self) -> usize;

    fn set_share(&self, share: usize);

    /// No share can be assigned until the store is reachable.
    fn handle_disconnect(&self);
}

/// One node's heartbeat.
#[derive(Clone, Copy)]
pub(crate) struct QuotaReport {
    pub node_id: u64,
    pub total: usize,
    /// 0 gives up the node's share.
    pub demand: usize,
    pub held: usize,
    /// On the store's clock.
    pub now: Duration,
}
