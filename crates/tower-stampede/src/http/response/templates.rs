//! Prebuilt header maps, per thread.
//!
//! Cloning a `HeaderMap` is several times cheaper than building one, but one map per entry would
//! double the memory use and miss the CPU cache. The entries of a route differ in only a few values,
//! so they share one map into which those values are substituted.

use std::cell::RefCell;

use http::{HeaderMap, HeaderValue};

use crate::http::semantics::fields::format_number;

const TEMPLATE_COUNT: usize = 256;

/// Larger maps are built each time, which bounds a thread's templates to about 1 MiB.
const MAX_TEMPLATE_BYTES: usize = 4096;
const BYTES_PER_LINE: usize = 112;

struct Template {
    id: u64,
    entry_id: u64,
    age: Option<u64>,
    headers: HeaderMap,
}

thread_local! {
    static TEMPLATES: RefCell<Vec<Option<Box<Template>>>> =
        RefCell::new(std::iter::repeat_with(|| None).take(TEMPLATE_COUNT).collect());
}

/// A template and the values to substitute into it.
pub(super) struct TemplateInstance<'a> {
    /// A keyed digest of the header names, and of all values other than `entry_values` and `age`.
    pub template_id: u64,
    pub entry_id: u64,
    pub entry_values: &'a [HeaderValue],
    pub age: Option<u64>,
}

impl TemplateInstance<'_> {
    /// `build` creates the headers without a template: `entry_values` first, then `age`, then the rest.
    #[inline(always)]
    pub fn to_headers(&self, build: impl Fn() -> HeaderMap) -> HeaderMap {
        let clone_template = |templates: &RefCell<Vec<Option<Box<Template>>>>| match &mut templates.borrow_mut()
            [self.template_id as usize % TEMPLATE_COUNT]
        {
            Some(template) if template.id == self.template_id => {
                if (template.entry_id, template.age) != (self.entry_id, self.age) {
                    self.substitute_values(template);
                }
                template.headers.clone()
            }
            slot => self.store_template(build(), slot),
        };
        TEMPLATES.try_with(clone_template).unwrap_or_else(|_| build())
    }

    fn substitute_values(&self, template: &mut Template) {
        let mut values = template.headers.values_mut();
        self.entry_values.iter().zip(&mut values).for_each(|(new, value)| *value = new.clone());
        if let Some((age, value)) = self.age.filter(|_| self.age != template.age).zip(values.next()) {
            *value = format_number(age);
        }
        (template.entry_id, template.age) = (self.entry_id, self.age);
    }

    #[cold]
    fn store_template(&self, headers: HeaderMap, slot: &mut Option<Box<Template>>) -> HeaderMap {
        if headers.values().map(|value| BYTES_PER_LINE + value.len()).sum::<usize>() <= MAX_TEMPLATE_BYTES {
            let Self { template_id: id, entry_id, age, .. } = *self;
            *slot = Some(Box::new(Template { id, entry_id, age, headers: headers.clone() }));
        }
        headers
    }
}
