//! Keeps the imports between modules to the order of the table in `docs/architecture.md`.

use std::fs;
use std::path::{Path, PathBuf};

/// The imports against the order that the page owns up to.
const EXCEPTIONS: [(&str, &str); 1] = [("shard", "errand")];

fn listed_modules() -> Vec<&'static str> {
    let page = include_str!("../docs/architecture.md");
    let rows = page.lines().skip_while(|line| !line.starts_with("| Layer |"));
    let cells = rows.take_while(|line| line.starts_with('|')).filter_map(|row| row.split('|').nth(2));
    cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect()
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) if path.is_file() && path.extension() == Some("rs".as_ref()) => vec![path.to_owned()],
        Err(_) => Vec::new(),
    }
}

/// Each of a module's files with its code, less comments and tests.
fn code_of(module: &str) -> Vec<(PathBuf, String)> {
    let base = Path::new("src").join(module);
    let files = [files_under(&base), files_under(&base.with_extension("rs"))].concat();
    assert!(!files.is_empty(), "there is no module {module}");
    let code = |path: PathBuf| {
        let text = fs::read_to_string(&path).unwrap();
        let lines = text.lines().take_while(|line| *line != "mod tests {");
        (path, lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n"))
    };
    let is_test = |path: &PathBuf| path.iter().any(|part| part == "tests" || part == "tests.rs");
    files.into_iter().filter(|path| !is_test(path)).map(code).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
}

/// The word after each `crate::`, or all the words of a `crate::{…}`.
fn imports(code: &str) -> impl Iterator<Item = &str> {
    code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => words(group.split(';').next().unwrap()).take(usize::MAX),
        None => words(rest).take(1),
    })
}

#[test]
fn the_table_lists_every_module() {
    let declared = include_str!("../src/lib.rs")
        .lines()
        .filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'));
    let (mut declared, mut listed) = (Vec::from_iter(declared), listed_modules());
    declared.sort();
    listed.sort();
    assert_eq!(listed, declared);
}

#[test]
fn a_module_imports_only_those_listed_before_it() {
    let (modules, mut faults) = (listed_modules(), Vec::new());
    for (place, &module) in modules.iter().enumerate() {
        for (path, code) in code_of(module) {
            // The compiler already keeps `sim` out of all but tests.
            let is_wrong = |other: &&str| {
                *other != "sim"
                    && modules[place + 1..].contains(other)
                    && !EXCEPTIONS.contains(&(module, other))
            };
            faults
                .extend(imports(&code).filter(is_wrong).map(|it| format!("{} imports {it}", path.display())));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn only_uring_imports_glommio() {
    for (path, code) in listed_modules().into_iter().filter(|module| *module != "uring").flat_map(code_of) {
        assert!(!code.contains("glommio::"), "{} imports glommio", path.display());
    }
}
