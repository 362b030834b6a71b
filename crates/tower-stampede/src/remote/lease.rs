//! Holding the lease of a key, and releasing it with a write.

use std::sync::Arc;

use tokio::{runtime::Handle, sync::oneshot};

use super::{
    client::RemoteClient,
    store::{KeyDigest, LEASE_TTL, LeaseOutcome, RecordWrite},
};

/// Runs in the lease's task, so that encoding the record delays no request.
type BuildRelease = Box<dyn FnOnce(&KeyDigest) -> (RecordWrite, LeaseOutcome) + Send>;

/// A lease that a background task renews. Dropping it releases the lease without a write.
pub(crate) struct Lease(oneshot::Sender<BuildRelease>);

impl Lease {
    /// The lease is released early when `cancelled` completes.
    pub(super) fn spawn(
        client: &Arc<RemoteClient>,
        runtime: &Handle,
        key: KeyDigest,
        token: u64,
        cancelled: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let (sender, release) = oneshot::channel();
        client.lease_tasks.spawn_on(hold_lease(Arc::clone(client), key, token, release, cancelled), runtime);
        Self(sender)
    }

    pub fn release(self, build: impl FnOnce(&KeyDigest) -> (RecordWrite, LeaseOutcome) + Send + 'static) {
        let _ = self.0.send(Box::new(build));
    }
}

async fn hold_lease(
    client: Arc<RemoteClient>,
    key: KeyDigest,
    token: u64,
    release: oneshot::Receiver<BuildRelease>,
    cancelled: impl Future<Output = ()>,
) {
    let build = tokio::select! {
        biased;
        build = release => build.ok(),
        () = cancelled => None,
        () = client.shutdown.cancelled() => None,
        () = renew_until_lost(&client, key, token) => return,
    };
    let (write, outcome) = build.map_or((RecordWrite::Keep, LeaseOutcome::Released), |build| build(&key));
    let is_set = matches!(write, RecordWrite::Set(..));
    let Some(connection) = client.connection() else { return };
    let command = connection.session.release_lease(key, token, write, outcome);
    if client.execute_in_background(&connection, command).await.is_some() && is_set {
        client.breaker.record_successful_write();
    }
}

async fn renew_until_lost(client: &RemoteClient, key: KeyDigest, token: u64) {
    loop {
        tokio::time::sleep(LEASE_TTL / 4).await;
        if let Some(connection) = client.connection()
            && client.execute_in_background(&connection, connection.session.renew_lease(key, token)).await
                == Some(false)
        {
            return;
        }
    }
}
