//! The `#[cached]` attribute. Use it through `tower-stampede`, which re-exports it.

#![forbid(unsafe_code)]

mod arguments;
mod expand;
mod manual;
mod settings;

use proc_macro::TokenStream;
use quote::ToTokens;

/// Caches the response of an async axum handler. It needs a `StampedeLayer` anywhere above it.
///
/// Middleware and extractors run on every request; only the function's body is skipped on a hit.
/// The key is the handler, the method, the host, the full path, the query and the route. axum's
/// `Path`, `Query` and `State` need no mark. Every other argument needs one:
///
/// - `#[key]`: the response depends on it, so it joins the key. It must be `Hash + Serialize`.
/// - `#[key(EXPR, ...)]`: the response depends only on these expressions, such as `headers.get("x-tenant")`.
/// - `#[guard]`: it decides access, or is a resource, and does not change the response.
///
/// | Setting | Meaning |
/// |---|---|
/// | `ttl = "10m"`, `forever`, `from_headers` or `policy = EXPR` | The policy. One is required. |
/// | `stale_while_revalidate`, `stale_if_error`, `soft_timeout`, `not_found_ttl` | Durations, as for `ttl`. |
/// | `jitter = 0.8..=1.2`, `early_refresh = 2.0` | As on `Policy`. |
/// | `public`, `per_user`, `compress`, `heuristic_freshness`, `request_directives` | As on `Policy`. |
/// | `tags = ["product:{id}"]` | Format strings over the arguments that are not guards. |
/// | `methods = [GET, POST]` | The methods to cache. The default is GET, which includes HEAD. |
/// | `uncached = NAME` | Also defines the function as written, without the cache, as `NAME`. Unit tests can call it. |
#[proc_macro_attribute]
pub fn cached(settings: TokenStream, item: TokenStream) -> TokenStream {
    let mut function = syn::parse_macro_input!(item as syn::ItemFn);
    match expand::expand_handler(settings.into(), function.clone()) {
        Ok(expanded) => expanded.into(),
        // The function stays, so that its uses add no errors of their own.
        Err(error) => {
            arguments::remove_marks(&mut function);
            [error.into_compile_error(), function.into_token_stream()]
                .into_iter()
                .collect::<proc_macro2::TokenStream>()
                .into()
        }
    }
}

/// Expands to a page of the manual, with its links rewritten for rustdoc. It is not public API.
#[doc(hidden)]
#[proc_macro]
pub fn __include_manual_page(page: TokenStream) -> TokenStream {
    let page = syn::parse_macro_input!(page as syn::LitStr);
    manual::read_page(&page).map_or_else(syn::Error::into_compile_error, |text| text.to_token_stream()).into()
}
