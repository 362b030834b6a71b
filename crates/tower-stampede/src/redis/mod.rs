//! `RemoteStore` on Redis. No other module uses fred.
//!
//! fred's reconnection is disabled: it replays old commands, cannot leave a frozen server, and
//! resubscribes without notice. After any failure the remote tier opens new clients instead.

mod connection;
pub(crate) mod protocol;
mod session;
pub(crate) mod store;
mod url;
