//! Serving a layered service with `axum::serve`, which accepts only axum's body type.

use axum::{
    ServiceExt,
    body::Body,
    extract::{Request, connect_info::IntoMakeServiceWithConnectInfo},
    response::{IntoResponse, Response},
    routing::IntoMakeService,
};
use tower::{Service, util::MapResponse};

use super::{body::ResponseBody, service::Stampede};

type AxumService<S> = MapResponse<Stampede<S>, fn(http::Response<ResponseBody<Body>>) -> Response>;

impl<S> Stampede<S>
where
    S: Service<Request, Response = Response, Future: Send, Error: Send> + Clone + Send + 'static,
{
    /// As `Router::into_make_service`, for a layer around a whole router. Hits then skip routing.
    ///
    /// ```no_run
    /// # use tower::Layer;
    /// # use tower_stampede::{Cache, Policy, StampedeLayer};
    /// # async fn serve(listener: tokio::net::TcpListener, router: axum::Router) -> std::io::Result<()> {
    /// let layer = StampedeLayer::new(&Cache::new()).policy(Policy::from_headers());
    /// axum::serve(listener, layer.layer(router).into_make_service()).await
    /// # }
    /// ```
    pub fn into_make_service(self) -> IntoMakeService<AxumService<S>> {
        self.into_axum_service().into_make_service()
    }

    /// As `Router::into_make_service_with_connect_info`.
    pub fn into_make_service_with_connect_info<C>(self) -> IntoMakeServiceWithConnectInfo<AxumService<S>, C> {
        self.into_axum_service().into_make_service_with_connect_info()
    }

    fn into_axum_service(self) -> AxumService<S> {
        MapResponse::new(self, IntoResponse::into_response)
    }
}
