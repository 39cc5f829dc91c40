//! Placeholders such as `${env:NAME}`, and the config providers that replace them.

use std::fs;

use crate::config_file::{assert_refused, serve_file, setting, start};
use crate::support::*;

pub const PROVIDERS: &str = "
config.providers=env, props,dir,vault
config.providers.env.class=org.apache.kafka.common.config.provider.EnvVarConfigProvider
config.providers.props.class=org.apache.kafka.common.config.provider.FileConfigProvider
config.providers.dir.class=org.apache.kafka.common.config.provider.DirectoryConfigProvider
config.providers.vault.class=com.example.Vault
";

#[test]
fn each_of_kafkas_providers_replaces_its_placeholders_once() {
    let dir = temp_dir();
    let path = dir.path().display();
    fs::write(dir.path().join("host.properties"), "\u{feff}zone = a \r\n").unwrap();
    fs::write(dir.path().join("partitions"), "\u{feff}4\r\n").unwrap();
    let file = format!(
        "{PROVIDERS}config.providers.props.param.allowed.paths=/absent,{path}
         config.providers.env.param.allowlist.pattern=CASE_\\\\w+
         log.dirs=${{env:CASE_DATA}}
         broker.rack=${{env:CASE_REGION}}-${{props:{path}/host.properties:zone}}
         vendor.token=${{vault:unused}}"
    );
    let variables = [("CASE_DATA", "elsewhere"), ("CASE_REGION", "${env:CASE_DATA}")];
    let node = start(
        file,
        &variables,
        &["--set", &format!("num.partitions=${{dir:{path}:partitions}}")],
    );
    assert!(node.dir().join("elsewhere").is_dir());
    assert_eq!(
        ["broker.rack", "num.partitions"].map(|name| setting(&node, name)),
        ["${env:CASE_DATA}-a", "4"]
    );
}

#[test]
fn a_placeholder_that_is_not_replaced_is_refused() {
    let dir = temp_dir();
    let path = dir.path().display();
    fs::create_dir(dir.path().join("allowed")).unwrap();
    fs::write(dir.path().join("outside"), "key=value").unwrap();
    let limits = format!(
        "config.providers.env.param.allowlist.pattern=CASE_.*
         config.providers.props.param.allowed.paths={path}/allowed"
    );
    for (placeholder, cause) in [
        ("env:CASE_UNSET".to_owned(), "is not set"),
        ("env:PATH".to_owned(), "allowlist.pattern"),
        ("env:CASE_UNSET:-data".to_owned(), "default"),
        (format!("props:{path}/allowed/../outside:key"), "allowed.paths"),
        (format!("dir:{path}/allowed:../outside"), "must name a file"),
        (format!("dir:{path}:absent"), "cannot read"),
        ("vault:key".to_owned(), "com.example.Vault"),
        ("file:/a:b".to_owned(), "config.providers.file.class="),
        ("DATA_DIR".to_owned(), "${env:NAME}"),
    ] {
        assert_refused(
            format!("log.dirs=${{{placeholder}}}{PROVIDERS}{limits}"),
            &[":2: log.dirs", cause],
        );
    }
}

#[test]
fn a_secret_that_lands_in_the_wrong_setting_is_not_quoted() {
    let dir = temp_dir();
    let mut command = serve_file(
        dir.path(),
        format!("num.partitions=${{env:DB_PASSWORD}}{PROVIDERS}"),
    );
    let mut process = Process::spawn(command.env("DB_PASSWORD", "hunter2"));
    process.assert_fails_with(&[":1: num.partitions"]);
    assert!(!process.stderr().contains("hunter2"));
}
