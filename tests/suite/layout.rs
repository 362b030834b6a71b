//! The import graph of the library: no cycles, and each group imports only from the groups below it.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use syn::visit::Visit;

/// From the top to the bottom. A module belongs to the longest group that is a prefix of its path.
const GROUPS: &[&str] = &[
    "builder",
    "cache",
    "__private",
    "value",
    "http",
    "http::request",
    "http::response",
    "http::semantics",
    "http::settings",
    "http::name_patterns",
    "http::split_detector",
    "engine",
    "redis",
    "remote",
    "memory",
    "policy",
    "model",
    "metrics",
    "stats",
    "reason",
    "error",
];

type ImportGraph = BTreeMap<String, BTreeSet<String>>;

/// Collects the absolute form of every path that starts with `crate`, `super` or `self`, outside test code.
struct PathCollector {
    module: Vec<String>,
    paths: Vec<String>,
}

impl PathCollector {
    fn add_path(&mut self, segments: Vec<String>) {
        let mut absolute = match segments.first().map(String::as_str) {
            Some("crate") => Vec::new(),
            Some("self" | "super") => self.module.clone(),
            _ => return,
        };
        for segment in segments {
            match &*segment {
                "crate" | "self" => {}
                "super" => _ = absolute.pop(),
                _ => absolute.push(segment),
            }
        }
        self.paths.push(absolute.join("::"));
    }

    fn add_use_tree(&mut self, mut prefix: Vec<String>, tree: &syn::UseTree) {
        match tree {
            syn::UseTree::Group(group) => group.items.iter().for_each(|item| self.add_use_tree(prefix.clone(), item)),
            syn::UseTree::Path(path) => {
                prefix.push(path.ident.to_string());
                self.add_use_tree(prefix, &path.tree);
            }
            syn::UseTree::Name(syn::UseName { ident }) | syn::UseTree::Rename(syn::UseRename { ident, .. }) => {
                prefix.push(ident.to_string());
                self.add_path(prefix);
            }
            syn::UseTree::Glob(_) => self.add_path(prefix),
        }
    }
}

impl Visit<'_> for PathCollector {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use_tree(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.add_path(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        syn::visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if item.ident != "tests" {
            self.module.push(item.ident.to_string());
            syn::visit::visit_item_mod(self, item);
            self.module.pop();
        }
    }
}

fn collect_paths(directory: &Path, module: &[String], paths: &mut BTreeMap<String, Vec<String>>) {
    for file in std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        let name = file.file_stem().unwrap().to_str().unwrap().to_owned();
        let module = if name == "mod" { module.to_vec() } else { [module, std::slice::from_ref(&name)].concat() };
        if ["lib", "manual", "tests", "test_support"].contains(&&*name) {
            continue;
        } else if file.is_dir() {
            collect_paths(&file, &module, paths);
        } else if file.extension().is_some_and(|extension| extension == "rs") {
            let mut collector = PathCollector { module, paths: Vec::new() };
            collector.visit_file(&syn::parse_file(&std::fs::read_to_string(&file).unwrap()).unwrap());
            paths.insert(collector.module.join("::"), collector.paths);
        }
    }
}

fn find_longest_prefix<'a>(path: &str, modules: impl Iterator<Item = &'a str>) -> &'a str {
    let prefixes = modules.filter(|module| format!("{path}::").starts_with(&format!("{module}::")));
    prefixes.max_by_key(|module| module.len()).unwrap_or_else(|| panic!("`{path}` is in no known module or group"))
}

fn build_import_graph() -> ImportGraph {
    let mut paths = BTreeMap::new();
    collect_paths(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/tower-stampede/src"), &[], &mut paths);
    let resolve_imports = |(module, imports): (&String, &Vec<String>)| {
        let imports = imports.iter().map(|path| find_longest_prefix(path, paths.keys().map(String::as_str)).to_owned());
        (module.clone(), imports.filter(|imported| imported != module).collect())
    };
    paths.iter().map(resolve_imports).collect()
}

#[test]
fn modules_form_no_import_cycle() {
    let mut graph = build_import_graph();
    assert!(graph["http::service"].contains("http::lookup"), "the imports were not parsed");
    // A graph without cycles can be emptied by repeatedly removing a module that imports no remaining one.
    while let Some((leaf, _)) = graph.iter().find(|(_, imports)| imports.iter().all(|it| !graph.contains_key(it))) {
        graph.remove(&leaf.clone());
    }
    assert!(graph.is_empty(), "these modules are in a cycle or import from one: {:?}", graph.keys());
}

#[test]
fn groups_import_only_from_lower_groups() {
    let get_level = |module: &str| {
        let group = find_longest_prefix(module, GROUPS.iter().copied());
        GROUPS.iter().position(|&known| known == group)
    };
    for (module, imports) in build_import_graph() {
        for imported in imports {
            assert!(get_level(&imported) >= get_level(&module), "`{module}` imports `{imported}`, which is above it");
        }
    }
}
