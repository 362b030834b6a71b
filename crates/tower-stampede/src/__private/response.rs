//! The return type that `#[cached]` gives a handler.

use std::marker::PhantomData;

use axum::response::{IntoResponse, Response};

/// Links the type that a handler's body returns to its [`TypedResponse`]. It is a value, because a type
/// that contains `impl Trait` cannot be named.
pub type OutputType<T> = PhantomData<fn() -> T>;

/// A response, and the return type `T` that its handler declares, from which aide derives the schema.
pub struct TypedResponse<T>(Response, OutputType<T>);

impl<T> TypedResponse<T> {
    #[inline]
    pub fn new(response: Response, output_type: OutputType<T>) -> Self {
        Self(response, output_type)
    }
}

impl<T> IntoResponse for TypedResponse<T> {
    #[inline]
    fn into_response(self) -> Response {
        self.0
    }
}

#[inline]
pub fn convert_output<T: IntoResponse>(output: T, _: OutputType<T>) -> Response {
    output.into_response()
}
