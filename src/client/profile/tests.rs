//! Tests of reading client properties files, as users of the Java client and of librdkafka write them.

use super::*;
use crate::security::sasl::scram::Mechanism::Sha512;

const SASL: &str = "security.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-512\n";
const MODULE: &str = "sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required";

fn read(text: impl AsRef<[u8]>) -> Result<Profile, ProfileError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Profile::read(file.path(), &[("WORD".to_owned(), "given".to_owned())].into())
}

#[test]
fn a_login_is_read_in_every_spelling() {
    for (text, password) in [
        (format!("{SASL}{MODULE} username=\"ann\" password=\"a b=;'\";"), "a b=;'"),
        (format!("{SASL}{MODULE} \\\r\n  username='ann' \\\r\n  password = 'a\\u00f1' ;\r\n"), "añ"),
        (format!("{SASL}{MODULE} password=s-3 username=ann"), "s-3"),
        (format!(r#"{SASL}{MODULE} username="ann" password="a\\"b\\\\c";"#), r#"a"b\c"#),
        (
            "\u{feff}sasl.username = ann\nsasl.password=#x=\nsasl.mechanisms=scram-sha-512\nsecurity.protocol=sasl_ssl"
                .to_owned(),
            "#x=",
        ),
    ] {
        let profile = read(&text).unwrap();
        assert!(profile.uses_tls && profile.uses_sasl && profile.warnings.is_empty(), "{text}");
        assert_eq!(
            (profile.mechanism, profile.user.as_deref(), profile.password.as_deref()),
            (Some(SaslMechanism::Scram(Sha512)), Some("ann"), Some(password))
        );
    }
}

#[test]
fn a_password_is_what_the_files_own_client_would_read() {
    for (written, password) in [
        (r"a\b\\c\n", r"a\b\\c\n"),
        (r"\user\", r"\user\"),
        (r"a\:b\=", "a:b="),
        ("añ", "añ"),
    ] {
        let profile = read(format!(
            "{SASL}sasl.password={written}\r\nsasl.username=site\\ann"
        ))
        .unwrap();
        assert_eq!(
            (
                profile.user.as_deref(),
                profile.password.as_deref(),
                profile.warnings.len()
            ),
            (Some(r"site\ann"), Some(password), 0)
        );
    }
    let latin_1 = [format!("{SASL}{MODULE} password=\"a").as_bytes(), b"\xf1\";"].concat();
    assert_eq!(read(latin_1).unwrap().password.unwrap(), "añ");
}

#[test]
fn a_password_that_both_clients_have_follows_the_files_other_names() {
    let password = |others: &str| {
        let profile = read(format!(
            "security.protocol=SSL\nssl.keystore.password=a\\\\b\n{others}"
        ));
        let source = profile
            .map_err(|error| error.to_string())?
            .tls
            .key_store
            .password
            .unwrap();
        Ok::<_, String>(String::from_utf8(source.read().unwrap()).unwrap())
    };
    assert_eq!(password("ssl.keystore.type=PKCS12").unwrap(), r"a\b");
    assert_eq!(password("ssl.ca.location=probe").unwrap(), r"a\\b");
    for others in ["", "ssl.keystore.type=PKCS12\nssl.ca.location=probe"] {
        let error = password(others).unwrap_err();
        assert!(
            error.contains(":2: ssl.keystore.password: a backslash"),
            "{error}"
        );
    }
}

#[test]
fn a_password_that_its_own_client_may_read_differently_gets_a_warning() {
    for (line, expected, cause) in [
        (format!("{MODULE} password=\"añ\\u00f1\";"), "aÃ±ñ", "Latin-1"),
        ("sasl.password= añ".to_owned(), "añ", "kcat would keep it"),
    ] {
        let Profile {
            password, warnings, ..
        } = read(format!("{SASL}{line}")).unwrap();
        assert_eq!(password.unwrap(), expected);
        assert!(
            matches!(&warnings[..], [one] if one.contains(cause)),
            "{warnings:?}"
        );
    }
}

#[test]
fn a_java_file_in_utf_8_has_latin_1_secrets_and_keeps_its_paths() {
    for mark in ["", "\u{feff}"] {
        let lines = "ssl.truststore.location=año.jks\r\nssl.truststore.password=voilà \r\n";
        let store = read(format!("{mark}{SASL}{lines}")).unwrap().tls.trust_store;
        assert_eq!(store.certificates.unwrap().path(), Some(Path::new("año.jks")));
        assert_eq!(store.password.unwrap().read().unwrap(), "voilÃ\u{a0}".as_bytes());
    }
}

#[test]
fn a_placeholder_is_replaced_only_if_the_file_declares_a_provider() {
    let declared = "config.providers=env
        config.providers.env.class=org.apache.kafka.common.config.provider.EnvVarConfigProvider";
    for (lines, password) in [(declared, "given"), ("", "${env:WORD}")] {
        let profile = read(format!("{SASL}{MODULE} password=\"${{env:WORD}}\";\n{lines}")).unwrap();
        assert_eq!(profile.password.unwrap(), password);
    }
}

#[test]
fn an_endless_file_is_refused() {
    let error = Profile::read(Path::new("/dev/zero"), &Variables::new()).err();
    assert!(error.unwrap().to_string().contains("more than 4194304 bytes"));
}

#[test]
fn a_mistake_is_named_with_its_line_and_never_with_its_value() {
    for (text, problem) in [
        (
            "acks=1\nsasl.password=hunter2".to_owned(),
            ":2: sasl.password: it needs security.protocol",
        ),
        (
            "security.protocol=hunter2".to_owned(),
            ":1: security.protocol: expected PLAINTEXT",
        ),
        (
            "security.protocol=SASL_SSL\nsasl.password=hunter2".to_owned(),
            "needs sasl.mechanism",
        ),
        (
            format!("{SASL}sasl.mechanism=hunter2"),
            ":3: sasl.mechanism: expected PLAIN",
        ),
        (
            format!("{SASL}{MODULE} password=\"hunter2;"),
            "a quote is not closed",
        ),
        (format!("{SASL}{MODULE} hunter2;"), "expected MODULE required"),
        (
            format!("{SASL}{MODULE} password=hunter2 tokenauth=true;"),
            "delegation tokens",
        ),
        (
            format!("{SASL}sasl.jaas.config=Krb5LoginModule required a=hunter2;"),
            "only PlainLoginModule",
        ),
        (format!("{SASL}ssl.cipher.suites=hunter2"), "no cipher suite"),
        (
            format!("{SASL}enable.ssl.certificate.verification=false"),
            "always checked",
        ),
        (
            format!("{SASL}config.providers=env\nssl.key.password=${{hunter2:a}}"),
            "names no provider",
        ),
    ] {
        let error = read(text).err().unwrap().to_string();
        assert!(error.contains(problem) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn only_unknown_names_about_security_get_a_warning() {
    let text = "security.protocol=SSL\nlinger.ms=5\nssl.truststore.type=PEM\nssl.trustore.location=a\nsasl.mechanism=GSSAPI";
    let warnings = read(text).unwrap().warnings;
    assert!(
        matches!(&warnings[..], [one] if one.contains(":4: ssl.trustore.location")),
        "{warnings:?}"
    );
}

#[test]
fn versions_and_cipher_suites_narrow_each_other() {
    let suites = "ssl.cipher.suites=TLS_AES_128_GCM_SHA256, TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384";
    for (version, kept) in [
        ("TLSv1.3", "TLS13_AES_128_GCM_SHA256"),
        ("TLSv1.1,TLSv1.2", "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384"),
    ] {
        let tls = read(format!("{SASL}{suites}\nssl.enabled.protocols={version}"))
            .unwrap()
            .tls;
        assert_eq!(format!("{:?}", tls.cipher_suites.unwrap()), format!("[{kept}]"));
    }
}
