//! Parses the settings inside `#[cached(...)]`.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::{
    Error, Expr, Ident, Lit, LitStr, Result, Token, bracketed,
    meta::ParseNestedMeta,
    parse::{Parse, Parser},
    punctuated::Punctuated,
};

const DURATIONS: [&str; 4] = ["stale_while_revalidate", "stale_if_error", "soft_timeout", "not_found_ttl"];
const FLAGS: [&str; 5] = ["public", "per_user", "compress", "heuristic_freshness", "request_directives"];
const METHODS: [&str; 8] = ["GET", "HEAD", "POST", "QUERY", "PUT", "PATCH", "DELETE", "OPTIONS"];

pub struct Settings {
    pub policy: PolicySource,
    pub tags: Vec<LitStr>,
    pub methods: Vec<Ident>,
    /// The name of a copy of the function that does not use the cache.
    pub uncached: Option<Ident>,
    /// The policy is known at compile time to be neither `public` nor `per_user`.
    pub is_anonymous: bool,
}

pub enum PolicySource {
    /// Built once, from the settings.
    Static(TokenStream),
    /// Evaluated on each request.
    Expression(Expr),
}

#[derive(Default)]
struct SettingsParser {
    seen: Vec<Ident>,
    base: Option<PolicySource>,
    setters: Vec<(Ident, TokenStream)>,
    tags: Vec<LitStr>,
    methods: Option<Vec<Ident>>,
    uncached: Option<Ident>,
}

impl Settings {
    pub fn parse(tokens: TokenStream) -> Result<Self> {
        let mut parser = SettingsParser::default();
        syn::meta::parser(|setting| parser.parse_setting(&setting)).parse2(tokens)?;
        let calls = parser.setters.iter().map(|(name, argument)| quote!(.#name(#argument)));
        let policy = match (parser.base, parser.setters.first()) {
            (Some(PolicySource::Static(base)), _) => PolicySource::Static(quote!(#base #(#calls)*)),
            (Some(expression), None) => expression,
            (Some(_), Some((name, _))) => {
                return Err(Error::new(
                    name.span(),
                    format!(
                        "set `{name}` on the policy itself: `policy = ...` goes only with `tags`, `methods` and `uncached`"
                    ),
                ));
            }
            (None, _) => {
                return Err(Error::new(
                    Span::call_site(),
                    "say how long to cache: `ttl = \"10m\"`, `forever`, `from_headers` or `policy = ...`",
                ));
            }
        };
        let methods = parser.methods.unwrap_or_else(|| vec![Ident::new("GET", Span::call_site())]);
        let has_audience = parser.seen.iter().any(|name| name == "public" || name == "per_user");
        let is_anonymous = matches!(policy, PolicySource::Static(_)) && !has_audience;
        Ok(Self { is_anonymous, policy, tags: parser.tags, methods, uncached: parser.uncached })
    }
}

impl SettingsParser {
    fn parse_setting(&mut self, setting: &ParseNestedMeta<'_>) -> Result<()> {
        let name = setting.path.require_ident()?.clone();
        if self.seen.contains(&name) {
            return Err(setting.error(format!("`{name}` is set twice")));
        }
        self.seen.push(name.clone());
        if ["public", "per_user"].iter().all(|audience| self.seen.iter().any(|seen| seen == audience)) {
            return Err(setting.error("`public` and `per_user` contradict each other"));
        }
        match &*name.to_string() {
            "ttl" => self.set_base(
                setting,
                parse_duration(setting).map(|ttl| PolicySource::Static(quote!(::tower_stampede::Policy::ttl(#ttl))))?,
            )?,
            "forever" | "from_headers" => {
                self.set_base(setting, PolicySource::Static(quote!(::tower_stampede::Policy::#name())))?
            }
            "policy" => self.set_base(setting, PolicySource::Expression(setting.value()?.parse()?))?,
            "tags" => self.tags = parse_list(setting)?,
            "methods" => self.methods = Some(parse_list(setting)?.iter().map(parse_method).collect::<Result<_>>()?),
            "uncached" => self.uncached = Some(setting.value()?.parse()?),
            "jitter" => self.setters.push((name, parse_jitter(&setting.value()?.parse()?)?)),
            "early_refresh" => {
                let beta = parse_number(&setting.value()?.parse()?)?;
                self.setters.push((name, quote!(#beta)));
            }
            text if DURATIONS.contains(&text) => self.setters.push((name, parse_duration(setting)?)),
            text if FLAGS.contains(&text) => self.setters.push((name, TokenStream::new())),
            _ => {
                let known = [
                    &["ttl", "forever", "from_headers", "policy", "tags", "methods", "uncached"][..],
                    &["jitter", "early_refresh"],
                    &DURATIONS,
                    &FLAGS,
                ]
                .concat();
                return Err(setting.error(format!("unknown setting `{name}`; the settings are {}", known.join(", "))));
            }
        }
        Ok(())
    }

    fn set_base(&mut self, setting: &ParseNestedMeta<'_>, base: PolicySource) -> Result<()> {
        match self.base.replace(base) {
            Some(_) => Err(setting.error("give only one of `ttl`, `forever`, `from_headers` and `policy`")),
            None => Ok(()),
        }
    }
}

fn parse_duration(setting: &ParseNestedMeta<'_>) -> Result<TokenStream> {
    let advice = "write a duration like \"500ms\", \"30s\" or \"1h 30m\"";
    let text: LitStr = setting.value()?.parse().map_err(|error| Error::new(error.span(), advice))?;
    let duration = humantime::parse_duration(text.value().trim()).map_err(|_| Error::new(text.span(), advice))?;
    let (seconds, nanos) = (duration.as_secs(), duration.subsec_nanos());
    Ok(quote_spanned!(text.span()=> ::core::time::Duration::new(#seconds, #nanos)))
}

fn parse_list<T: Parse>(setting: &ParseNestedMeta<'_>) -> Result<Vec<T>> {
    let (input, items);
    input = setting.value()?;
    bracketed!(items in input);
    Ok(Punctuated::<T, Token![,]>::parse_terminated(&items)?.into_iter().collect())
}

fn parse_method(name: &Ident) -> Result<Ident> {
    match &*name.to_string().to_uppercase() {
        "HEAD" => Ok(Ident::new("GET", name.span())),
        known if METHODS.contains(&known) => Ok(Ident::new(known, name.span())),
        _ => Err(Error::new(name.span(), format!("unknown method; the methods are {}", METHODS.join(", ")))),
    }
}

fn parse_number(expression: &Expr) -> Result<f64> {
    match expression {
        Expr::Lit(syn::ExprLit { lit: Lit::Float(number), .. }) => number.base10_parse(),
        Expr::Lit(syn::ExprLit { lit: Lit::Int(number), .. }) => number.base10_parse(),
        _ => Err(Error::new_spanned(expression, "write a number, 0 or more")),
    }
}

fn parse_jitter(range: &syn::ExprRange) -> Result<TokenStream> {
    if let (Some(low), syn::RangeLimits::Closed(_), Some(high)) = (&range.start, range.limits, &range.end) {
        let (low, high) = (parse_number(low)?, parse_number(high)?);
        if 0.0 < low && low <= high && high <= 10.0 {
            return Ok(quote!(#low..=#high));
        }
    }
    Err(Error::new_spanned(range, "`jitter` is a range like `0.8..=1.2`, with 0 < start <= end <= 10"))
}
