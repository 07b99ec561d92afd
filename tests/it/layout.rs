//! Three rules that keep the source easy to find one's way in. They read it as rustfmt lays it out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use regex::Regex;

/// The code of each module by its path, such as `crate::job::flow`, without comments or unit tests.
type Modules = BTreeMap<String, String>;

fn modules() -> Modules {
    let mut modules = Modules::new();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    read_folder(&source, "crate", &mut modules);
    modules
}

fn read_folder(folder: &Path, parent: &str, modules: &mut Modules) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let module = match path.file_stem().unwrap().to_str().unwrap() {
            "lib" | "mod" => parent.to_owned(),
            name => format!("{parent}::{name}"),
        };
        if path.is_dir() {
            read_folder(&path, &module, modules);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.lines().take_while(|line| *line != "mod tests {");
            let code = code.filter(|line| !line.trim_start().starts_with("//"));
            modules.insert(module, code.collect::<Vec<_>>().join("\n"));
        }
    }
}

/// Fails if `pattern` captures the same name in two files.
fn assert_each_in_one_file(pattern: &str) {
    let pattern = Regex::new(pattern).unwrap();
    let mut places: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for (module, code) in modules() {
        for found in pattern.captures_iter(&code) {
            places
                .entry(found[1].to_owned())
                .or_default()
                .insert(module.clone());
        }
    }
    assert!(
        places.contains_key("Config"),
        "the pattern finds too little"
    );
    places.retain(|_, modules| modules.len() > 1);
    assert!(places.is_empty(), "{places:#?}");
}

#[test]
fn no_type_name_is_defined_twice() {
    // An indented `type` is an associated type, whose name the trait chooses.
    assert_each_in_one_file(r"(?m)^(?: *(?:pub\S* )?(?:struct|enum|trait)|(?:pub\S* )?type) (\w+)");
}

#[test]
fn no_type_has_its_methods_in_two_files() {
    assert_each_in_one_file(r"(?m)^impl(?:<[^>]*>)? (\w+)(?:<[^>]*>)?\s+(?:\{|where)");
}

/// Returns the paths in `code` that may lead into the crate, with `a::{b, c}` as `a::b` and `a::c`.
fn paths(pattern: &Regex, code: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for found in pattern.captures_iter(code) {
        match found.get(2) {
            Some(list) => {
                let names = list
                    .as_str()
                    .split(',')
                    .map(str::trim)
                    .filter(|name| !name.is_empty());
                paths.extend(names.map(|name| format!("{}::{name}", &found[1])));
            }
            None => paths.push(found[1].to_owned()),
        }
    }
    paths
}

/// Returns the module that defines what `path` means in `module`. It follows re-exports.
fn resolve(
    modules: &Modules,
    exports: &BTreeMap<&str, Vec<String>>,
    module: &str,
    path: &str,
) -> String {
    let mut at = module.to_owned();
    for (position, name) in path.split("::").enumerate() {
        let child = format!("{at}::{name}");
        match name {
            "crate" => at = name.to_owned(),
            "super" => at.truncate(at.rfind("::").unwrap()),
            "self" => {}
            _ if modules.contains_key(&child) => at = child,
            // The path leads to another crate, or starts with a name that was imported.
            _ if position == 0 => break,
            _ => {
                let suffix = format!("::{name}");
                if let Some(export) = exports[at.as_str()]
                    .iter()
                    .find(|path| path.ends_with(&suffix))
                {
                    return resolve(modules, exports, &at, export);
                }
                break;
            }
        }
    }
    at
}

#[test]
fn no_file_imports_another_in_a_circle() {
    let modules = modules();
    let path = Regex::new(r"\b([a-z_]+(?:::\w+)*)(?:::\{([^}]*)\})?").unwrap();
    let export = Regex::new(r"(?m)^pub\S* use [^;]+;").unwrap();
    let mut exports = BTreeMap::new();
    for (module, code) in &modules {
        let lines: String = export.find_iter(code).map(|line| line.as_str()).collect();
        exports.insert(module.as_str(), paths(&path, &lines));
    }
    let mut imports: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for (module, code) in &modules {
        let mut used = BTreeSet::new();
        for path in paths(&path, &export.replace_all(code, "")) {
            if path.contains("::") {
                used.insert(resolve(&modules, &exports, module, &path));
            }
        }
        used.remove(module);
        imports.insert(module.clone(), used);
    }
    assert!(imports["crate::app"].contains("crate::job::resources"));

    // A file that imports none of the remaining files, or that none of them imports, is in no
    // circle.
    loop {
        let remaining: BTreeSet<_> = imports.keys().cloned().collect();
        let imported: BTreeSet<_> = imports.values().flatten().cloned().collect();
        imports.retain(|module, used| {
            used.retain(|other| remaining.contains(other));
            imported.contains(module) && !used.is_empty()
        });
        if imports.len() == remaining.len() {
            break;
        }
    }
    assert!(imports.is_empty(), "{imports:#?}");
}
