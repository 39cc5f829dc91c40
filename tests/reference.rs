//! Keeps the reference tables in `docs/` equal to the declarations that they describe.
//!
//! `RAUDAL_TEST_WRITE_DOCS=1 cargo test --test reference -- --test-threads 1` rewrites them.

#[path = "support/tables.rs"]
mod tables;

use raudal::config::{
    GROUP_NUMBERS, GROUP_OPTIONS, INERT_SETTINGS, Settings, TOPIC_SETTINGS, TOPIC_SWITCHES,
};
use tables::check_table;

#[test]
fn the_settings_table_matches_their_declaration() {
    let rows = Settings::ALL.iter().map(|setting| {
        vec![
            format!("`{}`", setting.name),
            setting.flag.map(|flag| format!("`--{flag}`")).unwrap_or_default(),
            setting.default_text(),
            setting.expected().replace("a whole number from ", ""),
            setting.help.to_owned(),
        ]
    });
    check_table(
        "configuration.md",
        "settings",
        &["Setting", "Flag", "Default", "Range", "Meaning"],
        rows,
    );
}

#[test]
fn the_api_table_matches_what_is_advertised() {
    let rows = raudal::broker::api::versions().into_iter().map(|(name, api)| {
        vec![
            name.to_owned(),
            api.api_key.to_string(),
            format!("{} to {}", api.min_version, api.max_version),
        ]
    });
    check_table("compatibility.md", "apis", &["API", "Key", "Versions"], rows);
}

#[test]
fn the_metrics_table_matches_what_is_declared() {
    let rows = raudal::daemon::http::catalogue().into_iter().map(|family| {
        vec![
            format!("`{}`", family.name),
            family.kind().into(),
            family.labels.join(", "),
            family.help.into(),
        ]
    });
    check_table(
        "monitoring.md",
        "metrics",
        &["Metric", "Type", "Labels", "Meaning"],
        rows,
    );
}

#[test]
fn the_topic_tables_match_their_declaration() {
    let rows = TOPIC_SETTINGS.iter().map(|setting| {
        vec![
            format!("`{}`", setting.name),
            format!("`{}`", setting.broker_name),
        ]
    });
    check_table(
        "configuration.md",
        "topic-settings",
        &["Topic setting", "Broker setting"],
        rows,
    );
    let rows =
        (TOPIC_SWITCHES.iter()).map(|switch| vec![format!("`{}`", switch.name), switch.help.to_owned()]);
    check_table(
        "configuration.md",
        "topic-switches",
        &["Topic setting", "Meaning"],
        rows,
    );
    let rows = INERT_SETTINGS
        .iter()
        .map(|setting| vec![format!("`{}`", setting.name), setting.default.to_owned()]);
    check_table(
        "configuration.md",
        "inert-settings",
        &["Setting", "Reported default"],
        rows,
    );
}

#[test]
fn the_group_tables_match_their_declaration() {
    let rows = GROUP_NUMBERS.iter().map(|number| {
        let [min_name, max_name] = number.bound_names();
        let names = [number.name, number.broker_name, &min_name, &max_name];
        names.map(|name| format!("`{name}`")).into()
    });
    check_table(
        "configuration.md",
        "group-numbers",
        &["Group setting", "Default", "Lowest", "Highest"],
        rows,
    );
    let rows = GROUP_OPTIONS.iter().map(|option| {
        vec![
            format!("`{}`", option.name),
            option.default.to_owned(),
            option.help.to_owned(),
        ]
    });
    check_table(
        "configuration.md",
        "group-options",
        &["Group setting", "Default", "Meaning"],
        rows,
    );
}
