//! Records written by past releases, each with its key. Every later release must read them:
//! add fixtures here, and never modify one.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty, Full};
use tower::{Layer, ServiceExt};

use super::simulated_store::{SimulatedConnection, SimulatedServer};
use crate::{
    Cache, Policy, StampedeLayer, Tags,
    remote::store::{KeyDigest, LeaseOutcome, RecordWrite, Session},
};

pub const RESPONSE: (&str, &str) = (
    "ead974d4cdee56004b6a2c6ae098cce8933f94c35dd4989813cfc262587e5ee9",
    "01984cc30825e56e1fc5210f3f0700b8ecb1828092f40100808ece1c00c096b1020000039ee7f49bbedac4a527eefc8b9ed88ee5\
     fbca01b0ade59b97b6adffed01c8010100010000010106616363657074beaa3d4415a1d31d9c301a84f20e49a55e657461673a22\
     3939306465323631323335353033326262613333376566373934623133363139220a636f6e74656e742d6c656e6774683a360a76\
     6172793a6163636570740a63616368652d636f6e74726f6c3a6d61782d6167653d36300a73746f726564",
);
pub const VALUE: (&str, &str) = (
    "cfdce502d4e4a1f5eaf885868d2033308cabab0e1b433481f19c710f75db39a8",
    "011ab789cd8731e1e134e762230700d88bb2828092f40100808ece1c00c096b1020000018cfdb1aaa889caa184016d6881896fc8\
     43efd0839e6fd8342f449207c3",
);

/// The epoch of the purge log that the records were written under.
const EPOCH: u64 = 7;

fn decode_hex(text: &str) -> Vec<u8> {
    text.as_bytes().chunks(2).map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap()).collect()
}

pub fn decode_fixture((key, record): (&str, &str)) -> (KeyDigest, Vec<u8>) {
    (decode_hex(key).try_into().unwrap(), decode_hex(record))
}

/// Builds a cache whose store holds `records`.
pub async fn build_cache_with_records(records: impl IntoIterator<Item = (KeyDigest, Vec<u8>)>) -> Cache {
    let connection = SimulatedConnection(SimulatedServer::new(1), 0);
    connection.sync_log(Default::default(), Vec::new(), EPOCH).await.unwrap();
    for (key, record) in records {
        connection.acquire_lease(key, 1, Bytes::new()).await.unwrap();
        connection
            .release_lease(key, 1, RecordWrite::Set(record.into(), Duration::from_secs(60)), LeaseOutcome::Released)
            .await
            .unwrap();
    }
    tokio::time::sleep(Duration::from_secs(10)).await;
    // `RESPONSE` was requested with `Accept`, which was not in the key of version 0.1.0.
    connection.build_cache(Cache::builder().ignore_headers(["accept"]), Duration::from_secs(15))
}

pub fn create_policy() -> Policy {
    Policy::ttl(Duration::from_secs(60)).jitter(1.0..=1.0).stale_if_error(Duration::from_secs(5))
}

/// Only the first layer of `cache` has the key of [`RESPONSE`].
pub fn create_layer(cache: &Cache) -> StampedeLayer {
    StampedeLayer::new(cache).policy(create_policy())
}

/// Requests the URL of [`RESPONSE`]. On a miss the origin responds with `body`.
pub async fn get_response(layer: &StampedeLayer, body: &'static str) -> (http::HeaderMap, Bytes) {
    let origin = tower::service_fn(move |_| {
        let head = Response::builder()
            .header("vary", "accept")
            .header("cache-control", "max-age=60")
            .extension(Tags::new(["tag"]));
        std::future::ready(head.body(Full::new(Bytes::from(body))))
    });
    let request =
        Request::get("/a?b").header("host", "shop").header("accept", "*/*").body(Empty::<Bytes>::new()).unwrap();
    let (head, body) = layer.layer(origin).oneshot(request).await.unwrap().into_parts();
    (head.headers, body.collect().await.unwrap().to_bytes())
}

/// Loads the key of [`VALUE`]. If the loader is called, it returns `value`.
pub async fn load_value(cache: &Cache, value: (u32, bool)) -> Arc<(u32, bool)> {
    cache.get_or_load("key", &create_policy(), async move || Ok::<_, Infallible>(value)).await.unwrap()
}
