//! Makes aide describe an annotated handler by the types that the user wrote.

use aide::{
    OperationInput, OperationOutput,
    generate::GenContext,
    openapi::{Operation, Response},
};

use super::{
    extract::{First, Last},
    response::TypedResponse,
};

type InferredResponses = Vec<(Option<u16>, Response)>;

impl<T: OperationInput> OperationInput for First<T> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        T::operation_input(context, operation);
    }

    fn inferred_early_responses(context: &mut GenContext, operation: &mut Operation) -> InferredResponses {
        T::inferred_early_responses(context, operation)
    }
}

/// The guards in `G` are also arguments of the handler, so aide has already described them.
impl<T: OperationInput, G> OperationInput for Last<T, G> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        T::operation_input(context, operation);
    }

    fn inferred_early_responses(context: &mut GenContext, operation: &mut Operation) -> InferredResponses {
        T::inferred_early_responses(context, operation)
    }
}

impl<T: OperationOutput> OperationOutput for TypedResponse<T> {
    type Inner = T::Inner;

    fn operation_response(context: &mut GenContext, operation: &mut Operation) -> Option<Response> {
        T::operation_response(context, operation)
    }

    fn inferred_responses(context: &mut GenContext, operation: &mut Operation) -> InferredResponses {
        T::inferred_responses(context, operation)
    }
}
