//! Compares a table in `docs/` with what it describes, or rewrites it if `RAUDAL_TEST_WRITE_DOCS` is set.

use std::fs;
use std::path::Path;

/// Checks the table between the HTML comments named `marker` in one page of `docs/`.
pub fn check_table(page: &str, marker: &str, heading: &[&str], rows: impl Iterator<Item = Vec<String>>) {
    let line = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
    let heading = [
        heading.iter().map(ToString::to_string).collect(),
        vec!["---".to_owned(); heading.len()],
    ];
    let table: String = heading
        .into_iter()
        .chain(rows)
        .map(|cells| line(&cells))
        .collect();

    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(page);
    let text = fs::read_to_string(&path).unwrap();
    let open = format!("<!-- {marker} -->\n");
    let close = format!("<!-- /{marker} -->");
    let (before, rest) = text.split_once(&open).unwrap();
    let (found, after) = rest.split_once(&close).unwrap();
    if std::env::var_os("RAUDAL_TEST_WRITE_DOCS").is_some() {
        fs::write(&path, [before, &open, &table, &close, after].concat()).unwrap();
    } else {
        assert_eq!(found, table, "{page} is out of date");
    }
}
