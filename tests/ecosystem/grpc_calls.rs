//! tonic's unary calls. The messages, the server and the client are what `tonic-prost-build` would generate.

use std::net::SocketAddr;

use axum::routing::post;
use futures_util::future::join_all;
use http::uri::PathAndQuery;
use prost::Message;
use serde::{Deserialize, Serialize};
use tonic::{Code, Status, client::GrpcService, transport::Channel};
use tonic_prost::ProstCodec;
use tower::{BoxError, ServiceBuilder, util::BoxCloneSyncService};
use tower_stampede::{LoadError, ValueLayer};

use crate::support::*;

const METHOD_PATH: &str = "/shop.Prices/GetPrice";

#[derive(Clone, PartialEq, Message)]
struct PriceRequest {
    #[prost(uint64, tag = "1")]
    id: u64,
}

#[derive(Clone, PartialEq, Message, Deserialize, Serialize)]
struct Price {
    #[prost(uint64, tag = "1")]
    cents: u64,
}

type PriceService = BoxCloneSyncService<PriceRequest, Price, Status>;

fn create_origin(calls: &Counter) -> PriceService {
    let calls = calls.clone();
    PriceService::new(tower::service_fn(move |PriceRequest { id }| {
        calls.increment();
        async move {
            sleep(LATENCY).await;
            if id == 0 { Err(Status::not_found("no product 0")) } else { Ok(Price { cents: id * 100 }) }
        }
    }))
}

fn add_value_layer(cache: &Cache, service: PriceService) -> PriceService {
    let layer = ValueLayer::new(cache, create_minute_policy(), |request: &PriceRequest| Some(request.encode_to_vec()));
    let service = layer.realm(METHOD_PATH).layer(service).map_response(std::sync::Arc::unwrap_or_clone);
    PriceService::new(service.map_err(|error| match error {
        LoadError::Loader(status) => Status::clone(&status),
        error => Status::unavailable(error.to_string()),
    }))
}

fn build_server(service: PriceService) -> Router {
    let method = service.map_request(tonic::Request::into_inner).map_response(tonic::Response::new);
    let handler = async |request: Request| {
        tonic::server::Grpc::new(ProstCodec::<Price, PriceRequest>::default()).unary(method, request).await
    };
    Router::new().route(METHOD_PATH, post(handler))
}

async fn connect_channel(address: SocketAddr) -> Channel {
    Channel::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap()
}

async fn call_get_price<T>(transport: T, request: PriceRequest) -> Result<Price, Status>
where
    T: GrpcService<tonic::body::Body, ResponseBody: http_body::Body<Error: Into<BoxError>> + Send + 'static>,
{
    let mut client = tonic::client::Grpc::new(transport);
    client.ready().await.map_err(|error| Status::from_error(error.into()))?;
    let path = PathAndQuery::from_static(METHOD_PATH);
    client.unary(tonic::Request::new(request), path, ProstCodec::default()).await.map(tonic::Response::into_inner)
}

/// Starts a server for `service`, and returns its client.
async fn serve_over_grpc(service: PriceService) -> PriceService {
    let channel = connect_channel(spawn_server(build_server(service)).await).await;
    PriceService::new(tower::service_fn(move |request| call_get_price(channel.clone(), request)))
}

async fn assert_calls_are_cached(client: PriceService, cache: &Cache, calls: &Counter) {
    let get_cents = async |id| client.clone().oneshot(PriceRequest { id }).await.map(|price| price.cents);
    for cents in join_all((0..20).map(|_| get_cents(7))).await {
        assert_eq!(cents.unwrap(), 700);
    }
    assert_eq!((get_cents(7).await.unwrap(), get_cents(8).await.unwrap(), calls.get()), (700, 800, 2));

    cache.invalidate_key(PriceRequest { id: 7 }.encode_to_vec()).await.unwrap();
    assert_eq!((get_cents(7).await.unwrap(), get_cents(8).await.unwrap(), calls.get()), (700, 800, 3));

    let status = get_cents(0).await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::NotFound, "no product 0"));
}

#[tokio::test]
async fn value_layer_caches_calls_in_the_client() {
    let (cache, calls) = (Cache::new(), Counter::default());
    let client = add_value_layer(&cache, serve_over_grpc(create_origin(&calls)).await);
    assert_calls_are_cached(client, &cache, &calls).await;
}

#[tokio::test]
async fn value_layer_caches_calls_in_the_server() {
    let (cache, calls) = (Cache::new(), Counter::default());
    let client = serve_over_grpc(add_value_layer(&cache, create_origin(&calls))).await;
    assert_calls_are_cached(client, &cache, &calls).await;
}

#[tokio::test]
async fn nodes_share_messages_through_redis() {
    let (redis, calls) = (Redis::start(), Counter::default());
    let client = serve_over_grpc(create_origin(&calls)).await;
    for _ in 0..2 {
        let cache = connect(build_with_long_timeout(&redis)).await;
        let price = add_value_layer(&cache, client.clone()).oneshot(PriceRequest { id: 7 }).await.unwrap();
        assert_eq!((price.cents, calls.get()), (700, 1));
        wait_for_records(&redis, 1).await;
    }
}

#[tokio::test]
async fn http_layer_passes_calls_through_in_the_client_and_the_server() {
    let calls = Counter::default();
    let create_layer = || StampedeLayer::new(&Cache::new()).policy(create_minute_policy());
    let address = spawn_server(build_server(create_origin(&calls)).layer(create_layer())).await;
    let channel = ServiceBuilder::new().layer(create_layer()).service(connect_channel(address).await);
    for id in [7, 7, 8] {
        assert_eq!(call_get_price(channel.clone(), PriceRequest { id }).await.unwrap().cents, id * 100);
    }
    assert_eq!(calls.get(), 3);
    assert_eq!(call_get_price(channel, PriceRequest { id: 0 }).await.unwrap_err().code(), Code::NotFound);
}
