//! The docs against the product.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| files(&entry.unwrap().path()))
            .collect(),
        Err(_) => vec![path.to_owned()],
    }
}

fn texts(paths: &[&str], extension: &str) -> Vec<(PathBuf, String)> {
    let all = paths
        .iter()
        .flat_map(|path| files(&Path::new(ROOT).join(path)));
    let wanted = all.filter(|file| file.extension().is_some_and(|found| found == extension));
    wanted
        .map(|file| (file.clone(), fs::read_to_string(file).unwrap()))
        .collect()
}

fn pages() -> Vec<(PathBuf, String)> {
    texts(&["README.md", "CHANGELOG.md", "docs", "cron"], "md")
}

fn configs(page: &str) -> impl Iterator<Item = toml::Table> {
    page.split("```toml").skip(1).map(|rest| {
        let block = rest.split_once("```").unwrap().0;
        // No variable is set here, so each stands for itself.
        block
            .replace("${", "variable-")
            .replace("_PASSWORD}", "")
            .replace("TOKEN}", "")
            .parse()
            .unwrap()
    })
}

fn merge(base: &mut toml::Table, more: toml::Table) {
    for (key, value) in more {
        match (base.get_mut(&key), value) {
            (Some(toml::Value::Table(base)), toml::Value::Table(more)) => merge(base, more),
            (_, value) => _ = base.insert(key, value),
        }
    }
}

#[test]
fn every_config_in_the_docs_loads() {
    let mut loaded = 0;
    for (file, page) in pages() {
        for shown in configs(&page) {
            // A page shows only what it adds to the README's config.
            let mut whole = configs(include_str!("../../README.md")).next().unwrap();
            merge(&mut whole, shown);
            pitcher::Config::parse(&whole.to_string(), &file).unwrap();
            loaded += 1;
        }
    }
    assert!(loaded > 10);
}

#[test]
fn every_link_in_the_docs_leads_somewhere() {
    for (file, page) in pages() {
        for link in page
            .split("](")
            .skip(1)
            .map(|rest| rest.split_once(')').unwrap().0)
            .filter(|link| !link.contains("://"))
        {
            let (path, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if path.is_empty() {
                file.clone()
            } else {
                file.with_file_name(path)
            };
            let text = fs::read_to_string(&target)
                .unwrap_or_default()
                .to_lowercase()
                .replace(['`', ','], "");
            assert!(
                target.exists()
                    && (heading.is_empty()
                        || text.contains(&format!("# {}\n", heading.replace('-', " ")))),
                "{file:?}: {link}"
            );
        }
    }
}

#[test]
fn every_command_is_in_the_docs() {
    let help = World::new(Kind::Sqlite).run("--help", 0);
    let commands = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = commands
        .filter(|command| *command != "help")
        .map(|command| format!("`{command}"))
        .collect();
    assert!(commands.len() > 15);
    assert_has(
        include_str!("../../docs/commands.md"),
        &Vec::from_iter(commands.iter().map(String::as_str)),
    );
}

#[test]
fn imports_run_one_way() {
    let groups = include_str!("../../src/lib.rs").split("\n\n").map(|group| {
        Vec::from_iter(
            group
                .lines()
                .filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';')),
        )
    });
    let mut above = Vec::new();
    for group in groups {
        for module in &group {
            for (file, code) in texts(&[&format!("src/{module}")], "rs").into_iter().chain(
                fs::read_to_string(format!("{ROOT}/src/{module}.rs"))
                    .map(|code| (module.into(), code)),
            ) {
                assert!(
                    above
                        .iter()
                        .all(|higher| !code.contains(&format!("crate::{higher}::"))),
                    "{file:?}"
                );
            }
        }
        above.extend(group);
    }
    assert!(above.len() > 15);
}
