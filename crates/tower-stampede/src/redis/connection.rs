//! One fred client, and the mapping of its errors.

use std::time::Duration;

use fred::prelude::{Client, ClientLike, Config, ConnectionConfig, PerformanceConfig, TcpConfig};
use futures_util::FutureExt;
use tokio_util::task::AbortOnDropHandle;

use crate::remote::store::StoreError;

/// Capacity for unread notifications. Beyond it they count as lost, and the log is read instead.
const NOTIFICATION_BUFFER: usize = 4096;

/// Short enough that a frozen cluster seed leaves time to try the next one.
const CONNECT_STEP_TIMEOUT: Duration = Duration::from_secs(1);

/// A client whose sockets close on drop, even if the server is frozen.
pub(super) struct Connection {
    pub client: Client,
    _task: AbortOnDropHandle<Result<(), fred::error::Error>>,
}

impl Connection {
    pub async fn open(config: Config) -> Result<Self, StoreError> {
        let performance = PerformanceConfig { broadcast_channel_capacity: NOTIFICATION_BUFFER, ..Default::default() };
        let connection = ConnectionConfig {
            connection_timeout: CONNECT_STEP_TIMEOUT,
            internal_command_timeout: CONNECT_STEP_TIMEOUT,
            // Following a cluster's redirection counts as an attempt.
            max_command_attempts: 3,
            tcp: TcpConfig { nodelay: Some(true), ..Default::default() },
            ..Default::default()
        };
        let client = Client::new(config, Some(performance), Some(connection), None);
        // Polled once before the attempt starts, so that it cannot miss the result.
        let mut connected = std::pin::pin!(client.wait_for_connect());
        let _ = connected.as_mut().now_or_never();
        let task = AbortOnDropHandle::new(client.connect());
        connected.await?;
        Ok(Self { client: client.clone(), _task: task })
    }
}

impl From<fred::error::Error> for StoreError {
    fn from(error: fred::error::Error) -> Self {
        let details = error.details();
        // fred gives most replies of the server the same kind as its own errors.
        let code = details.split(' ').next().unwrap_or_default();
        match code {
            "WRONGPASS" | "NOAUTH" => Self::Authentication,
            _ if *error.kind() == fred::error::ErrorKind::Auth => Self::Authentication,
            "OOM" | "WRONGTYPE" | "NOSCRIPT" | "NOPERM" | "ERR" | "TRYAGAIN" => Self::Refused(details.to_owned()),
            _ => Self::Unreachable(error.to_string()),
        }
    }
}
