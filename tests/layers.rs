//! Keeps the imports between the folders of `src` going in one direction.

use std::fs;
use std::path::{Path, PathBuf};

/// Each folder may import only those that come before it.
const LAYERS: [&str; 15] = [
    // Foundations.
    "util",
    "protocol",
    "runtime",
    "security",
    "config",
    // Subsystems, none of which knows what a shard is.
    "storage",
    "metadata",
    "coordinator",
    "net",
    // The broker.
    "broker",
    // Programs.
    "client",
    "tools",
    "daemon",
    "cli",
    "testing",
];

struct SourceFile {
    path: PathBuf,
    /// The text without its comments and its unit tests.
    code: String,
}

fn files_under(dir: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(files_under(&path));
        } else if path.extension() == Some("rs".as_ref()) {
            files.push(path);
        }
    }
    files
}

/// Unit tests are left out, since they run their code on the simulator and build their inputs with any other layer.
fn source_files(layer: &str) -> Vec<SourceFile> {
    let is_test = |path: &PathBuf| path.iter().any(|part| part == "tests" || part == "tests.rs");
    let read = |path: PathBuf| {
        let text = fs::read_to_string(&path).unwrap();
        let before_tests = text.lines().take_while(|line| *line != "mod tests {");
        let lines: Vec<_> = before_tests
            .filter(|line| !line.trim_start().starts_with("//"))
            .collect();
        SourceFile {
            path,
            code: lines.join("\n"),
        }
    };
    files_under(&Path::new("src").join(layer))
        .into_iter()
        .filter(|path| !is_test(path))
        .map(read)
        .collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
}

/// The word after each `crate::`, or all the words of a `crate::{…}`.
fn imports(code: &str) -> impl Iterator<Item = &str> {
    code.split("crate::")
        .skip(1)
        .flat_map(|rest| match rest.strip_prefix('{') {
            Some(group) => words(group.split(';').next().unwrap()).take(usize::MAX),
            None => words(rest).take(1),
        })
}

#[test]
fn every_module_of_the_library_is_a_layer() {
    let lines = include_str!("../src/lib.rs").lines();
    let mut declared: Vec<_> = lines
        .filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';'))
        .collect();
    let mut layers = LAYERS;
    declared.sort();
    layers.sort();
    assert_eq!(declared, layers);
}

#[test]
fn a_layer_imports_only_those_before_it() {
    let mut faults = Vec::new();
    for (place, layer) in LAYERS.iter().enumerate() {
        for file in source_files(layer) {
            let later = imports(&file.code).filter(|imported| LAYERS[place + 1..].contains(imported));
            faults.extend(later.map(|imported| format!("{} imports {imported}", file.path.display())));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn only_uring_imports_glommio() {
    for file in LAYERS.into_iter().flat_map(source_files) {
        let is_allowed = file.path.starts_with("src/runtime/linux");
        assert!(
            is_allowed || !file.code.contains("glommio::"),
            "{} imports glommio",
            file.path.display()
        );
    }
}
