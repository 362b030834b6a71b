//! Generates the handler that replaces the annotated one.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::{
    Attribute, Error, Ident, ItemFn, Result, ReturnType, Type, parse_quote, spanned::Spanned, visit_mut::VisitMut,
};

use crate::{
    arguments::{self, Argument, Mark},
    settings::{PolicySource, Settings},
};

pub fn expand_handler(tokens: TokenStream, mut function: ItemFn) -> Result<TokenStream> {
    if function.sig.asyncness.is_none() {
        return Err(Error::new_spanned(function.sig.fn_token, "`#[cached]` goes on an `async fn`"));
    }
    let settings = Settings::parse(tokens.clone())?;
    let arguments = arguments::parse_arguments(&function)?;

    let (first, rest): (Vec<_>, _) =
        function.attrs.drain(..).partition(|attribute| must_expand_first(attribute, &arguments));
    function.attrs = rest;
    if !first.is_empty() {
        return Ok(quote!(#(#first)* #[::tower_stampede::cached(#tokens)] #function));
    }

    let guards = || arguments.iter().filter(|argument| argument.is_guard());
    let (guard_names, guard_types): (Vec<_>, Vec<_>) = guards().map(|guard| (&guard.name, &guard.ty)).unzip();
    let guard_types = quote!((#(#guard_types,)*));
    let inputs = generate_inputs(&arguments, &guard_types);
    let lookup = generate_lookup(&settings, &arguments, &generate_guard_use(&settings, &arguments, &function));
    let output = get_output_type(&function);
    let body = generate_body(&function, &arguments);
    let uncached = settings.uncached.as_ref().map(|name| generate_uncached(&function, name));
    let ItemFn { attrs, vis, sig, .. } = &function;
    let (name, generics, where_clause) = (&sig.ident, &sig.generics, &sig.generics.where_clause);
    Ok(quote_spanned! {Span::mixed_site()=>
        #(#attrs)*
        #vis async fn #name #generics(#(#inputs),*) -> ::tower_stampede::__private::TypedResponse<#output> #where_clause {
            let output_type = ::core::marker::PhantomData;
            let continuation = match #lookup {
                ::core::result::Result::Ok(hit) => return ::tower_stampede::__private::TypedResponse::new(hit, output_type),
                ::core::result::Result::Err(continuation) => continuation,
            };
            let response = context.call_body(continuation, (#(#guard_names,)*), move |(#(#guard_names,)*): #guard_types| async move { #body }).await;
            ::tower_stampede::__private::TypedResponse::new(response, output_type)
        }

        #uncached
    })
}

/// A copy of the function as the user wrote it. The handler cannot call it instead of repeating the body,
/// because the macro cannot tell whether the call needs `Self::`.
fn generate_uncached(function: &ItemFn, name: &Ident) -> TokenStream {
    let documentation = format!("The handler `{}` without the cache.", function.sig.ident);
    let mut copy = function.clone();
    arguments::remove_marks(&mut copy);
    copy.sig.ident = name.clone();
    copy.attrs.retain(|attribute| ["allow", "expect"].iter().any(|level| attribute.path().is_ident(level)));
    // It may be used only in tests, and an argument may be there only for the key or a tag.
    quote!(#[doc = #documentation] #[allow(dead_code, unused_variables)] #copy)
}

fn get_output_type(function: &ItemFn) -> Type {
    match &function.sig.output {
        ReturnType::Default => parse_quote!(()),
        ReturnType::Type(_, ty) => (**ty).clone(),
    }
}

/// Whether an attribute has to see the signature as the user wrote it. `path` is utoipa's. `debug_handler`
/// also calls the function, so it must wait if this macro is about to add an argument.
fn must_expand_first(attribute: &Attribute, arguments: &[Argument]) -> bool {
    let name = attribute.path().segments.last().map(|segment| &segment.ident);
    name.is_some_and(|name| {
        name == "instrument" || name == "path" || (name == "debug_handler" && !arguments.is_empty())
    })
}

fn generate_inputs(arguments: &[Argument], guard_types: &TokenStream) -> Vec<TokenStream> {
    let last = |pattern: TokenStream, ty: TokenStream| {
        quote_spanned! {Span::mixed_site()=>
            ::tower_stampede::__private::Last(#pattern, context): ::tower_stampede::__private::Last<#ty, #guard_types>
        }
    };
    if arguments.is_empty() {
        return vec![last(quote!(()), quote!(()))];
    }
    let input = |(index, Argument { name, ty, .. }): (usize, &Argument)| match index {
        _ if index == arguments.len() - 1 => last(quote!(#name), quote!(#ty)),
        0 => quote!(::tower_stampede::__private::First(#name): ::tower_stampede::__private::First<#ty>),
        _ => quote!(#name: #ty),
    };
    arguments.iter().enumerate().map(input).collect()
}

/// Under an anonymous policy, a guard with raw headers that the body reads does not compile.
fn generate_guard_use(settings: &Settings, arguments: &[Argument], function: &ItemFn) -> TokenStream {
    let read_guards = arguments.iter().filter(|argument| argument.is_guard() && argument.is_read_by(function));
    let check_guard = |guard: &Argument| {
        let (ty, span) = (&guard.ty, Span::mixed_site().located_at(guard.ty.span()));
        let class = if guard.has_raw_type_name() {
            quote_spanned!(span=> ::tower_stampede::__private::RawGuard)
        } else {
            quote_spanned!(span=> ::tower_stampede::__private::GuardProbe::<#ty>(::core::marker::PhantomData).classify_guard())
        };
        if settings.is_anonymous {
            quote_spanned!(span=> ::tower_stampede::__private::require_readable(#class))
        } else {
            quote!(#class.is_raw())
        }
    };
    let checks: Vec<_> = read_guards.map(check_guard).collect();
    let reads_any = !checks.is_empty();
    quote! {{
        #[allow(unused_imports)]
        use ::tower_stampede::__private::ClassifyOtherGuard as _;
        ::tower_stampede::__private::GuardUse { reads_any: #reads_any, reads_raw: false #(| #checks)* }
    }}
}

fn generate_lookup(settings: &Settings, arguments: &[Argument], guard_use: &TokenStream) -> TokenStream {
    let visible = || arguments.iter().filter(|argument| !argument.is_guard());
    let bindings = visible().map(|argument| {
        let (pattern, name) = (argument.borrowing_pattern(), &argument.name);
        quote!(#[allow(unused_variables)] let #pattern = &#name;)
    });
    let key_parts = visible().map(|Argument { mark, name, ty, .. }| {
        let span = Span::mixed_site().located_at(ty.span());
        let add_expression = |expression: &syn::Expr| {
            let span = Span::mixed_site().located_at(expression.span());
            quote_spanned!(span=> key.add_expression(&(#expression))?;)
        };
        match mark {
            Mark::Key => quote_spanned!(span=> key.add_key(&#name)?;),
            Mark::KeyExpressions(expressions) => expressions.iter().map(add_expression).collect(),
            Mark::None | Mark::Guard => quote_spanned!(span=> key.add_unmarked(&#name);),
        }
    });
    let policy = match &settings.policy {
        PolicySource::Expression(expression) => quote!(&#expression),
        PolicySource::Static(policy) => quote! {{
            static POLICY: ::std::sync::LazyLock<::tower_stampede::Policy> = ::std::sync::LazyLock::new(|| #policy);
            &*POLICY
        }},
    };
    let Settings { tags, methods, .. } = settings;
    quote_spanned! {Span::mixed_site()=> {
        #(#bindings)*
        let site = {
            static SITE: ::tower_stampede::__private::CallSite = ::tower_stampede::__private::CallSite {
                methods: &[#(::tower_stampede::__private::Method::#methods),*],
                error_logged: ::std::sync::Once::new(),
            };
            &SITE
        };
        let policy: &::tower_stampede::Policy = #policy;
        // A closure's type is named after the function around it, generic arguments included.
        let name = ::core::any::type_name_of_val(&|| ());
        #[allow(unused_variables, clippy::useless_format)]
        let found = context.look_up(
            site,
            name,
            policy,
            #guard_use,
            |key| {
                #(#key_parts)*
                ::core::option::Option::Some(())
            },
            || ::std::vec![#(::std::format!(#tags)),*],
        );
        found
    }}
}

/// The user's body, with its arguments bound as written and its return type kept for `?`.
fn generate_body(function: &ItemFn, arguments: &[Argument]) -> TokenStream {
    struct ImplTraitEraser;
    impl VisitMut for ImplTraitEraser {
        fn visit_type_mut(&mut self, ty: &mut Type) {
            match ty {
                Type::ImplTrait(_) => *ty = parse_quote!(_),
                _ => syn::visit_mut::visit_type_mut(self, ty),
            }
        }
    }
    let mut output = get_output_type(function);
    ImplTraitEraser.visit_type_mut(&mut output);
    // Each value is moved in first, so that one bound to `_` lives as long as the body runs. A name
    // may be there for a tag alone.
    let bindings = arguments.iter().map(|Argument { name, attributes, pattern, .. }| {
        quote! {
            #[allow(unused_mut)]
            let mut #name = #name;
            #(#attributes)*
            #[allow(unused_variables)]
            let #pattern = #name;
        }
    });
    let statements = &function.block.stmts;
    quote_spanned! {Span::mixed_site()=>
        let output = async move {
            #(#bindings)*
            #[allow(unreachable_code, clippy::diverging_sub_expression, clippy::empty_loop)]
            if false {
                let expected: #output = loop {};
                return expected;
            }
            #(#statements)*
        };
        ::tower_stampede::__private::convert_output(output.await, output_type)
    }
}
