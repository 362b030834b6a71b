//! The manual. Start with [`getting_started`].

// A link between pages needs its target in Markdown, even where its label names the module.
#![allow(rustdoc::redundant_explicit_links)]

macro_rules! pages {
    ($($module:ident: $page:literal,)*) => {$(
        #[doc = tower_stampede_macros::__include_manual_page!($page)]
        pub mod $module {}
    )*};
}

pages! {
    annotations: "annotations.md",
    architecture: "architecture.md",
    catalog: "catalog.md",
    getting_started: "getting-started.md",
    headers: "headers.md",
    http: "http.md",
    invalidation: "invalidation.md",
    limits: "limits.md",
    observability: "observability.md",
    origin: "origin.md",
    performance: "performance.md",
    policies: "policies.md",
    privacy: "privacy.md",
    recipes: "recipes.md",
    redis: "redis.md",
    values: "values.md",
}
