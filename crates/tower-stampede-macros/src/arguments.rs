//! The handler's arguments and their marks.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{
    Attribute, Error, Expr, FnArg, Ident, ItemFn, Meta, Pat, Result, Token, Type, punctuated::Punctuated,
    spanned::Spanned, visit_mut::VisitMut,
};

pub enum Mark {
    None,
    Key,
    /// `#[key(EXPR, ...)]`
    KeyExpressions(Vec<Expr>),
    Guard,
}

pub struct Argument {
    pub mark: Mark,
    /// Holds the whole value, which the user's pattern may destructure.
    pub name: Ident,
    pub attributes: Vec<Attribute>,
    pub pattern: Pat,
    pub ty: Type,
}

pub fn parse_arguments(function: &ItemFn) -> Result<Vec<Argument>> {
    let parse_one = |(index, input): (usize, &FnArg)| {
        let FnArg::Typed(typed) = input else {
            return Err(Error::new_spanned(input, "a handler takes no `self`"));
        };
        if let Some(condition) = typed.attrs.iter().find(|attribute| attribute.path().is_ident("cfg")) {
            return Err(Error::new_spanned(
                condition,
                "`#[cached]` cannot leave out an argument: put `cfg` on the handler",
            ));
        }
        let (marks, attributes): (Vec<_>, _) = typed.attrs.iter().cloned().partition(is_mark);
        let mark = match &marks[..] {
            [] => Mark::None,
            [mark] if mark.path().is_ident("guard") => mark.meta.require_path_only().map(|_| Mark::Guard)?,
            [Attribute { meta: Meta::Path(_), .. }] => Mark::Key,
            [mark] => {
                let expressions = mark.parse_args_with(Punctuated::<Expr, Token![,]>::parse_terminated)?;
                if expressions.is_empty() {
                    return Err(Error::new_spanned(mark, "`#[key(...)]` needs at least one expression"));
                }
                Mark::KeyExpressions(expressions.into_iter().collect())
            }
            [_, second, ..] => {
                return Err(Error::new_spanned(second, "an argument takes one mark: `#[key]` or `#[guard]`"));
            }
        };
        let name = Ident::new(&format!("argument_{index}"), Span::mixed_site().located_at(typed.ty.span()));
        Ok(Argument { mark, name, attributes, pattern: (*typed.pat).clone(), ty: (*typed.ty).clone() })
    };
    function.sig.inputs.iter().enumerate().map(parse_one).collect()
}

pub fn remove_marks(function: &mut ItemFn) {
    for input in &mut function.sig.inputs {
        if let FnArg::Typed(typed) = input {
            typed.attrs.retain(|attribute| !is_mark(attribute));
        }
    }
}

fn is_mark(attribute: &Attribute) -> bool {
    attribute.path().is_ident("key") || attribute.path().is_ident("guard")
}

/// Whether `name` occurs in `tokens`, as an identifier or as an argument of a format string.
fn contains_name(tokens: TokenStream, is_name: &dyn Fn(&str) -> bool) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => is_name(ident.to_string().trim_prefix("r#")),
        TokenTree::Group(group) => contains_name(group.stream(), is_name),
        TokenTree::Literal(literal) => {
            literal.to_string().split('{').skip(1).filter_map(|rest| rest.split(['}', ':']).next()).any(is_name)
        }
        TokenTree::Punct(_) => false,
    })
}

impl Argument {
    pub fn is_guard(&self) -> bool {
        matches!(self.mark, Mark::Guard)
    }

    /// Whether the body of `function` mentions a variable that this argument's pattern binds.
    pub fn is_read_by(&self, function: &ItemFn) -> bool {
        struct BindingCollector(Vec<String>);
        impl VisitMut for BindingCollector {
            fn visit_pat_ident_mut(&mut self, binding: &mut syn::PatIdent) {
                self.0.push(binding.ident.to_string().trim_prefix("r#").to_owned());
                syn::visit_mut::visit_pat_ident_mut(self, binding);
            }
        }
        let mut bindings = BindingCollector(Vec::new());
        bindings.visit_pat_mut(&mut self.pattern.clone());
        contains_name(function.block.to_token_stream(), &|name| bindings.0.iter().any(|binding| binding == name))
    }

    /// Recognizes by name the extractors of any release or feature of axum-extra, whose types are unknown here.
    pub fn has_raw_type_name(&self) -> bool {
        contains_name(self.ty.to_token_stream(), &|name| name.ends_with("CookieJar") || name == "TypedHeader")
    }

    /// The pattern in a form that matches a reference to the value.
    pub fn borrowing_pattern(&self) -> Pat {
        struct BindingModeRemover;
        impl VisitMut for BindingModeRemover {
            fn visit_pat_ident_mut(&mut self, binding: &mut syn::PatIdent) {
                (binding.by_ref, binding.mutability) = (None, None);
                syn::visit_mut::visit_pat_ident_mut(self, binding);
            }
        }
        let mut pattern = self.pattern.clone();
        BindingModeRemover.visit_pat_mut(&mut pattern);
        pattern
    }
}
