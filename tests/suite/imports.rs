//! The imports between modules: they follow each crate's layers, and no folder has a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};

/// Each crate's layers, lowest first, with the layers that each may import. `*` is all lower ones.
/// Modules that are not listed only have to stay out of circles.
const CRATES: [(&str, &[(&str, &str)]); 9] = [
    (
        "algorithms",
        &[
            ("ir", ""),
            ("graph", "ir"),
            ("cost", "graph"),
            ("generate", "ir"),
            ("verify", "ir"),
            ("synth", "ir graph verify"),
            ("formats", "ir verify"),
        ],
    ),
    (
        "transports",
        &[
            ("link", ""),
            ("bootstrap", ""),
            ("memory", "*"),
            ("topology", "*"),
            ("health", "link bootstrap memory"),
            ("net", "*"),
            ("mesh", "*"),
        ],
    ),
    (
        "kernels",
        &[
            ("types", ""),
            ("plan", "*"),
            ("launch", "*"),
            ("cuda", "*"),
            ("cpu", "types plan launch"),
        ],
    ),
    (
        "core",
        &[
            ("settings", ""),
            ("selection", "*"),
            ("health", "settings"),
            ("backend", "*"),
            ("init", "*"),
            ("communicator", "*"),
        ],
    ),
    (
        "bench",
        &[
            ("cli", ""),
            ("launch", ""),
            ("harness", "*"),
            ("output", "*"),
            ("commands", "*"),
        ],
    ),
    ("core/capi", &[]),
    ("core/python", &[]),
    ("transports/ibverbs-sys", &[]),
    ("tests", &[]),
];

const ITEMS: [&str; 6] = ["struct", "enum", "trait", "type", "const", "static"];

/// For each importing and imported top-level module, a file with such an import.
type Imports = BTreeMap<(String, String), String>;

/// The first name of each path in `tree`, which is one name or a list in braces.
fn first_names(tree: &TokenTree) -> Vec<String> {
    let TokenTree::Group(group) = tree else {
        return vec![tree.to_string()];
    };
    let tokens = Vec::from_iter(group.stream());
    let paths = tokens.split(|token| token.to_string() == ",");
    Vec::from_iter(paths.filter_map(<[_]>::first).flat_map(first_names))
}

/// The names in a root module that paths in `code` start with. `code` lies `depth` modules below it.
/// A file's unit tests may take their inputs from any layer.
fn root_names(code: TokenStream, depth: usize, is_crate: bool) -> Vec<String> {
    let tokens = Vec::from_iter(code);
    let is = |index: usize, word: &str| matches!(tokens.get(index), Some(it) if !matches!(it, TokenTree::Group(_)) && it.to_string() == word);
    let is_prefix = |index, word| is(index, word) && is(index + 1, ":") && is(index + 2, ":");
    let (mut names, mut index) = (Vec::new(), 0);
    while let Some(token) = tokens.get(index) {
        if let TokenTree::Group(group) = token {
            let is_module = index >= 2 && is(index - 2, "mod");
            if !(is_module && is(index - 1, "tests")) {
                names.extend(root_names(
                    group.stream(),
                    depth + usize::from(is_module),
                    is_crate,
                ));
            }
        }
        let supers = (0..)
            .take_while(|nth| is_prefix(index + 3 * nth, "super"))
            .count();
        let is_absolute = is_prefix(index, "crate");
        index += (3 * (supers + usize::from(is_absolute))).max(1);
        if (is_absolute && is_crate) || supers == depth {
            names.extend(tokens.get(index).into_iter().flat_map(first_names));
        }
    }
    names
}

/// The names that the root's `use` items bring in, each with the module that it comes from.
fn re_exports(root: TokenStream) -> BTreeMap<String, String> {
    let tokens = Vec::from_iter(root.into_iter().map(|token| token.to_string()));
    let mut homes = BTreeMap::new();
    for item in tokens.split(|token| token == ";") {
        let path = item.iter().skip_while(|token| *token != "use").skip(1);
        let words =
            path.flat_map(|token| token.split(|it: char| !it.is_alphanumeric() && it != '_'));
        let mut words = words.filter(|word| !["", "crate", "self"].contains(word));
        if let Some(module) = words.next() {
            homes.extend(words.map(|name| (name.to_owned(), module.to_owned())));
        }
    }
    homes
}

/// The words of `code`, without its `use` items and unit tests.
fn own_words(code: TokenStream) -> Vec<String> {
    let (mut words, mut is_use) = (Vec::<String>::new(), false);
    for token in code {
        match token {
            TokenTree::Group(_) if is_use || words.last().is_some_and(|it| it == "tests") => {}
            TokenTree::Group(group) => words.extend(own_words(group.stream())),
            _ if is_use => is_use = token.to_string() != ";",
            _ if token.to_string() == "use" => is_use = true,
            _ => words.push(token.to_string()),
        }
    }
    words
}

fn tokens(file: &Path) -> TokenStream {
    fs::read_to_string(file).unwrap().parse().unwrap()
}

/// Calls `visit` with each Rust file at or below `path`, and how many modules enclose its code.
fn walk(path: &Path, depth: usize, visit: &mut impl FnMut(&Path, usize)) {
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            walk(&entry.unwrap().path(), depth + 1, visit);
        }
    } else if path.extension().is_some_and(|it| it == "rs") {
        visit(path, depth - usize::from(path.ends_with("mod.rs")));
    }
}

/// The modules in the folder `source`, and the imports between them and with its `mod.rs`.
fn read_folder(source: &Path) -> (BTreeSet<String>, Imports) {
    let name = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let entries = fs::read_dir(source).unwrap().map(|it| it.unwrap().path());
    let (roots, others): (Vec<_>, Vec<_>) =
        entries.partition(|path| ["lib", "main", "mod"].contains(&&*name(path)));
    let modules = BTreeSet::from_iter(others.iter().map(|path| name(path)));
    let homes = BTreeMap::from_iter(roots.iter().flat_map(|root| re_exports(tokens(root))));
    let mut imports = Imports::new();
    let parent = "mod.rs".to_owned();
    let code = fs::read_to_string(source.join(&parent)).unwrap_or_default();
    let words = own_words(code.parse().unwrap());
    let defines = |name: &String| {
        words
            .windows(2)
            .any(|it| ITEMS.contains(&&*it[0]) && it[1] == *name)
    };
    for (at, word) in words.iter().enumerate().skip(1) {
        let by_path = modules
            .get(word)
            .filter(|_| words[at + 1..].iter().take(2).eq([":", ":"]));
        let to = by_path.or_else(|| modules.get(homes.get(word)?));
        if let Some(to) = to.filter(|_| words[at - 1] != "mod") {
            imports.insert((parent.clone(), to.clone()), word.clone());
        }
    }
    for path in others.iter().filter(|path| name(path) != "tests") {
        walk(path, 1, &mut |file, depth| {
            for used in root_names(tokens(file), depth, code.is_empty()) {
                let to = modules
                    .get(&used)
                    .or_else(|| modules.get(homes.get(&used)?))
                    .or(defines(&used).then_some(&parent));
                if let Some(to) = to.filter(|&to| *to != name(path)) {
                    let file = file.strip_prefix(source).unwrap().display();
                    imports.insert((name(path), to.clone()), format!("{used} in {file}"));
                }
            }
        });
    }
    (modules, imports)
}

/// Whether a chain of imports leads from `from` to `to`.
fn reaches(imports: &Imports, from: &String, to: &String) -> bool {
    let (mut seen, mut pending) = (BTreeSet::new(), vec![from]);
    while let Some(module) = pending.pop() {
        let next = imports
            .keys()
            .filter(|pair| pair.0 == *module)
            .map(|pair| &pair.1);
        pending.extend(next.filter(|&next| seen.insert(next)));
    }
    seen.contains(to)
}

fn faults(source: &Path, layers: &[(&str, &str)]) -> Vec<String> {
    let (modules, imports) = read_folder(source);
    let absent = layers.iter().filter(|layer| !modules.contains(layer.0));
    let mut faults = Vec::from_iter(absent.map(|layer| format!("{} is missing", layer.0)));
    for ((from, to), place) in &imports {
        let [own, other] = [from, to].map(|name| layers.iter().position(|layer| layer.0 == name));
        let is_allowed = own
            .zip(other)
            .is_none_or(|(own, other)| match layers[own].1 {
                "*" => other < own,
                allowed => allowed.split(' ').any(|name| name == to),
            });
        if !is_allowed {
            faults.push(format!("{from} may not import {to}: {place}"));
        } else if reaches(&imports, to, from) {
            faults.push(format!("{from} imports {to}, in a circle: {place}"));
        }
    }
    let entries = fs::read_dir(source).unwrap().map(|it| it.unwrap().path());
    for folder in entries.filter(|it| it.join("mod.rs").is_file() && !it.ends_with("tests")) {
        let name = folder.file_name().unwrap().display();
        faults.extend(
            self::faults(&folder, &[])
                .iter()
                .map(|it| format!("{name}/{it}")),
        );
    }
    faults
}

#[test]
fn imports_follow_the_layers_and_have_no_circles() {
    let mut all = String::new();
    for (folder, layers) in CRATES {
        let source = format!("{}/../{folder}/src", env!("CARGO_MANIFEST_DIR"));
        let found = faults(source.as_ref(), layers).into_iter();
        all.extend(found.map(|fault| format!("\n{folder}: {fault}")));
    }
    assert!(all.is_empty(), "{all}");
}

#[test]
fn every_form_of_import_is_found() {
    let layers = [("low", ""), ("high", "*")];
    for (code, is_import) in [
        ("use crate::high::Top;", true),
        ("use crate::{low::Base, high::{self, Top}};", true),
        ("use crate::Top;", true),
        ("use super::super::high;", true),
        ("mod inner { use super::super::super::high; }", true),
        ("mod tests { use crate::high; }", false),
        ("fn f() { assert!(crate::high::g()); }", true),
        ("use super::high;", false),
        ("mod inner { use super::super::high; }", false),
        (
            "/// [`crate::high`]\npub(crate) const A: &str = \"crate::high\";",
            false,
        ),
    ] {
        let source = tempfile::tempdir().unwrap();
        let write = |file, text| fs::write(source.path().join(file), text).unwrap();
        fs::create_dir(source.path().join("low")).unwrap();
        write("lib.rs", "mod high; mod low; pub use high::{Other, Top};");
        write("high.rs", "use super::low;");
        write("low/inner.rs", code);
        let [against_layers, circles] = [&layers[..], &[]].map(|it| faults(source.path(), it));
        let is_refused = against_layers
            .iter()
            .any(|it| it.starts_with("low may not import high"));
        assert_eq!(
            (is_refused, circles.len()),
            (is_import, 2 * usize::from(is_import)),
            "{code}"
        );
    }
}

#[test]
fn a_circle_through_a_mod_file_is_found() {
    for (parent, circles) in [
        ("use child::Part; struct Whole(Part);", 2),
        ("struct Whole(child::Part);", 2),
        ("pub use child::Part; struct Whole;", 0),
    ] {
        let source = tempfile::tempdir().unwrap();
        let write = |file, text| fs::write(source.path().join(file), text).unwrap();
        fs::create_dir(source.path().join("folder")).unwrap();
        write("folder/mod.rs", parent);
        write("folder/child.rs", "use super::Whole;");
        assert_eq!(faults(source.path(), &[]).len(), circles, "{parent}");
    }
}
