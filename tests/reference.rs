//! Keeps the reference tables in `docs/` equal to the declarations that they describe.
//!
//! `RAUDAL_TEST_WRITE_DOCS=1 cargo test --test reference -- --test-threads 1` rewrites them.

use std::fs;
use std::path::Path;

use raudal::config::{INERT_SETTINGS, Settings, TOPIC_SETTINGS};

fn check_table(page: &str, marker: &str, heading: &[&str], rows: impl Iterator<Item = Vec<String>>) {
    let line = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
    let heading = [heading.iter().map(ToString::to_string).collect(), vec!["---".to_owned(); heading.len()]];
    let table: String = heading.into_iter().chain(rows).map(|cells| line(&cells)).collect();

    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(page);
    let (text, open, close) =
        (fs::read_to_string(&path).unwrap(), format!("<!-- {marker} -->\n"), format!("<!-- /{marker} -->"));
    let (before, rest) = text.split_once(&open).unwrap();
    let (found, after) = rest.split_once(&close).unwrap();
    if std::env::var_os("RAUDAL_TEST_WRITE_DOCS").is_some() {
        fs::write(&path, [before, &open, &table, &close, after].concat()).unwrap();
    } else {
        assert_eq!(found, table, "{page} is out of date");
    }
}

#[test]
fn the_settings_table_matches_their_declaration() {
    let rows = Settings::ALL.iter().map(|setting| {
        vec![
            format!("`{}`", setting.name),
            setting.flag.map(|flag| format!("`--{flag}`")).unwrap_or_default(),
            setting.show(setting.default),
            setting.expected().replace("a whole number from ", ""),
            setting.help.to_owned(),
        ]
    });
    check_table("configuration.md", "settings", &["Setting", "Flag", "Default", "Range", "Meaning"], rows);
}

#[test]
fn the_api_table_matches_what_is_advertised() {
    let rows = raudal::api::versions().into_iter().map(|(name, api)| {
        vec![name.to_owned(), api.api_key.to_string(), format!("{} to {}", api.min_version, api.max_version)]
    });
    check_table("compatibility.md", "apis", &["API", "Key", "Versions"], rows);
}

#[test]
fn the_metrics_table_matches_what_is_declared() {
    let rows = raudal::http::catalogue().into_iter().map(|family| {
        vec![format!("`{}`", family.name), family.kind().into(), family.labels.join(", "), family.help.into()]
    });
    check_table("monitoring.md", "metrics", &["Metric", "Type", "Labels", "Meaning"], rows);
}

#[test]
fn the_topic_tables_match_their_declaration() {
    let rows = TOPIC_SETTINGS.iter().map(|(topic, broker)| vec![format!("`{topic}`"), format!("`{broker}`")]);
    check_table("configuration.md", "topic-settings", &["Topic setting", "Broker setting"], rows);
    let rows =
        INERT_SETTINGS.iter().map(|(name, _, default)| vec![format!("`{name}`"), (*default).to_owned()]);
    check_table("configuration.md", "inert-settings", &["Setting", "Reported default"], rows);
}
